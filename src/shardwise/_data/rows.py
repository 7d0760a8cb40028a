"""Read a rank's rows of a map-style dataset. This runs in the loader's workers, and never communicates."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate, get_worker_info

from shardwise._checkpoint import files
from shardwise._data import batches
from shardwise._data.draws import GLOBAL, ON_HOST, Watch, generators_in, own_draws, seed_generators
from shardwise._layout.grid import Coordinate
from shardwise._layout.sharding import even_sharding, runs
from shardwise._utils import generators

_REREADS = 32  # so many that ranks with unrelated coin flips do not get the same ones


class Task(NamedTuple):
    """One batch of an epoch."""

    seed: int  # the epoch's
    number: int
    indices: list[Any]  # of the whole batch
    seeded: Sequence[str] = ()  # the global generators that are seeded for each row
    reads_all: bool = False
    worker_states: Any = None  # of the generators of the worker that gets it, after a resume
    rereads: bool = False  # whether to try if the dataset has a state that no `Watch` sees


SKIP = Task(0, -1, [])  # uses up a worker's turn


class Rows(NamedTuple):
    task: Task
    content: Any = None  # collated, or else pickled samples, or None if there are none to give
    has_drawn: bool = False  # from a generator that the other rows share, so that it is not one device's
    worker_states: bytes | None = None  # pickled, which keeps them from the thread that pins memory
    rereads: str = ""  # a digest of what one row gave time after time, if that was not always the same


class Share(NamedTuple):
    """The rows that a rank gets when a batch is sharded along `axes` of a mesh. Outside the mesh it gets none."""

    axes: tuple[int, ...]
    mesh_shape: tuple[int, ...]
    coordinate: Coordinate | None

    def of(self, size: int) -> range:
        found = (
            []
            if self.coordinate is None
            else runs(even_sharding(size, self.axes, self.mesh_shape), size, self.coordinate)
        )
        return range(*found[0]) if found else range(0)


class RowReader(Dataset[Any]):
    """For a task, gives the rank's rows, or the whole batch."""

    def __init__(self, loader: Any, share: Share) -> None:
        self.dataset, self.share, self._init = loader.dataset, share, loader.worker_init_fn
        self.collate, self.collates = loader.collate_fn, loader.collate_fn is default_collate
        self.private: list[Any] = []  # the dataset's generators that differ between ranks anyway
        self._reads_singly = False

    @functools.cached_property
    def own(self) -> list[Any]:
        """A worker looks again, as its `worker_init_fn` may have made one."""
        return [held for held in generators_in(self.dataset, self.collate) if held not in self.private]

    def watch(self, task: Task) -> Watch:
        return Watch([name for name in GLOBAL if name not in task.seeded], self.own)

    def __getitem__(self, task: Task) -> Rows:
        if task.number < 0:
            return Rows(task)
        if task.reads_all:
            return self._read_as_one_device(task)
        rows, watch = self.share.of(len(task.indices)), self.watch(task)
        private = Watch((), self.private) if task.rereads and rows else None
        try:
            samples = self.read(task, rows)
        finally:
            has_drawn = watch.undo()
        found = Rows(task, None, has_drawn, None, self._rereads(task, rows[0], samples[0], private) if private else "")
        if has_drawn or not rows:
            return found
        try:
            return found._replace(content=default_collate(samples) if self.collates else pickled(samples))
        except Exception:
            return found  # all ranks then read and collate the batch, which gives one device's result or error

    def _rereads(self, task: Task, row: int, sample: Any, private: Watch) -> str:
        """With every known generator as it was, a row should give the same sample. If not, try the first row."""
        known, later = self.watch(task), Watch((), self.private)

        def digest(row: int) -> str:
            private.undo()
            try:
                return batches.digest(self.read(task, range(row, row + 1))[0])
            except Exception as error:
                return type(error).__name__
            finally:
                known.undo()

        first = batches.digest(sample)
        digests = [] if digest(row) == first else [digest(0) for _ in range(_REREADS)]
        later.undo()
        return batches.digest(digests) if len(set(digests)) > 1 else ""

    def _read_as_one_device(self, task: Task) -> Rows:
        if task.worker_states is not None:
            Watch(ON_HOST, self.own).restore(task.worker_states)
        with own_draws(task.seeded, task.seed, "batch", task.number):
            batch = self.collate(self._samples(task.indices))
        states = pickle.dumps(Watch(ON_HOST, self.own).states) if get_worker_info() else None
        return Rows(task._replace(worker_states=None), batch, worker_states=states)

    def read(self, task: Task, rows: range) -> list[Any]:
        """A row's draws from the seeded generators do not depend on who reads it."""
        indices = [task.indices[row] for row in rows]
        with generators.kept(task.seeded):
            if not self._reads_singly:
                before = generators.capture(task.seeded)
                if hasattr(self.dataset, "__getitems__") or not task.seeded:
                    samples = self._samples(indices)
                    self._reads_singly = generators.capture(task.seeded) != before
                    if not self._reads_singly:
                        return samples
            samples = []
            for row, index in zip(rows, indices):
                seed_generators(task.seeded, task.seed, task.number, row)
                samples += self._samples([index])
            return samples

    def _samples(self, indices: list[Any]) -> list[Any]:
        read_many: Callable[[list[Any]], list[Any]] | None = getattr(self.dataset, "__getitems__", None)
        return read_many(indices) if read_many and indices else [self.dataset[index] for index in indices]


def start_worker(number: int) -> None:
    """Show the program its own dataset in `get_worker_info()`, and run its `worker_init_fn`."""
    info: Any = get_worker_info()
    reader = info.dataset
    object.__setattr__(info, "dataset", reader.dataset)
    vars(reader).pop("own", None)
    if reader._init is not None:
        reader._init(number)


def as_it_is(item: Any) -> Any:
    return item


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A row is often a view of the whole dataset, all of which torch would pickle.
        if batches.is_dense(value) and value.is_cpu and not value.requires_grad:
            return _tensor, (bytearray(files.bytes_of(files.on_host(value))), value.dtype, tuple(value.shape))
        return NotImplemented


def _tensor(data: bytearray, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype, device="cpu")


def pickled(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()
