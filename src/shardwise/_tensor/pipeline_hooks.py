"""Where a running pipeline steps into dispatch. With none running, each place costs one test."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._rules.call import Call
from shardwise._tensor.dist_tensor import DistTensor, Made


class StageGrid(Grid):
    """The grid of a pipeline's stage. A tensor's grid tells its stage, so a user's equal sub-mesh is another."""

    parent: Grid

    def read(self, tensor: DistTensor, what: str) -> Tensor | None:
        """What takes the place of `PipelineHooks.read` between passes."""
        raise NotImplementedError


def whole_of(grid: Grid) -> Grid:
    """For a stage, the mesh that its pipeline divides. Any other grid is its own."""
    return grid.parent if isinstance(grid, StageGrid) else grid


class PipelineHooks:
    """Hooks that dispatch calls during a pass through stages, each a sub-mesh. The defaults do nothing."""

    # While set, the ranks of other stages do not run this code, and nothing may be said to them.
    is_private = False
    # Every DistTensor that was made during the pass, with its mesh.
    made: list[tuple[weakref.ref[DistTensor], Grid]]

    def gathered(self, call: Call) -> list[Tensor] | None:
        """The operands of a call on several stages, all on one; None if they are not on stages."""
        return None

    def for_function(self, args: Sequence[Any]) -> Sequence[Any]:
        """The arguments of an autograd Function, whose backward can serve one stage only."""
        return args

    def borrowed(self, guest: DistTensor, target: Layout) -> DistTensor | None:
        """A tensor of a parent mesh on a sub-mesh; None to let it join as usual."""
        return None

    def adopts(self, call: Call, written: list[Tensor], grid: Grid) -> bool:
        """Whether the guests that a call writes have now become tensors of `grid`."""
        return False

    def redirected(self, tensor: Tensor, target: Layout) -> tuple[Tensor, Layout]:
        """What a user's `reshard` means here."""
        return tensor, target

    def allow_backward(self) -> None:
        """Raise if the graph is not complete on every rank, so that a backward pass would stop short."""

    def allow_transfer(self, shard: Tensor) -> None:
        """Raise unless all ranks can take part in a blocking reshard between meshes."""

    def notice_key(self, grid: Grid, topic: object) -> str | None:
        """The key of the next report from a stage. Elsewhere it returns once that is there. None: the usual key."""
        return None

    def read(self, tensor: DistTensor, what: str) -> Tensor | None:
        """A stage's full tensor, on every rank; None for any other tensor."""
        return None


# Not per thread: checkpoints of CUDA tensors are recomputed on other threads.
current: PipelineHooks | None = None


def read(tensor: DistTensor, what: str) -> Tensor | None:
    if current is not None:
        return current.read(tensor, what)
    grid = tensor._spec.layout.grid
    return grid.read(tensor, what) if isinstance(grid, StageGrid) else None


def activate(hooks: PipelineHooks | None) -> None:
    global current
    current, Made.tensors = hooks, None if hooks is None else hooks.made
