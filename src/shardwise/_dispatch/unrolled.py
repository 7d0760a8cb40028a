"""The hot path: straight-line code for each form of an op's calls, such as `(DistTensor, float)`.

Loops over the arguments, tests of their types and calls between layers cost more than a small kernel does. So this
unrolls `signature.scan`, `provenance.follow` and the simplest shortcuts. It must give the signature and the lineage
that they give, since another rank may be taking them, and it leaves to them all that is unusual.
"""

from __future__ import annotations

import functools
import keyword
import math
import os
import textwrap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import lineage, observer, samples, world
from shardwise._dispatch import signature, traits
from shardwise._dispatch.shortcuts import Direct
from shardwise._layout.grid import Grid
from shardwise._rules.call import Call, Op, OpPlan, RunOp
from shardwise._tensor import provenance
from shardwise._tensor.dist_tensor import DistTensor, wrap
from shardwise._utils.callsite import site_here

_MOST_FORMS, _MOST_VALUES = 12, 24  # of an op, and in a form

_TEMPLATE = """
def make(general, otherwise, title, {kinds}):
    def entry(op, args, kwargs):
{guards}
        here = world.current
        known = here.plans.get((op, {key}))
        if known is None or known.grid is None or observer.active:
            return general(op, args, kwargs)
        outer, own, direct = running.lineage, None, known.direct
        if (outer is None or outer.is_open) and here.keeps_lineages:
            trail = None
{reads}
            own = running.lineage = Lineage(hash((known.mark, {digests})), trail, known.grid, title)
        try:
            if direct is None or (direct.needs_constants and ({any_plain_requires_grad})):
                result = known.plan(op, args, kwargs or {{}}, [{tensors}], [{shards}], {{{named}}})
            elif direct.view is not None:
                result = wrap(direct.kernel({shards}, {keywords}), direct.view, {first}._link)
            else:
                shard = direct.kernel({shards}, {keywords})
                dtype, strides, shape, spec = direct.results.usual
                if (
                    type(shard) is Tensor and shard is not {first_shard}
                    and shard.dtype is dtype and shard.stride() == strides and shard.shape == shape
                ):
                    result = wrap(shard, spec)
                else:
                    result = direct.finish(Call(op, args, kwargs or {{}}, [{tensors}]), shard)
        finally:
            running.lineage = outer
        if own is None:
            pass
        elif {writes} or type(result) is not DistTensor or result is v0 or result._spec.layout.grid is not known.grid:
            provenance.conclude(op.traits, own, result, args, kwargs, (v0,) if {writes} else ())
        else:
            result._lineage = own
            if {may_view}:
                source = v0._lineage or provenance.lineage_of(v0)
                own.base = source.base or source
        return result
    return entry
"""
_GUARD = """if not ({}):
    return otherwise(op, args, kwargs)"""
_READ_A_TENSOR = """theirs = {0}._lineage or nothing
{0}_digest, base = theirs.digest, theirs.base
if base is not None:
    {0}_digest += base.digest
    if base.trail and base.trail is not trail:
        trail = extended(trail, None, base.trail) if trail else base.trail
if theirs.trail and theirs.trail is not trail:
    trail = extended(trail, None, theirs.trail) if trail else theirs.trail"""
_READ_A_NUMBER = """if lineage.checks_values:
    trail = lineage.with_number(trail, lineage.NUMBER, title, {0}, site_here(3))"""
_READ_AN_OPERAND = """if lineage.checks_values:
    trail = lineage.with_sample(trail, lineage.OPERAND, title, samples.read({0}), site_here(3))"""
_READ_A_WEIGHT = """if lineage.checks_values:
    trail = provenance.with_weight(trail, {0}, known.grid, title, site_here(3))"""


