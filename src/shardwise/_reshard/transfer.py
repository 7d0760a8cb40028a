"""Sending a tensor from one mesh to another, shard by shard, point to point. Not differentiable."""

from __future__ import annotations

import collections
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import observer, p2p, world
from shardwise._layout.grid import Coordinate
from shardwise._layout.layout import Layout
from shardwise._layout.strides import Order, dense_strides
from shardwise._reshard.pieces import Piece, shared_piece
from shardwise._reshard.run import my_coordinate

_serials = world.local(collections.Counter[object])


class TransferPlan(NamedTuple):
    """One rank's part: pieces of its old shard by receiver, and of its new shard by sender."""

    sends: dict[int, Piece]
    receives: dict[int, Piece]


@functools.lru_cache(maxsize=1024)
def plan_transfer(source: Layout, target: Layout, rank: int) -> TransferPlan:
    """Neither layout has a partial reduction."""
    sends, receives = {}, {}
    here, there = source.grid.coordinate(rank), target.grid.coordinate(rank)
    if here is not None:
        shard, copy = source.shard(here), _copy_of(source, here)
        for peer, place in zip(target.grid.ranks, _all_coordinates(target), strict=True):
            if _copy_of(source, _supplier(source, target, peer)) == copy:
                sends[peer] = shared_piece(shard, target.shard(place))
    if there is not None:
        shard = target.shard(there)
        for place in source.grid.peers(_supplier(source, target, rank), sorted(source.sharded_axes)):
            receives[source.grid.rank_at(place)] = shared_piece(shard, source.shard(place))
    return TransferPlan(*({peer: p for peer, p in pieces.items() if p.numel} for pieces in (sends, receives)))


def _all_coordinates(layout: Layout) -> list[Coordinate]:
    return layout.grid.peers((0,) * layout.grid.ndim, range(layout.grid.ndim))


def _copy_of(layout: Layout, coordinate: Coordinate) -> Coordinate:
    """Which of the tensor's complete copies the rank at `coordinate` belongs to."""
    return tuple(index for axis, index in enumerate(coordinate) if axis not in layout.sharded_axes)


def _supplier(source: Layout, target: Layout, receiver: int) -> Coordinate:
    """A rank of the copy that serves `receiver`: its own if it has one, else one that spreads the load."""
    own = source.grid.coordinate(receiver)
    if own is not None:
        return own
    turn = target.grid.ranks.index(receiver) % math.prod(source.grid.shape)
    return source.grid.coordinate(source.grid.ranks[turn]) or ()


def absent_shard(layout: Layout, like: Tensor, order: Order | None = None) -> Tensor:
    """What a rank outside the mesh holds in place of a shard."""
    shape = layout.local_shape(my_coordinate(layout.grid))
    return _internals.fake_empty(shape, dense_strides(shape, order), like.dtype, like.device)


def next_serial(shard: Tensor, source: Layout, target: Layout) -> int:
    """The number under which a shard and later its gradient travel, so that ranks cannot pair up the wrong two."""
    # Ranks may recompute different parts of a checkpoint, so transfers in backward cannot be counted.
    if not (shard.requires_grad and torch.is_grad_enabled()) or _internals.current_graph_task() >= 0:
        return p2p.UNNUMBERED
    _serials()[source.grid.ranks, target.grid.ranks] += 1
    return _serials()[source.grid.ranks, target.grid.ranks]


def transfer(
    shard: Tensor, source: Layout, target: Layout, order: Order | None = None, serial: int = p2p.UNNUMBERED
) -> Tensor:
    """This rank's new shard, dense in `order`. The ranks of both meshes call this, and others may."""
    me = world.rank()
    sends, receives = plan_transfer(source, target, me)
    there = target.grid.coordinate(me)
    result = (
        absent_shard(target, shard, order) if there is None else _real_empty(target.local_shape(there), shard, order)
    )
    arrived = {peer: _real_empty((piece.numel,), shard) for peer, piece in receives.items() if peer != me}
    leaving = {peer: piece.read(shard).reshape(-1) for peer, piece in sends.items() if peer != me}
    payload = observer.Payload([observer.PayloadItem(source, target)])
    observer.with_payload(payload, functools.partial(p2p.send_and_receive, leaving, arrived, serial))
    for peer, piece in receives.items():
        piece.write(result, sends[me].read(shard) if peer == me else arrived[peer].view(piece.shape))
    return result


def _real_empty(shape: tuple[int, ...], like: Tensor, order: Order | None = None) -> Tensor:
    return torch.empty_strided(shape, dense_strides(shape, order), dtype=like.dtype, device=like.device)
