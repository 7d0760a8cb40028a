"""Which rank holds which block of a tensor of a given shape."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from weakref import WeakValueDictionary

from shardwise._layout import cut as cuts_
from shardwise._layout.cut import WHOLE, Cut, Run
from shardwise._layout.grid import Coordinate, Grid
from shardwise._layout.placements import Partial, Placement, Replicate, Shard

_interned: WeakValueDictionary[object, Layout] = WeakValueDictionary()


class Layout:
    """A cut for each tensor dim, and the axes along which a reduction is pending. Interned and immutable.

    `idle` holds placements that were asked for but divide nothing (a mesh dim of size 1, a tensor
    dim of size 0). They are only reported back, so such a mesh dim costs nothing.
    """

    grid: Grid
    shape: tuple[int, ...]
    cuts: tuple[Cut, ...]
    partial: tuple[int, ...]
    op: str
    idle: tuple[tuple[int, Placement], ...]
    cut_axes: frozenset[int]

    def __new__(
        cls,
        grid: Grid,
        shape: Sequence[int],
        cuts: Sequence[Cut] | None = None,
        partial: Iterable[int] = (),
        op: str = "sum",
        idle: tuple[tuple[int, Placement], ...] = (),
    ) -> Layout:
        pending = tuple(sorted(partial))
        all_cuts = (WHOLE,) * len(shape) if cuts is None else tuple(cuts)
        key = (grid, tuple(shape), all_cuts, pending, op if pending else "sum", idle)
        layout = _interned.get(key)
        if layout is None:
            layout = _interned[key] = super().__new__(cls)
            layout.grid, layout.shape, layout.cuts, layout.partial, layout.op, layout.idle = key
            layout.cut_axes = frozenset([axis for cut in all_cuts for factor in cut for axis in factor.axes])
        return layout

    def __reduce__(self) -> tuple[type[Layout], tuple[object, ...]]:
        return Layout, (self.grid, self.shape, self.cuts, self.partial, self.op, self.idle)

    @property
    def is_replicated(self) -> bool:
        return not self.cut_axes and not self.partial

    def replicated(self) -> Layout:
        return Layout(self.grid, self.shape)

    def with_partial(self, axes: Iterable[int], op: str = "sum") -> Layout:
        return Layout(self.grid, self.shape, self.cuts, axes, op)

    def reduced(self) -> Layout:
        """The layout once nothing is pending. It is also the layout of the tensor's gradient."""
        if not self.partial and not self.idle:
            return self
        idle = tuple((axis, placement) for axis, placement in self.idle if isinstance(placement, Shard))
        return Layout(self.grid, self.shape, self.cuts, idle=idle)

    def local_shape(self, coordinate: Coordinate) -> tuple[int, ...]:
        return tuple(
            [cuts_.local_size(cut, size, coordinate) if cut else size for cut, size in zip(self.cuts, self.shape)]
        )

    def block(self, coordinate: Coordinate) -> list[list[Run]]:
        """For each dim, the runs of global indices that a rank holds."""
        return [cuts_.runs(cut, size, coordinate) for cut, size in zip(self.cuts, self.shape, strict=True)]

    @cached_property
    def thinnest(self) -> float:
        """The shortest side that any rank has along a dim that is cut."""
        sides = [cuts_.smallest_block(cut) for cut in self.cuts if cut]
        return min(sides, default=math.inf)

    @cached_property
    def mean_block(self) -> float:
        return math.prod(self.shape) / math.prod(self.grid.shape[axis] for axis in self.cut_axes)

    @cached_property
    def placements(self) -> tuple[Placement, ...]:
        found: dict[int, Placement] = dict(self.idle)
        found.update(dict.fromkeys(self.partial, Partial(self.op)))
        for dim, (cut, size) in enumerate(zip(self.cuts, self.shape, strict=True)):
            axes = cuts_.axes_of(cut)
            is_default = cut == cuts_.even_cut(size, sorted(axes), self.grid.shape)
            found.update(dict.fromkeys(axes, Shard(dim, _cut=None if is_default else cut)))
        return tuple(found.get(axis, Replicate()) for axis in range(self.grid.ndim))

    def axes_by_dim(self) -> list[tuple[int, ...]]:
        """For each tensor dim, the axes that cut it, outermost first."""
        found = [cuts_.axes_of(cut) for cut in self.cuts]
        for axis, placement in self.idle:
            if isinstance(placement, Shard):
                axes = found[placement.dim]
                found[placement.dim] = (axis, *axes) if axes and axis < axes[0] else (*axes, axis)
        return found

    def __repr__(self) -> str:
        """`[8/dp, 3*64/tp] +x`: sizes, each with the mesh dims that cut it, then the pending reductions."""
        names = self.grid.names

        def show(size: int, axes: Iterable[int]) -> str:
            return "/".join([str(size), *(names[axis] for axis in axes)])

        dims = [
            "*".join(show(factor.size, factor.axes) for factor in cut) if len(cut) > 1 else show(size, axes)
            for size, cut, axes in zip(self.shape, self.cuts, self.axes_by_dim(), strict=True)
        ]
        sign = "+" if self.op == "sum" else f"{self.op}:"
        return " ".join([f"[{', '.join(dims)}]", *(sign + names[axis] for axis in self.partial)])
