"""The transport of a job with several ranks: it compares each collective's headers before its data can be read.

The data then goes through shared memory or the backend. While no header differs, nothing else is sent.
"""

from __future__ import annotations

import functools
import operator
import sys
import threading
from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

from shardwise import _internals
from shardwise._comm import lanes, late_checks, lineage, store, verdicts, waits, world
from shardwise._comm.backend import Backend
from shardwise._comm.forecast import HeadStart
from shardwise._comm.lanes import Lane
from shardwise._comm.lineage import Fact
from shardwise._comm.samples import ON_A_GPU
from shardwise._comm.shm.slots import Slots
from shardwise._comm.sockets import Sockets
from shardwise._comm.transport import (
    DESCRIPTION,
    DIGEST,
    DONE,
    DRIFT,
    FACTS,
    GENERATOR,
    HEADER,
    STARTED,
    THREADS,
    Collective,
    Ranks,
    Transport,
    Work,
)
from shardwise._comm.verdicts import Disagreement, Evidence
from shardwise._utils import callsite, generators

_SECONDS_TO_WAIT_AT_A_DRAW = 5.0
_BYTES_OF_A_GENERATORS_HEAD = 64  # its seed, its place in its block of words, and the first of those
_key_of = operator.itemgetter(0)
_mark_of = functools.lru_cache(maxsize=4096)(lambda *parts: lineage.mark_of(repr(parts)))


usual_generator = world.local(lambda: generators.default_for(world.device()))


def digest_of(generator: torch.Generator, most_bytes: int = sys.maxsize) -> int:
    return xxhash.xxh3_64_intdigest(_internals.generator_bytes(generator, most_bytes)) >> 4


def _description(collective: Collective, buffers: Sequence[Tensor]) -> int:
    size: object = collective.nbytes
    if collective.kind == "all_to_all":  # its ranks may each send other amounts
        size = None
    elif collective.kind == "send_recv":
        size = tuple(buffer.nbytes for buffer in buffers)[:: 1 if world.rank() == collective.ranks[0] else -1]
    form = (buffers[0].dtype, buffers[0].is_cpu) if buffers else None
    return _mark_of(collective.kind, size, collective.op, collective.root, form, collective.purpose)


def _action() -> str:
    wait = waits.current()
    assert wait is not None
    return wait.in_words(sys._getframe(1))


class _Seal:
    """A collective's header, and what is needed to judge it."""

    def __init__(self, collective: Collective, description: int, lane: Lane, flags: int = 0) -> None:
        self.collective, self.description, self.lane = collective, description, lane
        self.digest, trails = 0, []
        for carried in () if collective.is_bare else lane.carried():
            self.digest += carried.digest >> 8
            trails.append(carried.trail)
        self.nodes, self.has_gaps = lineage.unseen(trails, lane.bit)
        self.facts: list[Fact] = [node[1] for node in self.nodes if node[1] is not None]
        state = digest_of(usual_generator(), _BYTES_OF_A_GENERATORS_HEAD) if lineage.checks_values else 0
        flags += DRIFT * (lane.has_drifted and not lane.must_mend) + THREADS * lane.is_contended
        self.keys = tuple(map(_key_of, self.facts))
        self.header = HEADER.pack(self.description, hash(self.digest), hash(self.keys), state, flags)

    def judge(self, differences: int) -> None:
        lane = self.lane
        lane.generators_differ, lane.draws = bool(differences & GENERATOR), 0
        are_alike = not differences & (DESCRIPTION | DIGEST | FACTS | THREADS) or self._look_closer(differences)
        if differences & DRIFT:
            lane.must_mend = lane.has_drifted = True
        if are_alike and ON_A_GPU in self.keys:
            late_checks.submit(lane, _action(), [fact for fact in self.facts if fact[0] == ON_A_GPU], self.has_gaps)
        if lane.is_everyone:
            for node in self.nodes:
                node.clear()

    def _look_closer(self, differences: int) -> bool:
        """Whether all ranks have the same kinds of facts, which a gap in a trail may prevent."""
        lane, size = self.lane, f" ({self.collective.nbytes} bytes)" if self.collective.nbytes else ""
        place = f"{_action()}{size}, at {callsite.user_lines()}"
        claims = [verdicts.claim_of(fact) for fact in reversed(self.facts)]
        is_off_main_thread = threading.current_thread() is not threading.main_thread()
        mine = Evidence(world.rank(), place, claims, self.description, self.digest, self.has_gaps, is_off_main_thread)
        complaint, drifts, are_alike = lane.find(mine, lane.has_drifted and not lane.is_mended)
        if differences & THREADS:
            complaint, lane.is_contended = complaint or verdicts.racing_threads(place), False
        if complaint is not None:
            for node in filter(None, self.nodes):
                node[0] &= ~lane.bit  # so that trying again fails again
            lineage.histories().clear()
            raise Disagreement(complaint)
        if drifts:
            lane.must_mend = lane.has_drifted = True
        return are_alike


