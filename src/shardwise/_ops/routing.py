"""Rows in the order of a sort by expert, which stay on their token's rank or travel to their expert's.

How many rows a rank then holds depends on the data, so no `Layout` says it. Such a tensor reports the layout of the
sort's keys, and its `Routed` link knows where the rows really are. `routed_ops.py` has the ops that leave them there.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import collectives, world
from shardwise._layout import sharding as sharding_
from shardwise._layout.grid import Coordinate
from shardwise._layout.layout import Layout
from shardwise._layout.sharding import REPLICATED, Sharding
from shardwise._ops.deliveries import swap_rows
from shardwise._ops.local_kernels import indices_in
from shardwise._reshard.run import my_coordinate, my_peers, route
from shardwise._tensor import tracing
from shardwise._tensor.dist_tensor import DistTensor, Link
from shardwise._tensor.links import stamp_of
from shardwise._tensor.reshard import Reshard, differentiable

_BAD_OFFSETS = "grouped_mm: offs must ascend, from 0 to at most the {} rows"


class Routing:
    """One sort of sharded keys. Each rank sorts its own, and so has its rows grouped by key.

    A compiled program cannot look at the counts. It sorts all keys, and keeps its own in that order, ties included.
    """

    def __init__(self, keys: Tensor, layout: Layout, is_stable: bool) -> None:
        self.layout, self.grid, self.axes = layout, layout.grid, layout.sharded_axes
        self.coordinate = my_coordinate(self.grid)
        self.keys, self.is_stable = keys.clone(), is_stable
        self.indices = indices_in(layout.shard(self.coordinate)[0], keys.device)
        if tracing.current is None:
            self.sorted_keys, self.order = keys.long().sort()
        else:
            self._positions, self.order = _inverse(self.global_order)[self.indices].sort()
            self.sorted_keys = keys.long()[self.order]
        self._last: tuple[Tensor, object, Trip] | None = None

    @functools.cached_property
    def global_order(self) -> Tensor:
        """One device's, ties included. It gathers the keys, which the usual expert layer never needs in training."""
        return route(self.layout, self.layout.replicated())(self.keys).argsort(stable=self.is_stable)

    def positions(self) -> Tensor:
        """Where this rank's rows stand among all rows."""
        return _inverse(self.global_order)[self.indices[self.order]]

    def ends_at_home(self, offsets: Tensor) -> Tensor:
        """In a compiled program: where the groups that end at `offsets` end among this rank's rows."""
        ends, length = offsets.long().cummax(0).values, self.layout.shape[0]
        _internals.assert_later((ends[0] >= 0) & (ends[-1] <= length), _BAD_OFFSETS.format(length))
        return torch.searchsorted(self._positions, ends).to(offsets.dtype)

    def trip(self, offsets: Tensor, experts: Sharding) -> Trip:
        """The way to experts whose groups of rows end at `offsets`. The products of one layer share it."""
        stamp = (stamp_of(offsets), experts)
        if self._last is None or self._last[0] is not offsets or self._last[1] != stamp:
            self._last = offsets, stamp, Trip(self, offsets, experts)
        return self._last[2]

    def cuts(self, offsets: Tensor, peers: Sequence[Coordinate]) -> tuple[list[list[int]], Tensor | None]:
        """For each peer, where its rows of each expert begin, then those of none, and then where they end.

        Also the order that groups this rank's rows by expert, unless they are so already.
        """
        count = len(offsets)
        lengths = [self.layout.local_shape(peer)[0] for peer in peers]
        everyone, ranks = self.grid.peers(self.coordinate, sorted(self.axes)), my_peers(self.grid, sorted(self.axes))

        def shared(ends: Tensor) -> list[list[int]] | None:
            table = collectives.all_gather(ends, ranks).view(len(ranks), count)
            if world.is_simulated() or not collectives.has_values(table):
                return [[length * (expert + 1) // count for expert in range(count)] for length in lengths]
            rows = [table[everyone.index(peer)] for peer in peers]
            *found, misses = torch.stack([*rows, table.sum(0) - offsets.cummax(0).values]).tolist()
            return None if any(misses) else found

        order, experts = None, torch.arange(count, device=self.keys.device)
        ends = shared(torch.searchsorted(self.sorted_keys, experts, right=True))
        if ends is None:  # the keys are not the experts' numbers, and only their positions tell
            positions, order = self.positions().sort()
            ends = shared(torch.searchsorted(positions, offsets.long()))
        if ends is None:
            raise RuntimeError(_BAD_OFFSETS.format(self.layout.shape[0]))
        return [[0, *row, length] for row, length in zip(ends, lengths, strict=True)], order


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=order.device))


