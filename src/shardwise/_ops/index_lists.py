"""Reading and writing at a list of index tensors, with None for the dims that are not indexed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._dispatch.dispatch import dispatch
from shardwise._layout import sharding as sharding_
from shardwise._layout.layout import Layout
from shardwise._ops import deliveries
from shardwise._ops.local_kernels import checked_indices, kernel, local_indices
from shardwise._ops.lookups import INTEGERS, reads_little, written_with_spare
from shardwise._rules.names import with_torch_keywords
from shardwise._rules.rule import Decline, Dim, Dims, Label, LocalShards, Operand, Rule, broadcast, numbered
from shardwise._rules.table import lowering, rule
from shardwise._tensor import convert
from shardwise._tensor.dist_tensor import DistTensor, local_of
from shardwise._tensor.links import ensure_reduced
from shardwise._utils.trees import leaves

_MASKS = (torch.bool, torch.uint8)
Indices = Sequence[Tensor | None]


class _Picked(NamedTuple):
    """The result of indexing. Its dims from `start` on are those to which the indices broadcast."""

    at: list[int]  # the dims that are indexed
    indices: dict[Operand, Dims]
    labels: list[Label]
    start: int
    dims: list[Dim]
    shape: list[int]


def _picked(x: Operand, indices: Sequence[Operand | None]) -> _Picked:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if len(indices) > x.ndim or any(index.dtype not in INTEGERS for index in given.values()):
        raise Decline
    each, common = broadcast(*(index.shape for index in given.values()))
    at, labels = list(given), [f"i{dim}" for dim in range(len(common))]
    start = at[0] if at[-1] - at[0] == len(at) - 1 else 0
    others = [dim for dim in range(x.ndim) if dim not in given]
    shape = [x.shape[dim] for dim in others]
    shape[start:start] = torch.broadcast_shapes(*(index.shape for index in given.values()))
    named: list[Dims] = [[None if dim is None else f"i{dim}" for dim in dims] for dims in each]
    out: list[Dim] = [*others[:start], *labels, *others[start:]]
    return _Picked(at, dict(zip(given.values(), named, strict=True)), [*labels], start, out, shape)


def _positions(shards: LocalShards, indices: Indices, sharding: list[int]) -> tuple[list[Any], Tensor]:
    """The indices into this rank's shard, and where all of them fall in it."""
    positions: list[Any] = list(indices)
    inside = []
    for dim in sharding:
        positions[dim], is_mine = local_indices(_wrapped(positions[dim], dim, shards.sizes[dim]), shards.runs(dim))
        inside.append(is_mine)
    return positions, functools.reduce(torch.logical_and, inside)


def _wrapped(index: Tensor, dim: int, size: int) -> Tensor:
    def refuse() -> None:
        bad = index[(index < -size) | (index >= size)][0]
        raise IndexError(f"index {int(bad)} is out of bounds for dimension {dim} with size {size}")

    return checked_indices(index, size, True, refuse)


def _index_rule(x: Operand, indices: Sequence[Operand | None]) -> Rule:
    picked = _picked(x, indices)

    def local(shards: LocalShards) -> Callable[..., Tensor]:
        sharding = list(filter(shards.is_sharded, picked.at))
        trailing = len(picked.dims) - picked.start - len(picked.labels)

        def read(shard: Tensor, indices: Indices) -> Tensor:
            positions, is_mine = _positions(shards, indices, sharding)
            found: Tensor = shards.func(shard, positions)
            return found.masked_fill(~is_mine.to(found.device)[(..., *[None] * trailing)], 0)

        return read if sharding else shards.func

    is_small = reads_little(x, math.prod(picked.shape))
    # Rows that are picked from sharded rows are dealt out again, so that the work on them stays divided.
    long = [label for label, size in zip(picked.labels, picked.shape[picked.start :]) if size > 1]
    return Rule(
        {x: numbered(x), **picked.indices},
        [picked.dims],
        summed=picked.at if is_small else (),
        spare=long[:1] if x.is_sharded(*picked.at) and not is_small else (),
        local=local,
        checked=[index for index in picked.indices if index.is_sharded()],
    )


@kernel(_index_rule)
def _index(x: Tensor, indices: Indices) -> Tensor:
    found: Tensor = torch.ops.aten.index.Tensor(x, indices)
    return found


