"""A lane: one order of collectives among some ranks, with what those ranks have learnt about each other."""

from __future__ import annotations

import functools
import hashlib
import threading
import weakref

from shardwise._comm import lineage, store, verdicts, waits, world
from shardwise._comm.forecast import Forecast
from shardwise._comm.lineage import Lineage
from shardwise._comm.shm.pipe import Pipe
from shardwise._comm.shm.slots import Slots
from shardwise._comm.sockets import Sockets
from shardwise._comm.transport import Ranks
from shardwise._comm.verdicts import Evidence, Finding

_MOST_BY_IDENTITY = 256


class Lane:
    def __init__(self, ranks: Ranks, label: str, bit: int) -> None:
        self.ranks, self.label, self.bit = ranks, label, bit
        self.name = hashlib.sha256(repr((ranks, label)).encode()).hexdigest()[:24]
        self.is_everyone = len(ranks) == world.world_size()
        self.lock = threading.Lock()
        self.number, self._reached = 0, waits.reached()
        self.is_broken = False  # a collective was left halfway
        self.is_contended = False
        self.forecast = Forecast()
        self.generators_differ, self.draws = False, 0
        # This rank may learn of a drift late, and `must_mend` once all ranks know.
        self.has_drifted = self.must_mend = self.is_mended = False
        self.mended: weakref.WeakSet[object] = weakref.WeakSet()  # optimizers
        self._within: dict[int, tuple[Ranks, bool]] = {}

    @functools.cached_property
    def link(self) -> Slots | Sockets:
        return Slots.open(self.name, self.ranks) or Sockets(self.name, self.ranks)

    @functools.cached_property
    def pipe(self) -> Pipe | None:
        return Pipe.open(f"{self.name}/pipe", self.ranks)

    def advance(self) -> int:
        self.number = self._reached[self.name] = self.number + 1
        return self.number

    def lies_within(self, ranks: Ranks) -> bool:
        known = self._within.get(id(ranks))
        if known is None:
            if len(self._within) >= _MOST_BY_IDENTITY:
                self._within.clear()
            known = self._within[id(ranks)] = ranks, set(ranks).issuperset(self.ranks)
        return known[1]

    def carried(self) -> list[Lineage]:
        """The lineages that its next collective compares: that of the running op, and the histories."""
        running = lineage.running.lineage
        is_shared = running is not None and (running.grid is None or self.lies_within(running.grid.ranks))
        found = [running] if running is not None and is_shared else []
        for ranks, history in lineage.histories().items():
            if self.lies_within(ranks):
                found.append(history)
        return found

    def find(self, mine: Evidence, awaits_mending: bool) -> Finding:
        """All ranks compare their evidence with the first one's, through the store, and get the same finding."""
        key, finding = f"{store.prefix()}/evidence/{self.name}/{self.number}", Finding()
        if mine.rank == self.ranks[0]:
            store.post(key, mine)
        else:
            finding = verdicts.compare(store.read(key, len(self.ranks) - 1), mine, awaits_mending)
        return store.combine(f"{key}/findings", self.ranks, finding, verdicts.merged)


class Lanes:
    def __init__(self) -> None:
        self.all: dict[tuple[Ranks, str], Lane] = {}
        # Hashing thousands of ranks costs more than an op, and plans ask with the same tuple each time.
        self._by_identity: dict[tuple[int, str], tuple[Ranks, Lane]] = {}

    def of(self, ranks: Ranks, label: str = "") -> Lane:
        known = self._by_identity.get((id(ranks), label))
        if known is None:
            if len(self._by_identity) >= _MOST_BY_IDENTITY:
                self._by_identity.clear()
            lane = self.all.get((ranks, label)) or Lane(ranks, label, 1 << len(self.all))
            known = self._by_identity[id(ranks), label] = ranks, self.all.setdefault((ranks, label), lane)
        return known[1]

    def within(self, ranks: Ranks) -> list[Lane]:
        """The lanes of ordinary collectives among some of `ranks`, in an order that all ranks share."""
        found = [lane for lane in list(self.all.values()) if not lane.label and lane.lies_within(ranks)]
        return sorted(found, key=lambda lane: lane.name)


current = world.local(Lanes)
