"""Indexing with integers and slices, for reading and for assignment."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from shardwise._rules.rule import Operand
from shardwise._rules.table import lowering
from shardwise._rules.views import is_basic_index, spelled_out


def _picks_from_a_cut_dim(x: Operand, index: Any) -> bool:
    if not is_basic_index(index):
        return False
    x.meta[index]  # a bad index is left to the rule, which raises torch's error
    items = [item for item in spelled_out(index, x.ndim) if item is not None]
    return any(type(item) is not slice and x.is_cut(dim) and x.shape[dim] > 1 for dim, item in enumerate(items))


def _as_slice(item: Any) -> Any:
    return item if item is None or type(item) is slice else slice(item, item + 1 or None)


@lowering("getitem", when=_picks_from_a_cut_dim)
def pick(x: Tensor, index: Any) -> Tensor:
    """an integer on a cut dim slices first, so that only the picked part moves"""
    items = spelled_out(index, x.ndim)
    keep = tuple(slice(None) if item is None or type(item) is slice else 0 for item in items)
    return x[tuple(map(_as_slice, items))][keep]


@lowering("select", when=lambda input, dim, index: _picks_from_a_cut_dim(input, _along(input.dim(dim), index)))
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """as indexing"""
    return input[_along(dim % input.ndim, index)]


def _along(dim: int, index: int) -> tuple[Any, ...]:
    return (*[slice(None)] * dim, index)


def _assigns_to_a_view(x: Operand, index: Any, value: Any) -> bool:
    if not is_basic_index(index) or not isinstance(value, Operand | bool | int | float | complex):
        return False
    stand_in: Any = value.meta if isinstance(value, Operand) else value
    x.meta[index] = stand_in  # a bad call is left to the fallback
    return True


@lowering("setitem", when=_assigns_to_a_view)
def assign(x: Tensor, index: Any, value: Any) -> None:
    """with integers and slices, a copy into a view of each rank's block"""
    items = spelled_out(index, x.ndim)
    view = x if all(item == slice(None) for item in items) else x[tuple(map(_as_slice, items))]
    if not isinstance(value, Tensor):
        view.fill_(value)
        return
    kept = [item is None or type(item) is slice for item in items]
    if value.ndim > sum(kept):
        value = value.view(value.shape[value.ndim - sum(kept) :])
    sizes = iter((1,) * (sum(kept) - value.ndim) + tuple(value.shape))
    shape = [next(sizes) if is_kept else 1 for is_kept in kept]
    view.copy_(value if not value.ndim or all(kept) else value.view(shape))
