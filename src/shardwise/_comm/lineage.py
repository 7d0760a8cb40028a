"""How a tensor came to be: a digest of its ops, and a trail to the values in them that ranks must have in common.

It is kept for each tensor and not for the rank, since one rank may run extra ops for its log. Values stay out of the
digest, as they are compared with a tolerance.
"""

from __future__ import annotations

import contextlib
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardwise._comm import settings, world
from shardwise._comm.samples import Sample
from shardwise._comm.transport import Ranks
from shardwise._layout.grid import Grid
from shardwise._utils.callsite import Site

NUMBER, OPERAND, SOURCE, WEIGHT, GRADIENT, GENERATOR, SETTING, TURN, REPLICA = range(9)
# A hash of the value, one of the kinds above, the op that read it, the value, where, and whether it no longer counts.
Fact = tuple[int, int, str, Sample | float, Site, Callable[[], bool] | None]
# A node of a trail is [the lanes that have compared it as bits, a Fact or None, *earlier nodes]. Once all ranks of
# the job have compared it, it is emptied. Once it is too old, only the bits stay.
Node = list[Any]
_BYTES_OF_A_NODE = 512
_BYTES_OF_A_GENERATION = 2**22

checks_values = settings.is_on("SHARDWISE_SPOT_CHECK")


class Lineage:
    """A tensor shares it with its aliases. A view has its own, and writes to that of its `base`."""

    __slots__ = ("base", "digest", "grid", "origin", "title", "trail")
    is_open = accumulates = False

    def __init__(self, digest: int = 0, trail: Node | None = None, grid: Grid | None = None, title: str = "") -> None:
        self.digest, self.trail = digest, trail
        self.grid = grid  # whose ranks must agree on it; None for those of any collective that carries it
        self.title = title  # what its collectives are for
        self.base: Lineage | None = None
        self.origin = 0  # tells a source from others like it, for life


class Open(Lineage):
    """That of a backward pass. Ops in it keep their own, and if it `accumulates` it goes into the histories."""

    is_open = True


class _Running(threading.local):
    lineage: Lineage | None = None  # of the outermost op, whose collectives carry it


running = _Running()


@contextlib.contextmanager
def carrying(lineage: Lineage) -> Iterator[None]:
    outer, running.lineage = running.lineage, lineage
    try:
        yield
    finally:
        running.lineage = outer


def untracked() -> contextlib.AbstractContextManager[None]:
    """For work of ours that hands ops other numbers or plain tensors on each rank, on purpose."""
    return carrying(Lineage())


def labelled(title: str) -> contextlib.AbstractContextManager[None]:
    """For collectives of ours outside any op, which ranks must not take for others of the same size."""
    return carrying(Lineage(mark_of(title), title=title))


def mark_of(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


class _Generations:
    """Bounds the memory of trails that some group of ranks never gets to compare."""

    def __init__(self) -> None:
        self.young: list[Node] = []
        self.old: list[Node] = []
        self.nbytes = 0


_generations = _Generations()


def extended(trail: Node | None, fact: Fact | None, other: Node | None = None, nbytes: int = 0) -> Node:
    """A new node, after `trail` and `other`."""
    node, kept = [0, fact, trail, other], _generations
    kept.young.append(node)
    kept.nbytes += _BYTES_OF_A_NODE + nbytes
    if kept.nbytes > _BYTES_OF_A_GENERATION:
        for aged in kept.old:
            del aged[1:]
        kept.young, kept.old, kept.nbytes = [], [node for node in kept.young if node], 0
    return node


def with_sample(
    trail: Node | None,
    kind: int,
    user: str,
    sample: Sample | None,
    site: Site,
    is_void: Callable[[], bool] | None = None,
) -> Node | None:
    if sample is None:
        return trail
    return extended(trail, (sample.digest, kind, user, sample, site, is_void), None, len(sample.data))


def with_number(trail: Node | None, kind: int, user: str, value: float, site: Site) -> Node:
    # Python gives -1 the hash of -2, and every NaN one of its own.
    return extended(trail, (hash(value * 3) if value == value else 0, kind, user, value, site, None))


def joined(trail: Node | None, other: Node | None) -> Node | None:
    if not other or other is trail:
        return trail
    return extended(trail, None, other) if trail else other


def unseen(trails: Iterable[Node | None], bit: int) -> tuple[list[Node], bool]:
    """The nodes that a lane has yet to compare, now marked with its bit, and whether any was too old to be kept."""
    nodes, has_gaps, waiting = [], False, list(trails)
    while waiting:
        node = waiting.pop()
        if node and not node[0] & bit:
            node[0] |= bit
            if len(node) == 1:
                has_gaps = True
            else:
                nodes.append(node)
                waiting += node[2:]
    return nodes, has_gaps


# What has changed weights or gradients, by the ranks that must agree on it. Every collective among them carries it.
histories = world.local(dict[Ranks, Lineage])


def record(ranks: Ranks, digest: int, trail: Node | None) -> None:
    known = histories()
    if (history := known.get(ranks)) is None:
        history = known[ranks] = Lineage()
        for each in sorted(known):  # ranks may begin theirs in other orders, and compare them in one
            known[each] = known.pop(each)
    history.digest, history.trail = hash((history.digest, digest)), joined(history.trail, trail)
