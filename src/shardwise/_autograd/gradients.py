"""Gradients live on the local shards. `.grad` and hooks show them as DistTensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardwise._autograd import sharded_grad, unsharded
from shardwise._autograd.grad_proxy import GradProxy
from shardwise._comm.lineage import Lineage
from shardwise._reshard.run import in_order
from shardwise._tensor import assigned, convert, provenance
from shardwise._tensor.dist_tensor import DistTensor, local_of, wrap
from shardwise._tensor.spec import Fit, Spec


def wrap_gradient(shard: Tensor, of: Spec) -> Tensor:
    """A shard's gradient as a DistTensor. Backward kernels choose its order in memory, each rank on its own."""
    if shard.layout is not torch.strided:
        if of.layout.sharded_axes:
            raise RuntimeError("a sparse gradient cannot be sharded over ranks; build the layer with sparse=False")
        return shard
    return wrap(shard, Spec.dense(of.layout.reduced(), shard.dtype, of.order, Fit.LOOSE))


def local_gradient(gradient: Tensor, of: Spec) -> Tensor:
    """A gradient of either kind and any layout, as the shard of `of` takes it."""
    if gradient.shape != of.shape:
        raise RuntimeError(
            f"Mismatch in shape: a gradient of shape {list(gradient.shape)} was given "
            f"for a tensor of shape {list(of.shape)}"
        )
    return convert.local_in(gradient, of.layout.reduced())


def get_grad(tensor: DistTensor) -> Tensor | None:
    known = tensor._wrapped_grad
    if known is not None and known._local is tensor._local.grad:  # an optimizer asks several times
        return known
    if (sharded := unsharded.sharded_form(tensor)) is not tensor:
        return get_grad(sharded)
    if (shard := tensor._local.grad) is None:
        tensor._wrapped_grad = None
        return None
    if isinstance(shard, GradProxy):
        tensor._wrapped_grad = None
        return shard.shown(tensor.shape)
    if shard.layout is not torch.strided:
        return wrap_gradient(shard, tensor._spec)
    spec = tensor._spec.of_gradient
    if not (spec.is_contiguous and shard.is_contiguous()) and (dense := in_order(shard, spec.order)) is not shard:
        tensor._local.grad = shard = dense
    if shard.dtype is not spec.dtype:
        spec = Spec.dense(spec.layout, shard.dtype, spec.order)
    gradient = tensor._wrapped_grad = wrap(shard, spec)
    if tensor._lineage is not None:
        gradient._lineage = Lineage(~tensor._lineage.origin)  # how it came to be is in the ranks' history
    return gradient


def set_grad(tensor: DistTensor, value: Tensor | None) -> None:
    if value is not None and not isinstance(value, Tensor):
        raise TypeError(f"assigned grad expected to be a Tensor or None but got grad of type {type(value).__name__}")
    tensor = unsharded.sharded_form(tensor)
    if value is not None and sharded_grad.keeps_sharded(tensor._local, value):
        return
    shard = None if value is None else local_gradient(value, tensor._spec)
    if value is not None and shard is not None and not assigned.can_hold_gradient(value, tensor._spec.layout):
        shard = shard.clone()
    tensor._local.grad = shard
    tensor._wrapped_grad = value if isinstance(value, DistTensor) and value._local is shard else None
    if value is not None and shard is not local_of(value) and type(copy := get_grad(tensor)) is DistTensor:
        assigned.tie(copy, value, "x.grad = value")
        assigned.follow_accumulation(tensor._local)
        provenance.assign(copy, value)


def register_hook(tensor: DistTensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    tensor = unsharded.sharded_form(tensor)
    spec = convert.as_distributed(tensor, tensor._spec.layout)._spec

    def on_shard(shard: Tensor | None) -> Tensor | None:
        changed = hook(shard if shard is None else wrap_gradient(shard, spec))  # type: ignore[arg-type]
        if changed is None:
            return None
        provenance.note_gradient(changed, spec.layout.grid, "a gradient's hook")
        return local_gradient(changed, spec)

    handle: RemovableHandle = tensor._local.register_hook(on_shard)
    return handle


def register_post_accumulate_grad_hook(tensor: DistTensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    # The shard must not keep its wrapper alive, and a graph may outlive the wrapper.
    owner, tensor = weakref.ref(tensor), unsharded.sharded_form(tensor)
    spec = tensor._spec

    def on_shard(shard: Tensor) -> None:
        alive = owner()
        if alive is None:
            return hook(wrap(shard, spec))
        unsharded.restore(alive)  # the hook may step it
        return hook(alive)

    handle: RemovableHandle = tensor._local.register_post_accumulate_grad_hook(on_shard)
    return handle
