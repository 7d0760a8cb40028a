"""The link between a parameter that ZeRO 3 has gathered in place, perhaps in another dtype, and its shard."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._autograd import buckets, unsharded
from shardwise._layout.layout import Layout
from shardwise._layout.strides import Order
from shardwise._tensor import tracing
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._tensor.links import Mirror, stamp_of
from shardwise._tensor.reshard import Reshard, differentiable, plain_reshard
from shardwise._tensor.spec import Spec

_BYPASSED = (
    "this is the gathered copy of a fully sharded parameter, and gradients go past it; "
    "differentiate with respect to the parameter itself"
)


class Origin(NamedTuple):
    """What gathered values can be made from again."""

    group: Any
    parameter: DistTensor
    shard: Tensor
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...]


def origin_of(tensor: Tensor) -> Origin | None:
    """Of a dense tensor: gathered values, a cast of them that autograd has recorded (as under autocast), or a view."""
    if tensor.is_conj() or tensor.is_neg():
        return None
    origin: Origin | None = getattr(tensor.untyped_storage(), "shardwise_origin", None)
    if origin is not None:
        return origin if tensor.dtype is origin.dtype else None
    if not tensor.requires_grad:
        return None
    root = _internals.root_of(tensor)
    origin = getattr(_internals.node_before_cast(root), "shardwise_origin", None)
    if origin is None or _internals.version_of(root) or root.dtype is not tensor.dtype:
        return None
    return origin if (root.stride(), root.device) == (origin.strides, origin.device) else None


@functools.lru_cache(maxsize=4096)  # `reshard` belongs to one world, and so does the result
def _from_the_shard(source: Layout, reshard: Reshard, order: Order) -> Reshard:
    return Reshard(source, reshard.target, reshard.arriving, order, reshard.zeros_for_none)


class Gathered(Mirror, tracing.GatheredLink):
    """Writes go back to the parameter's shard, and the gradient of a use goes straight there."""

    may_be_recomputed = False  # by checkpointing, which may have captured the parameter
    shares_a_node = False  # see `connect_together`
    _is_bypassed = False

    def __init__(self, parameter: DistTensor, values: Tensor, seen_as: Spec, stamp: tuple[int, int]) -> None:
        """`values` were gathered when the shard had this stamp, which it still has."""
        shard, spec = parameter._local, parameter._spec
        self.shard, self.order, self.spec = shard, spec.order, seen_as
        self.base, self.base_layout, self.base_link = shard.view_as(shard), spec.layout, parameter._link
        self.copy, self.layout, self.tracks_gradients = values.detach(), seen_as.layout, torch.is_grad_enabled()
        self.stamp, self.histories = stamp, (None if shard.is_leaf else _internals.root_of(shard).grad_fn, None)
        self._origin: Origin = vars(values.untyped_storage())["shardwise_origin"]
        self._saving = _internals.saved_tensor_hooks()

    def connect(self, tensor: DistTensor) -> None:
        is_due = self.shares_a_node or self.copy.requires_grad != self.shard.requires_grad
        if is_due and tensor._local is self.copy and (self.tracks_gradients or torch.is_grad_enabled()):
            with torch.inference_mode(False), torch.enable_grad():
                tensor._local = self.copy = self._connected(self.copy.detach())
            self.histories, self.shares_a_node = (self.histories[0], self.copy.grad_fn), False

    def _connected(self, values: Tensor) -> Tensor:
        """The gradient that reaches the copy itself is complete, and needs no bucket."""
        shard, reshard = self.shard, plain_reshard(self.base_layout, self.layout, self.order)
        if not shard.requires_grad:
            return values
        if shard.device == values.device:
            copy = differentiable(shard, lambda _: values.detach(), reshard.back, reshard.ahead, reshard.zeros_for_none)
        else:
            (copy,) = buckets.used([(values, shard, reshard, self.order)], is_parameter=True, may_wait=shard.is_leaf)
        node: Any = copy.grad_fn
        node.shardwise_origin, node.refusal_as_input = self._origin, self._is_bypassed and _BYPASSED
        return copy

    def history(self, shard: Tensor) -> Tensor:
        return self.shard if shard is self.copy else super().history(shard)

    def update(self, tensor: DistTensor | None = None) -> None:
        if self.base_link is not None or self.stamp != stamp_of(self.base):
            super().update()
        self.may_be_recomputed |= not torch.is_grad_enabled() or _internals.saved_tensor_hooks() != self._saving
        if tensor is not None and (self.shares_a_node or self.copy.requires_grad != self.shard.requires_grad):
            self.connect(tensor)

    def write_back(self) -> None:
        before = self.base.data if self.copy.dtype is self.base.dtype else self.base.data.clone()
        super().write_back()
        unsharded.keep_precision(self.base, before, self.copy.dtype)

    def reshard_directly(self, shard: Tensor, reshard: Reshard) -> Tensor | None:
        """`reshard(self.copy)`, whose gradient takes a reduce-scatter, and not an all-reduce and a slice."""
        if shard is not self.copy or shard.is_leaf or not (self.shard.is_leaf and self.shard.requires_grad):
            return None
        node: Any = self.copy.grad_fn
        node.refusal_as_input = _BYPASSED
        direct = _from_the_shard(self.base_layout, reshard, self.order)
        use = reshard.view_or_copy(shard.detach()), self.shard, direct, self.order
        (result,) = buckets.used([use], is_parameter=True)
        node = result.grad_fn
        node.shardwise_origin = self._origin if reshard.forward.is_empty else None
        return result

    @staticmethod
    def lift_together(lifts: Sequence[tuple[DistTensor, Reshard]]) -> dict[int, Tensor]:
        uses: dict[int, buckets.Use] = {}
        saving = _internals.saved_tensor_hooks()
        for index, (weight, reshard) in enumerate(lifts):
            link = weight._link
            if type(link) is not Gathered or not link.shares_a_node or weight._local is not link.copy:
                continue
            is_current = link.base_link is None and link.stamp == stamp_of(link.base) and link.shard.requires_grad
            if is_current and not reshard.zeros_for_none:
                link.may_be_recomputed |= saving != link._saving
                link._is_bypassed = True
                uses[index] = link.copy, link.shard, _from_the_shard(link.base_layout, reshard, link.order), link.order
        return dict(zip(uses, buckets.used(list(uses.values()), is_parameter=True))) if uses else {}


