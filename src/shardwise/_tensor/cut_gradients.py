"""Leaves whose gradients are cut further than they are, as in ZeRO stage 2."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._layout.layout import Layout
from shardwise._layout.strides import Order
from shardwise._reshard.run import route
from shardwise._tensor.dist_tensor import DistTensor, block_of, wrap
from shardwise._tensor.links import count_write
from shardwise._tensor.spec import Spec
from shardwise._tensor.stand_ins import StandIn, store


class CutGradient(StandIn):
    """For a DistTensor's block, as torch refuses a smaller `.grad`. A plain leaf holds the DistTensor itself."""

    gradient: DistTensor
    cutter: Cutter

    def absorb(self, gradient: Tensor) -> None:
        _add_to(self.gradient, route(self.cutter.leaf_layout, self.cutter.layout)(gradient))

    @classmethod
    def run_other(cls, func: Any, args: Any) -> Any:
        raise RuntimeError(
            f"{func} reached a gradient that ZeRO stage 2 has cut; read it as parameter.grad, "
            "and set it to None before a backward() with create_graph=True"
        )

    def shown(self, shape: torch.Size) -> Tensor:
        return self.gradient


def _add_to(gradient: DistTensor, block: Tensor) -> None:
    gradient._local.add_(block)
    count_write(gradient._local)


class Cutter:
    """A hook on a leaf's block that keeps its gradient in `layout`. Buckets find it, and scatter straight to there."""

    def __init__(self, leaf_layout: Layout, layout: Layout, order: Order, is_plain: bool) -> None:
        self.leaf_layout, self.layout, self.order, self.is_plain = leaf_layout, layout, order, is_plain

    def __call__(self, leaf: Tensor) -> None:
        """For a gradient that autograd has delivered uncut."""
        whole = leaf.grad
        if whole is None or isinstance(whole, DistTensor | StandIn):
            return
        if whole.layout is torch.strided and not whole.requires_grad:
            self.keep(leaf, self._wrap(route(self.leaf_layout, self.layout)(whole, self.order, fresh=True)))

    def add(self, leaf: Tensor, block: Tensor) -> None:
        """Add a complete gradient that is already cut."""
        self(leaf)
        found = leaf.grad
        if found is None:
            self.keep(leaf, self._wrap(block))
        elif isinstance(found, DistTensor | CutGradient):
            _add_to(found if isinstance(found, DistTensor) else found.gradient, block)
        else:
            store(leaf, route(self.layout, self.leaf_layout)(block, self.order).add_(found.detach()))
            self(leaf)

    def fits(self, gradient: object) -> bool:
        return isinstance(gradient, DistTensor) and gradient._spec.layout is self.layout and gradient._link is None

    def keep(self, leaf: Tensor, gradient: DistTensor) -> None:
        if self.is_plain or gradient.dtype != leaf.dtype:  # torch refuses another dtype in its own words
            store(leaf, gradient)
            return
        stand_in = CutGradient.like(leaf)
        stand_in.gradient, stand_in.cutter = gradient, self
        store(leaf, stand_in)

    def _wrap(self, block: Tensor) -> DistTensor:
        return wrap(block, Spec.dense(self.layout, block.dtype, self.order))


def cutter_of(leaf: Tensor) -> Cutter | None:
    return next((hook for hook in _internals.gradient_hooks(leaf) if isinstance(hook, Cutter)), None)


def cut_gradients_of(parameter: Tensor, leaf_layout: Layout, layout: Layout, order: Order) -> None:
    """From now on, and also for a gradient that the parameter has already."""
    leaf = block_of(parameter)
    cutter = cutter_of(leaf)
    if cutter is not None:
        cutter.leaf_layout, cutter.layout, cutter.order = leaf_layout, layout, order
    elif leaf.is_floating_point() or leaf.is_complex():
        cutter, was_trained = Cutter(leaf_layout, layout, order, leaf is parameter), leaf.requires_grad
        leaf.requires_grad_().register_post_accumulate_grad_hook(cutter)  # a frozen one may be thawed later
        leaf.requires_grad_(was_trained)
        cutter(leaf)


def keeps_cut(leaf: Tensor, gradient: Any) -> bool:
    """Assign a gradient without gathering it, as in `p.grad /= n`, if it lies as the leaf keeps its own."""
    cutter = cutter_of(leaf)
    if cutter is None or not cutter.fits(gradient):
        return False
    cutter.keep(leaf, gradient)
    return True
