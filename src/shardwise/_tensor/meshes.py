"""Operands of one op share one mesh. Plain tensors, and tensors on a parent mesh, join the ops of a sub-mesh."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from shardwise._comm import collectives, world
from shardwise._layout.cut import rename_axes
from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._reshard.transfer import absent_block, next_serial, transfer
from shardwise._rules.arguments import map_leaves
from shardwise._tensor import outside, staging
from shardwise._tensor.call import Call
from shardwise._tensor.dist_tensor import DistTensor, wrap
from shardwise._tensor.links import settle
from shardwise._tensor.moves import carried, copy_to
from shardwise._tensor.spec import Spec


def is_strided(tensor: Tensor) -> bool:
    return isinstance(tensor, DistTensor) or (tensor.layout is torch.strided and not tensor.is_nested)


def world_grid() -> Grid:
    """Where plain tensors live."""
    return Grid(collectives.all_ranks(), (world.world_size(),), ("world",))


def common_grid(call: Call) -> Grid:
    placed = [(position, t._spec.layout) for position, t in enumerate(call.tensors) if isinstance(t, DistTensor)]
    first, grid = min(((position, layout.grid) for position, layout in placed), key=lambda pair: len(pair[1].ranks))
    for position, layout in placed:
        if layout.grid is not grid and restricted(layout, grid) is None:
            raise ValueError(
                f"{call.op.title}: {_name_of(call, position)} is {layout} on {layout.grid}, but "
                f"{_name_of(call, first)} is on {grid}; move one to the other's mesh with shardwise.reshard"
            )
    return grid


def _name_of(call: Call, position: int) -> str:
    args, kwargs = call.with_tensors([_Marker() if i == position else None for i in range(len(call.tensors))])
    for name, value in [*enumerate(args), *kwargs.items()]:
        if isinstance(value, _Marker):
            return f"argument {name}"
        for index, item in enumerate(value if isinstance(value, list | tuple) else ()):
            if isinstance(item, _Marker):
                return f"item {index} of argument {name}"
    return f"tensor {position}"


class _Marker:
    pass


def restricted(layout: Layout, part: Grid) -> Layout | None:
    """The same blocks seen from a sub-mesh, if its ranks hold the whole tensor between them."""
    axes = layout.grid.axes_in(part)
    if axes is None or not layout.cut_axes <= set(axes):
        return None
    return Layout(part, layout.shape, [rename_axes(cut, axes) for cut in layout.cuts])


def _is_guest(tensor: Tensor, grid: Grid) -> bool:
    if isinstance(tensor, DistTensor):
        return tensor._spec.layout.grid is not grid
    return outside.has_outsiders(grid) and is_strided(tensor)


def needs_joining(call: Call, grid: Grid) -> bool:
    return any(_is_guest(tensor, grid) for tensor in call.tensors)


def on_world(tensor: Tensor) -> DistTensor:
    """A plain tensor, as the replicated DistTensor that it counts as. It shares memory and history."""
    return wrap(tensor, Spec.like(tensor, Layout(world_grid(), tensor.shape)))


def joined(tensor: Tensor, grid: Grid) -> DistTensor:
    """The tensor on a sub-mesh, with no traffic. Its gradient is sent from there to all who hold it."""
    guest = settle(tensor) if isinstance(tensor, DistTensor) else on_world(tensor)
    spec, source = guest._spec, guest._spec.layout
    target = Layout(grid, source.shape) if source.is_replicated else restricted(source, grid)
    assert target is not None
    if staging.current is not None and (borrowed := staging.current.borrowed(guest, target)) is not None:
        return borrowed
    is_member = grid.coordinate(world.rank()) is not None

    def lend(block: Tensor) -> Tensor:
        return block if is_member else outside.follow_version(absent_block(target, block, spec.order), block)

    back = functools.partial(transfer, source=target, target=source, serial=next_serial(guest._local, source, target))
    block = carried(guest._local, lend, back, lend)
    return wrap(block, Spec(target, spec.strides, spec.dtype, spec.offset, spec.fit))


def run_joined(call: Call, grid: Grid) -> Any:
    written = {id(call.tensors[position]) for position in call.written_positions()}
    guests = {id(tensor): tensor for tensor in call.tensors if _is_guest(tensor, grid)}
    targets = [tensor for key, tensor in guests.items() if key in written]
    if targets and staging.current is not None and staging.current.adopts(call, targets, grid):
        return dispatch.run_op(call.op, call.args, call.kwargs, skip_handler=True)
    # A guest that the op writes is copied, and the result goes to every rank that holds the original.
    stand_ins = {key: joined(t, grid).clone() if key in written else joined(t, grid) for key, t in guests.items()}
    args, kwargs = call.with_tensors([stand_ins.get(id(tensor), tensor) for tensor in call.tensors])
    result = dispatch.run_op(call.op, args, kwargs, skip_handler=True)
    for key in [key for key in guests if key in written]:
        value: Any = stand_ins[key]
        home: Any = guests[key] if isinstance(guests[key], DistTensor) else on_world(guests[key])
        layout = home._spec.layout
        home.copy_(wrap(copy_to(settle(value)._local, value._spec.layout, layout), Spec.dense(layout, value.dtype)))
    originals = {id(stand_in): guests[key] for key, stand_in in stand_ins.items()}
    return map_leaves(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


from shardwise._tensor import dispatch  # noqa: E402 (the joined call is dispatched again)
