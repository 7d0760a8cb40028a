"""What ranks tell each other about a batch. While all is well it takes one sum of three numbers, and no gather."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import xxhash

from shardwise._comm import collectives, lineage, world
from shardwise._comm.transport import Collective, Ranks

_HEADER_BYTES = 64
Run = Callable[..., None]  # takes a collective and its buffers


class Claim(NamedTuple):
    """That all of `ranks` have this digest."""

    digest: str
    ranks: Sequence[int]


class Tally(NamedTuple):
    is_well: bool  # all claims hold, and no rank is in trouble
    has_drawn: bool  # on any rank


def tally(claims: Sequence[Claim], is_in_trouble: bool, has_drawn: bool, run: Run = collectives.run) -> Tally:
    """The first rank of a claim subtracts its digest once for each of the others, which add theirs."""
    if not world.has_peers():
        return Tally(False, has_drawn)
    balance = 0
    for number, (digest, ranks) in enumerate(claims):
        term = xxhash.xxh3_64_intdigest(f"{number} {ranks[0]} {digest}".encode()) % 2**40
        balance += term * (1 - len(ranks) if ranks[0] == world.rank() else 1)
    terms = torch.tensor([balance, is_in_trouble, has_drawn], device="cpu")
    run(Collective("all_reduce", collectives.all_ranks(), terms.nbytes, purpose="the loader's next batch"), terms)
    balance, troubles, draws = terms.tolist()
    return Tally(not balance and not troubles, draws > 0)


def swap(data: bytes, room: int, groups: Sequence[Ranks], run: Run = collectives.run) -> dict[int, bytes]:
    """By rank, the `data` of those in the first group, and of their peers in the next. All of it fits `room`."""
    if not room:
        return {}
    width = room + _HEADER_BYTES
    rows = torch.frombuffer(bytearray(pickle.dumps((world.rank(), data)).ljust(width, b"\0")), dtype=torch.uint8)
    for ranks in groups:
        if len(ranks) > 1:
            mine, rows = rows, rows.new_empty(len(rows) * len(ranks))
            run(Collective("all_gather", ranks, rows.nbytes), rows, mine)
    return dict(pickle.loads(row.numpy().tobytes()) for row in rows.view(-1, width))


def leave_to_next_collective(*parts: object) -> None:
    """Whichever collective comes next compares these between its ranks, before any value from it can be read."""
    lineage.record(collectives.all_ranks(), xxhash.xxh3_64_intdigest(repr(parts).encode()), None)
