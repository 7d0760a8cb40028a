"""Calls whose operands lie on different meshes: they join a sub-mesh, meet on a pipeline's stage, or are refused."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._layout.sharding import rename_axes
from shardwise._rules.call import Call, RunOp
from shardwise._tensor import convert, non_member, pipeline_hooks, tracing
from shardwise._tensor.convert import copy_to
from shardwise._tensor.dist_tensor import DistTensor, wrap
from shardwise._tensor.links import ensure_reduced
from shardwise._tensor.pipeline_hooks import StageGrid
from shardwise._tensor.spec import Spec
from shardwise._tensor.sub_mesh import is_strided, joined, on_world, restricted
from shardwise._utils.trees import map_leaves

_NUMBER_KEYWORDS: dict[object, tuple[str, ...]] = {
    **dict.fromkeys(("add", "sub", "subtract", "rsub", "index_add"), ("alpha",)),
    **dict.fromkeys(("addcmul", "addcdiv"), ("value",)),
    **dict.fromkeys(("addmm", "addmv", "addr", "addbmm", "baddbmm"), ("alpha", "beta")),
}


def common_grid(call: Call) -> Grid:
    placed = [(position, t._spec.layout) for position, t in enumerate(call.tensors) if isinstance(t, DistTensor)]
    first, grid = min(((position, layout.grid) for position, layout in placed), key=lambda pair: len(pair[1].ranks))
    if any(layout.grid is not grid and layout.grid.plain is grid.plain for _, layout in placed):
        # A stage and an equal sub-mesh meet where the op writes, or else on the stage.
        equal = [(position, layout.grid) for position, layout in placed if layout.grid.plain is grid.plain]
        written = call.written_positions()
        first, grid = max(equal, key=lambda pair: (pair[0] in written, isinstance(pair[1], StageGrid)))
    for position, layout in placed:
        if layout.grid is not grid and restricted(layout, grid) is None:
            raise ValueError(
                f"{call.op.title}: {_name_of(call, position)} is {layout} on {layout.grid}, but "
                f"{_name_of(call, first)} is on {grid}; bring one to the other's mesh with shardwise.reshard"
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


def _is_guest(tensor: Tensor, grid: Grid) -> bool:
    """Whether an operand of an op on `grid` also lies on ranks outside it."""
    if isinstance(tensor, DistTensor):
        return tensor._spec.layout.grid is not grid
    return non_member.has_non_members(grid) and is_strided(tensor)


def needs_joining(call: Call, grid: Grid) -> bool:
    return any(_is_guest(tensor, grid) for tensor in call.tensors) or bool(_read_as_numbers(call, grid))


def _read_as_numbers(call: Call, grid: Grid) -> list[str]:
    """The keywords whose tensor the kernel reads, which it cannot do on ranks that have no values of `grid`."""
    names = _NUMBER_KEYWORDS.get(call.op.spelling.key, ()) if isinstance(grid, StageGrid) else ()
    return [name for name in names if isinstance(call.kwargs.get(name), Tensor) and not call.kwargs[name].ndim]


def run_joined(call: Call, grid: Grid, again: RunOp) -> Any:
    if numbers := _read_as_numbers(call, grid):
        return again(call.op, call.args, call.kwargs | {name: call.kwargs[name].item() for name in numbers})
    written = {id(call.tensors[position]) for position in call.written_positions()}
    guests = {id(tensor): tensor for tensor in call.tensors if _is_guest(tensor, grid)}
    targets = [tensor for key, tensor in guests.items() if key in written]
    if targets:
        tracing.refuse("it writes to a tensor that ranks outside its mesh hold too")
    if targets and pipeline_hooks.current is not None and pipeline_hooks.current.adopts(call, targets, grid):
        return again(call.op, call.args, call.kwargs)
    # A guest that the op writes is copied, and the result goes to every rank that holds the original.
    members = {key: joined(t, grid).clone() if key in written else joined(t, grid) for key, t in guests.items()}
    args, kwargs = call.with_tensors([members.get(id(tensor), tensor) for tensor in call.tensors])
    result = again(call.op, args, kwargs)
    for key in [key for key in guests if key in written]:
        value: Any = members[key]
        home: Any = guests[key] if isinstance(guests[key], DistTensor) else on_world(guests[key])
        layout = home._spec.layout
        home.copy_(
            wrap(copy_to(ensure_reduced(value)._local, value._spec.layout, layout), Spec.dense(layout, value.dtype))
        )
    originals = {id(member): guests[key] for key, member in members.items()}
    return map_leaves(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def run_across_meshes(call: Call, again: RunOp) -> Any:
    tracing.refuse("its operands lie on different meshes")
    operands = None if pipeline_hooks.current is None else pipeline_hooks.current.gathered(call)
    operands = operands or _on_all_stages(call)
    if operands is None:
        common_grid(call)  # raises, and names the two operands
    args, kwargs = call.with_tensors(operands or ())
    return again(call.op, args, kwargs)


def _on_all_stages(call: Call) -> list[Tensor] | None:
    """Outside a model, tensors of different stages meet on the pipeline's whole mesh, or where one is written."""
    operands = list(call.tensors)
    staged = {
        position: tensor._spec.layout
        for position, tensor in enumerate(operands)
        if isinstance(tensor, DistTensor) and isinstance(tensor._spec.layout.grid, StageGrid)
    }
    wholes = {pipeline_hooks.whole_of(layout.grid) for layout in staged.values()}
    homes = {staged[position].grid for position in call.written_positions() if position in staged}
    leaving = {position: layout for position, layout in staged.items() if layout.grid not in homes}
    if len(wholes) != 1 or not leaving or len(homes) > 1:
        return None
    (whole,) = wholes
    scalars: dict[tuple[Grid, torch.dtype], list[int]] = {}
    for position, layout in leaving.items():
        if layout.shape:
            operands[position] = convert.resharded(operands[position], widened(layout, whole))
        else:
            scalars.setdefault((layout.grid, operands[position].dtype), []).append(position)
    for positions in scalars.values():  # in one transfer, as clipping has a norm for each gradient
        together = torch.stack([operands[position] for position in positions])
        for position, scalar in zip(positions, convert.resharded(together, Layout(whole, together.shape)), strict=True):
            operands[position] = scalar
    return operands


def widened(layout: Layout, parent: Grid) -> Layout:
    """A sub-mesh's layout on all of its parent."""
    axes = {inner: outer for outer, inner in (parent.axes_in(layout.grid) or {}).items()}
    return Layout(parent, layout.shape, [rename_axes(sharding, axes) for sharding in layout.shardings])
