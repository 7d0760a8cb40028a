"""The gradients of leaves travel in buckets, while the rest of backward runs.

    leaf -> _Collect -> _Post -> _Use -> op        one _Use for each use; autograd adds up what they return

`_Post` runs as soon as it can, and puts the local gradient in a bucket, which leaves once it is full. `_Collect` runs
after all other nodes, waits, and returns the sum. The sum thus reaches the leaf through autograd, so that hooks, ties,
accumulation and `autograd.grad` work as on one device.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._autograd import no_sync, sharded_grad
from shardwise._comm import observer
from shardwise._layout.strides import Order, dense_strides
from shardwise._reshard.batched import Summation, start_sums, summation
from shardwise._reshard.transfer import absent_shard
from shardwise._tensor import offload
from shardwise._tensor.reshard import Reshard, differentiable

BUCKET_BYTES = 25 * 2**20
# Smaller, because all that waits in such a bucket is memory that was meant to be divided.
SCATTERED_BUCKET_BYTES = 8 * 2**20
_KEPT_BYTES = 2**20
SUMMABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}

Deliver = Callable[[Tensor], None]
# Values, the shard that they are after a reshard (perhaps in another dtype), that reshard, and the shard's order.
Use = tuple[Tensor, Tensor, Reshard, Order | None]
_VALUES = operator.itemgetter(0)


class _Bucket:
    """Gradients that travel in one collective.

    The CPU has no caching allocator, and fresh pages for all gradients cost several percent of a step. So there the
    buffer stays with the memory of `keeper`, a parameter, and serves again once no gradient uses it.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device, keeper: Tensor | None) -> None:
        self.dtype, self.device, self.nbytes, self.length = dtype, device, 0.0, 0
        self.items: list[tuple[Summation, list[Tensor]]] = []
        self.receivers: list[Deliver] = []
        self.causes: list[object] = []
        self.home: Any = keeper.untyped_storage() if keeper is not None and keeper.is_cpu else None
        kept, idle = getattr(self.home, "shardwise_bucket", (None, 0))
        is_free = kept is not None and kept.dtype is dtype and _internals.holders_of_storage(kept) == idle
        self.buffer: Tensor | None = kept.data if kept is not None and is_free else None

    def add(self, way: Summation, terms: list[Tensor], deliver: Deliver) -> None:
        start, self.length = self.length, self.length + terms[0].numel()
        if self.buffer is not None and self.length <= len(self.buffer):
            # In its place at once, while it is in the cache, so that the next gradient can have its memory.
            slot = self.buffer.as_strided(terms[0].shape, dense_strides(terms[0].shape, way.order), start)
            terms = [functools.reduce(Tensor.add_, terms[1:], slot.copy_(terms[0]))]
        self.items.append((way, terms))
        self.receivers.append(deliver)
        self.causes.append(observer.current_cause() if observer.active else None)
        self.nbytes += way.terms.mean_shard * self.dtype.itemsize

    def allocate(self, length: int) -> Tensor:
        if self.buffer is not None and len(self.buffer) == length:
            for _, terms in self.items:
                terms.clear()  # they lie in their places
            return self.buffer
        buffer = torch.empty(length, dtype=self.dtype, device=self.device)
        if self.home is not None and self.nbytes >= _KEPT_BYTES:
            self.home.shardwise_bucket = buffer, _internals.holders_of_storage(buffer)
        return buffer.data


