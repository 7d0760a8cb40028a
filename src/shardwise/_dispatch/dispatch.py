"""Find the cached plan for a call, and run it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardwise import _internals
from shardwise._comm import observer, world
from shardwise._dispatch import shortcuts, unrolled
from shardwise._dispatch.planning import make_plan
from shardwise._dispatch.rule_plan import RulePlan
from shardwise._dispatch.signature import scan
from shardwise._dispatch.traits import traits_of
from shardwise._rules import table
from shardwise._rules.call import Call, Op
from shardwise._tensor import tracing
from shardwise._tensor.provenance import follow

_MOST_PLANS = 8192
_ops: dict[Any, Op] = {}
table.on_change.append(_ops.clear)  # plans are keyed on these, so they go out of use too

_AS_IT_IS = contextlib.nullcontext()
_NO_KEYWORDS: dict[str, Any] = {}


def dispatch(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    """Run a torch function whose arguments hold a DistTensor."""
    op = _ops.get(func) or _learn(func)
    return op.entry(op, args, kwargs)


_internals.run_eagerly(dispatch)


def _run_any_call(op: Op, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    run = _run_observed if observer.active else run_op
    return run(op, args, kwargs) if op.traits is None else follow(op.traits, run, args, kwargs, op, args, kwargs)


def _run_observed(op: Op, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    event = observer.OpCall(op.title, op.func, args, kwargs or {})
    return observer.observed(event, functools.partial(run_op, op, args, kwargs))


def run_op(op: Op, args: Sequence[Any], kwargs: dict[str, Any] | None, skip_handler: bool = False) -> Any:
    if op.handler is not None and not skip_handler:
        return op.handler(op.func, args, kwargs or {})
    key: list[Any] = [op]
    tensors: list[Tensor] = []
    local_args = scan(args, key, tensors, op.reads_numbers)
    if kwargs:
        key += kwargs
        local_kwargs = dict(zip(kwargs, scan(kwargs.values(), key, tensors, op.reads_numbers)))
    else:
        kwargs = local_kwargs = _NO_KEYWORDS
    signature, plans = tuple(key), world.current.plans
    known = plans.get(signature)
    if known is not None:
        if known.is_new:
            unrolled.admit(known, Call(op, args, kwargs, tensors), _run_any_call)
        return known.plan(op, args, kwargs, tensors, local_args, local_kwargs)
    call = Call(op, args, kwargs, tensors)
    with _AS_IT_IS if tracing.current is None else _internals.without_dispatch_modes():
        plan = make_plan(call, _again)
    result = plan(op, args, kwargs, tensors, local_args, local_kwargs)
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    _internals.bound_fake_cache(_MOST_PLANS)
    if isinstance(plan, RulePlan) and (shortcut := shortcuts.choose(plan, call, result)) is not None:
        plans[signature] = unrolled.Known(shortcut, shortcuts.direct(plan, call, result))
    else:
        plans[signature] = unrolled.Known(plan, None)
    return result


_again = functools.partial(run_op, skip_handler=True)


def planned(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For a handler that leaves a call to the op's other entries."""
    return run_op(_ops.get(func) or _learn(func), args, kwargs, skip_handler=True)


def _learn(func: Callable[..., Any]) -> Op:
    if len(_ops) >= _MOST_PLANS:
        _ops.clear()
    op = _ops[func] = Op(func)
    op.traits, op.entry = traits_of(op), _run_any_call
    return op
