"""Carry out a reshard plan on this rank's shard. Nothing here is differentiable."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._comm import collectives, observer, world
from shardwise._internals import as_new
from shardwise._layout.grid import Coordinate, Grid
from shardwise._layout.layout import Layout
from shardwise._layout.strides import Order, dense_strides, is_dense
from shardwise._reshard.pieces import Piece, shared_piece
from shardwise._reshard.plan import ReshardStep, plan_reshard

_COMBINE: dict[str, Any] = {"sum": torch.add, "avg": torch.add, "max": torch.maximum, "min": torch.minimum}


def my_coordinate(grid: Grid) -> Coordinate:
    """A rank outside the grid follows the first rank, with tensors that have no values."""
    return grid.coordinate(world.rank()) or (0,) * grid.ndim


def my_peers(grid: Grid, axes: Sequence[int]) -> collectives.Ranks:
    return _peer_ranks(grid, my_coordinate(grid), tuple(axes))


@functools.lru_cache(maxsize=256)
def _peer_ranks(grid: Grid, coordinate: Coordinate, axes: tuple[int, ...]) -> collectives.Ranks:
    return grid.peer_ranks(coordinate, axes)


def in_order(tensor: Tensor, order: Order | None, copy: bool = False) -> Tensor:
    """`tensor`, or a differentiable copy of it, dense in `order`."""
    if order is None or list(order) == sorted(order):
        return tensor.clone(memory_format=torch.contiguous_format) if copy or not tensor.is_contiguous() else tensor
    if not copy and is_dense(tensor.shape, tensor.stride(), order):
        return tensor
    return as_new(tensor.new_empty_strided(tensor.shape, dense_strides(tensor.shape, order)).copy_(tensor))


class Route:
    """This rank's part in the reshard from one layout to another on the same grid."""

    def __init__(self, source: Layout, target: Layout, coordinate: Coordinate) -> None:
        plan = plan_reshard(source, target)
        self.communicates = plan.communicates
        self._steps = [_BoundStep(step, coordinate) for step in plan.steps]
        self.is_empty = not plan.steps

    def __call__(self, shard: Tensor, order: Order | None = None, fresh: bool = False) -> Tensor:
        """The shard in the target layout. With `fresh` it has its own memory, dense in `order`."""
        owned = False
        for step in self._steps:
            shard, owned = step(shard, owned, order)
        return as_new(in_order(shard, order, copy=not owned).detach()) if fresh else shard


def route(source: Layout, target: Layout) -> Route:
    return _route(source, target, my_coordinate(source.grid))


_route = functools.lru_cache(maxsize=4096)(Route)


