"""Gradients live on the local blocks. `.grad` and hooks show them as DistTensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardwise._reshard.run import in_order
from shardwise._tensor import convert, cut_gradients
from shardwise._tensor.dist_tensor import DistTensor, wrap
from shardwise._tensor.spec import Fit, Spec
from shardwise._tensor.stand_ins import StandIn


def wrap_gradient(block: Tensor, of: Spec) -> Tensor:
    """A block's gradient as a DistTensor. Backward kernels choose its order in memory, each rank on its own."""
    if block.layout is not torch.strided:
        if of.layout.cut_axes:
            raise RuntimeError("a sparse gradient cannot be cut over ranks; build the layer with sparse=False")
        return block
    return wrap(block, Spec.dense(of.layout.reduced(), block.dtype, of.order, Fit.LOOSE))


def gradient_block(gradient: Tensor, of: Spec) -> Tensor:
    """A gradient of either kind and any layout, as the block of `of` takes it."""
    if gradient.shape != of.shape:
        raise RuntimeError(
            f"Mismatch in shape: a gradient of shape {list(gradient.shape)} was given "
            f"for a tensor of shape {list(of.shape)}"
        )
    return convert.block_in(gradient, of.layout.reduced())


def get_grad(tensor: DistTensor) -> Tensor | None:
    block, known = tensor._local.grad, tensor._wrapped_grad
    if block is None:
        tensor._wrapped_grad = None
        return None
    if known is not None and known._local is block:
        return known
    if isinstance(block, StandIn):
        tensor._wrapped_grad = None
        return block.shown(tensor.shape)
    if block.layout is not torch.strided:
        return wrap_gradient(block, tensor._spec)
    spec = tensor._spec.of_gradient
    if not (spec.is_contiguous and block.is_contiguous()) and (dense := in_order(block, spec.order)) is not block:
        tensor._local.grad = block = dense
    if block.dtype is not spec.dtype:
        spec = Spec.dense(spec.layout, block.dtype, spec.order)
    tensor._wrapped_grad = wrap(block, spec)
    return tensor._wrapped_grad


def set_grad(tensor: DistTensor, value: Tensor | None) -> None:
    if value is not None and not isinstance(value, Tensor):
        raise TypeError(f"assigned grad expected to be a Tensor or None but got grad of type {type(value).__name__}")
    if value is not None and cut_gradients.keeps_cut(tensor._local, value):
        return
    block = None if value is None else gradient_block(value, tensor._spec)
    tensor._local.grad = block
    tensor._wrapped_grad = value if isinstance(value, DistTensor) and value._local is block else None


def register_hook(tensor: DistTensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    spec = convert.as_distributed(tensor, tensor._spec.layout)._spec

    def on_block(block: Tensor | None) -> Tensor | None:
        changed = hook(block if block is None else wrap_gradient(block, spec))  # type: ignore[arg-type]
        return None if changed is None else gradient_block(changed, spec)

    handle: RemovableHandle = tensor._local.register_hook(on_block)
    return handle


def register_post_accumulate_grad_hook(tensor: DistTensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    # The block must not keep its wrapper alive, and a graph may outlive the wrapper.
    owner, spec = weakref.ref(tensor), tensor._spec

    def on_block(block: Tensor) -> None:
        alive = owner()
        return hook(wrap(block, spec) if alive is None else alive)

    handle: RemovableHandle = tensor._local.register_post_accumulate_grad_hook(on_block)
    return handle
