"""Meshes of ranks, as users make and query them."""

from __future__ import annotations

import collections
import functools
import io
import math
import operator
import pickle
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwise._comm import agreement, collectives, deadlocks, observer, waits, world
from shardwise._comm.transport import HEADER
from shardwise._layout.grid import Coordinate, Grid
from shardwise._utils import generators

_T = TypeVar("_T")


class ProcessMesh:
    """Ranks arranged along named dims. Meshes compare by value.

    Every rank of the job must make the first mesh, which starts or adopts the default process group and shares rank 0's
    generator state. Later meshes and sub-meshes do not communicate.

    Args:
        ranks: nested lists, an array or a tensor of ranks. They may come in any order and be a subset of the job.
        dim_names: a name for each dim; by default `d0`, `d1` and so on.

    Raises:
        ValueError: if the ranks are not rectangular, repeat or lie outside the job, or the names do not fit.

    Examples:
        >>> mesh = sw.ProcessMesh([[1], [0]], dim_names=["dp", "tp"])
        >>> mesh.shape, mesh.select(dp=0).ranks
        ((2, 1), (1,))
    """

    grid: Grid

    def __init__(self, ranks: Any, dim_names: Sequence[str] | None = None) -> None:
        flat, shape = _flatten(ranks.tolist() if hasattr(ranks, "tolist") else ranks)
        if not shape:
            raise ValueError(f"the ranks of a mesh are a list; for one rank write [{ranks!r}]")
        _check_ranks(flat)
        self.grid = Grid(flat, shape, _checked_names(dim_names, shape))
        start()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grid.shape

    @property
    def ndim(self) -> int:
        return self.grid.ndim

    @property
    def dim_names(self) -> tuple[str, ...]:
        return self.grid.names

    @property
    def ranks(self) -> tuple[int, ...]:
        """All ranks, in row-major order."""
        return self.grid.ranks

    @property
    def coordinate(self) -> Coordinate | None:
        """This rank's index along each dim, or None if it is outside the mesh."""
        return self.grid.coordinate(world.rank())

    def size(self, dim_name: str | None = None) -> int:
        """The number of ranks along one dim, or in the whole mesh."""
        return len(self.ranks) if dim_name is None else self.shape[self.grid.axis(dim_name)]

    def __getitem__(self, index: int) -> ProcessMesh:
        """The sub-mesh at `index` along the first dim."""
        if isinstance(index, str):
            raise ValueError(f"a mesh takes an index, not {index!r}; use select({index}=0) or group({index!r})")
        return self.select(**{self.dim_names[0]: index})

    def __iter__(self) -> Any:
        return (self[index] for index in range(self.shape[0]))

    def select(self, /, **indices: int) -> ProcessMesh:
        """The sub-mesh at the given indices, without those dims. A single rank keeps the last dim, with size 1."""
        fixed = {}
        for name, index in indices.items():
            size = self.size(name)
            if not _is_index(index) or not -size <= index < size:
                raise ValueError(f"mesh dim {name!r} has no index {index!r}; use one from 0 to {size - 1}")
            fixed[self.grid.axis(name)] = operator.index(index) % size
        return mesh_of(self.grid.select(fixed))

    def group(self, *dim_names: str) -> dist.ProcessGroup:
        """This rank's process group along the named dims (by default all), in the mesh's order.

        The group's members must all call this, as they make the group when they first ask for it.
        """
        axes = [self.grid.axis(name) for name in dim_names or self.dim_names]
        if self.coordinate is None:
            raise ValueError(f"rank {world.rank()} is outside {self} and has no group in it; check mesh.coordinate")
        return world.group(self.grid.peer_ranks(self.coordinate, axes))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and self.grid.plain is other.grid.plain

    def __hash__(self) -> int:
        return hash(self.grid.plain)

    def __repr__(self) -> str:
        return repr(self.grid)


def mesh_of(grid: Grid) -> ProcessMesh:
    mesh = ProcessMesh.__new__(ProcessMesh)
    mesh.grid = grid
    return mesh


def grid_of(mesh: ProcessMesh) -> Grid:
    if not isinstance(mesh, ProcessMesh):
        raise ValueError(f"expected a ProcessMesh, not {mesh!r}; make one with init_mesh or ProcessMesh")
    return mesh.grid


