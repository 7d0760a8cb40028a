"""A parameter as modules see it under ZeRO 3: gathered, perhaps in another dtype, and still one with it."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from shardwise._layout.layout import Layout
from shardwise._layout.strides import Order
from shardwise._tensor import buckets, memory
from shardwise._tensor.dist_tensor import DistTensor, wrap
from shardwise._tensor.links import Mirror
from shardwise._tensor.moves import Move, plain_move
from shardwise._tensor.spec import Spec


@functools.lru_cache(maxsize=4096)
def _move(source: Layout, target: Layout, arriving: Layout, order: Order, has_empty: bool) -> Move:
    return Move(source, target, arriving, order, has_empty)


class Gathered(Mirror):
    """Writes go back to the parameter, and the gradient of a use goes straight to its cut block."""

    def __init__(self, parameter: DistTensor, copy: Tensor, layout: Layout) -> None:
        super().__init__(parameter, copy, layout)
        self.block, self.order = parameter._local, parameter._spec.order

    def is_copy(self, block: Tensor) -> bool:
        return block is self.copy and self.block.is_leaf and self.block.requires_grad

    def moved(self, move: Move) -> Tensor:
        """`move(self.copy)`, whose gradient takes a reduce-scatter, and not an all-reduce and a slice."""
        direct = _move(self.base_layout, move.target, move.arriving, self.order, move.zeros_for_none)
        return buckets.used(move.lend(self.copy.detach()), self.block, direct, self.order, is_parameter=True)


def as_gathered(parameter: DistTensor, values: Tensor, layout: Layout) -> DistTensor:
    """`values` are this rank's block of the parameter in `layout`."""
    block, spec = parameter._local, parameter._spec
    copy = values.detach()
    if block.requires_grad and torch.is_grad_enabled():
        move = plain_move(spec.layout, layout, spec.order)
        copy = buckets.used(values, block, move, spec.order, is_parameter=True, may_wait=block.is_leaf)
    tensor = wrap(copy, Spec.dense(layout, values.dtype, spec.order), Gathered(parameter, copy, layout))
    vars(tensor).update(memory.user_attributes(parameter))
    return tensor
