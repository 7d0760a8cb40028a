"""Gives each op's results their lineage, and its collectives that of its operands. See `_comm/lineage.py`."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import agreement, lanes, late_checks, lineage, samples, world
from shardwise._comm.lineage import (
    NUMBER,
    OPERAND,
    WEIGHT,
    Lineage,
    Node,
    joined,
    running,
    with_number,
    with_sample,
)
from shardwise._layout.grid import Grid
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._utils import callsite, generators
from shardwise._utils.callsite import site_here
from shardwise._utils.trees import leaves

Keywords = dict[str, Any]
_MOST_CHAINS = 2**16
_SWITCHES = frozenset(("out", "inplace", "beta"))


@dataclasses.dataclass(slots=True)
class Traits:
    """What a lineage has to know about an op."""

    title: str
    mark: int = 0
    reads_plain_tensors: bool = True
    reads_options: bool = True  # integers and strings, unless they may name a device
    integers_are_values: bool = False  # so a message can show them; dims and sizes only go into the digest
    may_view: bool = False
    draws: bool = False
    written: Callable[[Sequence[Any], Keywords], list[Tensor]] | None = None
    always_writes: bool = True  # or only with a keyword such as `out=`
    overwrites: bool = False

    def __post_init__(self) -> None:
        self.mark = self.mark or lineage.mark_of(self.title)


_calls = world.local(collections.Counter[int])


@functools.lru_cache(maxsize=1024)
def _mark_of(name: object) -> int:
    return lineage.mark_of(str(name))


def lineage_of(tensor: DistTensor) -> Lineage:
    found = tensor._lineage
    if found is None:
        found = tensor._lineage = Lineage()
    return found


def current_of(tensor: DistTensor) -> Lineage:
    """For a view, with what has been written to its base."""
    own, grid = lineage_of(tensor), tensor._spec.layout.grid
    if own.base is None:
        return Lineage(own.digest, own.trail, grid)
    return Lineage(hash((own.digest, own.base.digest)), joined(own.trail, own.base.trail), grid)


def is_outermost() -> bool:
    return world.current.keeps_lineages and (running.lineage is None or running.lineage.is_open)


def carrying(tensor: Tensor) -> contextlib.AbstractContextManager[None]:
    """For collectives on a tensor outside any op."""
    if type(tensor) is DistTensor and is_outermost():
        return lineage.carrying(current_of(tensor))
    return contextlib.nullcontext()


def follow(traits: Traits, run: Callable[..., Any], args: Sequence[Any], kwargs: Keywords | None, *given: Any) -> Any:
    """`run(*given)`, which computes an op on these arguments."""
    outer = running.lineage
    if not (outer is None or outer.is_open) or not world.current.keeps_lineages:
        return run(*given)
    written = written_by(traits, args, kwargs)
    found = _Reading(traits, args, kwargs, written)
    if found.grid is _SEVERAL_MESHES:  # only a mesh's own ranks know its tensors' lineages
        with lineage.untracked():
            return run(*given)
    own = Lineage(hash((hash(tuple(found.options)), *found.digests)), found.trail, found.grid, traits.title)
    if found.plain:
        _sample_operands(own, found.plain)
    running.lineage = own
    try:
        result = _drawing(traits, own, args, kwargs, run, given) if traits.draws else run(*given)
    finally:
        running.lineage = outer
    conclude(traits, own, result, args, kwargs, written)
    return result


def written_by(traits: Traits, args: Sequence[Any], kwargs: Keywords | None) -> Sequence[Tensor]:
    if traits.written is not None and (traits.always_writes or (kwargs and not _SWITCHES.isdisjoint(kwargs))):
        return traits.written(args, kwargs or {})
    return ()


def mark_of_options(traits: Traits, args: Sequence[Any], kwargs: Keywords) -> int:
    """The part of a result's digest that does not come from its operands' digests."""
    return hash(tuple(_Reading(traits, args, kwargs, ()).options))


def conclude(
    traits: Traits, own: Lineage, result: Any, args: Sequence[Any], kwargs: Keywords | None, written: Sequence[Tensor]
) -> None:
    """Pass an op's lineage on to what it has written and returned."""
    for tensor in written:
        if type(tensor) is DistTensor:
            _write(tensor, own)
    if type(result) is DistTensor:
        if not args or result is not args[0]:
            _hand_on(traits, own, result, args, kwargs, written)
    elif result is not None and not (written and traits.always_writes):
        _hand_on_each(traits, own, result, args, kwargs, written)


