"""Between plain tensors, blocks and layouts: the differentiable steps behind the public verbs."""

from __future__ import annotations

from torch import Tensor

from shardwise._layout.layout import Layout
from shardwise._tensor import meshes, outside
from shardwise._tensor.dist_tensor import DistTensor, wrap
from shardwise._tensor.links import Pending, settle
from shardwise._tensor.moves import copy_to
from shardwise._tensor.spec import Spec


def as_distributed(tensor: Tensor, like: Layout) -> DistTensor:
    """A plain tensor as replicated on the mesh of `like`. A DistTensor stays as it is, brought up to date."""
    if isinstance(tensor, DistTensor):
        if tensor._link is not None:
            tensor._link.update(tensor)
        return tensor
    if outside.has_outsiders(like.grid):
        return meshes.joined(tensor, like.grid)
    return wrap(tensor, Spec.like(tensor, Layout(like.grid, tensor.shape)))


def resharded(tensor: Tensor, target: Layout) -> DistTensor:
    """An independent copy in `target`, on any mesh, with the same order in memory."""
    source = as_distributed(tensor, target)
    order = source._spec.order
    if not target.shape:
        target = target.reduced()  # so that reading a scalar is local
    if source._spec.layout.grid is not target.grid:
        block = copy_to(settle(source)._local, source._spec.layout, target.reduced(), order)
        source = wrap(block, Spec.dense(target.reduced(), block.dtype, order))
        if not target.partial:
            return wrap(block, source._spec.with_layout(target))
    block = copy_to(source._local, source._spec.layout, target, order)
    return wrap(block, Spec.dense(target, block.dtype, order), Pending(block, target) if target.partial else None)


def block_in(tensor: Tensor, layout: Layout) -> Tensor:
    """This rank's block of the tensor in `layout`, which has nothing pending. It is the tensor's own if it lies so."""
    source = as_distributed(tensor, layout)
    have = source._spec.layout
    if have.grid is layout.grid and have.cuts == layout.cuts:
        return settle(source)._local
    return resharded(source, layout)._local


def as_plain(tensor: Tensor) -> Tensor:
    """The whole tensor on every rank of the job, those outside its mesh too."""
    if not isinstance(tensor, DistTensor):
        return tensor
    grid = tensor._spec.layout.grid
    return block_in(tensor, Layout(meshes.world_grid() if outside.has_outsiders(grid) else grid, tensor.shape))
