"""Sums and gathers of many shards in one collective, in the background. Nothing here is differentiable."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from shardwise._comm import background, observer, world
from shardwise._layout.layout import Layout
from shardwise._layout.sharding import keep_axes
from shardwise._layout.strides import Order
from shardwise._reshard.division import Division, division
from shardwise._reshard.plan import plan_reshard
from shardwise._reshard.run import my_peers, route
from shardwise._utils import scopes

_T = TypeVar("_T")


class Summation:
    """The way from a gradient as it arrives to `goal`: a local step, then a reduce-scatter, an all-reduce or both."""

    def __init__(self, arriving: Layout, terms: Layout, goal: Layout, order: Order | None) -> None:
        self.terms, self.goal, self.order = terms, goal, order
        self.as_term = route(arriving, terms)
        self.division = division(terms, goal)
        self.scattered = goal.with_partial(set(terms.partial) - goal.sharded_axes)
        self.replicas = my_peers(goal.grid, self.scattered.partial)
        self.is_outside = goal.grid.coordinate(world.rank()) is None
        self.scatters = len(self.division.ranks) > 1
        self.participants = self.division.group, self.scattered.partial


@world.cached
def summation(arriving: Layout, goal: Layout, order: Order | None) -> Summation | None:
    """None if the way takes no sum, or more than one. A sharding that `goal` lacks becomes a sum, by zero padding."""
    partial = {*arriving.partial, *(arriving.sharded_axes - goal.sharded_axes)}
    shardings = [keep_axes(sharding, goal.sharded_axes - partial) for sharding in goal.shardings]
    # An axis that subdivides a summed one is scattered along with it.
    scattered = goal.sharded_axes - Layout(goal.grid, goal.shape, shardings).sharded_axes
    terms = Layout(goal.grid, goal.shape, shardings, partial | scattered)
    if not partial or plan_reshard(arriving, terms).communicates:
        return None
    return Summation(arriving, terms, goal, order)


def _offsets(divisions: Iterable[Division]) -> list[int]:
    """Where each one's piece begins in a rank's row, and the length of the row."""
    return list(itertools.accumulate([each.longest for each in divisions], initial=0))


@scopes.inside("packing")
def start_sums(
    items: Sequence[tuple[Summation, list[Tensor]]],
    allocate: Callable[[int], Tensor],
    causes: Sequence[object] = (),
) -> Callable[[], Callable[[], list[Tensor]]]:
    """Sum each item's terms over the ranks, into a flat buffer from `allocate`. All have the same participants.

    It empties each list of terms once they are packed, so that they are freed before any sum arrives.
    The first call of the result waits for the reduce-scatter and starts the all-reduce, and the second gives the sums.
    """
    ways = [way for way, _ in items]
    first, offsets = ways[0], _offsets([way.division for way in ways])

    def fill(blocks: background.Blocks) -> None:
        for (way, terms), offset in zip(items, offsets):
            for (index, term), (position, rows) in itertools.product(enumerate(terms), blocks):
                for part, slot in way.division.pairs(term, rows, position, offset, way.order):
                    slot.add_(part) if index else slot.copy_(part)
            terms.clear()

    mine = allocate(offsets[-1])

    def started(start: Callable[[], _T], layouts: Callable[[Summation], tuple[Layout, Layout]], rows: int) -> _T:
        if not observer.active:
            return start()
        loads = [observer.PayloadItem(*layouts(way), cause) for way, cause in itertools.zip_longest(ways, causes)]
        return observer.with_payload(observer.Payload(loads, rows * mine.nbytes, is_gradient=True), start)

    scatter = functools.partial(background.start_scattered_sum, fill, mine, first.division.ranks)
    scattered = started(scatter, lambda way: (way.terms, way.scattered), len(first.division.ranks))

    @scopes.inside("packing")
    def start_all_reduce() -> Callable[[], list[Tensor]]:
        reduce = functools.partial(background.start_sum, scattered(), first.replicas)
        summed = started(reduce, lambda way: (way.scattered, way.goal), 1)

        def sums() -> list[Tensor]:
            row = summed()
            # `.data` gives each sum a version counter of its own.
            return [way.division.slot(row, offset, way.order).data for way, offset in zip(ways, offsets)]

        return sums

    return start_all_reduce


class Share(NamedTuple):
    """This rank's piece of a shard that is to be gathered."""

    division: Division
    values: Tensor
    order: Order | None


@scopes.inside("packing")
def start_gathers(
    shares: Sequence[Share], dtype: torch.dtype, device: torch.device
) -> Callable[[Sequence[Tensor]], None]:
    """All shares have the same ranks. The result waits, and writes all pieces into the shards that it is given."""
    ranks, offsets = shares[0].division.ranks, _offsets([share.division for share in shares])
    # Offloaded shares are packed on the host, which may then change them while the copy is still under way.
    source = shares[0].values.device
    mine = torch.empty(offsets[-1], dtype=dtype, device=source, pin_memory=source.type == "cpu" != device.type)
    for share, offset in zip(shares, offsets):
        share.division.slot(mine, offset, share.order).copy_(share.values)
    mine = mine.to(device, non_blocking=True)
    start = functools.partial(background.start_gather, mine, ranks)
    if observer.active:
        loads = [
            observer.PayloadItem(share.division.fine, share.division.coarse, shard=share.values) for share in shares
        ]
        start = functools.partial(observer.with_payload, observer.Payload(loads, len(ranks) * mine.nbytes), start)
    gathered = start()

    @scopes.inside("packing")
    def write(shards: Sequence[Tensor]) -> None:
        position = 0
        for rows in gathered():
            for share, shard, offset in zip(shares, shards, offsets) if len(rows) else ():
                for part, slot in share.division.pairs(shard, rows, position, offset, share.order):
                    part.copy_(slot)
            position += rows.shape[0]

    return write