def init_mesh(**sizes: int) -> ProcessMesh:
    """A mesh over all ranks of the job, in order. It communicates only if it is the job's first.

    Args:
        **sizes: each dim's name and size, outermost first. One size may be -1, for what is left.

    Returns:
        The mesh.

    Raises:
        ValueError: if the sizes do not multiply to the number of ranks.

    Examples:
        >>> sw.init_mesh(dp=1, tp=-1).shape
        (1, 2)
    """
    total, asked = world.world_size(), ", ".join(f"{name}={size!r}" for name, size in sizes.items())
    if not sizes or not all(_is_index(size) and (size > 0 or size == -1) for size in sizes.values()):
        raise ValueError(f"init_mesh({asked}) needs a positive size or -1 for each dim, as in init_mesh(dp=2, tp=-1)")
    if list(sizes.values()).count(-1) > 1:
        raise ValueError(f"init_mesh({asked}) leaves several sizes open; only one may be -1")
    known = math.prod(size for size in sizes.values() if size != -1)
    shape = [total // known if size == -1 else size for size in sizes.values()]
    if math.prod(shape) != total:
        raise ValueError(
            f"the sizes of init_mesh({asked}) do not multiply to the job's {total} ranks; "
            f"change them, or start the job with `shardwise run -n {known}`"
        )
    return ProcessMesh(torch.arange(total, device="cpu").view(shape), list(sizes))


def barrier() -> None:
    """Wait until every rank of the job has called this. It does not wait for a GPU.

    Raises:
        RuntimeError: if another rank reaches a collective instead, leaves, or takes longer than the timeout.

    Examples:
        >>> sw.barrier()
    """
    start()
    if len(ranks := collectives.all_ranks()) > 1:
        meet = functools.partial(agreement.compare, ranks, "a barrier", is_bare=True)
        observer.observed(observer.Collective("all_reduce", ranks, HEADER.size), meet)


def agree(value: _T) -> _T:
    """The first rank's `value`, on every rank: for a decision by a clock, a file or an unseeded draw.

    It communicates, so every rank of the job must call it.

    Args:
        value: anything that can be pickled. That of the other ranks is ignored.

    Returns:
        `value` itself on the first rank, and a copy of it on the others.

    Raises:
        TypeError: on every rank, if the first rank's value cannot be pickled, or holds a DistTensor.

    Examples:
        >>> sw.agree(f"from rank {sw.rank()}")
        'from rank 0'
    """
    start()
    if not world.has_peers():
        return value
    is_first, data = world.rank() == 0, b""
    if is_first:
        try:
            _Pickler(file := io.BytesIO()).dump((None, value))
            data = file.getvalue()
        except Exception as error:
            data = pickle.dumps((f"shardwise.agree cannot send this {type(value).__name__}: {error}", None))
    refusal, agreed = pickle.loads(collectives.broadcast_bytes(data, collectives.all_ranks(), "shardwise.agree"))
    if refusal:
        raise TypeError(refusal)
    return value if is_first else agreed


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if hasattr(type(value), "process_mesh") and isinstance(value, torch.Tensor):
            raise TypeError("a DistTensor is the same on all ranks already; use it as it is")
        return NotImplemented


def start() -> None:
    if world.is_joined():
        return
    if world.world_size() > 1 and not world.is_simulated():
        deadlocks.watch()
    with waits.outside_collectives("the start of the job"):
        world.join()
        for generator in generators.defaults().values():  # every rank takes rank 0's states
            state = generator.get_state()
            collectives.broadcast(state, collectives.all_ranks())
            generator.set_state(state)


def _is_index(value: object) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool)


def _flatten(nested: Any) -> tuple[list[int], tuple[int, ...]]:
    if _is_index(nested):
        return [operator.index(nested)], ()
    if not isinstance(nested, list | tuple | range) or not nested:
        raise ValueError(f"the ranks of a mesh are integers in nested, non-empty lists; {nested!r} is neither")
    rows = [_flatten(row) for row in nested]
    if len({shape for _, shape in rows}) > 1:
        raise ValueError(f"the rows of {nested!r} differ in shape; a mesh must be rectangular")
    return [rank for ranks, _ in rows for rank in ranks], (len(rows), *rows[0][1])


def _check_ranks(ranks: list[int]) -> None:
    total = world.world_size()
    for rank, count in collections.Counter(ranks).items():
        if count > 1:
            raise ValueError(f"rank {rank} is named {count} times; a mesh holds each rank once")
        if not 0 <= rank < total:
            raise ValueError(
                f"rank {rank} is outside this job, whose ranks are 0 to {total - 1}; "
                "leave it out, or start more ranks with `shardwise run -n`"
            )


def _checked_names(names: Sequence[str] | None, shape: tuple[int, ...]) -> Sequence[str]:
    if names is None:
        return [f"d{axis}" for axis in range(len(shape))]
    if isinstance(names, str) or len(names) != len(shape) or not all(isinstance(n, str) and n for n in names):
        raise ValueError(f"dim_names={names!r} does not fit a mesh of shape {shape}; give a list with a name per dim")
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"dim_names={names!r} repeats {name!r}; give each dim its own name")
    return names
