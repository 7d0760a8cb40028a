"""The observer behind a trace."""

from __future__ import annotations

import collections
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from shardwise import _internals
from shardwise._comm import observer, world
from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._tensor import pipeline_hooks
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._tools.trace.causes import Cause, Names, find_cause, line_of_model_call
from shardwise._tools.trace.records import Part, Record
from shardwise._utils.trees import leaves
from shardwise._utils.words import ranks_text

_T = TypeVar("_T")


class Entry:
    """A collective whose time may still grow, as it may not have been waited for."""

    def __init__(self, facts: tuple[Any, ...], flags: tuple[bool, ...], parts: tuple[Part, ...]) -> None:
        self._facts, self._flags, self._parts = facts, flags, parts
        self._spans: list[tuple[float, Any, Any]] = []

    def timed(self, run: Callable[[], _T]) -> _T:
        if world.is_simulated():
            return run()
        first, start = _point_in_stream(), time.perf_counter()
        try:
            return run()
        finally:
            self._spans.append((time.perf_counter() - start, first, _point_in_stream()))

    def record(self) -> Record:
        main = max(self._parts, key=lambda part: part.nbytes)
        seconds = math.fsum(_duration(*span) for span in self._spans)
        fields: Any = (*self._facts, seconds, *self._flags, main.line, main.module, main.op, main.before, main.after)
        return Record(*fields, parts=self._parts)  # type: ignore[misc]


def _point_in_stream() -> Any:
    """A call into NCCL returns at once, and it is the GPU's stream that waits."""
    if not torch.cuda.is_initialized():
        return None
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _duration(on_host: float, first: Any, last: Any) -> float:
    if first is None:
        return on_host
    last.synchronize()
    return max(on_host, float(first.elapsed_time(last)) / 1e3)


class _Running(threading.local):
    call: observer.OpCall | None = None  # the outermost op
    task = -1  # the backward pass in which it began
    is_fallback = False
    payload: observer.Payload | None = None
    latest: Entry | None = None


class Recorder(observer.Observer):
    def __init__(self, after_each: Callable[[], None] = lambda: None) -> None:
        self.entries: collections.deque[Entry] = collections.deque()
        self.grids: dict[Grid, None] = {}  # latest last
        self._after_each, self._running, self._names = after_each, _Running(), Names()
        self._gathered_at: dict[str, str] = {}

    def op(self, call: observer.OpCall, run: Callable[[], _T]) -> _T:
        """Note the op that the user called, as those inside its lowering would mean little."""
        running = self._running
        outer = running.call, running.task, running.is_fallback
        if self._running_call() is None:
            running.call, running.task = call, _internals.current_graph_task()
        try:
            return run()
        finally:
            running.call, running.task, running.is_fallback = outer

    def _running_call(self) -> observer.OpCall | None:
        """`backward` is an op too, but not the cause of what its nodes do."""
        return self._running.call if self._running.task == _internals.current_graph_task() else None

    def gather(self, event: observer.Gather) -> None:
        self._running.is_fallback = event.is_fallback and self._running.call is not None

    def payload(self, payload: observer.Payload, run: Callable[[], _T]) -> _T:
        outer, self._running.payload = self._running.payload, payload
        try:
            return run()
        finally:
            self._running.payload = outer

    def cause(self) -> Cause:
        call = self._running_call()
        return find_cause(self._names, None if call is None else call.name.removeprefix("__").removesuffix("__"))

    def collective(self, event: observer.Collective, run: Callable[[], _T]) -> _T:
        running = self._running
        payload = running.payload or observer.Payload(())
        is_backward = payload.is_gradient or _internals.current_graph_task() >= 0
        nbytes = event.nbytes if payload.nbytes is None else payload.nbytes
        dims = self._mesh_dims(event.ranks, payload.loads)
        parts = _parts(self._cause_of(payload.loads, is_backward), tuple(load[:3] for load in payload.loads), nbytes)
        entry = running.latest = Entry(
            (event.kind, dims, event.ranks, nbytes), (is_backward, running.is_fallback, event.is_async), parts
        )
        self.entries.append(entry)
        self._after_each()
        if observer.is_profiling():
            main = entry.record()
            where = f"{main.op}{' backward' if is_backward else ''} in {main.module or '-'} at {main.line}"
            run = functools.partial(observer.named, f"{event.kind} over {','.join(dims) or '-'} for {where}", run)
        return entry.timed(run)

    def in_background(self, wait: Callable[[], None]) -> Callable[[], None]:
        entry, self._running.latest = self._running.latest, None
        return wait if entry is None else functools.partial(entry.timed, wait)

    def _cause_of(self, loads: Sequence[observer.PayloadItem], is_backward: bool) -> Cause:
        """Weights are gathered ahead of their layer, while another one runs. So the line is the whole model's."""
        cause = self.cause()
        owner = self._names.of_owner([load.shard for load in loads if load.shard is not None])
        if owner is None:
            return cause
        if not is_backward:
            self._gathered_at[owner] = line_of_model_call() or cause.line
        return Cause(self._gathered_at.get(owner, cause.line), owner, cause.op)

    def _mesh_dims(self, ranks: tuple[int, ...], loads: Sequence[observer.PayloadItem]) -> tuple[str, ...]:
        """A collective that carries no DistTensor is placed on the latest mesh that has all its ranks."""
        call = self._running_call()
        operands = leaves(DistTensor, call.args)[:1] if call is not None and not loads else []
        for layout in [tensor._spec.layout for tensor in operands] + [load.source for load in loads[:1]]:
            for grid in (pipeline_hooks.whole_of(layout.grid), layout.grid):
                self.grids[grid] = self.grids.pop(grid, None)
        return next((dims for grid in reversed(self.grids) if (dims := _dims_between(grid, ranks))), ())


@functools.lru_cache(maxsize=256)
def _dims_between(grid: Grid, ranks: tuple[int, ...]) -> tuple[str, ...]:
    places = [place for place in map(grid.coordinate, ranks) if place is not None]
    if len(places) < len(ranks):
        return ()
    return tuple(name for name, indices in zip(grid.names, zip(*places)) if len(set(indices)) > 1)


@functools.lru_cache(maxsize=4096)
def _parts(cause: Cause, loads: tuple[tuple[Layout, Layout, Cause | None], ...], nbytes: int) -> tuple[Part, ...]:
    """The bytes are shared out by the size of the shards. Cached, so that every step's records share their parts."""
    if not loads:
        return (Part(*cause, "", "", nbytes),)
    sizes = [max(source.mean_shard, target.mean_shard) for source, target, _ in loads]
    total = sum(sizes) or 1
    shares = [int(nbytes * size / total) for size in sizes]
    shares[sizes.index(max(sizes))] += nbytes - sum(shares)
    return tuple(
        Part(*(own or cause), *_texts(source, target), share) for (source, target, own), share in zip(loads, shares)
    )


def _texts(source: Layout, target: Layout) -> tuple[str, str]:
    if source.grid is target.grid:
        return repr(source), repr(target)
    return f"{source} on {ranks_text(source.grid.ranks)}", f"{target} on {ranks_text(target.grid.ranks)}"
