"""One pass over a sharded loader: fetch an item, settle it with the other ranks, and make the batch."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardwise import _internals
from shardwise._comm import collectives, errands, world
from shardwise._comm.collectives import Ranks
from shardwise._comm.error_sync import together
from shardwise._data import assembly, batches, draws, exchange
from shardwise._data.exchange import Claim, Tally
from shardwise._data.feed import Feed
from shardwise._data.rows import Rows, Share, Task
from shardwise._layout.grid import Grid


class _Report(NamedTuple):
    order: str  # a digest of the indices, or of the batch where there are none; empty at the end
    values: str = ""  # a digest of the rows, if other ranks have the same ones
    structure: str | None = ""  # None if the rank has rows that it cannot give
    data: bytes = b""  # strings or samples, which the others need
    template: bytes | None = None
    rereads: str = ""  # as in `Rows`


class _Fetched(NamedTuple):
    rows: Rows | None
    report: _Report
    error: Exception | None
    tally: Tally
    swapped: dict[int, bytes] | None = None  # if it was settled ahead


class _Ahead(NamedTuple):
    """What became of a batch that the workers had ready before the program asked for it."""

    settled: _Fetched | None = None  # if all ranks had it, and all was well
    failure: Exception | None = None  # of the workers themselves, which the loader reports only once


class _Drawn(Exception):
    """Reading or collating drew random numbers, which only a rank that reads every row can draw as one device."""


class Epoch:
    """Like a DataLoader's iterator, it can go on after a batch has raised."""

    def __init__(self, source: Feed) -> None:
        self._source, (self._position, self._items) = source, source.start_epoch()
        # Both are learnt from a gather, when a batch does not fit them.
        self._room, self._model = 0, _Report("")
        self._everyone = collectives.all_ranks()
        self._groups = _groups(source.grid, source.dim_names, source.reader is None or source.reader.collates)
        self._ahead: errands.Errand[_Ahead] | None = None
        if source.looks_ahead:
            errands.prepare([self._everyone, *self._groups])

    def __iter__(self) -> Epoch:
        return self

    def __len__(self) -> int:
        return len(self._source)

    def __next__(self) -> Any:
        batch = self._next_batch()
        if self._source.looks_ahead:
            self._ahead = errands.Errand(self._settle_ahead, "the loader's next batch")
        return batch

    def _next_batch(self) -> Any:
        ahead, self._ahead = _Ahead() if self._ahead is None else self._ahead.result(), None
        if ahead.settled is None:
            fetched = self._fetch(self._next_rows, ahead.failure)
        else:
            fetched = ahead.settled._replace(rows=self._next_rows())
            # The ranks have found that they have this batch, but not that they all take it now.
            exchange.leave_to_next_collective(fetched.report.order)
        done = self._position.batches, self._position.first_digest, self._position.last_digest
        try:
            return self._settle(fetched)
        except _Drawn:
            self._position.batches, self._position.first_digest, self._position.last_digest = done
        return self._settle(self._fetch(self._again(fetched)))

    def _again(self, fetched: _Fetched) -> Callable[[], Rows | None]:
        if (items := self._source.read_all_from_now_on(self._position)) is not None:
            self._items = items
            return self._next_rows
        reader, rows = self._source.reader, fetched.rows
        assert reader is not None and rows is not None
        return lambda: reader[rows.task._replace(reads_all=True)]

    # ---- this rank's part

    def _next_rows(self) -> Rows | None:
        if self._source.reader is not None:
            return next((rows for rows in self._items if rows.task.number >= 0), None)
        item = next(self._items, None)
        return item and self._rows_of(item[1], item[0])

    def _rows_of(self, item: Any, number: int = 0) -> Rows:
        rows: Rows = Rows(Task(0, number, [], reads_all=True), item) if self._source.reader is None else item
        return rows

    def _fetch(
        self, read: Callable[[], Rows | None], error: Exception | None = None, run: exchange.Run = collectives.run
    ) -> _Fetched:
        rows, report, claims = None, _Report(""), list[Claim]()
        try:
            if error is None and (rows := read()) is not None:
                report, claims = self._describe(rows)
                report = report._replace(rereads=rows.rereads)
        except Exception as raised:
            error = raised
        is_in_trouble = error is not None or report.structure is None or len(report.data) > self._room
        is_in_trouble |= bool(report.rereads)
        has_drawn = rows is not None and rows.has_drawn
        tally = exchange.tally([Claim(report.order, self._everyone), *claims], is_in_trouble, has_drawn, run)
        return _Fetched(rows, report, error, tally)

    def _settle_ahead(self, is_due: Callable[[], bool]) -> _Ahead:
        """In another thread, while the step runs. It leaves the batch with the loader, which reads as it would have."""
        ready, failure = [], None
        try:
            ready = _internals.peek_at_batch(self._source.iterator_of(self._items), is_due)
        except Exception as raised:
            failure = raised
        if not ready:
            exchange.tally([], is_in_trouble=True, has_drawn=False, run=errands.run)
            return _Ahead(failure=failure)
        fetched = self._fetch(lambda: self._rows_of(ready[0]), None, errands.run)
        if not fetched.tally.is_well or fetched.tally.has_drawn:
            return _Ahead()
        assert fetched.rows is not None
        room = 0 if fetched.rows.task.reads_all else self._room
        swapped = exchange.swap(fetched.report.data, room, self._groups, errands.run)
        return _Ahead(fetched._replace(rows=None, swapped=swapped))

    def _describe(self, rows: Rows) -> tuple[_Report, list[Claim]]:
        reader, (task, content, *_) = self._source.reader, rows
        if reader is None:
            return _Report(batches.digest(content)), []
        report = _Report(batches.digest(task.indices))
        if task.reads_all:
            report = report._replace(values=batches.digest(content))
            return report, [Claim(report.values, self._everyone)]
        if (replicas := self._shards(task).of_rank.get(world.rank())) is None:
            return report, [Claim(self._model.structure or "", self._everyone)] if reader.collates else []
        if content is None:
            return report._replace(structure=None), []
        if not reader.collates:
            return report._replace(data=content), []
        values = batches.digest(content) if len(replicas) > 1 else ""
        report = _Report(report.order, values, assembly.structure_of(content), assembly.texts_of(content))
        return report, [Claim(report.structure or "", self._everyone), Claim(values, replicas)]

    def _shards(self, task: Task) -> _Shards:
        assert self._source.reader is not None
        return _shards(self._source.grid, self._source.reader.share.axes, len(task.indices))

    # ---- with the others

    def _settle(self, fetched: _Fetched) -> Any:
        source, position, rows = self._source, self._position, fetched.rows
        tally = fetched.tally
        reports = None if tally.is_well else together(lambda: self._full_report(fetched))
        if reports is not None:
            what = "batches" if source.reader is None else "indices"
            _check_equal([report.order for report in reports], position.batches, what)
            source.is_unsteady |= any(report.rereads for report in reports)
            draws.check_rereads([report.rereads for report in reports])
        if rows is None:
            source.note_end(position)
            raise StopIteration
        if tally.has_drawn:
            raise _Drawn
        task = rows.task
        position.batches, position.last_digest = task.number + 1, fetched.report.order
        if task.number == 0:
            position.first_digest = position.last_digest
        if task.reads_all:
            _check_equal([report.values for report in reports or ()], task.number, "batches")
            source.note_batch(rows)
            return assembly.shard_batch(rows.content, source.grid, source.dim_names)
        if fetched.swapped is not None:
            return self._assemble(rows, fetched.swapped, is_ahead=True)
        if reports is None:
            return self._assemble(rows, exchange.swap(fetched.report.data, self._room, self._groups))
        if self._learn(task, reports):
            return self._assemble(rows, {rank: report.data for rank, report in enumerate(reports)})
        return self._collate(task, None)

    def _full_report(self, fetched: _Fetched) -> _Report:
        if fetched.error is not None:
            raise fetched.error
        if fetched.rows is None or not fetched.report.structure:
            return fetched.report
        is_first = world.rank() == self._shards(fetched.rows.task).readers[0][0]
        return fetched.report._replace(template=assembly.template_of(fetched.rows.content) if is_first else None)

    def _learn(self, task: Task, reports: Sequence[_Report]) -> bool:
        """Whether the batch can be made from the rows that the ranks have read."""
        shards = self._shards(task)
        structures = {reports[rank].structure for rank in shards.of_rank}
        if len(structures) != 1 or None in structures:
            return False
        for ranks in shards.readers:
            _check_equal([reports[rank].values for rank in ranks], task.number, "samples", ranks)
        first = reports[shards.readers[0][0]]
        if first.structure and first.template is None:
            return len(shards.of_rank) == len(reports)
        longest = max(len(report.data) for report in reports)
        self._room, self._model = max(self._room, longest and longest + longest // 4 + 256), first
        return True

    def _assemble(self, rows: Rows, data: dict[int, bytes], is_ahead: bool = False) -> Any:
        source, task = self._source, rows.task
        assert source.reader is not None
        readers = self._shards(task).readers
        pieces = [next((data[rank] for rank in ranks if rank in data), b"") for ranks in readers] if data else []
        if not readers or not source.reader.collates:
            return self._collate(task, pieces or None, is_ahead)
        mine = pickle.loads(self._model.template or b"") if rows.content is None else rows.content
        return assembly.join(mine, pieces, len(task.indices), source.grid, source.dim_names)

    def _collate(self, task: Task, pickled: Sequence[bytes] | None, is_ahead: bool = False) -> Any:
        """On every rank, from all samples. With none from the others, each rank reads all rows."""
        source, reader = self._source, self._source.reader
        assert reader is not None
        # In a worker, its draws would have come from the worker's generators.
        watch = reader.watch(task) if source.has_workers else None
        batch, digest, error = None, "", None
        try:
            if pickled is None:
                samples = reader.read(task, range(len(task.indices)))
            else:
                samples = [sample for data in pickled for sample in pickle.loads(data)]
            apart = task.seeded if source.has_workers else self._position.unshared
            with draws.own_draws(apart, task.seed, "collate", task.number):
                batch = reader.collate(samples)
            digest = batches.digest(batch)
        except Exception as raised:
            error = raised

        def outcome() -> str:
            if error is not None:
                raise error
            return digest

        has_drawn = watch is not None and watch.undo()
        if is_ahead and error is None and not has_drawn:  # all ranks had the same samples, so it is the same for all
            exchange.leave_to_next_collective(digest)
            return assembly.shard_batch(batch, source.grid, source.dim_names)
        tally = exchange.tally([Claim(digest, self._everyone)], error is not None, has_drawn)
        if tally.has_drawn:
            raise _Drawn
        if not tally.is_well:
            _check_equal(together(outcome), task.number, "batches")
        return assembly.shard_batch(batch, source.grid, source.dim_names)


def _groups(grid: Grid, dim_names: Sequence[str], have_replicas_all: bool) -> list[Ranks]:
    """Along which strings or samples travel: the dims that shard the batch, and then any that divide it further."""
    coordinate, axes = grid.coordinate(world.rank()), [grid.axis(name) for name in dim_names]
    if coordinate is None or len(grid.ranks) < world.world_size():
        return [collectives.all_ranks()]
    others = [axis for axis in range(grid.ndim) if axis not in axes]
    return [grid.peer_ranks(coordinate, along) for along in ([axes] if have_replicas_all else [axes, others])]


class _Shards(NamedTuple):
    readers: list[list[int]]  # for each shard that has rows, in their order, the ranks that read it
    of_rank: dict[int, list[int]]  # for each of those ranks, its entry in `readers`


@functools.lru_cache(maxsize=64)
def _shards(grid: Grid, axes: tuple[int, ...], size: int) -> _Shards:
    by_start: dict[int, list[int]] = {}
    for rank in grid.ranks:
        if share := Share(axes, grid.shape, grid.coordinate(rank)).of(size):
            by_start.setdefault(share.start, []).append(rank)
    readers = [ranks for _, ranks in sorted(by_start.items())]
    return _Shards(readers, {rank: ranks for ranks in readers for rank in ranks})


def _check_equal(digests: Sequence[Any], number: int, what: str, ranks: Sequence[int] | None = None) -> None:
    for rank, digest in zip(ranks or range(len(digests)), digests):
        if digest != digests[0]:
            raise RuntimeError(
                f"at batch {number}, ranks {ranks[0] if ranks else 0} and {rank} have different {what}, or only one "
                "has more; give all ranks the same loader, with no division by rank, and seed every generator that "
                "it uses alike"
            )
