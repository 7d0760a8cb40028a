"""Reading a stage's values between passes, as in `p.grad.norm().item()`. The stage posts them and never waits.

So its ranks may also read alone. Reads are told apart by the user's calls that lead to them, and then by their order.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import os
import sys
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from shardwise import _internals
from shardwise._comm import store, world
from shardwise._parallel.pipeline.progress import Progress, passes, post_progress
from shardwise._tensor import convert, non_member, tracing
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._utils import callsite
from shardwise._utils.exits import check_at_exit, has_failed

_MOST_BYTES = 2**20
_SECONDS_TO_WAIT = 60.0
_PASSES_TO_KEEP = 256  # a value that no other rank has read by then was for its stage alone


class _Place(NamedTuple):
    lane: str
    number: int  # of the pass before
    line: str


Counts = dict[_Place, int]


class _Reads:
    def __init__(self) -> None:
        self.counts: collections.Counter[_Place] = collections.Counter()
        self.posted: collections.deque[tuple[int, str]] = collections.deque()


_reads = world.local(_Reads)


def read(tensor: DistTensor, what: str) -> Tensor | None:
    layout, me, reads, number = tensor._spec.layout, world.rank(), _reads(), passes().begun
    if tensor.numel() * tensor.dtype.itemsize > _MOST_BYTES or _internals.current_graph_task() >= 0:
        return None
    tracing.refuse("it reads a stage's values")
    while reads.counts and (oldest := next(iter(reads.counts))).number < number - _PASSES_TO_KEEP:
        del reads.counts[oldest]
    first = layout.grid.ranks[0]
    lane = f"value/{first}/{callsite.site(what)}"
    place = _Place(lane, number, os.path.basename(callsite.user_line()))
    reads.counts[place] += 1
    _compare_at_exit()
    serial = number * 2**32 + reads.counts[place]
    key = f"{lane}/{serial}/{zlib.crc32(repr((layout, tensor.dtype)).encode())}"
    notice = non_member.Notice(key, first, world.world_size() - len(layout.grid.ranks), lane, serial)
    shard = convert.local_in(tensor.detach(), layout.replicated())
    if me == first:
        notice.post(shard.cpu().clone())
        reads.posted.append((number, key))
        while reads.posted[0][0] < number - _PASSES_TO_KEEP:
            store.remove(reads.posted.popleft()[1])
    if layout.grid.coordinate(me) is not None:
        return shard
    if (complaint := _await_value(notice, what, number)) is not None:
        reads.counts[place] -= 1  # the stage has not counted it
        raise RuntimeError(f"at {callsite.user_line()} rank {me} needs values of a pipeline's stage, {complaint}")
    shared: Tensor = notice.read(what)
    return shared


def _await_value(notice: non_member.Notice, what: str, number: int) -> str | None:
    """None once it is posted; otherwise why it will not be."""
    key, first, advice = notice.key, notice.sender, f"call {what} on all ranks, and only print on one"
    # The stage may be waiting for this rank where we cannot see it, as in torch's own barrier.
    seconds = min(_SECONDS_TO_WAIT, world.timeout().total_seconds() / 2)

    def has_moved_on() -> bool:
        progress = store.peek(f"progress/{first}")
        return progress is not None and progress.begun > number

    with notice.waiting(what):
        is_in_time = store.poll(lambda: store.peek(key) is not None or has_moved_on(), seconds)
    if store.peek(key) is not None:
        return None
    if is_in_time:
        return f"whose rank {first} did not run this line; {advice}"
    return (
        f"whose rank {first} has not run this line within {seconds:g} s; {advice}. "
        "If that rank is only slow, call shardwise.barrier() first"
    )


def take_counts() -> Counts:
    reads = _reads()
    taken, reads.counts = dict(+reads.counts), collections.Counter()
    return taken


def _compare(place: _Place, first: tuple[int, int], second: tuple[int, int]) -> None:
    """A rank that made only some of a stage's reads at one line, as in a loop, may have got the others' values."""
    (other, expected), (rank, count) = first, second
    if count != expected:
        raise RuntimeError(
            f"rank {other} read {expected} of a stage's values at {place.line} and rank {rank} read {count}, "
            "so they may be mixed up; read each on all ranks, and only print on one"
        )


def compare_counts(counts: Sequence[Counts], ranks: Sequence[int]) -> None:
    first: dict[_Place, tuple[int, int]] = {}
    for rank, own in zip(ranks, counts, strict=True):
        for place, count in own.items():
            _compare(place, first.setdefault(place, (rank, count)), (rank, count))


def _compare_last_counts(pid: int) -> None:
    """No step follows these reads. Whichever rank ends later finds the other's count, so that none waits."""
    if os.getpid() != pid or has_failed() or not world.has_peers():  # forked, failed or left
        return
    with contextlib.suppress(store.StoreError):  # its host has ended
        for place, count in take_counts().items():
            own = world.rank(), count
            _compare(place, store.first_posted(f"{store.prefix()}/reads/{place.lane}/{place.number}", own), own)


@functools.cache
def _compare_at_exit() -> None:
    check_at_exit(functools.partial(_compare_last_counts, os.getpid()))


@functools.cache
def end_reads_at_exit() -> None:
    """For a stage's first rank: one that reads alone at the end of a script must not wait for it."""

    def post() -> None:
        with contextlib.suppress(RuntimeError, ValueError):  # the job has ended already
            post_progress(Progress(sys.maxsize, sys.maxsize))

    atexit.register(post)
