"""Whether some Python code changes anything that outlives it, such as a counter, a list or a generator.

Whatever it changes, it must reach: from a root that it is given, or through a global that its code names. So each
function is noted as it begins, and all that it can reach is compared afterwards. An object whose state cannot be read,
such as an iterator or a file, counts as changed.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import enum
import functools
import itertools
import logging
import numbers
import operator
import pathlib
import pickle
import random
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

import numpy
import torch
from torch import Tensor, nn

from shardwise import _internals
from shardwise._tensor.dist_tensor import local_of
from shardwise._tensor.links import stamp_of
from shardwise._utils import generators

_T = TypeVar("_T")
_P = ParamSpec("_P")
_MOST_OBJECTS = 500_000
# Their own globals are caches, or generators that are compared anyway.
_TRUSTED = {*sys.stdlib_module_names, "torch", "shardwise", "numpy", "sympy", "mpmath"}
_ATOMS = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}
_INERT = (
    *_ATOMS,
    *(enum.Enum, numbers.Number, range, slice, type(...), type(NotImplemented), re.Pattern, pathlib.PurePath),
    *(types.CodeType, types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, types.GenericAlias, types.UnionType, type(functools.cache(len)), logging.Logger),
    *(type(threading.Lock()), type(threading.RLock()), numpy.generic, numpy.dtype, numpy.ufunc, torch.layout),
    *(torch.memory_format, torch.finfo, torch.iinfo, _internals.OpOverload, _internals.OpOverloadPacket),
)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_STATES: dict[type, Callable[[Any], object]] = {
    torch.Generator: generators.state_of,
    random.Random: lambda generator: isinstance(generator, random.SystemRandom) or generator.getstate(),
    numpy.random.Generator: pickle.dumps,
    numpy.random.RandomState: pickle.dumps,
    numpy.ndarray: lambda array: hash(array.tobytes()),
    bytearray: bytes,
}
_PARTS: dict[type, Callable[[Any], Iterable[object]]] = {
    types.MethodType: operator.attrgetter("__self__", "__func__"),
    types.BuiltinFunctionType: lambda function: [function.__self__],
    types.MethodWrapperType: lambda function: [function.__self__],
    functools.partial: operator.attrgetter("func", "args", "keywords"),
    property: operator.attrgetter("fget", "fset"),
    staticmethod: lambda method: [method.__func__],
    classmethod: lambda method: [method.__func__],
    weakref.ref: lambda reference: [reference()],
}
_DATA = (dict, *_SEQUENCES, Tensor, nn.Module, *_STATES)
_ABSENT = object()


def _is_trusted(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _TRUSTED


@functools.lru_cache(maxsize=4096)
def _hides_state(kind: type) -> bool:
    """Whether a class, or one of its bases, is written in C."""
    own = [base for base in kind.__mro__ if base not in (object, types.SimpleNamespace)]
    return any(isinstance(vars(base).get("__new__"), types.BuiltinFunctionType) for base in own) or not (
        kind.__dictoffset__ or kind is object or hasattr(kind, "__slots__")
    )


def _stamp_of(tensor: Tensor) -> object:
    shard = local_of(tensor)
    return stamp_of(shard) if shard.layout is torch.strided else _internals.version_of(shard)


def _content_of(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def unwatched(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """For code that calls none of the user's. Under a watch, Python runs at half its speed."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        tracer: Any = sys.gettrace()
        if not hasattr(tracer, "unwatched"):
            return function(*args, **kwargs)
        sys.settrace(tracer.unwatched)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(tracer)

    _internals.run_eagerly(function, call)
    return call