def _hand_on_each(
    traits: Traits, own: Lineage, results: Any, args: Sequence[Any], kwargs: Keywords | None, written: Sequence[Tensor]
) -> None:
    if found := leaves(DistTensor, results):
        operands = set(map(id, leaves(DistTensor, args)))
        for index, tensor in enumerate(found):
            if id(tensor) not in operands:
                _hand_on(traits, Lineage(hash((own.digest, index)), own.trail, own.grid), tensor, args, kwargs, written)


_SEVERAL_MESHES: Any = object()
_NOTHING = Lineage()


class _Reading:
    """What an op's arguments add to its lineage."""

    __slots__ = ("digests", "grid", "options", "plain", "trail")

    def __init__(self, traits: Traits, args: Sequence[Any], kwargs: Keywords | None, written: Sequence[Tensor]) -> None:
        self.options = [traits.mark]
        self.digests: list[int] = []
        self.plain: list[Tensor] = []
        self.trail: Node | None = None
        self.grid: Grid | None = None
        self._read(traits, args, written)
        if kwargs:
            self._read(traits, [value for name, value in kwargs.items() if name not in ("device", "out")], written)
            for destination in leaves(DistTensor, kwargs["out"]) if "out" in kwargs else ():
                self._read(_ASSIGNING, (destination,), (destination,))  # what it held does not count

    def _read(self, traits: Traits, values: Iterable[Any], written: Sequence[Tensor]) -> None:
        for value in values:
            kind = type(value)
            if kind is DistTensor:
                grid, theirs = value._spec.layout.grid, value._lineage or _NOTHING
                if self.grid is not grid:
                    self.grid = grid if self.grid is None else _SEVERAL_MESHES
                if theirs.base is not None:
                    self.digests.append(theirs.digest + theirs.base.digest)
                    self.trail = joined(joined(self.trail, theirs.base.trail), theirs.trail)
                elif not (written and traits.overwrites and value is written[0]):
                    self.digests.append(theirs.digest)
                    self.trail = joined(self.trail, theirs.trail)
            elif kind is int and not traits.integers_are_values:
                if traits.reads_options:
                    self.options.append(2 * value)  # -1 has the hash of -2
            elif kind is float or kind is int:
                if lineage.checks_values:
                    self.trail = with_number(self.trail, NUMBER, traits.title, value, site_here(3))
            elif kind is tuple or kind is list:
                self._read(traits, value, written)
            elif kind is bool:
                self.options.append(value)
            elif value is None:
                pass
            elif kind is torch.dtype or (kind is str and traits.reads_options):
                self.options.append(_mark_of(value))
            elif isinstance(value, Tensor):
                if traits.reads_plain_tensors and not (written and any(value is other for other in written)):
                    self.plain += samples.dense_parts(value)
            else:
                self._read(traits, _parts_of(value), written)


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, slice):
        return value.start, True, value.stop, True, value.step
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
        return [torch.from_numpy(value.copy())]
    if isinstance(value, float | numpy.floating | numpy.integer):  # NumPy's own kinds
        return [float(value)]
    if isinstance(value, complex | numpy.complexfloating):
        return float(value.real), float(value.imag)
    if isinstance(value, numpy.bool_):
        return [bool(value)]
    if isinstance(value, range):
        return value.start, value.stop, value.step
    return ()


