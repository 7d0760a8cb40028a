"""Reading and writing rows of a sharded dim by a list of indices, as a loop over experts does with its tokens.

Each listed row goes straight from its rank to the one that holds its place in the list, or back, in one all-to-all.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._comm import collectives, world
from shardwise._layout.layout import Layout
from shardwise._layout.sharding import REPLICATED, Sharding, axes_of, even_sharding, smallest_shard
from shardwise._ops.local_kernels import require_in_range
from shardwise._ops.lookups import INTEGERS
from shardwise._reshard.run import my_coordinate, my_peers
from shardwise._rules.rule import Operand
from shardwise._rules.table import lowering
from shardwise._tensor import convert, non_member, tracing
from shardwise._tensor.dist_tensor import DistTensor, local_of, wrap
from shardwise._tensor.links import ensure_reduced
from shardwise._tensor.reshard import differentiable
from shardwise._tensor.spec import Spec

_LEAST_BYTES = 2**15  # the host must read the counts, which for less costs more than a gather


def _listed(layout: Layout, dim: int, count: int) -> Layout:
    """The layout of `count` rows of a tensor, dealt evenly to the ranks that hold its own."""
    sharding = even_sharding(count, axes_of(layout.shardings[dim]), layout.grid.shape)
    return _with(layout, dim, count, sharding)


def _with(layout: Layout, dim: int, size: int, sharding: Sharding) -> Layout:
    shape, shardings = list(layout.shape), list(layout.shardings)
    shape[dim], shardings[dim] = size, sharding
    return Layout(layout.grid, shape, shardings)


def _suits(layout: Layout, dim: int, count: int, dtype: torch.dtype) -> bool:
    """More rows than the tensor has are served better by gathering it."""
    sharding, shape = layout.shardings[dim], layout.shape
    is_simple = len(sharding) == 1 and list(axes_of(sharding)) == sorted(axes_of(sharding))
    if not is_simple or math.prod(shape[:dim]) != 1 or non_member.has_non_members(layout.grid):
        return False
    is_large = count * math.prod(shape[dim + 1 :]) * dtype.itemsize >= _LEAST_BYTES
    return is_large and count <= shape[dim] and smallest_shard(_listed(layout, dim, count).shardings[dim]) > 0


def can_deliver(x: Tensor, dim: int, index: Tensor) -> bool:
    if not isinstance(x, DistTensor) or index.ndim != 1 or index.dtype not in INTEGERS or not x.is_contiguous():
        return False
    has_values = all(collectives.has_values(local_of(tensor)) for tensor in (x, index)) and not world.is_simulated()
    is_everywhere = not isinstance(index, DistTensor) or index._spec.layout.grid is x._spec.layout.grid
    return has_values and is_everywhere and tracing.current is None and _suits(x._layout, dim, len(index), x.dtype)


class Delivery:
    """For indices that are in range, not negative, and the same on all ranks."""

    def __init__(self, x: Any, dim: int, index: Tensor) -> None:
        self._x, self._dim = ensure_reduced(x), dim
        layout, index = x._spec.layout, index.to(x.device).long()
        self.listed = _listed(layout, dim, len(index))
        axes, me = axes_of(layout.shardings[dim]), my_coordinate(layout.grid)
        peers, self._ranks = layout.grid.peers(me, axes), my_peers(layout.grid, axes)
        held, listed = ([each.shardings[dim][0].shard(peer) for peer in peers] for each in (layout, self.listed))
        position = peers.index(me)

        owners = torch.bucketize(index, index.new_tensor([stop for _, stop in held]), right=True)
        places = (owners == position).nonzero().squeeze(1)
        self._rows = index[places] - held[position][0]
        ends = torch.searchsorted(places, index.new_tensor([0, *(stop for _, stop in listed)]))
        suppliers, self._by_supplier = owners[slice(*listed[position])].sort(stable=True)
        supplied = torch.searchsorted(suppliers, torch.arange(len(peers) + 1, device=index.device))
        self._of_rows, self._of_list = torch.stack([ends, supplied]).diff().tolist()

    def read(self) -> DistTensor:
        arrived = self._swap(self._flat(self._x._local).index_select(0, self._rows), self._of_rows, self._of_list)
        return self._wrapped(arrived.index_select(0, self._by_supplier.argsort()), self.listed)

    def written(self, values: Tensor, write: Callable[[Tensor, Tensor, Tensor], Tensor]) -> DistTensor:
        """A new tensor. `write(shard, rows, values)` gets a rank's values in the order of the list."""
        leaving = self._flat(convert.local_in(values, self.listed)).index_select(0, self._by_supplier)
        arrived = self._swap(leaving, self._of_list, self._of_rows)
        return self._wrapped(write(self._flat(self._x._local), self._rows, arrived), self._x._spec.layout)

    def _flat(self, shard: Tensor) -> Tensor:
        return shard.flatten(0, self._dim)

    def _wrapped(self, rows: Tensor, layout: Layout) -> DistTensor:
        shard = rows.contiguous()[(None,) * self._dim] if self._dim else rows.contiguous()
        return wrap(shard, Spec.dense(layout, shard.dtype))

    def _swap(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        there = functools.partial(swap_rows, sent=sent, received=received, ranks=self._ranks)
        back = functools.partial(swap_rows, sent=received, received=sent, ranks=self._ranks)
        return differentiable(rows, there, back, there)


def swap_rows(rows: Tensor, sent: list[int], received: list[int], ranks: collectives.Ranks) -> Tensor:
    width = rows.shape[1:].numel()
    leaving, arriving = ([count * width for count in counts] for counts in (sent, received))
    arrived = collectives.all_to_all(rows.reshape(-1), leaving, arriving, ranks)
    return arrived.view(sum(received), *rows.shape[1:]).detach()


def in_full(index: Tensor) -> Tensor:
    return convert.local_in(index, index._spec.layout.replicated()) if isinstance(index, DistTensor) else index


def are_dealt_out(values: Tensor, x: Any, dim: int, count: int) -> bool:
    """Whether they are `count` rows like those of `x`, which a write would otherwise gather."""
    listed = _listed(x._spec.layout, dim, count)
    if not isinstance(values, DistTensor) or (tuple(values.shape), values.dtype) != (listed.shape, x.dtype):
        return False
    return values._spec.layout.grid is listed.grid and bool(values._spec.layout.shardings[dim])


def _adds_sharded_rows(input: Operand, dim: int, index: Operand, source: Operand, **options: Any) -> bool:
    at = input.dim(dim)
    if index.ndim != 1 or source.ndim != input.ndim or not source.is_sharded(at):
        return False
    return _suits(input.layout, at, index.shape[0], input.dtype)


@lowering("index_add", when=_adds_sharded_rows)
def add_rows(input: Tensor, dim: int, index: Tensor, source: Any, *, alpha: Any = 1) -> Tensor:
    """many sharded rows go straight to their ranks, in one all-to-all"""
    dim %= input.ndim
    if not (can_deliver(input, dim, index) and are_dealt_out(source, input, dim, len(index))):
        gathered = convert.resharded(source, _with(source._spec.layout, dim, source.shape[dim], REPLICATED))
        return torch.index_add(input, dim, index, gathered, alpha=alpha)
    require_in_range(index := in_full(index), input.shape[dim], "index out of range in self")
    return Delivery(input, dim, index).written(source, lambda shard, *rest: shard.index_add(0, *rest, alpha=alpha))
