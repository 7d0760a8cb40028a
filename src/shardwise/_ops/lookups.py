"""Ops that read or write a tensor at indices held by another: gather, scatter, index_select, index_put and the like.

Where the indexed dim is cut, each rank serves the indices that fall in its block. A read is then a
pending sum, and is chosen only if that moves less than gathering. A write needs no traffic.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import collectives
from shardwise._layout import cut as cuts_
from shardwise._layout.layout import Layout
from shardwise._ops.blockwise import kernel, local_indices
from shardwise._rules.arguments import leaves
from shardwise._rules.names import spelling_of, with_torch_keywords
from shardwise._rules.rule import Blocks, Decline, Dim, Dims, Label, Operand, Rule, broadcast, numbered
from shardwise._rules.shapes import whole_along
from shardwise._rules.table import lowering, rule
from shardwise._tensor import convert
from shardwise._tensor.dispatch import dispatch
from shardwise._tensor.dist_tensor import DistTensor, block_of
from shardwise._tensor.links import settle

_INTEGERS = (torch.int32, torch.int64)
_MASKS = (torch.bool, torch.uint8)


def _reads_little(x: Operand, count: int) -> bool:
    """An all-reduce moves twice its size."""
    return 0 < 2 * count <= math.prod(x.shape) and x.dtype != torch.bool


def _in_range(index: Tensor, size: int, wraps: bool, refuse: Callable[[], Any]) -> Tensor:
    """The non-negative indices. Masking would hide one that no rank holds, so `refuse` raises torch's error for it."""
    is_valid = (index >= (-size if wraps else 0)) & (index < size)
    if index.is_cuda:
        _internals.assert_later(is_valid.all())
    elif collectives.has_values(index) and not is_valid.all():
        refuse()
        raise IndexError(f"index {int(index[~is_valid][0])} is out of bounds for a dimension with size {size}")
    return torch.where(index < 0, index + size, index) if wraps else index


def _resized(block: Tensor, sizes: dict[int, int]) -> Tensor:
    return block.detach().new_ones([sizes.get(dim, size) for dim, size in enumerate(block.shape)])


def _written_with_spare(blocks: Blocks, block: Tensor, dim: int, write: Callable[[Tensor], Tensor]) -> Tensor:
    """Writes that belong to other ranks go to one more row along `dim`, which is then dropped."""
    written = write(torch.cat([block, _resized(block, {dim: 1})], dim)).narrow(dim, 0, block.shape[dim])
    return (block if spelling_of(blocks.func).is_in_place else torch.empty_like(block)).copy_(written)


