"""Closures that replace a rule's plan from its second call on, with only the steps that its signature needs.

Each shortcut must communicate exactly as the general path does: another rank may not have the plan in its cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardwise._comm import observer
from shardwise._dispatch import reshard_cache
from shardwise._dispatch.rule_plan import RulePlan
from shardwise._rules.call import Call, Op, OpPlan
from shardwise._tensor.dist_tensor import DistTensor, local_of, wrap
from shardwise._tensor.links import count_write
from shardwise._tensor.spec import Spec

Arguments = Sequence[Any]
Keywords = dict[str, Any]


class Direct:
    """A plan that only calls its kernel on the shards, and wraps one result: as a `view` with that spec, or anew."""

    __slots__ = ("kernel", "needs_constants", "results", "view")

    def __init__(self, plan: RulePlan, view: Spec | None) -> None:
        self.kernel, self.results, self.view = plan.kernel, plan.results, view
        self.needs_constants = bool(plan.reshards)  # of plain operands, which have work only if they require grad

    def finish(self, call: Call, result: Any) -> Any:
        """For a result that is not like the last."""
        shards = list(map(local_of, call.tensors))
        return call.tensors[0] if result is shards[0] else self.results.wrap(call, shards, {}, result)


def direct(plan: RulePlan, call: Call, result: Any) -> Direct | None:
    """For a plan that has a shortcut."""
    if plan.written or type(result) is not DistTensor or not (plan.rule.is_view or plan.results.are_complete):
        return None
    if any(type(call.tensors[at]) is DistTensor or not each.forward.is_empty for at, each in plan.reshards.items()):
        return None
    return Direct(plan, result._spec if plan.rule.is_view else None)


def choose(plan: RulePlan, call: Call, result: Any) -> OpPlan | None:
    """What serves later calls faster, if anything does, for a plan that has just served `call`."""
    if plan.voters or plan.reports or plan.watches_writes:
        return None
    if plan.written:
        is_simple = plan.written == [0] and call.op.is_torchs and call.op.spelling.is_in_place
        return _writing(plan) if is_simple and not plan.reshards and type(call.tensors[0]) is DistTensor else None
    if plan.rule.is_view:
        return None if plan.reshards else _viewing(plan, result)
    if not plan.reshards:
        return _computing(plan)
    # Where each tensor is a positional argument of its own, a resharded copy can simply take its place.
    slots = [slot for slot, arg in enumerate(call.args) if isinstance(arg, Tensor)]
    return _resharding(plan, slots) if len(slots) == len(call.tensors) else None


def _computing(plan: RulePlan) -> OpPlan:
    kernel, results, is_complete = plan.kernel, plan.results, plan.results.are_complete

    def run(op: Op, args: Arguments, kwargs: Keywords, tensors: Any, shards: Arguments, named: Keywords) -> Any:
        result = kernel(*shards, **named) if named else kernel(*shards)
        first = tensors[0]
        if result is (first._local if type(first) is DistTensor else first):
            if is_complete:
                return first
        elif (wrapped := results.wrap_usual(result)) is not None:
            return wrapped
        return results.wrap(Call(op, args, kwargs, tensors), list(map(local_of, tensors)), {}, result)

    return run


def _resharding(plan: RulePlan, slots: list[int]) -> OpPlan:
    kernel, results, first = plan.kernel, plan.results, slots[0]
    reshards = [
        (position, slots[position], reshard, reshard.forward.is_empty) for position, reshard in plan.reshards.items()
    ]

    def run(op: Op, args: Arguments, kwargs: Keywords, tensors: Any, shards: Any, named: Keywords) -> Any:
        if observer.active and plan.gathers:
            return plan(op, args, kwargs, tensors)
        for position, slot, reshard, stays in reshards:
            if not stays or shards[slot].requires_grad:
                shards[slot] = reshard_cache.resharded(tensors[position], shards[slot], reshard)
        result = kernel(*shards, **named) if named else kernel(*shards)
        if result is not shards[first] and (wrapped := results.wrap_usual(result)) is not None:
            return wrapped
        return results.wrap(Call(op, args, kwargs, tensors), [shards[slot] for slot in slots], plan.reshards, result)

    return run


def _viewing(plan: RulePlan, result: Any) -> OpPlan | None:
    """The specs of views follow from their base's alone."""
    views = result if type(result) is tuple else (result,)
    # A 0-d view of a partial sum is reduced at once.
    if not views or not all(type(view) is DistTensor and (view.ndim or plan.results.are_complete) for view in views):
        return None
    kernel, specs = plan.kernel, [view._spec for view in views]
    spec = None if result is views else specs[0]

    def run(op: Op, args: Arguments, kwargs: Keywords, tensors: Any, shards: Arguments, named: Keywords) -> Any:
        found = kernel(*shards, **named) if named else kernel(*shards)
        link = tensors[0]._link
        if spec is not None:
            return wrap(found, spec, link)
        return tuple([wrap(shard, spec, link) for shard, spec in zip(found, specs)])

    return run


def _writing(plan: RulePlan) -> OpPlan:
    kernel = plan.kernel

    def run(op: Op, args: Arguments, kwargs: Keywords, tensors: Any, shards: Arguments, named: Keywords) -> Any:
        first = tensors[0]
        if first._link is not None:
            return plan(op, args, kwargs, tensors)
        result = kernel(*shards, **named) if named else kernel(*shards)
        count_write(first._local)
        return first if result is first._local else result

    return run
