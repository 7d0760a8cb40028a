"""What a rule's plan does from its second call on, where most of the general path has nothing to do.

Each shortcut must communicate exactly as the general path does: another rank may not have the plan in its cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from shardwise._comm import observer
from shardwise._tensor import memo
from shardwise._tensor.call import Call, Op, Plan
from shardwise._tensor.dist_tensor import DistTensor, block_of, wrap
from shardwise._tensor.links import count_write

if TYPE_CHECKING:
    from shardwise._tensor.rule_plan import RulePlan

Arguments = Sequence[Any]
Keywords = dict[str, Any]


def choose(plan: RulePlan, call: Call, result: Any) -> Plan | None:
    """For a plan that has just served `call`, and needs no vote, report or watch."""
    if plan.written:
        is_simple = plan.written == [0] and call.op.is_torchs and call.op.spelling.is_in_place
        return _writing(plan) if is_simple and not plan.moves and type(call.tensors[0]) is DistTensor else None
    if plan.rule.is_view:
        return None if plan.moves else _viewing(plan, result)
    if not plan.moves:
        return _computing(plan)
    # Where each tensor is a positional argument of its own, a moved block can simply take its place.
    slots = [slot for slot, arg in enumerate(call.args) if isinstance(arg, Tensor)]
    return _moving(plan, slots) if len(slots) == len(call.tensors) else None


def _computing(plan: RulePlan) -> Plan:
    kernel, results, is_complete = plan.kernel, plan.results, plan.results.are_complete

    def run(op: Op, args: Arguments, kwargs: Keywords, tensors: Any, blocks: Arguments, named: Keywords) -> Any:
        result = kernel(*blocks, **named) if named else kernel(*blocks)
        first = tensors[0]
        if result is (first._local if type(first) is DistTensor else first):
            if is_complete:
                return first
        elif (wrapped := results.wrap_usual(result)) is not None:
            return wrapped
        return results.wrap(Call(op, args, kwargs, tensors), list(map(block_of, tensors)), {}, result)

    return run


def _moving(plan: RulePlan, slots: list[int]) -> Plan:
    kernel, results, first = plan.kernel, plan.results, slots[0]
    moves = [(position, slots[position], move, move.forward.is_empty) for position, move in plan.moves.items()]

    def run(op: Op, args: Arguments, kwargs: Keywords, tensors: Any, blocks: Any, named: Keywords) -> Any:
        if observer.active and plan.gathers:
            return plan(op, args, kwargs, tensors)
        for position, slot, move, stays in moves:
            if not stays or blocks[slot].requires_grad:
                blocks[slot] = memo.moved(tensors[position], blocks[slot], move)
        result = kernel(*blocks, **named) if named else kernel(*blocks)
        if result is not blocks[first] and (wrapped := results.wrap_usual(result)) is not None:
            return wrapped
        return results.wrap(Call(op, args, kwargs, tensors), [blocks[slot] for slot in slots], plan.moves, result)

    return run


def _viewing(plan: RulePlan, result: Any) -> Plan | None:
    """The specs of views follow from their base's alone."""
    views = result if type(result) is tuple else (result,)
    # A 0-d view of a pending sum is reduced at once.
    if not views or not all(type(view) is DistTensor and (view.ndim or plan.results.are_complete) for view in views):
        return None
    kernel, specs = plan.kernel, [view._spec for view in views]
    spec = None if result is views else specs[0]

    def run(op: Op, args: Arguments, kwargs: Keywords, tensors: Any, blocks: Arguments, named: Keywords) -> Any:
        found = kernel(*blocks, **named) if named else kernel(*blocks)
        link = tensors[0]._link
        if spec is not None:
            return wrap(found, spec, link)
        return tuple([wrap(block, spec, link) for block, spec in zip(found, specs)])

    return run


def _writing(plan: RulePlan) -> Plan:
    kernel = plan.kernel

    def run(op: Op, args: Arguments, kwargs: Keywords, tensors: Any, blocks: Arguments, named: Keywords) -> Any:
        first = tensors[0]
        if first._link is not None:
            return plan(op, args, kwargs, tensors)
        result = kernel(*blocks, **named) if named else kernel(*blocks)
        count_write(first._local)
        return first if result is first._local else result

    return run
