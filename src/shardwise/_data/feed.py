"""Start a loader's epochs on this rank, and keep what a resume needs."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import pickle
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import (
    DataLoader,
    IterableDataset,
    default_collate,
)

from shardwise._checkpoint.agreement import digest_of
from shardwise._comm import errands, world
from shardwise._comm.error_sync import together
from shardwise._data import batches, draws, rows
from shardwise._data.draws import ON_HOST
from shardwise._data.position import LoaderGenerators, Position, Replay
from shardwise._data.rows import RowReader, Rows, Share, Task
from shardwise._layout.grid import Grid
from shardwise._ops import rng
from shardwise._utils import callsite, generators

_BATCHES_BETWEEN_REREADS = 32


class Feed:
    """A loader's items on this rank, epoch after epoch, from any saved position."""

    def __init__(self, loader: Any, grid: Grid, dim_names: tuple[str, ...], exact_draws: bool, every_row: bool) -> None:
        self._loader, self.grid, self.dim_names, self._exact_draws = loader, grid, dim_names, exact_draws
        axes = tuple(map(grid.axis, dim_names))
        self.reader: RowReader | None = None
        if _has_rows(loader) and not every_row:
            if loader.collate_fn is not default_collate:
                # The samples go to all ranks anyway, so replicas divide their shard further and each is read once.
                axes += tuple(axis for axis in range(grid.ndim) if axis not in axes)
            self.reader = RowReader(loader, Share(axes, grid.shape, grid.coordinate(world.rank())))
        self._states = LoaderGenerators(loader)
        self._workers: int = loader.num_workers if _is_stock(loader) else 0
        self.has_workers, self._is_persistent = self._workers > 0, getattr(loader, "persistent_workers", False)
        self._epochs, self._is_resuming, self._reads_all = 0, False, False
        self.looks_ahead = False
        self.is_unsteady = False  # a row has been seen to change when it is read again
        self._position: Position | None = None
        self._started: Position | None = None  # whose tasks the inner loader gets
        self._worker_states: dict[int, Any] = {}  # after the last batch that each has given
        self._unsent_states: dict[int, Any] = {}
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._has_started = False
        self._inner: Any = self._loader
        if self.reader is not None:
            same = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "generator", "prefetch_factor")
            self._inner = DataLoader(
                self.reader,
                batch_size=None,
                sampler=_Tasks(weakref.WeakMethod(self._tasks)),
                collate_fn=rows.as_it_is,
                worker_init_fn=rows.start_worker,
                persistent_workers=self._is_persistent,
                **{name: getattr(self._loader, name) for name in same},
            )

    def __len__(self) -> int:
        return len(self._loader)

    def start_epoch(self) -> tuple[Position, Iterator[Any]]:
        if not self._is_resuming:
            self._position = self._new_position()
            self._epochs += 1
            if not self._is_persistent:
                self._worker_states, self._unsent_states = {}, {}
        position, self._is_resuming = self._position, False
        assert position is not None
        if self.reader is not None:
            self._find_private_generators(self.reader)
        return position, self._start_together(position)

    def _new_position(self) -> Position:
        mine = {name: digest_of(state) for name, state in generators.capture(ON_HOST).items()}
        reports = together(lambda: (batches.digest([self._epochs, self._states.peek()]), mine))
        differing = [name for name in mine if len({states[name] for _, states in reports}) > 1]
        # Where ranks are seeded apart, there are no draws of one device to follow.
        has_one_stream = "cpu" not in differing or (self.has_workers and self._loader.generator is not None)
        is_exact = self._exact_draws and rng.current_mode() == "exact" and has_one_stream
        return Position(int(reports[0][0], 16), [name for name in differing if name != "cpu"], is_by_row=not is_exact)

    def _find_private_generators(self, reader: RowReader) -> None:
        found = draws.generators_in(reader.dataset, reader.collate)
        reports = together(lambda: [digest_of(draws.state_of(generator)) for generator in found])
        reader.private = [generator for generator, *states in zip(found, *reports) if len(set(states)) > 1]
        vars(reader).pop("own", None)

    def _start_together(self, position: Position) -> Iterator[Any]:
        started: list[Iterator[Any]] = []

        def start() -> bool:
            started.append(self._start(position))
            # The program may start the persistent workers of its own loader again at any time.
            is_free = self.reader is not None or (not self._is_persistent and getattr(self._loader, "in_order", True))
            return self.has_workers and is_free

        errands.finish()
        self.looks_ahead = all(together(start)) and world.has_peers()
        return started[0]

    @staticmethod
    def iterator_of(items: Iterator[Any]) -> Any:
        """The DataLoader's own, behind what `start_epoch` gave."""
        return items.items if isinstance(items, Replay) else items

    def _start(self, position: Position) -> Iterator[Any]:
        if self._is_persistent and self._epochs > 1 and not self._has_started:
            self._start_workers_unseen()
        self._has_started = True
        with contextlib.nullcontext() if position.at_start is None else self._states.rewound(position.at_start):
            position.at_start = self._states.capture(position.unshared)
            if self.reader is None:
                return Replay(self._loader, position, self._states)
            self._started = position
            items: Iterator[Any] = iter(self._inner)
            return items

    def _start_workers_unseen(self) -> None:
        """Persistent workers draw their seed in the first epoch only, so a resumed run must not draw it again."""
        own = self._states.own_states()
        with generators.kept(ON_HOST):
            self._started = None
            iter(self._inner)
        self._states.set_own_states(own)

    def _tasks(self) -> Iterator[Task]:
        """It is asked when the loader's own sampler would be, so both make the same draws."""
        if (position := self._started) is None:
            return iter(())
        order = Replay(self._loader.batch_sampler, position, self._states, list)
        seeded = draws.GLOBAL if position.is_by_row else () if self.has_workers else position.unshared
        # Workers take turns, and each has a stream of draws, so a batch must go to the worker that it would have.
        turns = [rows.SKIP] * (position.batches % self._workers if self._reads_all and self.has_workers else 0)
        feed = weakref.proxy(self)

        def task(number: int, indices: list[Any]) -> Task:
            states = feed._unsent_states.pop(number % feed._workers, None) if feed.has_workers else None
            rereads = number % _BATCHES_BETWEEN_REREADS == 0 and not feed.is_unsteady and world.has_peers()
            return Task(position.seed, number, indices, seeded, feed._reads_all, states, rereads)

        return itertools.chain(turns, itertools.starmap(task, order))

    def read_all_from_now_on(self, position: Position) -> Iterator[Any] | None:
        """Returns the items from `position` on, if they had to start again."""
        if world.world_size() > 1:
            warnings.warn(
                "the dataset or the collate function draws random numbers, so every rank now reads every row, to "
                "draw them as one device does. With shard_dataloader(..., exact_draws=False) and torch's, Python's "
                "or NumPy's global generator, a rank reads only its own",
                stacklevel=callsite.stack_level(),
            )
        self._reads_all = True
        if not self.has_workers:
            return None
        if self._epochs == 1:  # so that persistent workers draw their seed again
            self._start_afresh()
        return self._start_together(position)

    def note_batch(self, rows: Rows) -> None:
        if rows.worker_states is not None:
            self._worker_states[rows.task.number % self._workers] = pickle.loads(rows.worker_states)

    def note_end(self, position: Position) -> None:
        if self._position is position:
            self._position = None

    def state_dict(self) -> dict[str, Any]:
        position = None if self._position is None else dict(vars(self._position))
        state = {"epochs": self._epochs, "position": position, "generators": self._states.own_states()}
        return state | ({"workers": [self._workers, dict(self._worker_states)]} if self._reads_all else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position = None if state["position"] is None else Position(**state["position"])
        self._states.set_own_states(state["generators"])
        self._epochs, self._position, self._is_resuming = state["epochs"], position, position is not None
        count, states = state.get("workers", (None, {}))
        self._reads_all = count is not None and (self._exact_draws or position is not None)
        self._worker_states = dict(states) if count == self._workers else {}
        self._unsent_states = dict(self._worker_states)
        self._start_afresh()


@dataclasses.dataclass
class _Tasks:
    """The inner loader's sampler. Its reference is weak, so that workers end as soon as the loader is dropped."""

    make: Any

    def __iter__(self) -> Iterator[Task]:
        tasks: Iterator[Task] = self.make()()
        return tasks


def _is_stock(loader: Any) -> bool:
    """A subclass with its own `__iter__` may do anything."""
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def _has_rows(loader: Any) -> bool:
    """Whether we know how a batch is made from indices."""
    return _is_stock(loader) and loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)
