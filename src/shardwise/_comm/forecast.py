"""Lets a small collective on gloo leave beside its header, not after it, which would cost a further trip.

gloo aborts the process on a message of the wrong size, so a rank may start unchecked only what the others are sure to
match. All ranks of a lane have seen the same collectives, and so expect the same one next. A rank that comes with that
one starts it at once. A rank that comes with another learns of this from the headers, and matches it with zeros
before all raise.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import waits
from shardwise._comm.backend import Backend
from shardwise._comm.transport import Collective

_KINDS = frozenset(("all_reduce", "all_gather", "reduce_scatter", "broadcast"))  # whose description has all sizes
_MOST_BYTES = 2**21  # beyond it, a copy for safety costs more than the trip
_MOST_HISTORIES = 4096
_A_MOMENT = timedelta(seconds=waits.SECONDS_OF_AN_ATTEMPT)


class _Expected(NamedTuple):
    description: int
    collective: Collective
    shapes: list[torch.Size]
    dtype: torch.dtype


class Forecast:
    """What came after the last three collectives of a lane, when they last ran in this order."""

    def __init__(self) -> None:
        self._last = 0, 0, 0
        self._following: dict[tuple[int, int, int], _Expected] = {}
        self._expected: _Expected | None = None

    def foresees(self, description: int) -> bool:
        return self._expected is not None and self._expected.description == description

    def learn(self, description: int, collective: Collective, buffers: Sequence[Tensor]) -> None:
        """Only from a collective on which the ranks have agreed, so that they keep one forecast."""
        last, following = self._last, self._following
        if not self.foresees(description):
            if len(following) >= _MOST_HISTORIES:
                following.clear()
            following.pop(last, None)
            if collective.kind in _KINDS and collective.nbytes <= _MOST_BYTES and buffers[0].is_cpu:
                following[last] = _Expected(description, collective, [b.shape for b in buffers], buffers[0].dtype)
        self._last = last[1], last[2], description
        self._expected = following.get(self._last)

    def match(self, backend: Backend) -> None:
        """Take part in the collective that other ranks have started in vain."""
        assert self._expected is not None
        _, collective, shapes, dtype = self._expected
        with _internals.below_dispatch_modes():
            backend.start(collective, [torch.zeros(shape, dtype=dtype, device="cpu") for shape in shapes]).wait()


class HeadStart:
    """A collective that runs before the ranks have agreed on it."""

    def __init__(self, backend: Backend, collective: Collective, buffers: Sequence[Tensor]) -> None:
        self._backend, self._collective, self._buffers = backend, collective, buffers
        self._before = ctypes.string_at(buffers[0].data_ptr(), buffers[0].nbytes)
        self.work: Any = backend.start(collective._replace(is_async=True), buffers)

    def wait_a_moment(self) -> bool:
        """For the data first: the header is then there too, so the thread sleeps once."""
        if not self._collective.is_async:
            with contextlib.suppress(RuntimeError):  # a rank is late or gone, and its header will tell which
                self.work.wait(_A_MOMENT)
        return True

    def undo(self) -> None:
        """Once all ranks know that they differ."""
        self.work.wait()
        ctypes.memmove(self._buffers[0].data_ptr(), self._before, len(self._before))

    def abandon(self) -> None:
        """When a rank will never come. gloo cannot cancel, and at exit a group that is freed waits for its work."""
        group = self._backend.group(self._collective.ranks, self._collective.lane)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((group, self.work, self._buffers)))
