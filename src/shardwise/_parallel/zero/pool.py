"""The groups that ZeRO 3 has gathered, and the calls of modules that hold them, in forward and again in backward.

Gathers follow calls and hooks, which are the same on all ranks, and not what a kernel chose to save, which may differ.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardwise import _internals
from shardwise._autograd import unsharded
from shardwise._parallel.zero.gathered import Gathered, Origin, connect_together
from shardwise._parallel.zero.units import Gather, Group
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._utils import scopes


class Call:
    """One call of a module. It lives on in the hooks on its outputs."""

    def __init__(self, start: int, is_compiled: bool = False) -> None:
        self.start = self.end = start
        self.is_compiled = is_compiled
        self.groups: dict[Group, None] = {}
        self.unsharded: list[tuple[DistTensor, Gathered]] = []
        self.may_be_recomputed = False
        self.previous: Call | None = None  # which backward will probably reach next
        self.task = -1  # the backward pass that reached it last


class _Pool:
    """Not per thread: the backward pass of CUDA tensors may run on other threads."""

    def __init__(self) -> None:
        self.time = 0
        self.gathers: dict[Group, Gather] = {}
        self.holders: list[Call] = []
        self.ahead: list[Group] = []

    @scopes.inside("fully_shard")
    def hold(self, call: Call, instead_of: Sequence[Call] = ()) -> None:
        """Returns once the call's groups have arrived, so that their buffers are free before the next prefetch."""
        self.ahead = [group for group in self.ahead if group not in call.groups]
        if call not in self.holders:
            self.holders.append(call)
        self.release(instead_of)
        for group in call.groups:
            self.gathers[group].wait()

    def unshard(self, call: Call, group: Group) -> None:
        """The group's parameters have their gathered values until the call, which holds it, is released."""
        members = {key: member for key, member in group.members.items() if key not in unsharded.ids}
        found = self.values(group, list(members), [parameter for parameter, _, _ in members.values()])
        links = [
            (parameter, Gathered(parameter, values, form.spec, stamp))
            for (parameter, form, _), (values, stamp) in zip(members.values(), found, strict=True)
        ]
        call.unsharded += links
        unsharded.unshard([(parameter, link.copy, link.spec, link) for parameter, link in links])
        for parameter, link in connect_together(links, group.tied) if call.is_compiled else links:
            link.connect(parameter)

    @scopes.inside("fully_shard")
    def release(self, calls: Sequence[Call]) -> None:
        self.holders = [call for call in self.holders if call not in calls]
        for call in calls:
            for _, link in call.unsharded:
                call.may_be_recomputed |= link.may_be_recomputed
            unsharded.restore(*[parameter for parameter, _ in reversed(call.unsharded)])
            call.unsharded.clear()
        self._update()

    @scopes.inside("fully_shard")
    def prefetch(self, groups: list[Group]) -> None:
        self.ahead = groups
        self._update()

    def _update(self) -> None:
        wanted = dict.fromkeys([group for call in self.holders for group in call.groups] + self.ahead)
        for group in [group for group in self.gathers if group not in wanted]:
            self.gathers.pop(group).wait()
        for group in wanted:
            if group not in self.gathers:
                self.gathers[group] = Gather(group)

    @scopes.inside("fully_shard")
    def values(self, group: Group, keys: list[int], shards: list[DistTensor]) -> list[tuple[Tensor, tuple[int, int]]]:
        while (found := self.gathers[group].current(keys, shards)) is None:
            self.gathers[group] = Gather(group)
        return found


pool = _Pool()


def in_backward() -> bool:
    return _internals.current_graph_task() >= 0


def reach(call: Call, *_: Any) -> None:
    """The hook on a call's outputs."""
    task = _internals.current_graph_task()
    if call.task == task:
        return
    if not any(holder.task == task for holder in pool.holders):
        _internals.at_end_of_backward(functools.partial(end_backward, task))
    call.task = task
    # Backward runs later nodes first, so it is done with the calls that began after this one had ended.
    finished = [holder for holder in pool.holders if holder.task == task and holder.start > call.end]
    pool.hold(call, instead_of=finished)
    for group in call.groups if call.may_be_recomputed else ():
        pool.unshard(call, group)
    if call.previous is not None and call.previous.task != task:
        pool.prefetch(list(call.previous.groups))


def end_backward(task: int | None = None) -> None:
    pool.ahead = []
    pool.release([call for call in pool.holders if call.task >= 0 and task in (None, call.task)])


def regather(origin: Origin, time: int) -> Tensor:
    """Without a hook before it only if the gradient came by a tensor that the call did not return."""
    if origin.group in pool.gathers:
        return pool.values(origin.group, [id(origin.parameter)], [unsharded.sharded_form(origin.parameter)])[0][0]
    call = Call(time)
    call.groups[origin.group] = None
    if in_backward():
        reach(call)
        return regather(origin, time)
    pool.hold(call)
    try:
        return regather(origin, time)
    finally:
        pool.release([call])
