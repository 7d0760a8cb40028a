"""Collectives as ops of a compiled program. At run time they take the same way out of the rank as eager ones."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from shardwise._comm import background, collectives, observer, world
from shardwise._comm.transport import DONE, Collective, Transport, Work
from shardwise._tensor import tracing
from shardwise._utils.patching import patched

_T = TypeVar("_T")
_KINDS = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"}


class _Context(NamedTuple):
    """What observers would have seen around a collective."""

    op: str | None = None
    gather: observer.Gather | None = None
    payload: observer.Payload | None = None


class _Step(NamedTuple):
    collective: Collective
    context: _Context


# A program names a step by its number. The same program gets the same numbers in the next job, and so finds its cache.
_steps: list[_Step] = []
_numbers: dict[_Step, int] = {}


def _number_of(step: _Step) -> int:
    if step not in _numbers:
        _numbers[step] = len(_steps)
        _steps.append(step)
    return _numbers[step]


def in_background(call: Sequence[Any], least_bytes: int) -> int | None:
    """If this op with its arguments is a blocking collective of that size: the number by which to start it instead."""
    if call[0] is not _operators().collective.default:
        return None
    collective, context = _steps[call[2]]
    return _number_of(_Step(collective._replace(is_async=True), context)) if collective.nbytes >= least_bytes else None


class ContextRecorder(observer.Observer):
    def __init__(self) -> None:
        self.context = _Context()

    def _within(self, context: _Context, run: Callable[[], _T]) -> _T:
        outer, self.context = self.context, context
        try:
            return run()
        finally:
            self.context = outer

    def op(self, call: observer.OpCall, run: Callable[[], _T]) -> _T:
        return run() if self.context.op else self._within(_Context(call.name), run)

    def gather(self, event: observer.Gather) -> None:
        self.context = self.context._replace(gather=event)

    def payload(self, payload: observer.Payload, run: Callable[[], _T]) -> _T:
        loads = tuple(observer.PayloadItem(load.source, load.target) for load in payload.loads)
        return self._within(self.context._replace(payload=payload._replace(loads=loads)), run)


class TracingTransport(Transport):
    """Writes each collective into the graph that is being traced. Other threads keep the `real` transport."""

    def __init__(self, real: Transport, recorder: ContextRecorder) -> None:
        self._real, self._recorder, self._thread = real, recorder, threading.get_ident()

    def start(self, collective: Collective, buffers: Sequence[Tensor]) -> Work:
        if threading.get_ident() != self._thread:
            return self._real.start(collective, buffers)
        if collective.kind not in _KINDS or type(buffers[0]) is not FunctionalTensor:
            tracing.refuse(f"it takes part in a {collective.kind}")
        received, sent = collective.splits
        number = _number_of(_Step(collective._replace(splits=(tuple(received), tuple(sent))), self._recorder.context))
        target, source = buffers[0], buffers[-1]
        if collective.is_async:
            return _TracedWork(target, add("start", source.detach(), number, list(target.shape)))
        with torch.no_grad():
            result = add("collective", source, number, list(target.shape))
            if collective.kind != "broadcast" or collective.root != world.rank():  # whose buffer may be an input
                target.copy_(result)
        return DONE


class _TracedWork(NamedTuple):
    target: Tensor
    ticket: Tensor

    def wait(self) -> None:
        target = self.target
        with torch.no_grad():
            target.copy_(add("wait", self.ticket, list(target.shape), target.dtype, target.device, []))


def _buffers(collective: Collective, source: Tensor, shape: Sequence[int]) -> list[Tensor]:
    if collective.kind in ("all_reduce", "broadcast"):
        return [source.clone(memory_format=torch.contiguous_format)]
    # The program may reuse the memory of its argument as soon as the op returns.
    sent = source.clone(memory_format=torch.contiguous_format) if collective.is_async else source.contiguous()
    return [source.new_empty(shape), sent]


def _collective(source: Tensor, number: int, shape: Sequence[int]) -> Tensor:
    collective, context = _steps[number]
    buffers = _buffers(collective, source, shape)
    if observer.active:
        _replay(context, functools.partial(collectives.run, collective, *buffers))
    else:
        collectives.run(collective, *buffers)
    return buffers[0]


_tickets = itertools.count()
_running: dict[int, tuple[Callable[[], object], Tensor]] = {}


def _start(source: Tensor, number: int, shape: Sequence[int]) -> Tensor:
    collective, context = _steps[number]
    buffers, ticket = _buffers(collective, source, shape), next(_tickets)
    _running[ticket] = _replay(context, functools.partial(background.start, collective, *buffers)), buffers[0]
    return torch.tensor(ticket, device="cpu")


def _wait(ticket: Tensor, *form: Any) -> Tensor:
    wait, result = _running.pop(int(ticket))
    wait()
    return result


def _replay(context: _Context, run: Callable[[], _T]) -> _T:
    def inside_op() -> _T:
        if context.gather is not None:
            observer.announce(context.gather)
        return run() if context.payload is None else observer.with_payload(context.payload, run)

    if context.op is None:
        return inside_op()
    return observer.observed(observer.OpCall(context.op, _collective, (), {}), inside_op)


_library = torch.library.Library("shardwise", "FRAGMENT")


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """As an ordered effect, the op is never dropped, repeated or moved past another, however ranks' programs differ."""
    from torch._higher_order_ops import effects

    name = schema.partition("(")[0]
    _library.define(schema, tags=[torch.Tag.cudagraph_unsafe, torch.Tag.needs_contiguous_strides])
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardwise::{name}", fake, lib=_library)
    effects._register_effectful_op(f"shardwise::{name}", effects._EffectType.ORDERED)


def add(name: str, *args: Any) -> Any:
    """Call one of our ops in a trace. Checkpointing keeps its result, as ranks might differ in what they recompute."""
    result = getattr(_operators(), name)(*args)
    if (mode := get_proxy_mode()) is not None:
        for node in reversed(mode.tracer.graph.nodes):
            node.meta.pop("recompute", None)
            if node.target is torch.ops.higher_order.with_effects:
                break
    return result


def allow_caching(original: Callable[..., None], validator: Any, *args: Any, **kwargs: Any) -> None:
    """Inductor keeps no graph with effects on disk. Ours are plain ops, and each job traces their numbers anew."""
    from torch._higher_order_ops.effects import with_effects as effects

    graphs = [module.graph for module in validator.gm.modules() if isinstance(module, torch.fx.GraphModule)]
    ops = [node.args[1] for graph in graphs for node in graph.nodes if node.target is effects]
    if not ops or any(op.namespace != "shardwise" for op in ops):
        return original(validator, *args, **kwargs)
    with patched(effects, "_cacheable", True):
        return original(validator, *args, **kwargs)


@functools.cache
def _operators() -> Any:
    _define("collective(Tensor source, int number, int[] shape) -> Tensor", _collective, lambda t, _, s: t.new_empty(s))
    _define(
        "start(Tensor source, int number, int[] shape) -> Tensor",
        _start,
        lambda *_: torch.empty((), dtype=torch.long, device="cpu"),
    )
    _define(
        "wait(Tensor ticket, int[] shape, ScalarType dtype, Device device, Tensor[] after) -> Tensor",
        _wait,
        lambda _, shape, dtype, device, after: torch.empty(shape, dtype=dtype, device=device),
    )
    _define("keep(Tensor sample) -> Tensor", torch.empty_like, torch.empty_like)
    _define("store(Tensor values) -> Tensor", torch.clone, lambda values: values.new_empty(values.shape))
    return torch.ops.shardwise
