"""Differentiable conversions between plain tensors, shards and layouts, behind the public verbs."""

from __future__ import annotations

import functools

from torch import Tensor

from shardwise._layout.layout import Layout
from shardwise._layout.strides import Order
from shardwise._reshard.run import route
from shardwise._reshard.transfer import next_serial, transfer
from shardwise._tensor import non_member, pipeline_hooks, provenance, sub_mesh, tracing
from shardwise._tensor.dist_tensor import DistTensor, wrap
from shardwise._tensor.links import PartialLink, ensure_reduced
from shardwise._tensor.reshard import differentiable, plain_reshard
from shardwise._tensor.spec import Spec

_RESHARD = provenance.Traits("")  # messages name the call that asked for it


def as_distributed(tensor: Tensor, like: Layout) -> DistTensor:
    """A plain tensor as replicated on the mesh of `like`. A DistTensor stays as it is, brought up to date."""
    if isinstance(tensor, DistTensor):
        if tensor._link is not None:
            tensor._link.update(tensor)
        return tensor if tensor._spec.layout.grid is like.grid else sub_mesh.on_equal_grid(tensor, like.grid)
    if non_member.has_non_members(like.grid):
        return sub_mesh.joined(tensor, like.grid)
    return wrap(tensor, Spec.like(tensor, Layout(like.grid, tensor.shape)))


def copy_to(shard: Tensor, source: Layout, target: Layout, order: Order | None = None) -> Tensor:
    """An independent, differentiable copy in another layout. Between meshes neither side may be partial."""
    if source.grid is not target.grid:
        tracing.refuse("it sends a tensor to another mesh")
        if pipeline_hooks.current is not None:
            pipeline_hooks.current.allow_transfer(shard)
        numbered = functools.partial(transfer, serial=next_serial(shard, source, target))
        there = functools.partial(numbered, source=source, target=target, order=order)
        return differentiable(shard, there, functools.partial(numbered, source=target, target=source), there)
    reshard = plain_reshard(source, target.reduced(), order)
    copy = functools.partial(route(source, target), order=order, fresh=True)
    return differentiable(shard, copy, reshard.back, reshard.ahead, reshard.zeros_for_none)


def resharded(tensor: Tensor, target: Layout) -> DistTensor:
    """An independent copy in `target`, on any mesh, with the same order in memory."""
    if type(tensor) is not DistTensor:
        return _resharded(tensor, target)
    copy: DistTensor = provenance.follow(_RESHARD, _resharded, (tensor,), None, tensor, target)
    return copy


def _resharded(tensor: Tensor, target: Layout) -> DistTensor:
    source = as_distributed(tensor, target)
    order = source._spec.order
    if not target.shape:
        target = target.reduced()  # so that reading a scalar is local
    if source._spec.layout.grid is not target.grid:
        shard = copy_to(ensure_reduced(source)._local, source._spec.layout, target.reduced(), order)
        source = wrap(shard, Spec.dense(target.reduced(), shard.dtype, order))
        if not target.partial:
            return wrap(shard, source._spec.with_layout(target))
    shard = copy_to(source._local, source._spec.layout, target, order)
    return wrap(shard, Spec.dense(target, shard.dtype, order), PartialLink(shard, target) if target.partial else None)


def local_in(tensor: Tensor, layout: Layout) -> Tensor:
    """This rank's shard of the tensor in `layout`, which is not partial. It is the tensor's own if it lies so."""
    source = as_distributed(tensor, layout)
    have = source._spec.layout
    if have.grid is layout.grid and have.shardings == layout.shardings:
        return ensure_reduced(source)._local
    return resharded(source, layout)._local


def as_plain(tensor: Tensor) -> Tensor:
    """The full tensor on every rank of the job, those outside its mesh too."""
    if not isinstance(tensor, DistTensor):
        return tensor
    grid = tensor._spec.layout.grid
    return local_in(tensor, Layout(sub_mesh.world_grid() if non_member.has_non_members(grid) else grid, tensor.shape))
