"""Finding and replacing the leaves of nested values: an op's arguments, a batch, a model's output, a state.

By default it opens what dispatch opens in an op's arguments: tuples, lists, slices and dicts of exactly that type.
With `records` it also opens all other mappings, and dataclasses.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, TypeVar

_T = TypeVar("_T")
_SEQUENCES = (tuple, list)
_ATOMS = {int, float, bool, str, type(None)}


def map_leaves(kind: type[_T], change: Callable[[_T], Any], value: Any, records: bool = False) -> Any:
    """`value` with each instance of `kind` changed, depth first. `value` itself is never written to.

    With `records` every container is new. Without, a sequence in which nothing changed is the same object.
    """
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, _SEQUENCES):
        items = [
            item if type(item) in _ATOMS and not isinstance(item, kind) else map_leaves(kind, change, item, records)
            for item in value
        ]
        if not records and all(map(operator.is_, items, value)):
            return value
        if records and isinstance(value, list):
            return _with_entries(value, dict(enumerate(items)))
        container: Any = type(value)
        return container(*items) if hasattr(value, "_fields") else container(items)
    if type(value) is dict:
        return {key: map_leaves(kind, change, item, records) for key, item in value.items()}
    if type(value) is slice:
        return slice(*map_leaves(kind, change, (value.start, value.stop, value.step), records))
    if records and _is_record(value):
        return _with_entries(value, {key: map_leaves(kind, change, item, True) for key, item in _entries(value)})
    return value


def leaves(kind: type[_T], value: Any, records: bool = False) -> list[_T]:
    """The instances of `kind` that `map_leaves` would meet."""
    found: list[_T] = []
    _collect(kind, (value,), found, records)
    return found


def _collect(kind: type[_T], values: Iterable[Any], found: list[_T], records: bool) -> None:
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            _collect(kind, value, found, records)
        elif type(value) is dict:
            _collect(kind, value.values(), found, records)
        elif type(value) is slice:
            _collect(kind, (value.start, value.stop, value.step), found, records)
        elif records and _is_record(value):
            _collect(kind, [item for _, item in _entries(value)], found, True)


def replace_leaves(kind: type, value: Any, replacements: Iterable[Any]) -> Any:
    remaining = iter(replacements)
    return map_leaves(kind, lambda _: next(remaining), value)


def where(test: Callable[[Any], object]) -> type[Any]:
    """A `kind` for leaves that no class describes."""
    return _Test(test)  # type: ignore[return-value]


@dataclasses.dataclass(frozen=True)
class _Test:
    test: Callable[[Any], object]

    def __instancecheck__(self, value: Any) -> bool:
        return bool(self.test(value))


def is_container(value: Any) -> bool:
    """Whether a walk with `records` opens `value`."""
    return isinstance(value, tuple | list | slice) or _is_record(value)


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    """The items of a mapping or a sequence with their keys, for walks that need paths."""
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, _SEQUENCES) else ()


def _is_record(value: Any) -> bool:
    return isinstance(value, Mapping) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def _entries(record: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(record, Mapping):
        return record.items()
    return [(field.name, getattr(record, field.name)) for field in dataclasses.fields(record)]


def _with_entries(container: Any, entries: dict[Any, Any]) -> Any:
    """A copy of the same type with these entries, or else a dict of them."""
    if not isinstance(container, Mapping | list):
        record = copy.copy(container)
        for name, item in entries.items():
            object.__setattr__(record, name, item)
        return record
    if not isinstance(container, MutableMapping | list):
        return entries
    copied, before = _unshared(container), dict(children(container))
    for key, item in entries.items():
        copied[key] = item
        if item is not before[key] and container[key] is item:  # the two still share their storage
            container[key] = before[key]
            return entries
    return copied


def _unshared(container: Any) -> Any:
    """A shallow copy. A user's mapping keeps its items in an attribute, which `copy.copy` alone would share."""
    copied = copy.copy(container)
    if getattr(container, "__dict__", None) is container:
        copied.__dict__ = copied
    elif not isinstance(container, dict | list):
        state: Any = object.__getstate__(container)
        for attributes in state if isinstance(state, tuple) else [state]:  # those of `__dict__` and of `__slots__`
            for name, held in (attributes or {}).items():
                if isinstance(held, MutableMapping | list) and getattr(copied, name, None) is held:
                    object.__setattr__(copied, name, _unshared(held))
    return copied
