"""Run a step that can fail on some ranks, so that it either succeeds or raises the same error on all of them."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from shardwise._comm import agreement, collectives, late_checks, mesh, observer, world

_T = TypeVar("_T")
Gather = Callable[[Any], list[Any]]


def gather_from_all(value: _T) -> list[_T]:
    return collectives.gather_objects(value, collectives.all_ranks())


def together(step: Callable[[], _T], gather: Gather = gather_from_all) -> list[_T]:
    """Every rank's result of `step`. If it raises anywhere, all ranks raise the error of the first that failed."""
    result, error = None, None
    try:
        result = step()
    except Exception as raised:
        error = raised
    outcomes = gather((result, None if error is None else portable(error)))
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            first = error if error is not None and rank == world.rank() else failure
            if not all(other is not None for _, other in outcomes):
                first.add_note(f"This happened on rank {rank}.")
            raise first
    return [result for result, _ in outcomes]


def portable(error: BaseException) -> BaseException:
    try:
        copied: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copied


def wait_for_all_ranks(what: str) -> None:
    """For calls that people make on one rank out of habit, where a collective would pair with an unrelated one."""
    if world.world_size() == 1:
        return
    mesh.start()
    late_checks.finish()
    for watcher in observer.active:
        watcher.meeting(observer.Collective("barrier", collectives.all_ranks(), 0))
    try:
        agreement.compare(collectives.all_ranks(), what)
    except RuntimeError as error:
        error.add_note(f"Call {what} on every rank, not under `if rank == 0`.")
        raise
    late_checks.finish()  # of what that header carried, or each rank would hear of it at another point
