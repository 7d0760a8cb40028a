"""How plain tensors, and tensors on a parent mesh, join the ops of a sub-mesh."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from shardwise._comm import collectives, world
from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._layout.sharding import rename_axes
from shardwise._reshard.run import my_coordinate
from shardwise._reshard.transfer import next_serial, transfer
from shardwise._tensor import non_member, pipeline_hooks, tracing
from shardwise._tensor.dist_tensor import DistTensor, wrap
from shardwise._tensor.links import ensure_reduced
from shardwise._tensor.reshard import differentiable
from shardwise._tensor.spec import Spec


def is_strided(tensor: Tensor) -> bool:
    return isinstance(tensor, DistTensor) or (tensor.layout is torch.strided and not tensor.is_nested)


def world_grid() -> Grid:
    """Where plain tensors live."""
    return Grid(collectives.all_ranks(), (world.world_size(),), ("world",))


def restricted(layout: Layout, part: Grid) -> Layout | None:
    """The same shards seen from a sub-mesh, if its ranks hold the full tensor between them."""
    if layout.grid.plain is part.plain:
        return Layout(part, layout.shape, layout.shardings)
    axes = layout.grid.axes_in(part)
    if axes is None or not layout.sharded_axes <= set(axes):
        return None
    return Layout(part, layout.shape, [rename_axes(sharding, axes) for sharding in layout.shardings])


def on_equal_grid(tensor: DistTensor, grid: Grid) -> DistTensor:
    """An alias on `grid`, if that differs from the tensor's own only in being a pipeline's stage. Else the tensor."""
    spec, have = tensor._spec, tensor._spec.layout
    if have.grid is grid or have.grid.plain is not grid.plain:
        return tensor
    layout = Layout(grid, have.shape, have.shardings, have.partial, have.op, have.idle)
    return wrap(tensor._local, spec.with_layout(layout), tensor._link)


def on_world(tensor: Tensor) -> DistTensor:
    """A plain tensor, as the replicated DistTensor that it counts as. It shares memory and history."""
    return wrap(tensor, Spec.like(tensor, Layout(world_grid(), tensor.shape)))


def joined(tensor: Tensor, grid: Grid) -> DistTensor:
    """The tensor on a sub-mesh, with no traffic. Its gradient is sent from there to all who hold it."""
    guest = ensure_reduced(tensor) if isinstance(tensor, DistTensor) else on_world(tensor)
    spec, source = guest._spec, guest._spec.layout
    if source.grid.plain is grid.plain:
        return on_equal_grid(guest, grid)
    target = Layout(grid, source.shape) if source.is_replicated else restricted(source, grid)
    assert target is not None
    if guest.requires_grad and torch.is_grad_enabled():
        tracing.refuse("an operand's gradient goes to ranks outside the mesh")
    if pipeline_hooks.current is not None and (borrowed := pipeline_hooks.current.borrowed(guest, target)) is not None:
        return borrowed
    is_member = grid.coordinate(world.rank()) is not None

    def view_or_copy(shard: Tensor) -> Tensor:
        if is_member:
            return shard
        return non_member.absent_alias(shard, target.local_shape(my_coordinate(grid)), spec.order)

    back = functools.partial(transfer, source=target, target=source, serial=next_serial(guest._local, source, target))
    shard = differentiable(guest._local, view_or_copy, back, view_or_copy)
    return wrap(shard, Spec(target, spec.strides, spec.dtype, spec.offset, spec.fit))
