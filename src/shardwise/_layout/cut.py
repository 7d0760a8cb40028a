"""How one tensor dim is cut: a product of factors, each whole or cut at explicit boundaries.

A `Cut` is kept in one canonical form, so that equal cuts compare equal: `()` is a whole dim, only
the outermost factor can be whole, and a factor that is cut has absorbed the whole ones inside it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shardwise._layout.grid import Coordinate

Run = tuple[int, int]


class Factor(NamedTuple):
    """`size` indices in blocks. Block `i` is `bounds[i]:bounds[i + 1]`, numbered row-major over `axes`."""

    size: int
    axes: tuple[int, ...] = ()
    ways: tuple[int, ...] = ()  # the mesh's size along each axis
    bounds: tuple[int, ...] = ()

    def block(self, coordinate: Coordinate) -> Run:
        if not self.axes:
            return 0, self.size
        index = 0
        for axis, ways in zip(self.axes, self.ways, strict=True):
            index = index * ways + coordinate[axis]
        return self.bounds[index], self.bounds[index + 1]

    def lengths(self) -> list[int]:
        return [stop - start for start, stop in itertools.pairwise(self.bounds)] or [self.size]

    def scaled(self, times: int) -> Factor:
        return Factor(self.size * times, self.axes, self.ways, tuple(bound * times for bound in self.bounds))


Cut = tuple[Factor, ...]
WHOLE: Cut = ()


def canonical(factors: Iterable[Factor]) -> Cut:
    merged: list[Factor] = []
    for factor in factors:
        if factor.size == 0:
            return WHOLE
        if not factor.axes and merged:
            merged[-1] = merged[-1].scaled(factor.size)
        elif factor.axes and merged and merged[-1].axes and max(merged[-1].lengths()) == 1:
            merged[-1] = _nest(merged[-1], factor)
        elif factor.axes or factor.size > 1:
            merged.append(factor)
    return tuple(merged) if any(factor.axes for factor in merged) else WHOLE


def _nest(outer: Factor, inner: Factor) -> Factor:
    """With at most one index of `outer` on each rank, the two factors are one contiguous cut."""
    bounds = [
        start * inner.size + (stop - start) * bound
        for start, stop in itertools.pairwise(outer.bounds)
        for bound in inner.bounds[:-1]
    ]
    size = outer.size * inner.size
    return Factor(size, outer.axes + inner.axes, outer.ways + inner.ways, (*bounds, size))


def _even_bounds(start: int, stop: int, ways: int) -> list[int]:
    length, extra = divmod(stop - start, ways)
    return [start + index * length + min(index, extra) for index in range(ways)]


def _subdivide(factor: Factor, axis: int, ways: int) -> Factor:
    blocks = itertools.pairwise(factor.bounds or (0, factor.size))
    bounds = [bound for start, stop in blocks for bound in _even_bounds(start, stop, ways)]
    return Factor(factor.size, (*factor.axes, axis), (*factor.ways, ways), (*bounds, factor.size))


def even_cut(size: int, axes: Sequence[int], mesh_shape: Sequence[int], unit: int = 1, parts: int = 1) -> Cut:
    """The default cut: as even as possible, larger blocks first, each axis dividing the blocks of the one before.

    Boundaries fall on multiples of `unit`, and each of `parts` equal parts is cut alike. An axis of
    size 1 divides nothing and is left out.
    """
    factor = Factor(size // (unit * parts))
    for axis in axes:
        if mesh_shape[axis] > 1:
            factor = _subdivide(factor, axis, mesh_shape[axis])
    return canonical([Factor(parts), factor, Factor(unit)])


def subdivide(cut: Cut, size: int, axis: int, ways: int) -> Cut:
    """Divide each block evenly along one more axis, so that gathering along it gives `cut` back."""
    *outer, last = cut or (Factor(size),)
    return canonical([*outer, _subdivide(last, axis, ways)]) if ways > 1 else cut


def join(parts: Iterable[tuple[int, Cut]]) -> Cut:
    """The cut of the dim made by flattening dims, given as (size, cut), outermost first."""
    return canonical(factor for size, cut in parts for factor in cut or (Factor(size),))


def split(cut: Cut, sizes: Sequence[int]) -> list[Cut] | None:
    """The inverse of `join`, or None if some block is not a box in the new dims."""
    if not cut or len(sizes) == 1:
        return [cut] * len(sizes)
    factors, cuts = list(cut), []
    for size in reversed(sizes[1:]):
        inner: list[Factor] = []
        while size > 1:
            factor = factors.pop()
            if size % factor.size:
                halves = _split_factor(factor, size)
                if halves is None:
                    return None
                factors.append(halves[0])
                factor = halves[1]
            inner.insert(0, factor)
            size //= factor.size
        cuts.append(canonical(inner))
    return [canonical(factors), *reversed(cuts)]


def _split_factor(factor: Factor, inner_size: int) -> tuple[Factor, Factor] | None:
    if factor.size % inner_size:
        return None
    for count in range(len(factor.axes), 0, -1):
        step = math.prod(factor.ways[count:])
        bounds = factor.bounds[::step]
        if any(bound % inner_size for bound in bounds):
            continue
        outer_bounds = tuple(bound // inner_size for bound in bounds)
        outer = Factor(factor.size // inner_size, factor.axes[:count], factor.ways[:count], outer_bounds)
        if step == 1:
            return outer, Factor(inner_size)
        first = step * next(index for index, length in enumerate(outer.lengths()) if length)
        inner = Factor(inner_size, factor.axes[count:], factor.ways[count:], factor.bounds[first : first + step + 1])
        return (outer, inner) if _nest(outer, inner) == factor else None
    return None if factor.axes else (Factor(factor.size // inner_size), Factor(inner_size))


def window(cut: Cut, picked: range) -> Cut | None:
    """The cut of a slice of the dim, in which each rank keeps what it holds; None if there is no such cut."""
    if not cut or not picked:
        return WHOLE
    first, *rest = cut
    inner = math.prod(factor.size for factor in rest)
    if rest:
        row = picked[0] // inner
        if not first.axes and picked[-1] // inner == row:
            return window(tuple(rest), range(picked[0] - row * inner, picked[-1] - row * inner + 1, picked.step))
        if picked.step != 1 or picked[0] % inner or len(picked) % inner:
            return None
        picked = range(row, row + len(picked) // inner)
    bounds = tuple(len(range(picked.start, min(bound, picked.stop), picked.step)) for bound in first.bounds)
    return canonical([Factor(len(picked), first.axes, first.ways, bounds), *rest])


def local_window(cut: Cut, size: int, picked: range, coordinate: Coordinate) -> slice:
    """The slice of a rank's block that holds its share of `picked`, for a slice that `window` accepts."""
    first, count, offset = 0, 0, 0
    for start, stop in runs(cut, size, coordinate):
        skipped = len(range(picked.start, min(start, picked.stop), picked.step))
        mine = range(picked.start + skipped * picked.step, min(stop, picked.stop), picked.step)
        if mine and not count:
            first = offset + mine[0] - start
        count += len(mine)
        offset += stop - start
    return slice(first, first + (count - 1) * picked.step + 1, picked.step) if count else slice(0, 0)