def _along_a_cut_dim(at: int, writes: bool) -> Callable[[Blocks], Callable[..., Tensor]]:
    """For ops that begin with `(input, dim, index)`. The input's dims are labelled by their index."""

    def local(blocks: Blocks) -> Callable[..., Tensor]:
        if not blocks.is_cut(at):
            return blocks.func
        runs, size, wraps = blocks.runs(at), blocks.sizes[at], spelling_of(blocks.func).key == "index_fill"

        def run(input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            def call(tensor: Tensor, positions: Tensor) -> Tensor:
                result: Tensor = blocks.func(tensor, dim, positions, *args, **kwargs)
                return result

            valid = _in_range(index, size, wraps, lambda: call(_resized(input, {at: size}), index))
            positions, is_mine = local_indices(valid, runs)
            if writes:
                spared = positions.masked_fill(~is_mine, input.shape[at])
                return _written_with_spare(blocks, input, at, lambda padded: call(padded, spared))
            if is_mine.ndim != input.ndim:
                is_mine = is_mine.reshape(-1, *[1] * (input.ndim - at - 1))
            return call(input, positions).masked_fill(~is_mine, 0)

        return lambda *args, **kwargs: run(*args, **with_torch_keywords(kwargs))

    return local


def _reading(inputs: dict[Operand, Dims], out: Dims, at: int, count: int) -> Rule:
    input, index = inputs
    if index.dtype not in _INTEGERS:
        raise Decline
    summed = [at] if _reads_little(input, count) else []
    return Rule(inputs, [out], summed=summed, local=_along_a_cut_dim(at, False), checked=[index], orderly=True)


def _tied(at: int, *operands: Operand) -> list[Dim]:
    """The dims besides `at` in which all operands have one size."""
    sizes = zip(*(operand.shape for operand in operands), strict=True)
    return [dim if dim != at and len(set(found)) == 1 else None for dim, found in enumerate(sizes)]


def _with(dims: Dims, at: int, label: Label | None) -> list[Dim]:
    return [*dims[:at], label, *dims[at + 1 :]]


@rule("gather")
def gather(input: Operand, dim: int, index: Operand, *, sparse_grad: bool = False) -> Rule | None:
    """`a v, a i -> a i`; summed v if the result is small"""
    at = input.dim(dim)
    dims = _tied(at, input, index)
    out = _with(dims, at, "i")
    return None if sparse_grad else _reading({input: _with(dims, at, at), index: out}, out, at, math.prod(index.shape))


@rule("index_select")
def index_select(input: Operand, dim: int, index: Operand) -> Rule:
    """`a v c, i -> a i c`; summed v if the result is small"""
    at, dims = input.dim(dim), numbered(input)
    count = math.prod(input.shape) // input.shape[at] * math.prod(index.shape)
    picked = "i" if index.ndim else None
    return _reading({input: dims, index: ["i"] if index.ndim else []}, _with(dims, at, picked), at, count)


def _writing(input: Operand, dims: Dims, at: int, index: Operand, others: dict[Operand, Dims]) -> Rule:
    if index.dtype not in _INTEGERS:
        raise Decline
    out = _with(dims, at, at)
    return Rule({input: out, **others}, [out], local=_along_a_cut_dim(at, True), checked=[index], orderly=True)


@rule("scatter scatter_add scatter_reduce")
def scatter(input: Operand, dim: int, index: Operand, *args: Any, **kwargs: Any) -> Rule:
    """`a v, a _, a _ -> a v`; each rank writes what falls in its block"""
    at, sources = input.dim(dim), [source for source in leaves(Operand, (args, kwargs)) if source.ndim]
    dims = _tied(at, input, index, *sources)
    return _writing(input, dims, at, index, dict.fromkeys([index, *sources], dims))


@rule("index_add index_copy index_reduce index_fill")
def written_by_index(input: Operand, dim: int, index: Operand, *args: Any, **kwargs: Any) -> Rule:
    """`a v c, _, a _ c -> a v c`; each rank writes what falls in its block"""
    dims, sources = whole_along(input, [dim]), [source for source in leaves(Operand, (args, kwargs)) if source.ndim]
    return _writing(input, dims, input.dim(dim), index, dict.fromkeys(sources, dims))


@rule("take_along_dim")
def take_along_dim(input: Operand, indices: Operand, dim: int) -> Rule | None:
    """`a _, a i -> a i`"""
    at = input.dim(dim)
    (dims, picks), out = broadcast(*([1 if d == at else n for d, n in enumerate(x.shape)] for x in (input, indices)))
    inputs: dict[Operand, Dims] = {input: _with(dims, at, None), indices: _with(picks, at, "i")}
    return Rule(inputs, [_with(out, at, "i")], checked=[indices], orderly=True) if len(dims) == len(picks) else None


@rule("take")
def take(input: Operand, index: Operand) -> Rule:
    """`_, ... -> ...`"""
    return Rule({index: numbered(index)}, [numbered(index)], checked=[index], orderly=True)


@rule("searchsorted")
def searchsorted(sorted_sequence: Operand, input: Operand, *, sorter: Operand | None = None, **options: Any) -> Rule:
    """`... _, ... i -> ... i`"""
    dims = numbered(input)
    rows: Dims = [*dims[:-1], None] if sorted_sequence.ndim > 1 else [None]
    sorters = [] if sorter is None else [sorter]
    return Rule(
        {**dict.fromkeys([sorted_sequence, *sorters], rows), input: dims}, [dims], checked=sorters, orderly=True
    )


@rule("bucketize")
def bucketize(input: Operand, boundaries: Operand, **options: Any) -> Rule:
    """`..., _ -> ...`"""
    return Rule({input: numbered(input)}, [numbered(input)], empty_ok=True, orderly=True)


# ---- a list of indices, with None for the dims that are not indexed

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
    if len(indices) > x.ndim or any(index.dtype not in _INTEGERS for index in given.values()):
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


def _positions(blocks: Blocks, indices: Indices, cut: list[int]) -> tuple[list[Any], Tensor]:
    """The indices into this rank's block, and where all of them fall in it."""
    positions: list[Any] = list(indices)
    inside = []
    for dim in cut:
        positions[dim], is_mine = local_indices(_wrapped(positions[dim], dim, blocks.sizes[dim]), blocks.runs(dim))
        inside.append(is_mine)
    return positions, functools.reduce(torch.logical_and, inside)


def _wrapped(index: Tensor, dim: int, size: int) -> Tensor:
    def refuse() -> None:
        bad = index[(index < -size) | (index >= size)][0]
        raise IndexError(f"index {int(bad)} is out of bounds for dimension {dim} with size {size}")

    return _in_range(index, size, True, refuse)


def _index_rule(x: Operand, indices: Sequence[Operand | None]) -> Rule:
    picked = _picked(x, indices)

    def local(blocks: Blocks) -> Callable[..., Tensor]:
        cut = list(filter(blocks.is_cut, picked.at))
        trailing = len(picked.dims) - picked.start - len(picked.labels)

        def read(block: Tensor, indices: Indices) -> Tensor:
            positions, is_mine = _positions(blocks, indices, cut)
            found: Tensor = blocks.func(block, positions)
            return found.masked_fill(~is_mine.to(found.device)[(..., *[None] * trailing)], 0)

        return read if cut else blocks.func

    is_small = _reads_little(x, math.prod(picked.shape))
    # Rows that are picked from cut rows are dealt out again, so that the work on them stays divided.
    long = [label for label, size in zip(picked.labels, picked.shape[picked.start :]) if size > 1]
    return Rule(
        {x: numbered(x), **picked.indices},
        [picked.dims],
        summed=picked.at if is_small else (),
        spare=long[:1] if x.is_cut(*picked.at) and not is_small else (),
        local=local,
        checked=[index for index in picked.indices if index.is_cut()],
    )


@kernel(_index_rule)
def _index(x: Tensor, indices: Indices) -> Tensor:
    found: Tensor = torch.ops.aten.index.Tensor(x, indices)
    return found


@lowering("index")
def read_at(x: Tensor, indices: Indices) -> Tensor:
    """`v c, i -> i c`; summed v if the result is small; a mask is gathered to find its indices"""
    indices = _without_masks(x, indices)
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if x.is_cpu and len(indices) <= x.ndim and all(index.numel() for index in given.values()):
        # Indices that every rank holds may be dealt out below. Checked here, they need no vote on the outcome.
        for dim, index in given.items():
            if index.dtype in _INTEGERS and not (isinstance(index, DistTensor) and settle(index)._layout.cut_axes):
                _wrapped(block_of(index), dim, x.shape[dim])
    found = _index(x, indices)
    return _dealt_out(found) if list(given) == [0] and given[0].ndim == 1 else found


def _dealt_out(rows: Tensor) -> Tensor:
    """A pending sum of picked rows is reduce-scattered, at half the cost of an all-reduce."""
    if not isinstance(rows, DistTensor) or rows.ndim < 2:
        return rows
    layout = rows._layout
    cut = cuts_.even_cut(len(rows), layout.partial, layout.grid.shape)
    if not cut or layout.cuts[0] or not cuts_.smallest_block(cut):
        return rows
    return convert.resharded(rows, Layout(layout.grid, layout.shape, (cut, *layout.cuts[1:])))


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
    """`v c, _, _ c -> v c`; each rank writes what falls in its block"""
    picked = _picked(input, indices)
    (dims, result), _ = broadcast(values.shape, picked.shape)
    if result != list(range(len(picked.shape))):
        raise Decline
    tied = [picked.dims[dim] if isinstance(dim, int) else None for dim in dims]

    def local(blocks: Blocks) -> Callable[..., Tensor]:
        cut = list(filter(blocks.is_cut, picked.at))

        def write(input: Tensor, indices: Indices, *args: Any, **kwargs: Any) -> Tensor:
            positions, is_mine = _positions(blocks, indices, cut)
            positions[cut[0]] = torch.where(is_mine, positions[cut[0]], input.shape[cut[0]])
            return _written_with_spare(blocks, input, cut[0], lambda x: blocks.func(x, positions, *args, **kwargs))

        return (lambda *args, **kwargs: write(*args, **with_torch_keywords(kwargs))) if cut else blocks.func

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
    args = (x, _without_masks(x, indices), values, accumulate)
    # Torch does not look for subclasses in a list that holds None.
    put = torch.ops.aten.index_put_.default
    written: Tensor = dispatch(put, args, None) if leaves(DistTensor, args) else put(*args)
    return written
