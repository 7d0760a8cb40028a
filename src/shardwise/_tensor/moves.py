"""Differentiable moves of local blocks: the only autograd nodes that communicate."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import observer
from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._layout.strides import Order
from shardwise._reshard.run import Route, route
from shardwise._reshard.transfer import next_serial, transfer
from shardwise._tensor import staging

Carry = Callable[[Tensor], Tensor]


class Reshard(torch.autograd.Function):
    """Carries a block one way, and its gradient another way. `ahead` carries the gradient's own gradient.

    It saves no tensors: checkpointing counts those, and a remembered move does not run again.
    """

    @staticmethod
    def forward(ctx: Any, block: Tensor, carry: Carry, back: Carry, ahead: Carry, zeros_for_none: bool) -> Tensor:
        ctx.carriers = back, ahead, back, zeros_for_none
        ctx.set_materialize_grads(zeros_for_none)
        return carry(block.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is not None:
            if gradient.layout is not torch.strided:
                raise RuntimeError("a sparse gradient cannot move between ranks; build the layer with sparse=False")
            gradient = carried(gradient, *ctx.carriers)
        return gradient, None, None, None, None


_reshard = _internals.native_apply(Reshard)


def carried(block: Tensor, carry: Carry, back: Carry, ahead: Carry, zeros_for_none: bool = True) -> Tensor:
    if block.requires_grad and torch.is_grad_enabled():
        moved: Tensor = _reshard(block, carry, back, ahead, zeros_for_none)
        if observer.active:
            observer.note_cause(moved)
        return moved
    return carry(block.detach())


def _sharing_version(carry: Carry) -> Carry:
    """The copy takes over its source's version counter, so PyTorch's own check fires if the source changes."""

    def run(alias: Tensor) -> Tensor:
        moved = carry(alias)
        if moved is alias or moved.is_inference() or alias.is_inference():
            return moved
        alias.data = moved
        return alias

    return run


def _as_it_is(alias: Tensor) -> Tensor:
    return alias


class Move:
    """From a tensor's layout to the one that an op needs, and back for the gradient, which arrives as `arriving`."""

    def __init__(self, source: Layout, target: Layout, arriving: Layout, order: Order | None, has_empty: bool) -> None:
        self.source, self.target, self.arriving, self.order = source, target, arriving, order
        self.forward = route(source, target)
        # A kernel may return no gradient for an empty block, and that rank must still take part.
        self.zeros_for_none = has_empty

    # The rest is made when it is first needed: a call with a new shape should not wait for what it does not use.

    @functools.cached_property
    def backward(self) -> Route:
        return route(self.arriving, self.source.reduced())

    @functools.cached_property
    def back(self) -> Carry:
        # A slice of a gradient would keep all of it alive, and could end up shared by two leaves.
        return functools.partial(self.backward, order=self.order, fresh=not self.backward.is_empty)

    @functools.cached_property
    def ahead(self) -> Carry:
        return functools.partial(route(self.source.reduced(), self.target), order=self.order)

    @functools.cached_property
    def lend(self) -> Carry:
        if self.forward.is_empty:
            return _as_it_is
        return _sharing_version(functools.partial(self.forward, order=self.order))

    @functools.cached_property
    def copy(self) -> Carry:
        return _sharing_version(functools.partial(self.forward, order=self.order, fresh=True))

    @property
    def is_idle(self) -> bool:
        return self.forward.is_empty and not self.arriving.partial and self.backward.is_empty

    def __call__(self, block: Tensor, fresh: bool = False) -> Tensor:
        """The moved block, which counts as the source for in-place checks. Without `fresh` it may be a view of it."""
        return carried(block, self.copy if fresh else self.lend, self.back, self.ahead, self.zeros_for_none)


@functools.lru_cache(maxsize=4096)
def plain_move(source: Layout, target: Layout, order: Order | None) -> Move:
    """The move after which the gradient arrives complete."""
    return Move(source, target, target.reduced(), order, min(source.thinnest, target.thinnest) == 0)


def copy_to(block: Tensor, source: Layout, target: Layout, order: Order | None = None) -> Tensor:
    """An independent, differentiable copy in another layout. Between meshes nothing may be pending on either side."""
    if source.grid is not target.grid:
        if staging.current is not None:
            staging.current.allow_transfer(block)
        numbered = functools.partial(transfer, serial=next_serial(block, source, target))
        there = functools.partial(numbered, source=source, target=target, order=order)
        return carried(block, there, functools.partial(numbered, source=target, target=source), there)
    move = plain_move(source, target.reduced(), order)
    copy = functools.partial(route(source, target), order=order, fresh=True)
    return carried(block, copy, move.back, move.ahead, move.zeros_for_none)


def sum_second_gradients(result: Tensor, grid: Grid, axes: Sequence[int]) -> None:
    """For a kernel's result that is one term of a sum. Its gradient needs no move, so it gets no node.

    But that replicated gradient meets divided work in backward, so under `create_graph` its own
    gradient comes out as a pending sum.
    """
    root = _internals.root_of(result)
    if root.grad_fn is None:
        return
    position = root.output_nr

    def mark(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
        gradient = gradients[position]
        if gradient is None or not (gradient.requires_grad and torch.is_grad_enabled()):
            return None
        whole = Layout(grid, gradient.shape)
        marked = Move(whole, whole, whole.with_partial(axes), None, True)(gradient)
        return (*gradients[:position], marked, *gradients[position + 1 :])

    root.grad_fn.register_prehook(mark)