class Trip:
    """An all-to-all of rows to their experts' ranks, where they lie by expert, and the way back. Both differentiate.

    Along a mesh dim that shards the experts but not the rows, each rank just keeps its share, and the way back sums.
    """

    def __init__(self, routing: Routing, offsets: Tensor, experts: Sharding) -> None:
        grid, me, count = routing.grid, routing.coordinate, len(offsets)
        axes = frozenset(sharding_.axes_of(experts))
        self.spread = axes - routing.axes
        self._ranks, self._summing = my_peers(grid, sorted(axes & routing.axes)), my_peers(grid, sorted(self.spread))
        peers = grid.peers(me, sorted(axes & routing.axes))
        cuts, self._grouping = routing.cuts(offsets, peers)
        self.moves = bool(axes) or self._grouping is not None

        def groups_of(peer: Coordinate) -> range:
            """The rows of no expert go with the last one's."""
            first, stop = experts[0].shard(peer) if experts else (0, count)
            return range(first, stop + (first < stop == count))

        own, mine = cuts[peers.index(me)], groups_of(me)
        self._length = own[-1]
        self._leaving = [(own[groups.start], own[groups.stop]) for groups in map(groups_of, peers)]
        self._sent = [stop - start for start, stop in self._leaving]
        self._is_in_order = [0, *itertools.accumulate(self._sent)] == [*(run[0] for run in self._leaving), own[-1]]
        self._received = [row[mine.stop] - row[mine.start] for row in cuts]

        # What arrives lies by sender. Each run of it, one sender's rows for one expert, is shifted to its place.
        starts = [0, *itertools.accumulate(self._received)]
        shifts, lengths, ends, total = [], [], [], 0
        for group in mine:
            for start, row in zip(starts, cuts):
                shifts.append(start + row[group] - row[mine.start] - total)
                lengths.append(row[group + 1] - row[group])
                total += lengths[-1]
            ends += [total] if group < count else []
        like = routing.order
        self.offsets = like.new_tensor(ends, dtype=offsets.dtype)
        self._by_expert = None
        if any(shift and length for shift, length in zip(shifts, lengths, strict=True)):
            each = like.new_tensor(shifts).repeat_interleave(like.new_tensor(lengths), output_size=total)
            self._by_expert = each + torch.arange(total, device=like.device)

    def there(self, rows: Tensor) -> Tensor:
        return differentiable(rows, self._there, self._back, self._there)

    def back(self, rows: Tensor) -> Tensor:
        return differentiable(rows, self._back, self._there, self._back)

    def _there(self, rows: Tensor) -> Tensor:
        rows = rows if self._grouping is None else rows.index_select(0, self._grouping)
        leaving = rows if self._is_in_order else torch.cat([rows[start:stop] for start, stop in self._leaving])
        arrived = swap_rows(leaving, self._sent, self._received, self._ranks)
        return arrived if self._by_expert is None else arrived.index_select(0, self._by_expert)

    def _back(self, rows: Tensor) -> Tensor:
        if self._by_expert is not None:
            rows = rows.new_empty(rows.shape).index_copy_(0, self._by_expert, rows)
        home = arrived = swap_rows(rows, self._received, self._sent, self._ranks)
        if not self._is_in_order:
            home = rows.new_zeros(self._length, *rows.shape[1:])
            for (start, stop), piece in zip(self._leaving, arrived.split(self._sent), strict=True):
                home[start:stop] = piece
        collectives.all_reduce(home, self._summing)
        return home if self._grouping is None else torch.empty_like(home).index_copy_(0, self._grouping, home)