def axes_of(cut: Cut) -> tuple[int, ...]:
    return cut[0].axes if len(cut) == 1 else tuple(axis for factor in cut for axis in factor.axes)


def keep_axes(cut: Cut, kept: Iterable[int]) -> Cut:
    """Gather along all other axes. Axes that subdivide a gathered one are gathered with it."""
    wanted, factors = set(kept), []
    for factor in cut:
        count = len(list(itertools.takewhile(wanted.__contains__, factor.axes)))
        bounds = factor.bounds[:: math.prod(factor.ways[count:])] if count else ()
        factors.append(Factor(factor.size, factor.axes[:count], factor.ways[:count], bounds))
    return canonical(factors)


def rename_axes(cut: Cut, renamed: Mapping[int, int]) -> Cut:
    return tuple(factor._replace(axes=tuple(renamed[axis] for axis in factor.axes)) for factor in cut)


def local_size(cut: Cut, size: int, coordinate: Coordinate) -> int:
    if not cut:
        return size
    return math.prod(stop - start for start, stop in (factor.block(coordinate) for factor in cut))


@functools.lru_cache(maxsize=1024)
def smallest_block(cut: Cut) -> int:
    """For a dim that is cut."""
    return math.prod(min(factor.lengths()) for factor in cut)


def runs(cut: Cut, size: int, coordinate: Coordinate) -> list[Run]:
    """The global indices that a rank holds, as ascending half-open runs. Its block keeps that order."""
    *outer, last = cut or (Factor(size),)
    rows = [0]
    for factor in outer:
        rows = [row * factor.size + index for row in rows for index in range(*factor.block(coordinate))]
    start, stop = last.block(coordinate)
    return [(row * last.size + start, row * last.size + stop) for row in rows] if stop > start else []


def ownership(cut: Cut) -> dict[int, tuple[int, ...]]:
    """For each axis, a value that is equal in two cuts only if both give every index the same owner along it."""
    found, inner = {}, 1
    for factor in reversed(cut):
        for level, axis in enumerate(factor.axes):
            found[axis] = tuple(bound * inner for bound in factor.bounds[:: math.prod(factor.ways[level + 1 :])])
        inner *= factor.size
    return found
