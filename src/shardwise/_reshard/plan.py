"""From two layouts on one grid to the steps between them and their cost. Pure, and the same on every rank."""

from __future__ import annotations

import functools
import math
from typing import Literal, NamedTuple

from shardwise._layout.cut import ownership
from shardwise._layout.layout import Layout

Kind = Literal["slice", "mask", "all_reduce", "all_gather", "reduce_scatter", "all_to_all"]


class Step(NamedTuple):
    """One local operation, or one collective among the ranks that differ only along `axes`.

    In all kinds but `mask` and `all_reduce`, each rank gives each peer what its block in `source`
    shares with the peer's block in `target`. Pieces for one place are combined with `op`, and places
    that get none are zero.
    """

    kind: Kind
    source: Layout
    target: Layout
    axes: tuple[int, ...] = ()
    op: str | None = None

    @property
    def cost(self) -> float:
        """The elements that a rank receives, on average."""
        if self.kind in ("slice", "mask"):
            return 0.0
        others = 1 - 1 / math.prod(self.source.grid.shape[axis] for axis in self.axes)
        if self.kind == "all_reduce":
            return 2 * self.source.mean_block * others
        terms = math.prod(self.source.grid.shape[axis] for axis in self.axes if axis in self.source.partial)
        return self.target.mean_block * terms * others


class Plan(NamedTuple):
    steps: tuple[Step, ...]
    cost: float

    @property
    def communicates(self) -> bool:
        return any(step.kind not in ("slice", "mask") for step in self.steps)


@functools.lru_cache(maxsize=4096)
def plan_reshard(source: Layout, target: Layout) -> Plan:
    if source is target:
        return Plan((), 0.0)
    kept = set(source.partial) & set(target.partial) if source.op == target.op else set()
    scattered = set(source.partial) & target.cut_axes
    reduced = set(source.partial) - kept - scattered
    opened = set(target.partial) - kept
    # A cut becomes a pending sum for free, by padding with zeros.
    padded = opened & source.cut_axes if target.op == "sum" else set()

    steps: list[Step] = []

    def reduce(layout: Layout) -> Layout:
        if not reduced:
            return layout
        after = layout.with_partial(set(layout.partial) - reduced, source.op)
        steps.append(Step("all_reduce", layout, after, tuple(sorted(reduced)), source.op))
        return after

    # Reduce on whichever side of the exchange the blocks are smaller.
    reduce_first = source.mean_block <= target.mean_block or bool(padded)
    current = reduce(source) if reduce_first else source
    if current.cuts != target.cuts:
        op = "sum" if padded else source.op
        after = target.with_partial((set(current.partial) - scattered) | padded, op)
        steps.append(_exchange(current, after, scattered, padded))
        current = after
    if not reduce_first:
        current = reduce(current)
    if target.op == "sum" and opened - padded:
        steps.append(Step("mask", current, target, tuple(sorted(opened - padded))))
    return Plan(tuple(steps), sum(step.cost for step in steps))


def _exchange(source: Layout, target: Layout, scattered: set[int], padded: set[int]) -> Step:
    before, after = _owners(source), _owners(target)
    changed = {axis for axis in source.cut_axes - padded if before[axis] != after.get(axis)}
    kind: Kind
    if scattered:
        kind = "all_to_all" if changed else "reduce_scatter"
    elif changed:
        kind = "all_to_all" if changed & target.cut_axes else "all_gather"
    else:
        kind = "slice"
    return Step(kind, source, target, tuple(sorted(changed | scattered)), source.op if scattered else None)


def _owners(layout: Layout) -> dict[int, object]:
    return {axis: (dim, owner) for dim, cut in enumerate(layout.cuts) for axis, owner in ownership(cut).items()}