def grid_met_by(parameter: Tensor) -> Grid | None:
    """The largest mesh whose tensors a plain parameter has met. It counts as replicated over that."""
    is_usual = type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided
    if is_usual or (isinstance(parameter, torch.nn.Parameter) and samples.is_readable(parameter)):
        return getattr(parameter.untyped_storage(), "shardwise_grid", None)
    return None


def _sample_operands(own: Lineage, plain: list[Tensor]) -> None:
    grid = own.grid
    if not lineage.checks_values or grid is None or grid.coordinate(world.rank()) is None:
        return
    site = site_here(3)
    for tensor in filter(samples.is_readable, plain):
        if isinstance(tensor, torch.nn.Parameter):
            own.trail = with_weight(own.trail, tensor, grid, own.title, site)
        else:
            own.trail = with_sample(own.trail, OPERAND, own.title, samples.read(tensor), site)


def with_weight(trail: Node | None, parameter: Tensor, grid: Grid, user: str, site: callsite.Site) -> Node | None:
    """For a plain parameter that meets the tensors of `grid`."""
    sample = samples.read(parameter, samples.OF_A_WEIGHT)
    # An attribute of the tensor would follow it into pickles, and a weak reference keep it from being swapped.
    notes = vars(parameter.untyped_storage())
    known = notes.get("shardwise_grid")
    if known is not grid and not parameter.is_meta and len(grid.ranks) >= len(known.ranks if known else ()):
        notes["shardwise_grid"] = grid
    return with_sample(trail, WEIGHT, user, sample, site)


def _drawing(
    traits: Traits, own: Lineage, args: Sequence[Any], kwargs: Keywords | None, run: Any, given: Sequence[Any]
) -> Any:
    """An op that may draw counts as a draw only if it moved its generator: ranks that never draw may differ in it."""
    if not lineage.checks_values:
        return run(*given)
    generator, first = (kwargs or {}).get("generator"), next(iter(leaves(Tensor, (args, kwargs))), None)
    generator = generator or generators.default_for(world.device() if first is None else first.device)
    before = agreement.digest_of(generator)
    result = run(*given)
    if agreement.digest_of(generator) != before:
        own.trail = with_number(own.trail, lineage.GENERATOR, traits.title, before, site_here())
        grid = own.grid or (result._spec.layout.grid if type(result) is DistTensor else None)
        if grid is not None and generator is agreement.usual_generator() and world.has_peers():
            agreement.check_draw(grid.ranks, own.digest, own.trail[1])
    return result


def _write(tensor: DistTensor, op: Lineage) -> None:
    own = lineage_of(tensor)
    changed = own.base or own
    changed.digest, changed.trail = hash((op.digest, changed.origin)), op.trail


def _hand_on(
    traits: Traits,
    own: Lineage,
    result: DistTensor,
    args: Sequence[Any],
    kwargs: Keywords | None,
    written: Sequence[Tensor],
) -> None:
    if own.grid is not None and own.grid is not result._spec.layout.grid:
        return
    if (written or not args) and any(result is tensor for tensor in (*written, *(kwargs or {}).values())):
        return
    if traits.may_view and args and type(args[0]) is DistTensor:
        source = lineage_of(args[0])
        own.base = source.base or source
    result._lineage = own


def _count_call() -> int:
    """How many calls this very stack has made, which an extra call on one rank does not upset."""
    calls, chain = _calls(), callsite.chain()
    if len(calls) >= _MOST_CHAINS:
        calls.clear()
    calls[chain] += 1
    return calls[chain]


def begin_from_shards(result: DistTensor) -> DistTensor:
    """Each rank may come by its own branch, so the count of calls is heeded only where threads could mix them up."""
    if is_outermost():
        site = site_here()
        lineage_of(result).trail = joined(
            with_number(None, lineage.TURN, "from_local", _count_call(), site), _for_replicas(result, site)
        )
    return result