class Known:
    """What the cache holds for a signature. Unrolled code serves those that have a `grid`."""

    __slots__ = ("direct", "grid", "is_new", "mark", "plan")

    def __init__(self, plan: OpPlan, direct: Direct | None) -> None:
        self.plan, self.direct, self.is_new, self.mark = plan, direct, True, 0
        self.grid: Grid | None = None


class _Unusual(Exception):
    pass


class _Form:
    """The pieces of a form's code. Values get the names `v0`, `v1` and so on, and their types `type_of_v0`."""

    def __init__(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op = op
        self.kinds: list[type] = []
        self.guards: list[str] = []
        self.key: list[str] = []
        self.tensors: list[str] = []
        self.plain: list[str] = []
        self.reads: list[str] = []
        self.samples: list[str] = []
        self._require(f"len(args) == {len(args)}")
        self._require(f"kwargs and [*kwargs] == {[*kwargs]}" if kwargs else "not kwargs")
        self.shards = self._unpack("args", args)
        self.key += map(repr, kwargs)
        self.named = dict(zip(kwargs, self._unpack("kwargs.values()", [*kwargs.values()]) if kwargs else ()))

    def _require(self, condition: str) -> None:
        self.guards.append(_GUARD.format(condition))

    def _unpack(self, source: str, values: Sequence[Any]) -> list[str]:
        """Returns the expressions for the values with local shards."""
        names = [f"v{len(self.kinds) + index}" for index in range(len(values))]
        self.kinds += map(type, values)
        if len(self.kinds) > _MOST_VALUES:
            raise _Unusual
        self.guards.append(f"[{', '.join(names)}] = {source}")
        return [self._add(name, value) for name, value in zip(names, values)]

    def _add(self, name: str, value: Any) -> str:
        kind, op = type(value), self.op
        self._require(f"{name} is None" if value is None else f"type({name}) is type_of_{name}")
        if kind is DistTensor:
            self._require(f"{name}._link is None or is_settled({name})")
            self.key.append(f"{name}._spec")
            self.tensors.append(name)
            self.reads.append(_READ_A_TENSOR.format(name))
            return f"{name}._local"
        if kind is tuple or kind is list:
            self._require(f"len({name}) == {len(value)}")
            self.key += f"type_of_{name}", str(len(value))
            items = "".join(f"{item}, " for item in self._unpack(name, value))
            return f"({items})" if kind is tuple else f"[{items}]"
        if (kind is Tensor or kind is torch.nn.Parameter) and not value.is_quantized:
            self._require(f"{name}.layout is strided and not ({name}.is_nested or is_transforming())")
            self.key.append(f"({name}.shape, {name}.stride(), {name}.dtype)")
            self.tensors.append(name)
            self.plain.append(name)
            if op.traits.reads_plain_tensors:
                self.samples.append((_READ_AN_OPERAND if kind is Tensor else _READ_A_WEIGHT).format(name))
        elif kind is int or kind is float:
            self._add_number(name, kind)
        elif kind is bool:
            self.key.append(f"(bool, {name})")
        elif kind is slice and op.reads_numbers:
            self._require(f"{name}.step is None and type({name}.start) in bounds and type({name}.stop) in bounds")
            self.key.append(f"(slice, {name}.start, {name}.stop)")
        elif kind in signature.HASHABLE and (kind is not torch.Size or op.reads_numbers):
            self.key.append(name)
        else:
            raise _Unusual
        return name

    def _add_number(self, name: str, kind: type) -> None:
        is_a_value = kind is float or self.op.traits.integers_are_values
        if self.op.reads_numbers:
            self.key.append(name if kind is int else f"({name},)")
        elif is_a_value:
            self.key.append(f"int_keys[{name} != 0]" if kind is int else f"float_keys[0 < abs({name}) < inf]")
        else:  # the lineage depends on it, and the signature does not
            raise _Unusual
        if is_a_value:
            self.reads.append(_READ_A_NUMBER.format(name))

    def source(self) -> str:
        first = self.tensors[0]
        return _TEMPLATE.format(
            kinds=", ".join(f"type_of_v{index}" for index in range(len(self.kinds))),
            guards=textwrap.indent("\n".join(self.guards), " " * 8),
            key=", ".join(self.key),
            reads=textwrap.indent("\n".join(self.reads + self.samples), " " * 12),
            digests=", ".join(f"{name}_digest" for name in self.tensors if name not in self.plain),
            any_plain_requires_grad=" or ".join(f"{name}.requires_grad" for name in self.plain) or "False",
            tensors=", ".join(self.tensors),
            shards=", ".join(self.shards),
            named=", ".join(f"{name!r}: {value}" for name, value in self.named.items()),
            keywords=", ".join(f"{name}={value}" for name, value in self.named.items()),
            first=first,
            first_shard=first if first in self.plain else f"{first}._local",
            writes=self.op.traits.always_writes,
            may_view=self.op.traits.may_view and self.kinds[0] is DistTensor,
        )


def _is_settled(tensor: DistTensor) -> bool:
    """Does for a link what `scan` does, unless that might communicate."""
    link = tensor._link
    if link is None or not link.is_partial:
        return False
    link.update(tensor)
    return True


_GLOBALS = {
    "__name__": __name__,
    "Call": Call,
    "DistTensor": DistTensor,
    "Lineage": lineage.Lineage,
    "Tensor": Tensor,
    "bounds": signature.BOUNDS,
    "extended": lineage.extended,
    "float_keys": signature.NUMBER_KEYS[float],
    "inf": math.inf,
    "int_keys": signature.NUMBER_KEYS[int],
    "is_settled": _is_settled,
    "lineage": lineage,
    "nothing": lineage.Lineage(),
    "observer": observer,
    "provenance": provenance,
    "running": lineage.running,
    "samples": samples,
    "site_here": site_here,
    "strided": torch.strided,
    "is_transforming": _internals.is_transforming,
    "world": world,
    "wrap": wrap,
}


@functools.lru_cache(maxsize=1024)
def _maker_of(source: str) -> Any:
    """Ops of one form share their code and its globals, which keeps both warm."""
    found: dict[str, Any] = {}
    exec(compile(source, os.path.join(os.path.dirname(__file__), "<unrolled>"), "exec"), _GLOBALS, found)
    return found["make"]


def _is_a_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


def _is_usual(call: Call) -> bool:
    """Whether its signature alone shows that it draws nothing, and writes at most its first argument."""
    op, args, kwargs, _ = call
    if op.traits is None or op.handler is not None or not op.is_torchs or not args:
        return False
    if "out" in kwargs or "device" in kwargs or not all(map(_is_a_name, kwargs)):
        return False
    if op.traits.draws and not traits.cannot_draw(op, args, kwargs):
        return False
    written = provenance.written_by(op.traits, args, kwargs)
    if not op.traits.always_writes:
        return not written
    is_the_first = op.spelling.is_in_place and {id(tensor) for tensor in written} == {id(args[0])}
    return is_the_first and type(args[0]) is DistTensor and not op.traits.overwrites


def admit(known: Known, call: Call, general: RunOp) -> None:
    """At the second call with a signature, as many never have one. `general` runs any call of the op."""
    op, args, kwargs, tensors = call
    known.is_new = False
    grid, *others = {tensor._spec.layout.grid for tensor in tensors if type(tensor) is DistTensor}
    if others or grid.coordinate(world.rank()) is None or not _is_usual(call):
        return
    try:
        form = _Form(op, args, kwargs)
    except _Unusual:
        return
    name = (*form.guards, *form.kinds)
    if name not in op.forms and len(op.forms) < _MOST_FORMS:
        op.forms.add(name)
        op.entry = _maker_of(form.source())(general, op.entry, op.traits.title, *form.kinds)
    known.mark = provenance.mark_of_options(op.traits, args, kwargs)
    known.grid = grid
