"""The sub-meshes along a pipeline's mesh dim."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from shardwise._comm import world
from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._parallel.pipeline import reads
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._tensor.pipeline_hooks import StageGrid


class _Stage(StageGrid):
    axis_of_stages: int
    index: int
    sub_grid: Grid

    @property
    def turn(self) -> int:
        return self.index // self.parent.shape[self.axis_of_stages]

    @property
    def plain(self) -> Grid:
        return self if self.turn else self.sub_grid

    def read(self, tensor: DistTensor, what: str) -> Tensor | None:
        return reads.read(tensor, what)

    def __reduce__(self) -> tuple[Any, ...]:
        return _stage, (self.parent, self.axis_of_stages, self.index)

    def __repr__(self) -> str:
        return f"{self.sub_grid} in turn {self.turn}" if self.turn else repr(self.sub_grid)


@functools.cache
def _stage(parent: Grid, axis: int, index: int) -> Grid:
    grid, sub_grid = object.__new__(_Stage), parent.select({axis: index % parent.shape[axis]})
    vars(grid).update(vars(sub_grid), parent=parent, axis_of_stages=axis, index=index, sub_grid=sub_grid)
    return grid


class Stages:
    """Stage `k` lies at position `k % ranks` along the mesh dim, and belongs to turn `k // ranks`."""

    def __init__(self, parent: Grid, axis: int, turns: int) -> None:
        ranks, place = parent.shape[axis], parent.coordinate(world.rank())
        assert place is not None
        self.parent, self.axis, self.ranks, self.turns, self.position = parent, axis, ranks, turns, place[axis]
        self.grids = [_stage(parent, axis, index) for index in range(turns * ranks)] if ranks > 1 else [parent]
        # While the model runs, a tensor on an equal sub-mesh counts as the stage's.
        self.indices = {each: index for index, grid in enumerate(self.grids) for each in (grid, grid.plain)}
        # A tensor keeps its layout from stage to stage, so a rank only talks to those at its own place in theirs.
        self.partners = parent.peer_ranks(place, [axis])
        beside = {self.position - 1, self.position + 1}
        self.neighbours = sorted({self.partner(stage) for stage in beside if turns > 1 or 0 <= stage < ranks})

    def __reduce__(self) -> tuple[Any, ...]:
        return stages_of, (self.parent, self.axis, self.turns)

    def is_mine(self, stage: int | None) -> bool:
        return stage is not None and stage % self.ranks == self.position

    def partner(self, stage: int) -> int:
        return self.partners[stage % self.ranks]

    def supplier(self, holder: int, stage: int) -> int:
        """The stage from which `stage` gets a tensor of `holder`: one on the same ranks, or else the one before it."""
        return stage - self.ranks if stage - self.ranks >= holder else stage - 1

    def holder_of(self, value: object) -> int | None:
        """The stage on which a tensor lies; None for anything else."""
        return self.indices.get(value._spec.layout.grid) if type(value) is DistTensor else None

    def holders_of(self, values: Iterable[object]) -> set[int]:
        return {holder for holder in map(self.holder_of, values) if holder is not None}

    def on_stage(self, layout: Layout, stage: int) -> Layout:
        """A layout of one stage, on another."""
        return Layout(self.grids[stage], layout.shape, layout.shardings, idle=layout.reduced().idle)


_known = world.local(lambda: functools.cache(Stages))


def stages_of(parent: Grid, axis: int, turns: int) -> Stages:
    return _known()(parent, axis, turns)