class _Traffic:
    """The buckets of one backward pass. When each leaves and is waited for depends on sizes that all ranks know."""

    def __init__(self) -> None:
        self.open: dict[object, _Bucket] = {}
        self.scattering: collections.deque[tuple[Callable[[], Any], list[Deliver]]] = collections.deque()
        self.reducing: collections.deque[tuple[Callable[[], list[Tensor]], list[Deliver]]] = collections.deque()
        self.sums: dict[_Destination, Tensor] = {}
        self.offloading_from: torch.device | None = None

    def post(
        self, way: Summation, terms: list[Tensor], dtype: torch.dtype, deliver: Deliver, keeper: Tensor | None = None
    ) -> None:
        if way.is_outside:
            deliver(absent_shard(way.goal, terms[0].new_empty(0, dtype=dtype), way.order))
            return
        key = (way.participants, dtype, terms[0].device)
        if key not in self.open:
            self.open[key] = _Bucket(dtype, terms[0].device, None if way.scatters else keeper)
        bucket = self.open[key]
        bucket.add(way, terms, deliver)
        if bucket.nbytes >= (SCATTERED_BUCKET_BYTES if way.scatters else BUCKET_BYTES):
            self._send(self.open.pop(key))

    def _send(self, bucket: _Bucket) -> None:
        scatters = bucket.items[0][0].scatters
        if scatters:
            self._end_scattering()  # which frees its buffers
        self.scattering.appendleft((start_sums(bucket.items, bucket.allocate, bucket.causes), bucket.receivers))
        if not scatters:
            self._advance()

    def _advance(self) -> None:
        start_all_reduce, receivers = self.scattering.popleft()
        self.reducing.append((start_all_reduce(), receivers))

    def _end_scattering(self) -> None:
        while self.scattering:
            self._advance()

    def finish(self) -> None:
        while self.open:
            self._send(self.open.pop(next(iter(self.open))))
        self._end_scattering()
        while self.reducing:
            wait, receivers = self.reducing.popleft()
            for deliver, total in zip(receivers, wait(), strict=True):
                deliver(total)
        if self.offloading_from is not None:
            offload.wait(self.offloading_from)
            self.offloading_from = None

    def keep(self, destination: _Destination, total: Tensor) -> None:
        if destination.source.is_offloaded:
            self.offloading_from, total = total.device, offload.to_host(total)
        self.sums[destination] = total


_passes: WeakValueDictionary[int, _Traffic] = WeakValueDictionary()


def _current_traffic() -> _Traffic:
    task = _internals.current_graph_task()
    traffic = _passes.get(task)
    if traffic is None:
        traffic = _passes[task] = _Traffic()
        # The pass owns it through this callback, so a pass that fails takes its buckets with it.
        _internals.at_end_of_backward(traffic.finish)
    return traffic


class _Source(NamedTuple):
    node: Any  # that receives its gradient
    leaf: Tensor | None  # its shard
    is_parameter: bool
    dtype: torch.dtype
    order: Order | None
    is_offloaded: bool


@functools.lru_cache(maxsize=4096)  # `reshard` belongs to one world, and so does the result
def _way_back(reshard: Reshard, order: Order | None) -> Summation | None:
    return summation(reshard.arriving, reshard.source.reduced(), order)


@dataclasses.dataclass(eq=False, slots=True)
class _Destination:
    """Where the gradients of all uses of one tensor that arrive in one layout go."""

    source: _Source
    reshard: Reshard
    way: Summation | None  # if they can travel in a bucket

    def post(self, gradient: Tensor, traffic: _Traffic) -> bool:
        """Returns whether `_Collect` has to wait."""
        (node, leaf, is_parameter, dtype, order, is_offloaded), reshard, way = self.source, self.reshard, self.way
        if gradient.layout is not torch.strided:
            raise RuntimeError("a sparse gradient cannot move between ranks; build the layer with sparse=False")
        sharder = None if leaf is None else sharded_grad.sharder_of(leaf)
        has_hooks = leaf is not None and len(_internals.gradient_hooks(leaf)) > (sharder is not None)
        # Hooks that see a sharded gradient may communicate, and the order of waiting nodes may differ between ranks.
        if way is None or torch.is_grad_enabled() or (has_hooks and (sharder is not None or way.goal.sharded_axes)):
            total = differentiable(
                gradient.to(dtype), reshard.back, reshard.ahead, reshard.back, reshard.zeros_for_none
            )
            if is_offloaded and not (has_hooks or torch.is_grad_enabled() or leaf is None):
                traffic.keep(self, total)
                return True
            traffic.sums[self] = total.cpu() if is_offloaded and not total.is_meta else total
            return False

        held: list[Tensor] = []
        deliver: Deliver = functools.partial(traffic.keep, self)
        is_special = sharder is not None or (is_parameter and no_sync.in_play() and not is_offloaded)
        if leaf is not None and is_special and not has_hooks and _internals.will_accumulate(node):
            if sharder is not None and (finer := summation(reshard.arriving, sharder.layout, order)) is not None:
                way, deliver = finer, lambda total: sharder.add(leaf, total)
            elif sharder is None and not way.scatters:
                if no_sync.is_quiet():
                    no_sync.hold(leaf, way, way.as_term(gradient))
                    return False
                held = no_sync.take(leaf, way)
        if is_parameter:
            no_sync.note_traffic()
        traffic.post(way, [way.as_term(gradient), *held], dtype, deliver, leaf if is_parameter else None)
        return True


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, destinations: list[_Destination], device: torch.device, *shards: Tensor) -> Tensor:
        ctx.destinations = destinations
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=device)

    @staticmethod
    def backward(ctx: Any, must_wait: Tensor | None) -> tuple[Tensor | None, ...]:
        traffic = _current_traffic()
        if must_wait is not None:
            traffic.finish()
        return None, None, *map(traffic.sums.pop, ctx.destinations, itertools.repeat(None))


