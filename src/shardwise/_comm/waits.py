"""The record of what each thread waits for, and the loop in which it does."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from shardwise._comm import c10d, lineage, world
from shardwise._comm.transport import Collective
from shardwise._utils import callsite
from shardwise._utils.words import ranks_text

SECONDS_OF_AN_ATTEMPT = 0.1
UNATTENDED = "host, unattended"  # the lane of errands, whose waits do not hold up the program
_SECONDS_TO_HOLD_AN_INTERRUPT = 5.0

running: dict[int, Wait | None] = {}  # by thread
# By lane, the number of the last collective that this rank has reached.
reached = world.local(dict[str, int])


class Wait:
    """A collective that this thread is in, as a context. An error that leaves it says in which, for the launcher."""

    __slots__ = ("collective", "deadlock", "interrupt", "lane", "lineage", "number", "outer")

    def __init__(self, collective: Collective, lane: str = "", number: int = 0) -> None:
        self.collective, self.lane, self.number = collective, lane, number
        self.deadlock: str | None = None
        self.interrupt: KeyboardInterrupt | None = None

    def __enter__(self) -> Wait:
        thread = threading.get_ident()
        self.outer, running[thread], self.lineage = running.get(thread), self, lineage.running.lineage
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        running[threading.get_ident()] = self.outer
        if error is not None and not hasattr(error, "shardwise_wait"):
            error.shardwise_wait = self.in_words(sys._getframe(1))  # type: ignore[attr-defined]
        if self.interrupt is not None and error is None:
            raise self.interrupt

    def in_words(self, frame: FrameType) -> str:
        """`frame` is the thread's innermost."""
        kind, ranks = self.collective.meant or self.collective.kind, self.collective.ranks
        if kind == "header":
            return self.collective.purpose
        one_way = {"send": f"a send to rank {ranks[-1]}", "recv": f"a receive from rank {ranks[0]}"}
        action = one_way.get(kind) or f"{kind} among {ranks_text(ranks)}"
        if self.lineage is not None and self.lineage.is_open:
            return f"{action}, in the backward pass"
        entry = callsite.entry_point(frame)
        verb = entry.f_code.co_name if entry is not None and entry.f_code.co_name[0].isalpha() else ""
        purpose = self.collective.purpose or (self.lineage and self.lineage.title) or verb
        return f"{action}, for {purpose}" if purpose else action


def outside_collectives(what: str) -> Wait:
    return Wait(Collective("header", (), 0, purpose=what))


def current() -> Wait | None:
    return running.get(threading.get_ident())


def raise_if_deadlocked() -> None:
    if (wait := current()) is not None and wait.deadlock is not None:
        raise RuntimeError(wait.deadlock)


def until(attempt: Callable[[], object]) -> None:
    """Repeat an attempt, which blocks for a moment, until it succeeds or the job's timeout is over.

    Ctrl-C is held back for a while, as a collective that is left halfway would put the ranks out of step.
    """
    start, interrupted = time.monotonic(), None
    while True:
        try:
            if attempt():
                return
        except KeyboardInterrupt as interrupt:
            if (wait := current()) is None or wait.interrupt is not None:
                raise
            wait.interrupt, interrupted = interrupt, time.monotonic()
        raise_if_deadlocked()
        seconds = world.timeout().total_seconds()
        if time.monotonic() > (start + seconds if interrupted is None else interrupted + _SECONDS_TO_HOLD_AN_INTERRUPT):
            break
    if (wait := current()) is not None and wait.interrupt is not None:
        raise wait.interrupt
    raise c10d.DistError(f"Timed out waiting {seconds * 1000:.0f}ms for another rank")


def lost(rank: int) -> Exception:
    return c10d.DistError(f"rank {world.rank()} waits for rank {rank}, which has left the job")
