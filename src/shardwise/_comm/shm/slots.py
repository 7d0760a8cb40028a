"""Collectives through shared memory. In each round a rank fills its slot, waits for the others, and reads theirs.

Rounds alternate between two banks of slots, so that one wait is enough. A collective is over when `run` returns.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import world
from shardwise._comm.samples import memory_at
from shardwise._comm.shm import segment
from shardwise._comm.transport import HEADER, Collective, Ranks, Seal, differences

_BYTES_OF_A_BANK, _LEAST_BYTES_OF_A_SLOT, _LINE = 2**20, 2**17, 64
_MOST_BYTES_SUMMED_BY_ALL = 2**15
_REDUCE: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
_copy = ctypes.memmove


def _reduce(op: str, dtype: torch.dtype, target: int, terms: Sequence[int], nbytes: int) -> None:
    """In the order of the terms, so that all ranks get the same bits. The arguments are addresses."""
    if nbytes:
        count, combine = nbytes // dtype.itemsize, _REDUCE[op]
        with _internals.below_dispatch_modes():
            out, total, *rest = [torch.frombuffer(memory_at(at), dtype=dtype, count=count) for at in (target, *terms)]
            for term in rest:
                total = combine(total, term, out=out)


def _lines_of(nbytes: int) -> int:
    return -(-nbytes // _LINE) * _LINE


class Slots:
    """A slot holds a header, the sizes of an all-to-all, and data."""

    def __init__(self, memory: segment.Segment, ranks: Ranks) -> None:
        self._memory, self._ranks, self._count, self._me = memory, ranks, len(ranks), ranks.index(world.rank())
        self._others = [position for position in range(len(ranks)) if position != self._me]
        self._lead, self._room = self._sizes(len(ranks))
        starts = [memory.address + index * (self._lead + self._room) for index in range(2 * len(ranks))]
        self._banks = [[start + self._lead for start in half] for half in (starts[: len(ranks)], starts[len(ranks) :])]
        self._heads = [[memory_at(data - self._lead) for data in bank] for bank in self._banks]
        self._bank = 0
        self._seal: Seal | None = None

    @staticmethod
    def _sizes(count: int) -> tuple[int, int]:
        return _LINE + _lines_of(16 * count), _lines_of(max(_BYTES_OF_A_BANK // count, _LEAST_BYTES_OF_A_SLOT))

    @classmethod
    def open(cls, lane: str, ranks: Ranks) -> Slots | None:
        memory = segment.share(lane, ranks, 2 * len(ranks) * sum(cls._sizes(len(ranks))), 2 * len(ranks))
        return None if memory is None else cls(memory, ranks)

    @property
    def _mine(self) -> int:
        return self._banks[self._bank][self._me]

    def _meet(self) -> None:
        memory, bank = self._memory, self._bank
        for position in self._others:
            memory.post(2 * position + bank)
        for _ in self._others:
            memory.take(2 * self._me + bank)
        self._bank = 1 - bank

    def exchange(self, header: bytes) -> int:
        heads, found = self._heads[self._bank], 0
        heads[self._me][: HEADER.size] = header
        self._meet()
        for position in self._others:
            found |= differences(header, heads[position][: HEADER.size])
        return found

    def _round(self) -> list[int]:
        """Every rank's data, once all have filled their slots. The first round of a collective has its header."""
        slots, seal, self._seal = self._banks[self._bank], self._seal, None
        if seal is None:
            self._meet()
        else:
            seal.judge(self.exchange(seal.header))
        return slots

    def run(self, collective: Collective, buffers: Sequence[Tensor], seal: Seal) -> None:
        self._seal = seal
        getattr(self, f"_{collective.kind}")(collective, *buffers)

    def _all_reduce(self, collective: Collective, tensor: Tensor) -> None:
        address, total, op, dtype = tensor.data_ptr(), tensor.nbytes, collective.op, tensor.dtype
        for start in range(0, total, self._room):
            here, size = address + start, min(self._room, total - start)
            _copy(self._mine, here, size)
            slots = self._round()
            if self._count == 2 or size <= _MOST_BYTES_SUMMED_BY_ALL:
                _reduce(op, dtype, here, slots, size)
                continue
            share = _lines_of(-(-size // self._count))
            bounds = [min(size, position * share) for position in range(self._count + 1)]
            first, last = bounds[self._me : self._me + 2]
            _reduce(op, dtype, self._mine, [slot + first for slot in slots], last - first)
            for slot, first, last in zip(self._round(), bounds, bounds[1:]):
                _copy(here + first, slot, last - first)

    def _broadcast(self, collective: Collective, tensor: Tensor) -> None:
        address, total, root = tensor.data_ptr(), tensor.nbytes, self._ranks.index(collective.root)
        for start in range(0, total, self._room):
            size = min(self._room, total - start)
            if root == self._me:
                _copy(self._mine, address + start, size)
                self._round()
            else:
                _copy(address + start, self._round()[root], size)

    def _all_gather(self, collective: Collective, rows: Tensor, row: Tensor) -> None:
        target, source, total = rows.data_ptr(), row.data_ptr(), row.nbytes
        for start in range(0, total, self._room):
            size = min(self._room, total - start)
            _copy(self._mine, source + start, size)
            for position, slot in enumerate(self._round()):
                _copy(target + position * total + start, slot, size)

    def _reduce_scatter(self, collective: Collective, row: Tensor, rows: Tensor) -> None:
        target, source, total = row.data_ptr(), rows.data_ptr(), row.nbytes
        room = self._room // self._count // _LINE * _LINE
        for start in range(0, total, room):
            size = min(room, total - start)
            for position in range(self._count):
                _copy(self._mine + position * room, source + position * total + start, size)
            _reduce(collective.op, row.dtype, target + start, [slot + self._me * room for slot in self._round()], size)

    def _all_to_all(self, collective: Collective, arriving: Tensor, leaving: Tensor) -> None:
        received, sent = ([count * leaving.itemsize for count in counts] for counts in collective.splits)
        self._swap(arriving.data_ptr(), received, leaving.data_ptr(), sent)

    def _send_recv(self, collective: Collective, arriving: Tensor, leaving: Tensor) -> None:
        received, sent = ([0, t.nbytes] if self._me == 0 else [t.nbytes, 0] for t in (arriving, leaving))
        self._swap(arriving.data_ptr(), received, leaving.data_ptr(), sent)

    def _swap(self, target: int, received: list[int], source: int, sent: list[int]) -> None:
        count, me = self._count, self._me
        room, table = self._room // (count - 1), ctypes.c_int64 * (2 * count)
        targets, sources = list(accumulate(received, initial=target)), list(accumulate(sent, initial=source))
        table.from_address(self._mine - self._lead + _LINE)[:] = [*sent, *received]
        start, longest = 0, 1
        while start < longest:
            for peer in self._others:
                if sent[peer] > start:
                    place = self._mine + (peer - (peer > me)) * room
                    _copy(place, sources[peer] + start, min(room, sent[peer] - start))
            slots = self._round()
            if not start:
                longest = self._longest([table.from_address(slot - self._lead + _LINE)[:] for slot in slots])
            for peer in self._others:
                if received[peer] > start:
                    place = slots[peer] + (me - (me > peer)) * room
                    _copy(targets[peer] + start, place, min(room, received[peer] - start))
            start += room
        _copy(targets[me], sources[me], sent[me])

    def _longest(self, tables: list[list[int]]) -> int:
        """The most bytes that one rank sends another. All ranks see all sizes, so they raise together."""
        sent, received = [row[: self._count] for row in tables], [row[self._count :] for row in tables]
        if list(map(list, zip(*sent))) != received:
            raise RuntimeError(
                f"the ranks of an all-to-all send {sent} bytes, but expect {received}; "
                "all ranks must run the same ops on the same tensors"
            )
        return max(size for sender, row in enumerate(sent) for size in (*row[:sender], *row[sender + 1 :]))
