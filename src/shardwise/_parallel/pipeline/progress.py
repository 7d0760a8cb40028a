"""How far each stage has come, so that no rank waits for what a stage has gone past."""

from __future__ import annotations

from typing import NamedTuple

from shardwise._comm import store, world


class _Passes:
    begun = 0  # the same on all ranks


passes = world.local(_Passes)


class Progress(NamedTuple):
    """The numbers of a stage's latest passes, by which others know what they need not wait for."""

    begun: int
    ended: int
    has_failed: bool = False


def post_progress(progress: Progress) -> None:
    store.post(f"progress/{world.rank()}", progress)
