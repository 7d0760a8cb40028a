"""Work that all ranks do together in a second thread, on a lane of its own, while the program goes on."""

from __future__ import annotations

import atexit
import concurrent.futures
import functools
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from shardwise._comm import collectives, lanes, waits, world
from shardwise._comm.transport import Collective, Ranks
from shardwise._utils.worker import Worker

_T = TypeVar("_T")
_SECONDS_TO_FINISH_AT_EXIT = 2.0


class _State:
    def __init__(self) -> None:
        self.worker = Worker()
        self.last: Errand[object] | None = None
        self.wanted = 0  # errands up to this number hold somebody up


_state = world.local(_State)


def run(collective: Collective, *buffers: Tensor) -> None:
    """For CPU tensors, in an errand. Observers are not told, as it belongs to no line of the program."""
    if len(collective.ranks) > 1:
        world.current.transport.start(collective._replace(lane=waits.UNATTENDED, is_bare=True), buffers).wait()


def prepare(groups: Sequence[Ranks]) -> None:
    """All ranks call this before errands among these groups, since only one thread may make process groups."""
    finish()
    for ranks in groups:
        run(Collective("all_reduce", ranks, 8), torch.zeros(1, dtype=torch.long, device="cpu"))


class Errand(Generic[_T]):
    """All ranks start the same errands in the same order.

    `work` gets a function that says when it must stop waiting for anything but the other ranks.
    """

    def __init__(self, work: Callable[[Callable[[], bool]], _T], purpose: str) -> None:
        state, lane = _state(), lanes.current().of(collectives.all_ranks(), "errands")
        number, outcome = lane.advance(), list[_T]()
        deadline = time.monotonic() + world.timeout().total_seconds() / 2

        def is_due() -> bool:
            return state.wanted >= number or time.monotonic() > deadline

        self._wait = waits.Wait(Collective("header", lane.ranks, 0, purpose=purpose), lane.name, number)
        self._future, self._outcome = state.worker.submit(lambda: outcome.append(work(is_due))), outcome
        state.last = self  # type: ignore[assignment]
        _finish_at_exit()

    def is_done(self, seconds: float = waits.SECONDS_OF_AN_ATTEMPT) -> bool:
        return bool(concurrent.futures.wait([self._future], seconds).done)

    def _hurry(self) -> None:
        _state().wanted = max(_state().wanted, self._wait.number)

    def _join(self) -> None:
        self._hurry()
        with self._wait:
            waits.until(self.is_done)

    def result(self) -> _T:
        self._join()
        self._future.result()
        return self._outcome[0]


def finish() -> None:
    """Wait for all errands. Their results and errors stay with them."""
    if (last := _state().last) is not None:
        last._join()
        _state().last = None


@functools.cache
def _finish_at_exit() -> None:
    """A thread that comes back from gloo while Python is ending would abort the process."""

    def finish_soon() -> None:
        if (last := _state().last) is not None:
            last._hurry()
            last.is_done(_SECONDS_TO_FINISH_AT_EXIT)

    atexit.register(finish_soon)
