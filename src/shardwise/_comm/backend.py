"""The transport that hands collectives to gloo and NCCL."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from shardwise._comm import c10d, settings
from shardwise._comm.transport import DONE, Collective, Ranks, Transport, Work

_REDUCE_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_gather_rows: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_scatter_rows: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_exchange_rows: Any = dist.all_to_all_single
_MOST_BY_IDENTITY = 256


@contextlib.contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads that start inside do not push a running one off its core when they wake.

    gloo's do so in the middle of each other's sends. Where cores are scarce, that makes a small collective take
    milliseconds.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a sandbox may refuse
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # of this thread; new ones inherit it
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class Backend(Transport):
    """`name` is torch's for the backend of new groups."""

    def __init__(self, name: str) -> None:
        self.name = name
        # gloo offers only some of its collectives for CUDA tensors.
        self.stages_through_cpu = name == "gloo"
        self._groups: dict[tuple[Ranks, str], dist.ProcessGroup] = {}
        # Hashing thousands of ranks costs more than an op, and plans ask with the same tuple each time.
        self._by_identity: dict[tuple[int, str], tuple[Ranks, dist.ProcessGroup]] = {}

    def group(self, ranks: Ranks, lane: str = "") -> dist.ProcessGroup:
        """The group of `ranks`, in that order. Its members make it together, when they first ask."""
        known = self._by_identity.get((id(ranks), lane))
        if known is not None:
            return known[1]
        if len(self._by_identity) >= _MOST_BY_IDENTITY:
            self._by_identity.clear()
        found = self._groups.get((ranks, lane))
        if found is None:
            name = "shardwise-" + hashlib.sha256(repr((ranks, lane)).encode()).hexdigest()[:24]
            with _starting_patient_threads():
                found = self._groups[ranks, lane] = c10d.new_member_group(ranks, self.name, name, settings.timeout())
        self._by_identity[id(ranks), lane] = ranks, found
        return found

    def start(self, collective: Collective, buffers: Sequence[Tensor]) -> Work:
        call, group = _CALLS[collective.kind], self.group(collective.ranks, collective.lane)
        if collective.kind == "all_to_all" and not buffers[1].numel() and dist.get_backend(group) == "fake":
            buffers[0].zero_()  # it makes up what arrives from what leaves, and refuses to do so from nothing
            return DONE
        if not (self.stages_through_cpu and buffers[0].is_cuda):
            return call(collective, group, *buffers) or DONE
        staged = [buffer.cpu() for buffer in buffers]
        work = call(collective, group, *staged) or DONE
        return _Staged(work, staged, None if collective.kind == "send" else buffers[0])


class _Staged:
    def __init__(self, work: Work, staged: list[Tensor], written: Tensor | None) -> None:
        self._work, self._staged, self._written = work, staged, written

    def wait(self) -> None:
        self._work.wait()
        if self._written is not None:
            self._written.copy_(self._staged[0])


class _Batch(list[Work]):
    def wait(self) -> None:
        for work in self:
            work.wait()


@functools.cache
def _options_of(op: str, is_async: bool) -> dist.AllreduceOptions:
    options = dist.AllreduceOptions()
    options.reduceOp, options.asyncOp = _REDUCE_OPS[op], is_async  # type: ignore[assignment]
    return options


def _all_reduce(collective: Collective, group: dist.ProcessGroup, tensor: Tensor) -> Any:
    """Calls the group itself: the checks of `dist.all_reduce` cost a tenth of a small all-reduce."""
    return group.allreduce([tensor], _options_of(collective.op, collective.is_async))


def _send_recv(collective: Collective, group: dist.ProcessGroup, arriving: Tensor, leaving: Tensor) -> Work:
    peer = collective.ranks[1 - group.rank()]
    directions: Any = ((dist.isend, leaving), (dist.irecv, arriving))
    batch = [dist.P2POp(op, buffer, peer, group) for op, buffer in directions if buffer.numel()]
    return _Batch(dist.batch_isend_irecv(batch) if batch else ())


_CALLS: dict[str, Callable[..., Any]] = {
    "all_reduce": _all_reduce,
    "all_gather": lambda c, group, *pair: _gather_rows(*pair, group=group, async_op=c.is_async),
    "reduce_scatter": lambda c, group, *pair: _scatter_rows(*pair, _REDUCE_OPS[c.op], group, c.is_async),
    "all_to_all": lambda c, group, *pair: _exchange_rows(*pair, *map(list, c.splits), group, c.is_async),
    "broadcast": lambda c, group, tensor: dist.broadcast(tensor, c.root, group, c.is_async),
    "send": lambda c, group, tensor: dist.isend(tensor, c.ranks[1], group),
    "recv": lambda c, group, tensor: dist.irecv(tensor, c.ranks[0], group),
    "send_recv": _send_recv,
}
