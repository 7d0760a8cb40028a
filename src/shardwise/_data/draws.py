"""The generators that reading rows may draw from: the global ones, and those that a dataset keeps for itself."""

from __future__ import annotations

import collections
import contextlib
import gc
import random
import sys
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch
import xxhash

from shardwise._utils import callsite, generators, trees

ON_HOST = ("cpu", *generators.UNMANAGED)
GLOBAL = (*ON_HOST, "cuda")
_KINDS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)
_DEFAULTS = (torch.default_generator, random.seed.__self__, numpy.random.mtrand._rand)  # type: ignore[attr-defined]
_WITHOUT_GENERATORS = sys.stdlib_module_names | {"numpy", "torch", "shardwise"}  # other than the global ones
# A long list is data, not a chain of transforms.
_MOST_OBJECTS, _MOST_ITEMS = 5000, 200


def seed_generators(names: Sequence[str], *place: object) -> None:
    seed = xxhash.xxh3_64_intdigest(repr(place).encode())
    for name, generator in generators.defaults().items():
        if name in names:
            generator.manual_seed(seed)
    if "python" in names:
        random.seed(seed)
    if "numpy" in names:
        numpy.random.seed(divmod(seed, 2**32))


@contextlib.contextmanager
def own_draws(names: Sequence[str], *place: object) -> Iterator[None]:
    """Inside, draws from the named generators depend on `place` alone. They leave no trace outside."""
    with generators.kept(names):
        seed_generators(names, *place)
        yield


def generators_in(*roots: object) -> list[Any]:
    """Those in attributes and closures, and those that methods name. The global ones are not among them."""
    # Code comes last, as it leads on into libraries.
    data, code = collections.deque(roots), collections.deque[Any]()
    seen = {id(known): known for known in (*_DEFAULTS, *roots)}
    while (data or code) and len(seen) <= _MOST_OBJECTS:
        for held in _held_by((data or code).popleft()):
            if id(held) not in seen and not isinstance(held, str | bytes | int | float):
                seen[id(held)] = held
                (code if isinstance(held, type | types.FunctionType) else data).append(held)
    found = list(seen.values())[len(_DEFAULTS) :]
    return [value for value in found if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)]


def _held_by(value: Any) -> Sequence[Any]:
    if isinstance(value, (*_KINDS, types.ModuleType, torch.Tensor)):
        return ()
    if isinstance(value, types.FunctionType):
        names = _names_in(value.__code__)
        named = [value.__globals__.get(name) for name in names]
        for owner in named:  # it grows, for `package.module.generator`
            if _is_namespace(owner):
                named += [held for name in names if not _is_among(held := vars(owner).get(name), named)]
        return [*named, *(value.__closure__ or ()), *(value.__defaults__ or ())]
    if isinstance(value, type):
        return _used_members(value)
    return () if isinstance(value, list | tuple | dict | set) and len(value) > _MOST_ITEMS else gc.get_referents(value)


def _names_in(code: types.CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _is_among(value: object, others: Sequence[object]) -> bool:
    return any(value is other for other in others)


def _is_namespace(value: object) -> bool:
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] not in _WITHOUT_GENERATORS
    return isinstance(value, type)


def _used_members(kind: type) -> list[Any]:
    """The methods by which a dataset or transform is called, and the members that those name in turn."""
    names, members = ["__getitem__", "__getitems__", "__call__", "forward"], []
    for name in names:
        for member in (vars(base)[name] for base in kind.__mro__ if name in vars(base)):
            members.append(member := member.__func__ if isinstance(member, staticmethod | classmethod) else member)
            if isinstance(member, types.FunctionType):
                names += [new for new in dict.fromkeys(_names_in(member.__code__)) if new not in names]
    return members


def check_rereads(rereads: Sequence[str]) -> None:
    """Given each rank's `Rows.rereads`."""
    found = [digest for digest in rereads if digest]
    cause = "the dataset gives another sample when a row is read again, by a generator or counter out of sight"
    way_out = "pass every_row=True to shard_dataloader, so that each rank reads all rows as one device does"
    if len(found) > 1 and len(set(found)) == 1:
        raise RuntimeError(f"{cause} and runs alike on all ranks, so they would repeat each other's draws; {way_out}")
    if found:
        warnings.warn(f"{cause}; if that has a seed, {way_out}", stacklevel=callsite.stack_level())


def state_of(generator: Any) -> Any:
    """A plain value."""
    if isinstance(generator, torch.Generator):
        return generators.state_of(generator)
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, numpy.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return trees.map_leaves(numpy.ndarray, numpy.ndarray.tolist, state)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generators.set_state(generator, state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, numpy.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


class Watch:
    """The states of some generators as they were when it was made."""

    def __init__(self, names: Sequence[str], own: Sequence[Any]) -> None:
        self._names, self._own = names, own
        self.states = self._capture()

    def _capture(self) -> list[Any]:
        return [generators.capture(self._names), *map(state_of, self._own)]

    def undo(self) -> bool:
        """Whether anything had drawn."""
        if has_drawn := self._capture() != self.states:
            self.restore(self.states)
        return has_drawn

    def restore(self, states: Sequence[Any]) -> None:
        generators.restore(states[0])
        for generator, state in zip(self._own, states[1:], strict=True):
            set_state(generator, state)
