"""An op, and one call of it, as plans see them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardwise._rules import table
from shardwise._rules.names import find_writes, spelling_of
from shardwise._utils.trees import leaves, replace_leaves


class Op:
    """What is known about a torch function before its arguments are seen."""

    # Dispatch sets these: what the lineage of its results has to know, and the function that runs its calls.
    traits: Any = None
    entry: Callable[..., Any]

    def __init__(self, func: Callable[..., Any]) -> None:
        self.func = func
        self.forms: set[object] = set()  # of the calls for which `entry` has code of its own
        self.spelling = spelling_of(func)
        self.title = self.spelling.title
        entries = table.entries_of(self.spelling.key)
        self.handler = next((entry.function for entry in entries if entry.kind == "handler"), None)
        self.has_entry = bool(entries)
        self.reads_numbers = any(entry.reads_numbers for entry in entries if entry.kind != "handler")
        self.has_user_rule = bool(entries) and entries[0].kind == "user"
        # Other code may have effects or read memory, so it never runs on tensors without values.
        self.is_torchs = isinstance(self.spelling.key, str) and "::" not in self.spelling.key
        is_kernel = bool(entries) and entries[0].kind == "kernel"
        self.is_torchs |= is_kernel
        self.can_open = self.spelling.is_python and not (self.has_user_rule or is_kernel)
        self._find_writes = find_writes(func, self.spelling)

    def written(self, kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The arguments of type `kind` that a call writes."""
        return leaves(kind, self._find_writes(args, kwargs))


# Called with the op, its arguments, its keywords and its tensors, then the arguments and keywords with local shards.
OpPlan = Callable[[Op, Sequence[Any], dict[str, Any], list[Tensor], Sequence[Any], dict[str, Any]], Any]
# Dispatches a call again, past its handler.
RunOp = Callable[[Op, Sequence[Any], dict[str, Any]], Any]


class Call(NamedTuple):
    op: Op
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tensors: list[Tensor]  # plain and distributed, depth first

    def with_tensors(self, replacements: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        if not self.kwargs and len(self.args) == len(self.tensors) and all(map(operator.is_, self.args, self.tensors)):
            return tuple(replacements), {}
        found: tuple[Sequence[Any], dict[str, Any]] = replace_leaves(Tensor, (self.args, self.kwargs), replacements)
        return found

    def written_positions(self) -> list[int]:
        """Indices into `tensors`. A tensor that is passed twice is written only where the op writes."""
        if not self.op.written(Tensor, self.args, self.kwargs):
            return []
        slots = [_Slot(position) for position in range(len(self.tensors))]
        return sorted({slot.position for slot in self.op.written(_Slot, *self.with_tensors(slots))})


class _Slot:
    def __init__(self, position: int) -> None:
        self.position = position