class Effects:
    """Notes the state that code run inside `watching` can reach. It lets writes to tensors that `may_change` pass."""

    def __init__(
        self, roots: Iterable[object], may_change: Callable[[Tensor], bool] = lambda _: False, may_draw: bool = False
    ) -> None:
        self._may_change = may_change
        self._kinds = generators.UNMANAGED if may_draw else ("cpu", "cuda", *generators.UNMANAGED)
        self._generators = generators.capture(self._kinds)
        self._seen: dict[int, object] = {}
        self._names = {"__call__", "__wrapped__"}  # that the code so far has used
        self._unnamed: dict[str, list[object]] = collections.defaultdict(list)  # attributes that it has not
        self._modules: list[types.ModuleType] = []
        self._views: list[Collection[object]] = []  # all compared at once, with `_lengths` and `_items`
        self._lengths: list[int] = []
        self._items: list[object] = []
        self._references: list[tuple[Callable[[], object], object, str]] = []
        self._of_thread: list[tuple[Callable[[], object], object, str]] = []
        self._states: list[tuple[Callable[[], object], object, str]] = []
        self._unknown: str | None = None
        self._walk(roots)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For this thread. A debugger, or another watch, still sees every call."""
        outer, seen = sys.gettrace(), self._seen

        def on_call(frame: types.FrameType, event: Any, argument: object) -> Any:
            if id(frame.f_code) not in seen:
                self._note(frame.f_code, frame.f_globals)
            if outer is None:
                return None
            own = sys.gettrace()  # not by its name: that cycle would keep the call's tensors alive
            local = outer(frame, event, argument)
            sys.settrace(own)  # coverage puts itself back
            return local

        _internals.run_eagerly(on_call)
        _internals.wrap_fake_kernels(unwatched)
        vars(on_call).update(unwatched=getattr(outer, "unwatched", outer))
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(outer)

    def found(self, is_midway: bool = False) -> str | None:
        """An effect so far, if any. `is_midway` lets pass what only the running thread sees."""
        if generators.capture(self._kinds) != self._generators:
            return "draws random numbers"
        if self._unknown is not None:
            return self._unknown
        now = itertools.chain.from_iterable(self._views)
        if list(map(len, self._views)) != self._lengths or not all(map(operator.is_, now, self._items)):
            return "sets an attribute or changes a container"
        references = self._references if is_midway else self._references + self._of_thread
        changed = [what for read, before, what in references if read() is not before]
        changed += [what for read, before, what in self._states if read() != before]
        return f"changes {changed[0]}" if changed else None

    def _note(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self._seen[id(code)] = code
        package = str(namespace.get("__name__")).partition(".")[0]
        if package in ("torch", "shardwise"):
            return
        names = {code.co_name, *code.co_names, *(text for text in code.co_consts if type(text) is str)} - self._names
        self._names |= names
        found = [value for name in names for value in self._unnamed.pop(name, ())]
        found += [value for module in self._modules for value in self._globals(vars(module), names)]
        if package not in _TRUSTED:
            found += [*self._globals(namespace, code.co_names), *map(sys.modules.get, code.co_names)]
        self._walk(found)

    def _globals(self, namespace: dict[str, Any], names: Iterable[str]) -> Iterator[object]:
        for name in names:
            read = functools.partial(namespace.get, name, _ABSENT)
            self._references.append((read, value := read(), f"the global {name!r}"))
            yield value

    def _walk(self, values: Iterable[object]) -> None:
        waiting = list(values)
        while waiting and self._unknown is None:
            value = waiting.pop()
            if type(value) not in _ATOMS and id(value) not in self._seen and type(value) is not types.CodeType:
                self._seen[id(value)] = value
                waiting += self._parts_of(value)
                if len(self._items) > _MOST_OBJECTS:
                    self._unknown = "reaches more objects than can be compared"

    def _parts_of(self, value: Any) -> Iterable[object]:
        """Note an object's own state, and return the objects to which it leads."""
        kind = type(value)
        if issubclass(kind, dict):
            self._compare(dict.keys(value))
            return [*self._compare(dict.values(value)), *self._subclass_parts(value)]
        if kind is types.MappingProxyType:
            return self._compare(value.values())
        if issubclass(kind, _SEQUENCES):
            return [*self._compare(value), *self._subclass_parts(value)]
        if issubclass(kind, Tensor):
            if not self._may_change(value):
                self._note_state(lambda: (type(value), _stamp_of(value)), "a tensor in place")
            return ()
        if issubclass(kind, nn.Module):
            return self._attributes(value, are_all_named=True)
        if issubclass(kind, type):
            return () if _is_trusted(value.__module__) else [*self._fields(vars(value)), *value.__bases__]
        if kind is types.FunctionType:
            return self._function_parts(value)
        if issubclass(kind, types.ModuleType):
            if _is_trusted(vars(value).get("__name__")):
                return ()
            self._modules.append(value)
            return list(self._globals(vars(value), self._names))
        if issubclass(kind, _INERT):
            return ()
        if kind is contextvars.ContextVar:
            read = functools.partial(value.get, _ABSENT)
            self._of_thread.append((read, read(), f"the context variable {value.name!r}"))
            return [read()]
        for base in kind.__mro__:
            if base in _PARTS:
                return _PARTS[base](value)
            if base in _STATES:
                self._note_state(functools.partial(_STATES[base], value), f"the state of a {kind.__name__}")
                return ()
        if str(kind.__module__).startswith("shardwise."):
            return [vars(value).get("__wrapped__")] if kind.__dictoffset__ else ()
        if _hides_state(kind):  # type: ignore[arg-type]
            self._unknown = f"uses a {kind.__name__}, whose state cannot be compared"
        return self._attributes(value)

    def _compare(self, view: Collection[object]) -> Collection[object]:
        self._views.append(view)
        self._lengths.append(len(view))
        self._items += view
        return view

    def _note_state(self, read: Callable[[], object], what: str) -> None:
        self._states.append((read, read(), what))

    def _subclass_parts(self, container: object) -> Iterable[object]:
        return () if _is_trusted(type(container).__module__) else self._attributes(container)

    def _attributes(self, value: object, are_all_named: bool = False) -> list[object]:
        kind, parts = type(value), []
        if kind.__dictoffset__:
            parts = self._fields(object.__getattribute__(value, "__dict__"), are_all_named)
        for base in kind.__mro__ if hasattr(kind, "__slots__") else ():
            for name in [name for name, slot in vars(base).items() if type(slot) is types.MemberDescriptorType]:
                read = functools.partial(getattr, value, name, _ABSENT)
                self._references.append((read, held := read(), f"the attribute {name!r}"))
                parts.append(held)
        return [*parts, kind]

    def _fields(self, fields: Mapping[str, object], are_all_named: bool = False) -> list[object]:
        """An object that no code names is left for later: a model's configuration may lead to the whole program."""
        self._compare(fields.values())
        parts = []
        for name, value in fields.items():
            if type(value) in _ATOMS:
                continue
            if are_all_named or name in self._names or (issubclass(type(value), _DATA) and name[:2] != "__"):
                parts.append(value)
            else:
                self._unnamed[name].append(value)
        return parts

    def _function_parts(self, function: types.FunctionType) -> list[object]:
        reads = [functools.partial(_content_of, cell) for cell in function.__closure__ or ()]
        held = [read() for read in reads]
        if _is_trusted(function.__globals__.get("__name__")):  # a decorator, whose function may be the user's
            return [value for value in held if type(value) is types.FunctionType]
        names = (f"the variable {name!r}" for name in function.__code__.co_freevars)
        self._references += zip(reads, held, names, strict=True)
        return [*held, function.__defaults__, function.__kwdefaults__, *self._fields(vars(function))]


_internals.run_eagerly(Effects)