class Routed(Link):
    """The link of a tensor whose rows are those of a `Routing`: at home, or at the end of a `Trip`.

    `update` brings them into the layout that the tensor reports, for good. That gathers, and serves any other use.
    """

    planner: Callable[..., Any]  # set by `routed_ops`

    def __init__(self, rows: Tensor, layout: Layout, routing: Routing, trip: Trip | None = None) -> None:
        self.rows, self.layout, self.routing, self.trip = rows, layout, routing, trip
        self.view_of: tuple[Routed, Callable[[Tensor], Tensor]] | None = None
        self._owned: tuple[Sharding, object] | None = None
        self._moved: tuple[object, Tensor] | None = None
        self._in_layout: Tensor | None = None
        self._is_used = False

    @property
    def is_spent(self) -> bool:
        """Once an alias has been brought into its layout, writes go to that copy."""
        return self._in_layout is not None if self.view_of is None else self.view_of[0].is_spent

    @property
    def owned(self) -> Sharding:
        """For indices: a sharding in which each rank is known to hold what its own indices point to."""
        return self._owned[0] if self._owned and self._owned[1] == stamp_of(self.rows) else REPLICATED

    @owned.setter
    def owned(self, sharding: Sharding) -> None:
        self._owned = sharding, stamp_of(self.rows)

    def at(self, trip: Trip | None) -> Tensor:
        """The rows at the end of `trip`, or at home. Two uses share one move."""
        self._is_used = True
        if trip is self.trip:
            return self.rows
        key = (trip, stamp_of(self.rows), torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        if self._moved is None or self._moved[0] != key:
            home = self.rows if self.trip is None else self.trip.back(self.rows)
            self._moved = key, home if trip is None else trip.there(home)
        return self._moved[1]

    def update(self, tensor: DistTensor) -> None:
        # The first use may be a log's, under `no_grad`, and later ones still need the history.
        with torch.inference_mode(self.rows.is_inference()), torch.enable_grad():
            is_late, shard = self._is_used and self._in_layout is None, self._shard()
            if is_late and shard.requires_grad:
                _refuse_watching(shard, self.rows)
            tensor._local, tensor._link = shard if tensor._local is self.rows else shard.detach(), None

    def _shard(self) -> Tensor:
        if self._in_layout is None and self.view_of is not None:
            base, view = self.view_of
            with torch.set_grad_enabled(self.rows.grad_fn is not None):
                self._in_layout = view(base._shard())
        if self._in_layout is None:
            routing, layout = self.routing, self.layout
            full = Layout(layout.grid, layout.shape, (REPLICATED, *layout.shardings[1:]))
            unsorted = self.at(None).index_select(0, _inverse(routing.order))
            gathered = Reshard(layout, full, full.with_partial(routing.axes), None, True)(unsorted)
            self._in_layout, self._moved = gathered.index_select(0, routing.global_order[routing.indices]), None
        return self._in_layout


def _refuse_watching(shard: Tensor, rows: Tensor) -> None:
    """The gradient of the uses of `rows` so far does not pass through `shard`, so a hook on that would miss it."""
    hooks, alive = shard.register_hook(lambda _: None).hooks_dict_ref(), weakref.ref(shard)

    def check(_: Tensor) -> None:
        if len(hooks) > 1 or getattr(alive(), "retains_grad", False):
            raise RuntimeError(
                "the gradient of rows that are sorted by expert was asked for after they had been used; "
                "call register_hook or retain_grad before their first use"
            )

    rows.register_hook(check)


def summed(rows: Tensor, routing: Routing, axes: Collection[int], in_backward: bool = False) -> Tensor:
    """All-reduce rows, or else their gradient, along mesh dims whose ranks hold the same rows."""
    if not axes:
        return rows
    ranks = my_peers(routing.grid, sorted(axes))

    def total(term: Tensor) -> Tensor:
        term = term.clone(memory_format=torch.contiguous_format)
        collectives.all_reduce(term, ranks)
        return term

    there, back = (Tensor.detach, total) if in_backward else (total, Tensor.detach)
    return differentiable(rows, there, back, there)