class _Post(torch.autograd.Function):
    """Puts gradients in their buckets. Its outputs have the shapes of the resharded shards, and no memory."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, destinations: list[_Destination], uses: Sequence[Use]) -> tuple[Tensor, ...]:
        ctx.destinations, ctx.token = destinations, token.detach()
        ctx.set_materialize_grads(False)
        inlets = []
        for values, _, _, _ in uses:
            inlets.append(torch.empty_strided(values.shape, [0] * values.ndim, dtype=values.dtype, device=token.device))
        return tuple(inlets)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        traffic, waits = _current_traffic(), set()
        for destination, gradient in zip(reversed(ctx.destinations), reversed(gradients)):
            if gradient is not None:
                waits.add(destination.post(gradient, traffic))
        _internals.schedule(ctx.next_functions[0][0], first=waits != {True})
        return ctx.token if True in waits else None, None, None


class _Inlets(list[Tensor]):
    """The outputs of a `_Post`, in a form that can be held weakly."""


class _Use(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, held: _Inlets, uses: Sequence[Use], *inlets: Tensor) -> tuple[Tensor, ...]:
        ctx.inlets = held
        ctx.set_materialize_grads(uses[0][2].zeros_for_none)
        return tuple(map(Tensor.detach, map(_VALUES, uses)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *gradients


_collect, _post, _use = map(_internals.lean_apply, (_Collect, _Post, _Use))
# Only graphs hold inlets. Whether a dead graph has been collected changes nothing: all living uses share theirs.
_inlets: WeakValueDictionary[object, _Inlets] = WeakValueDictionary()


def used(uses: Sequence[Use], is_parameter: bool, may_wait: bool = True) -> tuple[Tensor, ...]:
    """The values of each use, with a history that leads to its shard.

    With `may_wait`, the history of a shard runs last in backward, so it must not communicate. Several uses share their
    nodes, which suits those whose gradients come at once. They must agree in their device and in `zeros_for_none`,
    and their gradients travel apart from those of other lists of uses.
    """
    key: list[object] = []
    nodes, shards = [], []
    for values, shard, reshard, order in uses:
        edge = torch.autograd.graph.get_gradient_edge(shard)
        key += id(edge.node), edge.output_nr, reshard.source, reshard.target, reshard.arriving, order, values.dtype
        nodes.append(edge.node)
        shards.append(shard)
    inlets = _inlets.get(name := tuple(key))
    if inlets is None:
        destinations = []
        for node, (values, shard, reshard, order) in zip(nodes, uses):
            is_offloaded = not values.is_cpu and offload.is_on_host(shard) and not offload.is_on_host(values)
            source = _Source(node, shard if shard.is_leaf else None, is_parameter, shard.dtype, order, is_offloaded)
            way = _way_back(reshard, order) if may_wait and shard.dtype in SUMMABLE else None
            destinations.append(_Destination(source, reshard, way))
        inlets = _inlets[name] = _Inlets(_post(_collect(destinations, values.device, *shards), destinations, uses))
        _internals.schedule(inlets[0].grad_fn, first=True)
    if observer.active:
        observer.note_cause(inlets[0])
    results: tuple[Tensor, ...] = _use(inlets, uses, *inlets)
    return results


def send_held_gradients() -> None:
    """Complete all gradients that `no_sync` has held back. It communicates."""
    traffic = _Traffic()
    with torch.no_grad():
        for way, term, deliver in no_sync.take_all():
            traffic.post(way, [term], term.dtype, deliver)
        traffic.finish()
