"""Ranks outside a tensor's mesh run the same ops on tensors without values, and so build the same graph.

Some ops cannot run that way: custom kernels, shapes that depend on data, random draws. For those the
mesh's first rank posts a report, from which the others make placeholders and follow its generator.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import store, waits, world
from shardwise._comm.transport import Collective
from shardwise._layout.grid import Grid
from shardwise._layout.strides import Order, dense_strides
from shardwise._rules.call import Call
from shardwise._tensor import pipeline_hooks, tracing
from shardwise._utils import generators
from shardwise._utils.trees import leaves, map_leaves, replace_leaves

_T = TypeVar("_T")
_followed: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, Tensor]] = weakref.WeakKeyDictionary()
_calls_in_backward = world.local(dict[tuple[int, ...], collections.Counter[str]])
_serials = world.local(collections.Counter[tuple[int, ...]])
# By op: what ranks outside run in its place, where torch's kernel for tensors without values refuses valid calls.
substitutes: dict[object, Callable[..., Any]] = {}


def has_non_members(grid: Grid) -> bool:
    return len(grid.ranks) < world.world_size()


def no_values_here(what: str, grid: Grid) -> RuntimeError:
    return RuntimeError(
        f"{what} needs values, but rank {world.rank()} is outside the tensor's {grid} and has none; "
        "call shardwise.reshard on all ranks to move it to a mesh that holds this rank"
    )


def absent_alias(real: Tensor, shape: Sequence[int], order: Order) -> Tensor:
    """What a rank outside a mesh has for `real` there. It cannot share the version counter, so backward copies that."""
    meta = torch.empty_strided(shape, dense_strides(shape, order), dtype=real.dtype, device="meta")
    if not real.is_inference() and not meta.is_inference():
        counter = meta.detach()  # ops on the fake would take a millisecond each
        counter.data = meta.new_empty(0)  # so that the entry ends with the stand-in's storage
        _followed[meta.untyped_storage()] = counter, real
        _internals.set_version(counter, _internals.version_of(real))
    return _internals.fake_alias(meta, real.device)


def following_autocast(kernel: Callable[..., _T]) -> Callable[..., _T]:
    """Under `inference_mode` a tensor without values gets a composite op whole, so autocast would miss its parts."""

    def run(*args: Any, **kwargs: Any) -> _T:
        if not (torch.is_inference_mode_enabled() and any(map(torch.is_autocast_enabled, ("cpu", "cuda")))):
            return kernel(*args, **kwargs)
        with _internals.composites_opened():
            return kernel(*args, **kwargs)

    return run


def update_versions() -> None:
    for counter, real in list(_followed.values()) if _followed else ():
        _internals.set_version(counter, _internals.version_of(real))


class DrawWatcher(_internals.TorchDispatchMode):
    draws = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.draws |= torch.Tag.nondeterministic_seeded in func.tags
        return func(*args, **kwargs or {})


def needs_report(call: Call) -> bool:
    """Every rank, inside the mesh too, finds this out in the same way: by trying the call without values."""
    if not call.op.is_torchs:
        return True
    args, kwargs = call.with_tensors(
        [_internals.fake_empty(t.shape, dense_strides(t.shape), t.dtype, t.device) for t in call.tensors]
    )
    try:
        with torch.no_grad(), DrawWatcher() as watcher:  # type: ignore[no-untyped-call]
            call.op.func(*args, **kwargs)
    except Exception:
        return True
    return bool(watcher.draws)


class Notice(NamedTuple):
    """A value that a mesh's first rank posts for the ranks outside.

    With a lane, in which numbers rise, a wait for it raises if that rank waits for this one elsewhere.
    """

    key: str
    sender: int
    readers: int | None  # if it is known how many
    lane: str = ""
    number: int = 0

    def post(self, value: object) -> None:
        if self.lane:
            waits.reached()[self.lane] = self.number
        store.post(self.key, value)

    def waiting(self, what: str) -> waits.Wait:
        purpose = f"{what}, on a mesh that this rank is outside of"
        return waits.Wait(Collective("header", (self.sender, world.rank()), 0, purpose=purpose), self.lane, self.number)

    def read(self, what: str) -> Any:
        with self.waiting(what):
            return store.read(self.key, self.readers)


class _Result(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device_type: str
    is_input: int | None
    sources: tuple[int, ...]  # the inputs that its gradient reaches


class _Report(NamedTuple):
    op: str
    error: Exception | None = None
    result: Any = None
    container: str | None = None  # torch's named tuples do not pickle
    written: tuple[tuple[int, tuple[int, ...]], ...] = ()
    generator_state: bytes | None = None


def run_and_report(op: str, grid: Grid, shards: list[Tensor], written: Sequence[int], run: Callable[[], Any]) -> Any:
    """`run()` on the mesh's ranks; on the others, placeholders for what it returned on the first one."""
    if _is_private():
        return run()
    me, device = world.rank(), shards[0].device
    notice = _next_report(grid, op, [(t.shape, t.dtype, t.requires_grad) for t in shards])
    if grid.coordinate(me) is None:
        return _follow(op, notice.read(op), shards)
    if me != grid.ranks[0]:
        return run()

    edges = [torch.autograd.graph.get_gradient_edge(t) if _is_tracked(t) else None for t in shards]
    state = generators.state_of(generators.default_for(device))
    try:
        result = run()
    except Exception as error:
        kind = type(error) if type(error).__module__ == "builtins" else RuntimeError
        notice.post(_Report(op, kind(str(error))))
        raise

    def describe(tensor: Tensor) -> _Result:
        same = next((position for position, shard in enumerate(shards) if shard is tensor), None)
        return _Result(
            tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device.type, same, _sources(tensor, edges)
        )

    container = type(result).__name__ if type(result).__module__ == "torch.return_types" else None
    described = map_leaves(Tensor, describe, tuple(result) if container else result)
    changed = tuple((position, _sources(shards[position], edges)) for position in written)
    after = generators.state_of(generators.default_for(device))
    notice.post(_Report(op, None, described, container, changed, None if after == state else after))
    return result


