"""The arrangement of ranks in a mesh, with no process group behind it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from weakref import WeakValueDictionary

Coordinate = tuple[int, ...]

_interned: WeakValueDictionary[object, Grid] = WeakValueDictionary()


class Grid:
    """Ranks in row-major order over named axes. Interned, so equal grids are one object."""

    ranks: tuple[int, ...]
    shape: tuple[int, ...]
    names: tuple[str, ...]
    strides: tuple[int, ...]
    _positions: dict[int, int]
    _last: tuple[int, Coordinate | None] = (-1, None)  # most calls ask about one rank

    def __new__(cls, ranks: Sequence[int], shape: Sequence[int], names: Sequence[str]) -> Grid:
        key = (tuple(ranks), tuple(shape), tuple(names))
        grid = _interned.get(key)
        if grid is None:
            grid = _interned[key] = super().__new__(cls)
            grid.ranks, grid.shape, grid.names = key
            grid.strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            grid._positions = {rank: position for position, rank in enumerate(ranks)}
        return grid

    def __reduce__(self) -> tuple[type[Grid], tuple[object, ...]]:
        return Grid, (self.ranks, self.shape, self.names)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def plain(self) -> Grid:
        """The grid that users take this one for. Only a pipeline's stages have another."""
        return self

    def axis(self, name: str) -> int:
        if name not in self.names:
            raise ValueError(f"the mesh has no dim {name!r}; use one of {list(self.names)}")
        return self.names.index(name)

    def coordinate(self, rank: int) -> Coordinate | None:
        """Where `rank` sits, or None if it is outside."""
        asked, found = self._last
        if rank != asked:
            position, pairs = self._positions.get(rank), zip(self.strides, self.shape, strict=True)
            found = None if position is None else tuple(position // stride % size for stride, size in pairs)
            self._last = rank, found
        return found

    def rank_at(self, coordinate: Coordinate) -> int:
        return self.ranks[sum(index * stride for index, stride in zip(coordinate, self.strides, strict=True))]

    def peers(self, coordinate: Coordinate, axes: Sequence[int]) -> list[Coordinate]:
        """The coordinates that differ from this one only along `axes`, in row-major order."""
        choices = [range(self.shape[axis]) if axis in axes else (index,) for axis, index in enumerate(coordinate)]
        return list(itertools.product(*choices))

    def peer_ranks(self, coordinate: Coordinate, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self.rank_at, self.peers(coordinate, axes)))

    def select(self, fixed: Mapping[int, int]) -> Grid:
        """The sub-grid at the given index of some axes. If no axis is left, the last stays with size 1."""
        kept = [axis for axis in range(self.ndim) if axis not in fixed]
        ranks = self.peer_ranks(tuple(fixed.get(axis, 0) for axis in range(self.ndim)), kept)
        if not kept:
            return Grid(ranks, (1,), self.names[-1:])
        return Grid(ranks, [self.shape[axis] for axis in kept], [self.names[axis] for axis in kept])

    def axes_in(self, part: Grid) -> dict[int, int] | None:
        """If `part` is a sub-grid of this one: its axis for each of our axes that it keeps."""
        corner = self.coordinate(part.ranks[0])
        spread = [name for name, size in zip(part.names, part.shape, strict=True) if size > 1]
        if corner is None or len(part.ranks) >= len(self.ranks) or not set(spread) <= set(self.names):
            return None
        axes = [self.axis(name) for name in spread]
        same_sizes = all(self.shape[self.axis(name)] == part.shape[part.axis(name)] for name in spread)
        if axes != sorted(axes) or not same_sizes or self.peer_ranks(corner, axes) != part.ranks:
            return None
        return {self.axis(name): part.axis(name) for name in spread}

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in zip(self.names, self.shape, strict=True))
        shown = [*map(str, self.ranks)] if len(self.ranks) <= 16 else [*map(str, self.ranks[:8]), "..."]
        return f"ProcessMesh({sizes}; ranks {', '.join(shown)})"