class _Together(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, links: list[Gathered], *shards: Tensor) -> tuple[Tensor, ...]:
        ctx.ways = [(link.base_layout, link.layout, link.order) for link in links]
        ctx.set_materialize_grads(False)
        return tuple([link.copy.detach() for link in links])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        def sliced(gradient: Tensor | None, way: tuple[Layout, Layout, Order]) -> Tensor | None:
            reshard = plain_reshard(*way)
            return None if gradient is None else differentiable(gradient, reshard.back, reshard.ahead, reshard.back)

        return None, *map(sliced, gradients, ctx.ways)


_together = _internals.native_apply(_Together)


def connect_together(
    links: list[tuple[DistTensor, Gathered]], tied: Collection[int]
) -> list[tuple[DistTensor, Gathered]]:
    """Give the copies one node for all, and return those that need their own. `tied` has the ids of shared ones.

    A compiled program's gradients go past that node, and an eager op replaces it for its operand.
    """
    joining: list[tuple[DistTensor, Gathered]] = []
    others: list[tuple[DistTensor, Gathered]] = []
    for parameter, link in links if torch.is_grad_enabled() else ():
        shard = link.shard
        if shard.requires_grad:
            can_join = shard.is_leaf and shard.device == link.copy.device and link.layout.thinnest > 0
            (joining if can_join and id(parameter) not in tied else others).append((parameter, link))
    copies = _together([link for _, link in joining], *[link.shard for _, link in joining]) if joining else ()
    for (parameter, link), copy in zip(joining, copies, strict=True):
        parameter._local = link.copy = copy
        link.histories, link.shares_a_node = (None, copy.grad_fn), True
    return others