def _next_report(grid: Grid, *call: object) -> Notice:
    tracing.refuse("ranks outside the mesh wait for its result")
    if pipeline_hooks.current is not None and (key := pipeline_hooks.current.notice_key(grid, call[0])) is not None:
        return Notice(key, grid.ranks[0], world.world_size() - len(grid.ranks))
    readers, lane = None, ""
    # Ranks outside may recompute less of a checkpoint than those inside, so backward counts each kind apart.
    if _internals.current_graph_task() < 0:
        _serials()[grid.ranks] += 1
        _calls_in_backward().pop(grid.ranks, None)
        call, readers, lane = (), world.world_size() - len(grid.ranks), f"reports/{hash(grid.ranks)}"
    else:
        earlier = _calls_in_backward().setdefault(grid.ranks, collections.Counter())
        earlier[repr(call)] += 1
        call = (*call, earlier[repr(call)])
    name = repr((grid.ranks, _serials()[grid.ranks], call))
    key = "report/" + hashlib.sha256(name.encode()).hexdigest()[:24]
    return Notice(key, grid.ranks[0], readers, lane, _serials()[grid.ranks])


def tell_non_members(grid: Grid, topic: str, value: _T | None) -> _T:
    """`value`, which only the mesh's ranks know, on every rank."""
    if has_non_members(grid) and not _is_private():
        notice = _next_report(grid, topic)
        if world.rank() == grid.ranks[0]:
            notice.post(value)
        elif grid.coordinate(world.rank()) is None:
            value = notice.read(topic)
    assert value is not None
    return value


def _is_private() -> bool:
    return pipeline_hooks.current is not None and pipeline_hooks.current.is_private


def _is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _sources(tensor: Tensor, edges: Sequence[Any]) -> tuple[int, ...]:
    """A placeholder tied to an input that the real result does not depend on would wait for a gradient forever."""
    reached, visited = set(), set()
    waiting: list[tuple[Any, int]] = [(tensor.grad_fn, tensor.output_nr)] if _is_tracked(tensor) else []
    while waiting:
        node, slot = waiting.pop()
        found = [i for i, edge in enumerate(edges) if edge is not None and edge.node is node and edge.output_nr == slot]
        reached.update(found)
        if node is not None and not found and node not in visited:
            visited.add(node)
            waiting += node.next_functions
    return tuple(sorted(reached))


class _Placeholder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], *sources: Tensor) -> Tensor:
        ctx.shapes = [(source.shape, source.dtype, source.device) for source in sources]
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(_internals.fake_empty(shape, dense_strides(shape), *rest) for shape, *rest in ctx.shapes)


def _follow(op: str, report: _Report, shards: list[Tensor]) -> Any:
    if report.op != op:
        raise RuntimeError(
            f"rank {world.rank()} reached {op} where the mesh's ranks ran {report.op}; "
            "ranks outside a mesh must run the same ops on its tensors as those inside"
        )
    if report.error is not None:
        raise report.error
    device = shards[0].device
    if report.generator_state is not None:
        generators.set_state(generators.default_for(device), report.generator_state)

    def placeholder(found: _Result) -> Tensor:
        if found.is_input is not None:
            return shards[found.is_input]
        place = device if found.device_type == device.type else torch.device(found.device_type)
        return _tied(lambda: _internals.fake_empty(found.shape, found.strides, found.dtype, place), found.sources)

    def _tied(make: Callable[[], Tensor], sources: Sequence[int]) -> Tensor:
        tied: Tensor = _internals.native_apply(_Placeholder)(make, *(shards[position] for position in sources))
        return tied

    result = replace_leaves(_Result, report.result, list(map(placeholder, leaves(_Result, report.result))))
    for position, sources in report.written:
        shard = shards[position]
        shard.copy_(_tied(functools.partial(torch.empty_like, shard), sources))
    return getattr(torch.return_types, report.container)(result) if report.container else result
