"""Differentiable reshards of local shards, as autograd nodes that communicate."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import observer, world
from shardwise._layout.layout import Layout
from shardwise._layout.strides import Order
from shardwise._reshard.run import Route, route
from shardwise._tensor import tracing

ReshardFn = Callable[[Tensor], Tensor]


class _ReshardNode(torch.autograd.Function):
    """Differentiable reshard, with one route for forward and one for backward. `ahead` serves double backward.

    It saves no tensors: checkpointing counts those, and a cached reshard does not run again.
    """

    @staticmethod
    def forward(
        ctx: Any, shard: Tensor, forward_fn: ReshardFn, back: ReshardFn, ahead: ReshardFn, zeros_for_none: bool
    ) -> Tensor:
        ctx.reshard_fns = back, ahead, back, zeros_for_none
        ctx.set_materialize_grads(zeros_for_none)
        return forward_fn(shard.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is not None:
            if gradient.layout is not torch.strided:
                raise RuntimeError("a sparse gradient cannot be sent between ranks; build the layer with sparse=False")
            gradient = differentiable(gradient, *ctx.reshard_fns)
        return gradient, None, None, None, None


_reshard = _internals.lean_apply(_ReshardNode)


def differentiable(
    shard: Tensor, forward_fn: ReshardFn, back: ReshardFn, ahead: ReshardFn, zeros_for_none: bool = True
) -> Tensor:
    if shard.requires_grad and torch.is_grad_enabled():
        resharded: Tensor = _reshard(shard, forward_fn, back, ahead, zeros_for_none)
        if observer.active:
            observer.note_cause(resharded)
        return resharded
    return forward_fn(shard.detach())


def _sharing_version(forward_fn: ReshardFn) -> ReshardFn:
    """The copy takes over its source's version counter, so PyTorch's own check fires if the source changes."""

    def run(alias: Tensor) -> Tensor:
        resharded = forward_fn(alias)
        if resharded is alias or tracing.current is not None or resharded.is_inference() or alias.is_inference():
            return resharded
        alias.data = resharded
        return alias

    return run


def _as_it_is(alias: Tensor) -> Tensor:
    return alias


class Reshard:
    """A differentiable reshard from `source` to `target`, whose gradient arrives in the layout `arriving`."""

    def __init__(self, source: Layout, target: Layout, arriving: Layout, order: Order | None, has_empty: bool) -> None:
        self.source, self.target, self.arriving, self.order = source, target, arriving, order
        self.forward = route(source, target)
        # A kernel may return no gradient for an empty shard, and that rank must still take part.
        self.zeros_for_none = has_empty

    # The rest is made when it is first needed: a call with a new shape should not wait for what it does not use.

    @functools.cached_property
    def backward(self) -> Route:
        return route(self.arriving, self.source.reduced())

    @functools.cached_property
    def back(self) -> ReshardFn:
        # A slice of a gradient would keep all of it alive, and could end up shared by two leaves.
        return functools.partial(self.backward, order=self.order, fresh=not self.backward.is_empty)

    @functools.cached_property
    def ahead(self) -> ReshardFn:
        return functools.partial(route(self.source.reduced(), self.target), order=self.order)

    @functools.cached_property
    def view_or_copy(self) -> ReshardFn:
        if self.forward.is_empty:
            return _as_it_is
        return _sharing_version(functools.partial(self.forward, order=self.order))

    @functools.cached_property
    def copy(self) -> ReshardFn:
        return _sharing_version(functools.partial(self.forward, order=self.order, fresh=True))

    @property
    def is_idle(self) -> bool:
        return self.forward.is_empty and not self.arriving.partial and self.backward.is_empty

    def __call__(self, shard: Tensor, fresh: bool = False) -> Tensor:
        """The new shard, which counts as the source for in-place checks. Without `fresh` it may be a view of it."""
        return differentiable(
            shard, self.copy if fresh else self.view_or_copy, self.back, self.ahead, self.zeros_for_none
        )


@world.cached
def plain_reshard(source: Layout, target: Layout, order: Order | None) -> Reshard:
    """The reshard after which the gradient arrives complete."""
    return Reshard(source, target, target.reduced(), order, min(source.thinnest, target.thinnest) == 0)