def _for_replicas(tensor: DistTensor, site: callsite.Site) -> Node | None:
    """A sample of the shard, which only lanes among its replicas compare."""
    layout, shard = tensor._spec.layout, tensor._local
    grid, place = layout.grid, layout.grid.coordinate(world.rank())
    axes = [i for i, size in enumerate(grid.shape) if size > 1 and i not in (*layout.sharded_axes, *layout.partial)]
    if not (axes and place is not None and lineage.checks_values and world.has_peers()):
        return None
    node = with_sample(None, lineage.REPLICA, "from_local", samples.take(shard), site, _written_behind_our_back(shard))
    if node is not None:
        groups = [grid.peer_ranks(place, some) for some in {tuple(axes), *((axis,) for axis in axes)}]
        node[0] = ~sum(lanes.current().of(ranks).bit for ranks in groups)
    return node


def begin(result: DistTensor, source: Tensor | None, verb: str) -> DistTensor:
    """For a tensor that is new, or was sharded from the plain `source`."""
    if not is_outermost():
        return result
    own = lineage_of(result)
    own.origin = _count_call() if threading.current_thread() is threading.main_thread() else 0
    own.digest = hash((own.digest, own.origin, tuple(result._spec.shape), result._spec.layout.shardings))
    if source is not None and lineage.checks_values and samples.is_readable(result._local):
        sizes = samples.OF_A_WEIGHT if isinstance(source, torch.nn.Parameter) else samples.OF_AN_OPERAND
        sample, is_void = samples.take(source, sizes), _written_behind_our_back(result._local)
        samples.copy_views()
        own.trail = with_sample(own.trail, lineage.SOURCE, verb, sample, site_here(), is_void)
    return result


def _written_behind_our_back(shard: Tensor) -> Callable[[], bool]:
    """As when a program shards `torch.empty`, and fills it through `local()`."""

    def unseen_writes(tensor: Tensor) -> int:
        return _internals.version_of(tensor) - getattr(tensor.untyped_storage(), "shardwise_writes", 0)

    alive, before = weakref.ref(shard), unseen_writes(shard)
    return lambda: (tensor := alive()) is not None and unseen_writes(tensor) > before


def assign(tensor: DistTensor, value: Tensor) -> None:
    """After `tensor` has taken the values of another, by `.data =` or as a `.grad`."""
    if is_outermost():
        follow(_ASSIGNING, lambda: None, (tensor, value), None)


_ASSIGNING = Traits("an assignment", written=lambda args, _: [args[0]], overwrites=True)


def restart(tensor: DistTensor) -> None:
    """After shardwise itself has filled the whole tensor, on all ranks."""
    own = lineage_of(tensor)
    own.digest, own.trail = own.origin, None


def compare(tensors: Iterable[Tensor], purpose: str) -> None:
    """Raise unless the ranks of each tensor's mesh have made it alike, as before it is saved. All ranks call this."""
    by_grid: dict[Grid, Lineage] = {}
    for tensor in tensors:
        if type(tensor) is DistTensor and (grid := tensor._spec.layout.grid).coordinate(world.rank()) is not None:
            own, whole = current_of(tensor), by_grid.setdefault(grid, Lineage())
            whole.digest, whole.trail = hash((whole.digest, own.digest)), joined(whole.trail, own.trail)
    for grid, whole in by_grid.items():
        with lineage.carrying(whole):
            agreement.compare(grid.ranks, purpose)
    late_checks.finish()


def note_gradient(gradient: Tensor, grid: Grid, user: str, site: callsite.Site | None = None) -> None:
    """A gradient that the user's code hands to backward. What it leads to is compared at the next collective."""
    backward = running.lineage
    if backward is None or not backward.is_open or not backward.accumulates or grid.coordinate(world.rank()) is None:
        return
    if type(gradient) is DistTensor:
        if gradient._spec.layout.grid is grid:
            own = current_of(gradient)
            lineage.record(grid.ranks, own.digest, own.trail)
    elif lineage.checks_values:
        lineage.record(grid.ranks, 0, with_sample(None, OPERAND, user, samples.take(gradient), site or site_here()))
