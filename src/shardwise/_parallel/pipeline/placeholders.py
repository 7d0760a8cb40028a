"""Shards that stand for work done on another stage."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._autograd import sharded_grad
from shardwise._comm import collectives
from shardwise._layout.layout import Layout
from shardwise._layout.strides import Order, dense_strides
from shardwise._reshard.run import my_coordinate
from shardwise._tensor.dist_tensor import DistTensor, local_of


class _GraphStart(torch.autograd.Function):
    """Where a stage's graph begins. Unlike a leaf, its result may be changed in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, held: list[Tensor], collect: Any, zeros_for_none: bool) -> Tensor:
        ctx.collect = collect
        ctx.set_materialize_grads(zeros_for_none)
        return held.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if gradient is not None and ctx.collect is not None:
            ctx.collect(gradient)
        return None, None, None, None


def anchor() -> Tensor:
    return torch.empty(0, device="cpu", requires_grad=True)


def graph_start(
    shard: Tensor, leaf: Tensor, collect: Callable[[Tensor], None] | None = None, zeros_for_none: bool = False
) -> Tensor:
    """`shard`, now with a history that leads to `leaf`, an `anchor`. Its gradient goes to `collect`."""
    started: Tensor = _internals.native_apply(_GraphStart)(leaf, [shard], collect, zeros_for_none)
    return started


def absent(layout: Layout, order: Order, dtype: torch.dtype, device: torch.device, requires_grad: bool) -> Tensor:
    """A shard without values or history."""
    shape = layout.local_shape(my_coordinate(layout.grid))
    shard = _internals.fake_empty(shape, dense_strides(shape, order), dtype, device)
    return graph_start(shard, anchor()) if requires_grad else shard


def has_gradient(leaf: Tensor) -> bool:
    return local_of(leaf).grad is not None


def show_gradients(parameters: Iterable[Tensor]) -> None:
    """These have gradients on their stage. Optimizers and clipping must do the same on all ranks, so all get one."""
    for parameter in parameters:
        shard = local_of(parameter)
        if isinstance(parameter, DistTensor) and not collectives.has_values(shard) and shard.grad is None:
            shard.grad = _internals.fake_empty(shard.shape, shard.stride(), shard.dtype, shard.device)
        if (sharder := sharded_grad.sharder_of(shard)) is not None:
            sharder(shard)  # also one that the user assigned, so that all ranks know it in one layout
