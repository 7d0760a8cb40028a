"""A parameter as modules see it under ZeRO 3: gathered, perhaps in another dtype, and still one with it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._layout.layout import Layout
from shardwise._layout.strides import Order
from shardwise._tensor import buckets, memory
from shardwise._tensor.dist_tensor import DistTensor, wrap
from shardwise._tensor.links import Mirror
from shardwise._tensor.moves import Move, plain_move
from shardwise._tensor.spec import Spec


class Origin(NamedTuple):
    """What gathered values can be made from again."""

    unit: Any
    parameter: DistTensor
    dtype: torch.dtype
    strides: tuple[int, ...]


def mark_origin(values: Tensor, origin: Origin) -> None:
    storage: Any = values.untyped_storage()
    storage.shardwise_origin = origin


def origin_of(tensor: Tensor) -> Origin | None:
    """For gathered values, for a cast of them that autograd has recorded (as under autocast), and for their views."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    if tensor.is_conj() or tensor.is_neg():
        return None
    origin: Origin | None = getattr(tensor.untyped_storage(), "shardwise_origin", None)
    if origin is not None:
        return origin if tensor.dtype is origin.dtype else None
    root = _internals.root_of(tensor)
    origin = getattr(_internals.node_before_cast(root), "shardwise_origin", None)
    if origin is None or _internals.version_of(root) or root.dtype is not tensor.dtype:
        return None
    return origin if (root.stride(), root.device) == (origin.strides, origin.parameter.device) else None


def _used(values: Tensor, block: Tensor, move: Move, order: Order, is_all_of_it: bool = True) -> Tensor:
    result = buckets.used(values, block, move, order, is_parameter=True, may_wait=block.is_leaf)
    node: Any = result.grad_fn
    node.shardwise_origin = origin_of(values) if is_all_of_it else None
    return result


@functools.lru_cache(maxsize=4096)
def _move(source: Layout, target: Layout, arriving: Layout, order: Order, has_empty: bool) -> Move:
    return Move(source, target, arriving, order, has_empty)


class Gathered(Mirror):
    """Writes go back to the parameter, and the gradient of a use goes straight to its cut block."""

    def __init__(self, parameter: DistTensor, copy: Tensor, layout: Layout) -> None:
        super().__init__(parameter, copy, layout)
        self.block, self.order = parameter._local, parameter._spec.order

    def is_copy(self, block: Tensor) -> bool:
        """And nobody watches the copy's own gradient, which `moved` bypasses."""
        is_own = block is self.copy and self.block.is_leaf and self.block.requires_grad and not block.is_leaf
        return is_own and not (block.retains_grad or _internals.gradient_hooks(block))

    def moved(self, move: Move) -> Tensor:
        """`move(self.copy)`, whose gradient takes a reduce-scatter, and not an all-reduce and a slice."""
        node: Any = self.copy.grad_fn
        node.is_bypassed = True
        direct = _move(self.base_layout, move.target, move.arriving, self.order, move.zeros_for_none)
        return _used(move.lend(self.copy.detach()), self.block, direct, self.order, move.forward.is_empty)


def as_gathered(parameter: DistTensor, values: Tensor, layout: Layout) -> DistTensor:
    """`values` are this rank's block of the parameter in `layout`."""
    block, spec = parameter._local, parameter._spec
    copy = values.detach()
    if block.requires_grad and torch.is_grad_enabled():
        move = plain_move(spec.layout, layout, spec.order)
        copy = _used(values, block, move, spec.order)
    tensor = wrap(copy, Spec.dense(layout, values.dtype, spec.order), Gathered(parameter, copy, layout))
    vars(tensor).update(memory.user_attributes(parameter))
    return tensor


def _refusing_bypassed(run_engine: Callable[..., Any]) -> Callable[..., Any]:
    def run(
        roots: Any, seeds: Any, retain_graph: Any, create_graph: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if any(getattr(getattr(tensor, "grad_fn", None), "is_bypassed", False) for tensor in inputs):
            raise RuntimeError(
                "this is the gathered copy that a fully sharded module sees of its parameter, and gradients go past "
                "it; differentiate with respect to the parameter itself, as parameters() gives it"
            )
        return run_engine(roots, seeds, retain_graph, create_graph, inputs, *args, **kwargs)

    return run


_internals.intercept_engine(_refusing_bypassed)
