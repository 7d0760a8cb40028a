"""Putting parameters and buffers on their stages, in place."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from shardwise import _internals
from shardwise._comm import collectives, world
from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._layout.strides import dense_strides, order_of
from shardwise._parallel.pipeline.stages import Stages
from shardwise._parallel.zero.layouts import offload_parameter
from shardwise._reshard.run import in_order, my_coordinate
from shardwise._tensor import memory, offload, sub_mesh
from shardwise._tensor.create import allocate_shard
from shardwise._tensor.dist_tensor import DistTensor, local_of, wrap
from shardwise._tensor.links import ensure_reduced
from shardwise._tensor.spec import Spec


def layout_on(tensor: Tensor, name: str, stages: Stages, stage: int) -> Layout:
    """A tensor keeps its shardings along the other mesh dims."""
    grid = stages.grids[stage]
    if not isinstance(tensor, DistTensor):
        return Layout(grid, tensor.shape)
    layout = tensor._spec.layout.reduced()
    if layout.grid is not stages.parent:
        raise ValueError(f"{name} is on {layout.grid}; give parallelize and Pipeline the same mesh, {stages.parent}")
    found = layout if grid is stages.parent else sub_mesh.restricted(layout, grid)
    if found is None:
        raise ValueError(
            f"{name} is sharded as {layout}, but the stages lie along {stages.parent.names[stages.axis]!r}; "
            "shard it along other mesh dims only"
        )
    return found


def check_placeable(tensor: Tensor, name: str) -> None:
    shard = local_of(tensor)
    if type(shard) not in (Tensor, nn.Parameter) or shard.layout is not torch.strided or not shard.is_leaf:
        raise ValueError(f"{name} ({type(tensor).__name__}) is not an ordinary dense leaf, so it cannot go to a stage")
    if _internals.gradient_hooks(shard):
        raise ValueError(
            f"{name} has gradient hooks; register them, and call shard_optimizer, after making the Pipeline"
        )
    if shard is tensor and not _internals.can_swap_once_collected(tensor):
        raise ValueError(
            f"{name} cannot go to its stage in place, because a view, an autograd graph or a weak reference holds "
            "it; delete earlier outputs and views"
        )


def place(tensor: Tensor, layout: Layout, parent: Grid) -> None:
    """The tensor stays the same object, with the first rank's values. Other stages free its memory."""
    gradient, was_offloaded = tensor.grad if tensor.is_leaf else None, offload.was_offloaded(local_of(tensor))
    placed = _from_first_rank(tensor, layout, parent).requires_grad_(tensor.requires_grad)
    placed_gradient = None if gradient is None else _from_first_rank(gradient, layout, parent)
    if isinstance(tensor, DistTensor):
        tensor._become(placed)
    else:
        vars(placed).update(memory.user_attributes(tensor))
        if isinstance(tensor, nn.Parameter):
            vars(placed).update(_is_param=True)
        torch.utils.swap_tensors(tensor, placed)
    tensor.grad = placed_gradient
    if was_offloaded and isinstance(tensor, DistTensor):
        offload_parameter(tensor)  # one at a time, as a stage may not fit on its GPU


def _from_first_rank(tensor: Tensor, layout: Layout, parent: Grid) -> DistTensor:
    """Each shard comes from the first rank of the whole mesh that holds it."""
    sharded_axes = ensure_reduced(tensor)._spec.layout.sharded_axes if isinstance(tensor, DistTensor) else frozenset()
    order, me = order_of(tensor.shape, tensor.stride()), world.rank()
    shard = local_of(tensor).detach()
    if not shard.is_meta:
        holders = parent.peer_ranks(
            my_coordinate(parent), [axis for axis in range(parent.ndim) if axis not in sharded_axes]
        )
        ranks = tuple(rank for rank in holders if rank == holders[0] or rank in layout.grid.ranks)
        if me in ranks:
            # A view would keep all of its base alive, and the broadcast would write to its other views.
            is_view = shard.untyped_storage().nbytes() != shard.nbytes
            shard = in_order(shard.to(world.device()), order, copy=is_view)
            collectives.broadcast(shard, ranks)
    if me not in layout.grid.ranks:
        strides = dense_strides(layout.local_shape(my_coordinate(layout.grid)), order)
        shard = allocate_shard(layout, strides, shard.dtype, shard.device if shard.is_meta else world.device())
    return wrap(shard, Spec.dense(layout, shard.dtype, order))
