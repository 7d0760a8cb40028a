"""The one way out of a rank: a collective as data, and the interface of whatever carries it."""

from __future__ import annotations

import abc
import struct
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

Ranks = tuple[int, ...]


class Collective(NamedTuple):
    """One call that `ranks` make together. Its buffers are contiguous, and the first is the one that is written.

    | kind | buffers |
    |---|---|
    | all_reduce, broadcast | the tensor, in place |
    | all_gather, reduce_scatter, all_to_all | what arrives, and what leaves |
    | send, recv | the tensor; `ranks` are the sender and the receiver |
    | send_recv | what arrives from the other of two ranks, and what leaves for it; either may be empty |
    """

    kind: str
    ranks: Ranks
    nbytes: int  # of this rank's larger buffer
    op: str = "sum"  # or "max" or "min"
    root: int = 0  # the rank that broadcasts
    splits: tuple[Sequence[int], Sequence[int]] = ((), ())  # elements from and to each rank of an all-to-all
    is_async: bool = False  # the caller goes on working before it waits
    lane: str = ""  # calls in one lane of a group keep their order, and do not hold up those in another
    purpose: str = ""  # ranks must agree on it too, and messages show it
    meant: str = ""  # the kind that an all-to-all stands in for
    is_bare: bool = False  # ranks may come to it by different ways, as they do to share their errors


class Work(Protocol):
    def wait(self) -> object:
        """Until it returns, the buffers belong to the transport. On CUDA the stream waits, and not the host."""


class _Done:
    def wait(self) -> None:
        pass


DONE: Work = _Done()


class Transport(abc.ABC):
    sends_block = False  # whether even on the CPU a send holds up later calls until it is received, as NCCL's may

    @abc.abstractmethod
    def start(self, collective: Collective, buffers: Sequence[Tensor]) -> Work:
        """All ranks of a lane start its collectives in one order. The first call in a lane waits for them all."""


# A header has a field for each of the first four, and a transport reports those in which ranks differ.
# The others are flags, which it reports if any rank has raised them.
DESCRIPTION, DIGEST, FACTS, GENERATOR, DRIFT, THREADS, STARTED = (1 << place for place in range(7))
HEADER = struct.Struct("<5q")


def differences(mine: bytes, theirs: bytes) -> int:
    if mine == theirs:
        return mine[-8]  # the flags' one byte
    (*ours, flags), (*others, their_flags) = HEADER.unpack(mine), HEADER.unpack(theirs)
    found: int = flags | their_flags
    return found if ours == others else found | sum(1 << place for place in range(4) if ours[place] != others[place])


class Seal(Protocol):
    """What the ranks of a collective compare before its data moves."""

    header: bytes

    def judge(self, differences: int) -> None:
        """All ranks call this with the same bits. It raises on all of them, or on none."""
