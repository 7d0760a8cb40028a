"""The one hook through which tools watch ops and collectives. With no observer it costs one test of a list."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from shardwise._layout.layout import Layout

_T = TypeVar("_T")
_Self = TypeVar("_Self", bound="Observer")

# Not per thread: the backward pass of CUDA tensors runs on other threads.
active: list[Observer] = []


class OpCall(NamedTuple):
    """A torch function called with at least one DistTensor. Calls nest, as lowerings call other ops."""

    name: str
    func: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]


class Collective(NamedTuple):
    kind: str  # all_reduce, all_gather, reduce_scatter, all_to_all, broadcast or send_recv
    ranks: tuple[int, ...]
    nbytes: int  # of this rank's larger buffer


class Gather(NamedTuple):
    """An op is about to make an operand whole along a mesh dim that cut it."""

    op: str
    source: Layout
    target: Layout
    is_fallback: bool


class Observer:
    """Watches while it is entered. `op` and `collective` must call `run` once and return its result."""

    def op(self, call: OpCall, run: Callable[[], _T]) -> _T:
        return run()

    def plain_op(self, call: OpCall, run: Callable[[], _T]) -> _T:
        """A function that has a user's rule, called with plain tensors only."""
        return run()

    def collective(self, event: Collective, run: Callable[[], _T]) -> _T:
        return run()

    def gather(self, event: Gather) -> None:
        pass

    def __enter__(self: _Self) -> _Self:
        active.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        active.remove(self)


def observed(event: OpCall | Collective, run: Callable[[], _T]) -> _T:
    for observer in reversed(active):
        watch: Callable[..., _T] = observer.op if isinstance(event, OpCall) else observer.collective
        run = functools.partial(watch, event, run)
    return run()


def run_plain(func: Callable[..., Any], kernel: Callable[..., _T], args: Sequence[Any], kwargs: dict[str, Any]) -> _T:
    """Call `kernel`, which computes `func` on plain tensors. torch itself shows such a call to nobody."""
    run: Callable[[], _T] = functools.partial(kernel, *args, **kwargs)
    for observer in reversed(active):
        run = functools.partial(observer.plain_op, OpCall(getattr(func, "__name__", ""), func, args, kwargs), run)
    return run()


def announce(event: Gather) -> None:
    for observer in active:
        observer.gather(event)