class _BoundStep:
    def __init__(self, step: ReshardStep, coordinate: Coordinate) -> None:
        self.step, self.coordinate = step, coordinate
        self.ranks = _peer_ranks(step.source.grid, coordinate, step.axes)
        self.shape = step.target.local_shape(coordinate)
        self.is_padded = bool(step.source.sharded_axes & set(step.target.partial))

    @functools.cached_property
    def sends(self) -> list[Piece]:
        return self._pieces(self.step.source, self.step.target)

    @functools.cached_property
    def receives(self) -> list[Piece]:
        return self._pieces(self.step.target, self.step.source)

    @functools.cached_property
    def position(self) -> int:
        return self.ranks.index(self.step.source.grid.rank_at(self.coordinate))

    def _pieces(self, mine: Layout, theirs: Layout) -> list[Piece]:
        shard = mine.shard(self.coordinate)
        return [shared_piece(shard, theirs.shard(peer)) for peer in mine.grid.peers(self.coordinate, self.step.axes)]

    def __call__(self, shard: Tensor, owned: bool, order: Order | None) -> tuple[Tensor, bool]:
        """The new shard, and whether it has memory of its own."""
        kind = self.step.kind
        if kind == "mask":
            is_first = not any(self.coordinate[axis] for axis in self.step.axes)
            return (shard, owned) if is_first else (torch.zeros_like(shard), True)
        if kind == "slice":
            piece = self.sends[0].read(shard)
            return (self._assemble([piece], order), True) if self.is_padded else (piece, False)
        if kind == "all_reduce" and not owned:
            shard = in_order(shard, order, copy=True)
        communicate = _COLLECTIVES[kind]
        if observer.active:
            payload = observer.Payload([observer.PayloadItem(self.step.source, self.step.target)])
            return observer.with_payload(payload, functools.partial(communicate, self, shard, order)), True
        return communicate(self, shard, order), True

    def _all_reduce(self, shard: Tensor, order: Order | None) -> Tensor:
        collectives.all_reduce(shard, self.ranks, self.step.op or "sum")
        return shard

    def _all_gather(self, shard: Tensor, order: Order | None) -> Tensor:
        mine, sizes = self.sends[self.position].read(shard), [piece.numel for piece in self.receives]
        if max(sizes) == sum(sizes):
            # One rank holds it all, as after picking a row of a sharded dim: padding would multiply the traffic.
            holder = sizes.index(max(sizes))
            flat = mine.reshape(-1) if holder == self.position else shard.new_empty(sizes[holder])
            collectives.broadcast(flat, self.ranks, self.ranks[holder])
            return self._assemble([flat[:size] for size in sizes], order)
        gathered = collectives.all_gather(_padded(mine.reshape(-1), max(sizes)), self.ranks)
        if _are_equal_rows(self.receives, self.shape):
            return in_order(gathered.view(self.shape), order)
        rows = gathered.view(len(sizes), -1)
        return self._assemble([row[:size] for row, size in zip(rows, sizes, strict=True)], order)

    def _reduce_scatter(self, shard: Tensor, order: Order | None) -> Tensor:
        longest = max(piece.numel for piece in self.sends)
        if _are_equal_rows(self.sends, shard.shape):
            flat = shard.reshape(-1)
        else:
            flat = torch.cat([_padded(piece.read(shard).reshape(-1), longest) for piece in self.sends])
        reduced = collectives.reduce_scatter(flat, self.ranks, self.step.op or "sum")
        piece = self.receives[self.position]
        if piece.shape == self.shape:
            return in_order(reduced[: piece.numel].view(self.shape), order, copy=piece.numel < longest)
        result = self._new_shard(shard, order)
        piece.write(result, reduced[: piece.numel].view(piece.shape))
        return result

    def _all_to_all(self, shard: Tensor, order: Order | None) -> Tensor:
        # What stays on this rank is kept out of the buffers: between shifted slices that is all but the rims.
        me, leaving = self.position, [piece.read(shard) for piece in self.sends]
        kept, leaving[me] = leaving[me], shard.new_empty(0)
        sizes = [0 if peer == me else piece.numel for peer, piece in enumerate(self.receives)]
        flat = torch.cat([piece.reshape(-1) for piece in leaving])
        arrived = collectives.all_to_all(flat, [piece.numel() for piece in leaving], sizes, self.ranks).split(sizes)
        return self._assemble([*arrived[:me], kept, *arrived[me + 1 :]], order)

    def _new_shard(self, like: Tensor, order: Order | None) -> Tensor:
        result = like.new_empty_strided(self.shape, dense_strides(self.shape, order))
        return result.zero_() if self.is_padded else result

    def _assemble(self, arrived: Sequence[Tensor], order: Order | None) -> Tensor:
        terms: dict[Piece, list[Tensor]] = {}
        for piece, values in zip(self.receives, arrived, strict=True):
            if piece.numel:
                terms.setdefault(piece, []).append(values.reshape(piece.shape))
        result, op = self._new_shard(arrived[0], order), self.step.op
        for piece, found in terms.items():
            total = functools.reduce(_COMBINE[op or "sum"], found)
            piece.write(result, total / len(found) if op == "avg" else total)
        return result


_COLLECTIVES = {
    "all_reduce": _BoundStep._all_reduce,
    "all_gather": _BoundStep._all_gather,
    "reduce_scatter": _BoundStep._reduce_scatter,
    "all_to_all": _BoundStep._all_to_all,
}


def _padded(flat: Tensor, length: int) -> Tensor:
    return flat if len(flat) == length else torch.cat([flat, flat.new_zeros(length - len(flat))])


def _are_equal_rows(pieces: Sequence[Piece], shape: Sequence[int]) -> bool:
    """Whether the pieces, end to end, are the shard in row-major order."""
    rows = pieces[0].shape[0]
    return rows * len(pieces) == shape[0] and all(
        piece.shape == (rows, *shape[1:]) and piece.runs[0] == ((index * rows, (index + 1) * rows),)
        for index, piece in enumerate(pieces)
    )