class Agreeing(Transport):
    def __init__(self, backend: Backend) -> None:
        self.backend, self._lanes = backend, lanes.current()

    def start(self, collective: Collective, buffers: Sequence[Tensor]) -> Work:
        lane = self._lanes.of(collective.ranks, collective.lane)
        if collective.kind in ("send", "recv"):
            return self._start_one_way(collective, buffers[0], lane)
        if not lane.lock.acquire(blocking=False):
            lane.is_contended = True
            waits.until(functools.partial(lane.lock.acquire, timeout=waits.SECONDS_OF_AN_ATTEMPT))
        try:
            if lane.is_broken:
                raise RuntimeError(f"an earlier collective among ranks {lane.ranks} was left halfway; restart the job")
            with waits.Wait(collective, lane.name, lane.advance()) as wait:
                lane.is_broken = True
                work = self._start_sealed(collective, buffers, lane)
                lane.is_broken = False
                if work is not DONE and not collective.is_async and collective.kind != "send_recv":
                    work.wait()
                    return DONE
            return work if work is DONE else _Recorded(work, wait)
        except Disagreement:
            lane.is_broken = False
            raise
        finally:
            lane.lock.release()

    def _start_sealed(self, collective: Collective, buffers: Sequence[Tensor], lane: Lane) -> Work:
        link, description = lane.link, _description(collective, buffers)
        if buffers and buffers[0].is_cpu and isinstance(link, Slots):
            link.run(collective, buffers, _Seal(collective, description, lane))
            return DONE
        if isinstance(link, Sockets) and lane.forecast.foresees(description):
            work = self._start_beside_header(collective, buffers, description, lane, link)
        else:
            # First, since gloo aborts on a message of the wrong size, and NCCL's stream could never be used again.
            seal = _Seal(collective, description, lane)
            differences = link.exchange(seal.header)
            if differences & STARTED:
                lane.forecast.match(self.backend)
            seal.judge(differences)
            work = self.backend.start(collective, buffers) if buffers else DONE
        lane.forecast.learn(description, collective, buffers)
        return work

    def _start_beside_header(
        self, collective: Collective, buffers: Sequence[Tensor], description: int, lane: Lane, link: Sockets
    ) -> Work:
        early = HeadStart(self.backend, collective, buffers)
        try:
            seal = _Seal(collective, description, lane, STARTED)
            seal.judge(link.exchange(seal.header, early.wait_a_moment))
        except Disagreement:
            early.undo()
            raise
        except BaseException:
            early.abandon()
            raise
        work: Work = early.work
        return work

    def _start_one_way(self, collective: Collective, tensor: Tensor, lane: Lane) -> Work:
        """The other end may be far ahead or behind, so these have labels of their own in place of headers."""
        with waits.Wait(collective, lane.name, lane.advance()) as wait:
            pipe = lane.pipe if tensor.is_cpu else None
            work = self.backend.start(collective, [tensor]) if pipe is None else pipe.start(collective, tensor)
        return work if work is DONE else _Recorded(work, wait)


class _Recorded:
    def __init__(self, work: Work, wait: waits.Wait) -> None:
        self._work, self._wait = work, wait

    def wait(self) -> None:
        with self._wait:
            self._work.wait()


def install() -> None:
    if world.has_peers():
        world.current.state.pop(lanes.current, None)
        world.current.transport = Agreeing(world.current.backend)


def compare(ranks: Ranks, purpose: str, is_bare: bool = False) -> None:
    """Exchange headers alone. All of `ranks` call this, and it returns once they have."""
    if len(ranks) > 1 and world.has_peers():
        Agreeing(world.current.backend).start(Collective("header", ranks, 0, purpose=purpose, is_bare=is_bare), ())


def check_draw(ranks: Ranks, digest: int, fact: Fact) -> None:
    """After a draw on a mesh whose generators differed at its last collective, as the result may be read at once.

    One rank may draw alone for its log, so this goes through the store, and gives up on ranks that do not come.
    """
    for lane in lanes.current().within(ranks):
        if not lane.generators_differ or (fact[4], lane) in _lonely():
            continue
        lane.draws += 1
        key = f"{store.prefix()}/draw/{lane.name}/{lane.number}/{lane.draws}/{digest}"
        mine = Evidence(world.rank(), f"a draw, at {callsite.user_lines()}", [verdicts.claim_of(fact)])
        sides = store.swap(key, lane.ranks, mine, _SECONDS_TO_WAIT_AT_A_DRAW)
        if len(sides) < len(lane.ranks):
            _lonely().add((fact[4], lane))
        for other in sides[1:]:
            if other.claims[0].key != sides[0].claims[0].key:
                raise Disagreement(verdicts.differing_values(sides[0], other, sides[0].claims[0], other.claims[0]))


_lonely = world.local(set[object])
