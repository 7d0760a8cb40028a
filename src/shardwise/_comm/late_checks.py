"""Samples that lie on a GPU are compared by another thread once they have arrived, so that no step waits for them.

A verdict is taken up at a point that all ranks share, and not when it arrives, so that they raise together.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from shardwise._comm import lanes, lineage, samples, verdicts, world
from shardwise._comm.lanes import Lane
from shardwise._comm.transport import FACTS, HEADER
from shardwise._utils import callsite
from shardwise._utils.exits import check_at_exit, has_failed
from shardwise._utils.worker import Worker

# The host waits only if it is this far ahead of the GPU, which then has work for a long while.
_MOST_STEPS, _MOST_VERDICTS = 2, 1024
_SECONDS_TO_WAIT_AT_EXIT = 10.0


class _State:
    def __init__(self) -> None:
        self.worker = Worker()
        self.count = 0
        self.pending: collections.deque[Future[None]] = collections.deque()
        self.counts_at_steps: weakref.WeakKeyDictionary[object, list[int]] = weakref.WeakKeyDictionary()


_state = world.local(_State)


def submit(lane: Lane, action: str, facts: Sequence[lineage.Fact], has_gaps: bool) -> None:
    """All ranks of the lane do, at the same collective."""
    state, arrival = _state(), samples.fetch([fact[3] for fact in facts])  # type: ignore[misc]
    late, site = lanes.current().of(lane.ranks, f"{lane.label}/late"), callsite.site_here()
    compare = functools.partial(_compare, lane, late, action, site, facts, arrival, lane.is_mended, has_gaps)
    state.pending.append(state.worker.submit(compare))
    state.count += 1
    _finish_at_exit()
    _take_all_but(_MOST_VERDICTS)


def _compare(
    lane: Lane,
    late: Lane,
    action: str,
    site: callsite.Site,
    facts: Sequence[lineage.Fact],
    arrival: Callable[[], list[samples.Sample]],
    is_mended: bool,
    has_gaps: bool,
) -> None:
    arrived = arrival()
    late.advance()
    if not late.link.exchange(HEADER.pack(0, 0, hash(tuple(sample.digest for sample in arrived)), 0, 0)) & FACTS:
        return
    claims = [verdicts.claim_of(f)._replace(key=s.digest, value=s) for f, s in zip(facts, arrived, strict=True)]
    mine = verdicts.Evidence(world.rank(), f"{action}, at {callsite.line_of(site)}", claims[::-1], has_gaps=has_gaps)
    finding = late.find(mine, lane.has_drifted and not is_mended)
    if finding.complaint:
        raise verdicts.Disagreement(finding.complaint)
    lane.has_drifted |= finding.drifts


def _take_all_but(count: int, seconds: float | None = None) -> None:
    pending = _state().pending
    while len(pending) > count:
        if (error := pending.popleft().exception(seconds)) is not None:
            pending.clear()  # later ones would only repeat it
            raise error


def finish() -> None:
    """Wait for the verdicts so far, before values reach the host or a file. That waits for the GPU in any case."""
    _take_all_but(0)


def note_step(optimizer: object) -> None:
    state = _state()
    counts = state.counts_at_steps.setdefault(optimizer, [])
    counts.append(state.count)
    if len(counts) > _MOST_STEPS:
        _take_all_but(state.count - counts.pop(0))


@functools.cache
def _finish_at_exit() -> None:
    """A script may end after a plain result, such as a pipeline's loss. A rank that has failed leaves at once."""

    def finish_soon() -> None:
        if not has_failed():
            with contextlib.suppress(TimeoutError):
                _take_all_but(0, _SECONDS_TO_WAIT_AT_EXIT)

    check_at_exit(finish_soon)
