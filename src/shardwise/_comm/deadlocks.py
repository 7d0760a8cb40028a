"""Finds ranks that wait for each other in different groups, and so never exchange a header.

A thread posts a long wait in the store, and follows the posts of the ranks that it is for. A cycle is an error at
once; a rank that is only slow has posted nothing.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
import random
import sys
import threading
import time
from types import FrameType
from typing import NamedTuple

from shardwise._comm import store, verdicts, waits, world
from shardwise._comm.transport import Ranks
from shardwise._utils import callsite

_SECONDS_OF_A_TICK = 0.2
_TICKS_UNTIL_A_SEARCH, _TICKS_OF_A_LOOK = 5, 15
_MOST_POSTS_READ = 32


class _Post(NamedTuple):
    lane: str
    number: int
    ranks: Ranks
    place: str
    reached: dict[str, int]

    def is_for(self, rank: int, theirs: _Post) -> bool:
        """Posts may be old. But where each rank was short of the one before's collective, none can have gone on."""
        return rank in self.ranks and theirs.reached.get(self.lane, 0) < self.number


def _cycle_through(mine: _Post) -> dict[int, _Post] | None:
    """In a large group it asks only some ranks: one that is out of step sees it in nearly any other's post."""
    me, sampler = world.rank(), random.Random()
    paths, asked = [{me: mine}], {me}
    for path in paths:
        last = next(reversed(path.values()))
        if len(path) > 1 and last.is_for(me, mine):
            return path
        others = [rank for rank in last.ranks if rank not in asked]
        for rank in sampler.sample(others, min(len(others), (_MOST_POSTS_READ - len(asked)) // 2)):
            theirs = store.peek(f"{store.prefix()}/wait/{rank}")
            if theirs is not None and last.is_for(rank, theirs):
                asked.add(rank)
                paths.append({**path, rank: theirs})
    return None


def _only_wait() -> tuple[int, waits.Wait | None]:
    """With its thread, which need not be the main one: a pipeline's threads take turns."""
    running = waits.running.copy().items()
    found = [(thread, wait) for thread, wait in running if wait and wait.collective.lane != waits.UNATTENDED]
    return found[0] if len(found) == 1 else (0, None)


def _search(wait: waits.Wait, frame: FrameType, is_first: bool) -> None:
    me, prefix = world.rank(), store.prefix()
    place = f"{wait.in_words(frame)}, at {callsite.user_lines(frame)}"
    mine = _Post(wait.lane, wait.number, wait.collective.ranks, place, waits.reached().copy())
    if _only_wait()[1] is not wait:
        return
    if is_first:
        store.post(f"{prefix}/wait/{me}", mine)
    if cycle := _cycle_through(mine):
        complaint = verdicts.waiting_for_each_other({rank: post.place for rank, post in cycle.items()})
        for rank, post in cycle.items():
            store.post(f"{prefix}/deadlock/{rank}/{post.lane}/{post.number}", complaint)
    _look(wait)


def _look(wait: waits.Wait) -> None:
    wait.deadlock = store.peek(f"{store.prefix()}/deadlock/{world.rank()}/{wait.lane}/{wait.number}")


def _watch(job: world.World) -> None:
    # The launcher reads this file when it has to say where a stuck rank is.
    record = pathlib.Path(os.environ.get("SHARDWISE_WAIT_RECORD") or os.devnull)
    last, ticks, due, is_recorded = None, 0, 0, False
    while True:
        time.sleep(_SECONDS_OF_A_TICK)
        thread, wait = _only_wait()
        ticks, due = (ticks + 1, due) if wait is last else (0, _TICKS_UNTIL_A_SEARCH)
        last = wait
        with contextlib.suppress(RuntimeError, ValueError, OSError, KeyError):  # the job is ending
            if ticks <= 1 and (is_recorded or (wait is not None and ticks)):
                is_recorded = wait is not None and ticks == 1
                record.write_text(wait.in_words(sys._current_frames()[thread]) if wait and is_recorded else "")
            if wait is not None and wait.lane and ticks >= due and world.current is job:
                # The rank that closes a cycle finds it in its first search, so the others may ease off.
                due += ticks // 2
                _search(wait, sys._current_frames()[thread], ticks == _TICKS_UNTIL_A_SEARCH)
            elif wait is not None and wait.lane and ticks > _TICKS_UNTIL_A_SEARCH and ticks % _TICKS_OF_A_LOOK == 0:
                _look(wait)


@functools.cache
def watch() -> None:
    threading.Thread(target=_watch, args=(world.current,), name="shardwise-waits", daemon=True).start()