@lowering("index")
def read_at(x: Tensor, indices: Indices) -> Tensor:
    """`v c, i -> i c`; summed v if the result is small, and many rows go by all-to-all; a mask is gathered"""
    indices = _without_masks(x, indices)
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if (delivery := _delivery(x, indices)) is not None:
        return delivery.read()
    if x.is_cpu and len(indices) <= x.ndim and all(index.numel() for index in given.values()):
        # Indices that every rank holds may be dealt out below. Checked here, they need no vote on the outcome.
        for dim, index in given.items():
            if index.dtype in INTEGERS and not (
                isinstance(index, DistTensor) and ensure_reduced(index)._layout.sharded_axes
            ):
                _wrapped(local_of(index), dim, x.shape[dim])
    found = _index(x, indices)
    return _dealt_out(found) if list(given) == [0] and given[0].ndim == 1 else found


def _delivery(x: Tensor, indices: Indices, values: Tensor | None = None) -> deliveries.Delivery | None:
    *before, index = indices or [None]
    if index is None or len(indices) > x.ndim or any(each is not None for each in before):
        return None
    dim = len(before)
    if not deliveries.can_deliver(x, dim, index):
        return None
    if values is not None and not deliveries.are_dealt_out(values, x, dim, len(index)):
        return None
    return deliveries.Delivery(x, dim, _wrapped(deliveries.in_full(index), dim, x.shape[dim]))


def _dealt_out(rows: Tensor) -> Tensor:
    """A partial sum of picked rows is reduce-scattered, at half the cost of an all-reduce."""
    if not isinstance(rows, DistTensor) or rows.ndim < 2:
        return rows
    layout = rows._layout
    sharding = sharding_.even_sharding(len(rows), layout.partial, layout.grid.shape)
    if not sharding or layout.shardings[0] or not sharding_.smallest_shard(sharding):
        return rows
    return convert.resharded(rows, Layout(layout.grid, layout.shape, (sharding, *layout.shardings[1:])))


def _without_masks(x: Tensor, indices: Indices) -> list[Tensor | None]:
    found: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS or not index.ndim:
            found.append(index)
            continue
        if index.shape != x.shape[len(found) : len(found) + index.ndim]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(x.shape)} from dim {len(found)}"
            )
        found += index.nonzero().unbind(1)
    return found


@rule("index_put")
def index_put(input: Operand, indices: Sequence[Operand | None], values: Operand, accumulate: bool = False) -> Rule:
    """`v c, _, _ c -> v c`; each rank writes what falls in its shard"""
    picked = _picked(input, indices)
    (dims, result), _ = broadcast(values.shape, picked.shape)
    if result != list(range(len(picked.shape))):
        raise Decline
    tied = [picked.dims[dim] if isinstance(dim, int) else None for dim in dims]

    def local(shards: LocalShards) -> Callable[..., Tensor]:
        sharding = list(filter(shards.is_sharded, picked.at))

        def write(input: Tensor, indices: Indices, *args: Any, **kwargs: Any) -> Tensor:
            positions, is_mine = _positions(shards, indices, sharding)
            positions[sharding[0]] = torch.where(is_mine, positions[sharding[0]], input.shape[sharding[0]])
            return written_with_spare(shards, input, sharding[0], lambda x: shards.func(x, positions, *args, **kwargs))

        return (lambda *args, **kwargs: write(*args, **with_torch_keywords(kwargs))) if sharding else shards.func

    whole = picked.at if 0 in picked.shape else ()
    return Rule({input: numbered(input), values: tied}, [numbered(input)], whole, local=local, orderly=True)


def _has_masks(input: Operand, indices: Sequence[Operand | None], *args: Any, **kwargs: Any) -> bool:
    return any(index.dtype in _MASKS and index.ndim for index in filter(None, indices))


@lowering("index_put", when=_has_masks)
def with_masks(input: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    """one number under one mask is `masked_fill`; otherwise the masks are gathered to find their indices"""
    return write_at(input.clone(), indices, values, accumulate)


def write_at(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    (first, mask), *others = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    is_one_mask = not others and mask.dtype == torch.bool and mask.shape == x.shape[first : first + mask.ndim]
    if is_one_mask and not accumulate and not values.ndim and values.dtype == x.dtype:
        return x.masked_fill_(mask.to(x.device)[(..., *[None] * (x.ndim - first - mask.ndim))], values)
    indices = _without_masks(x, indices)
    if (delivery := _delivery(x, indices, values)) is not None:
        return x.copy_(delivery.written(values, lambda shard, rows, new: shard.index_put((rows,), new, accumulate)))
    args = (x, indices, values, accumulate)
    # Torch does not look for subclasses in a list that holds None.
    put = torch.ops.aten.index_put_.default
    written: Tensor = dispatch(put, args, None) if leaves(DistTensor, args) else put(*args)
    return written
