"""Attention along a sharded sequence. The ranks trade it for heads, form rings, or both, whichever moves least."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._layout import sharding as sharding_
from shardwise._layout.sharding import Run
from shardwise._ops.attention_tiles import Tile, fused_kernel, is_fused_on_cuda
from shardwise._ops.local_kernels import indices_in
from shardwise._ops.ring import Ring, RingAttention
from shardwise._reshard.exchange import Exchange
from shardwise._reshard.run import my_peers
from shardwise._rules.attention import attention_rule
from shardwise._rules.rule import LocalShards, Operand, Rule
from shardwise._rules.table import rule
from shardwise._tensor.reshard import differentiable


def head_groups(ranks: int, heads: int, key_heads: int, is_causal: bool) -> int:
    """Among how many of the ranks to divide the heads. The ranks that share heads form a ring."""

    def traffic(groups: int) -> float:
        """Of a rank, in whole heads. Causal work is balanced by dealing the sequence out again."""
        dealt = (heads + key_heads) / ranks * (1 - 1 / (ranks if is_causal else groups))
        return dealt + key_heads / groups * (1 - groups / ranks)

    return min((groups for groups in range(ranks, 0, -1) if ranks % groups == key_heads % groups == 0), key=traffic)


def _dealt(length: int, members: int, is_causal: bool) -> list[list[Run]]:
    """Each member's runs. A causal one gets an early and a late chunk, so that all have the same work at every step."""
    count = 2 * members if is_causal and members > 1 else members
    chunks = list(itertools.pairwise(length * index // count for index in range(count + 1)))
    pairs = [[chunks[member], chunks[-1 - member]][: count // members] for member in range(members)]
    return [[(start, stop) for start, stop in pair if start < stop] for pair in pairs]


def _fetched(exchange: Exchange, shard: Tensor, is_return: bool = False) -> Tensor:
    there, back = (exchange.back, exchange.there) if is_return else (exchange.there, exchange.back)
    return shard if exchange.is_idle else differentiable(shard, there, back, there)


class _Division:
    """This rank's part in one call."""

    def __init__(self, shards: LocalShards, query: Operand, is_causal: bool, stays: bool) -> None:
        """With `stays` the queries remain where they are, with their rows of a mask."""
        grid, sharding, self.length = query.layout.grid, shards.shardings["l"], query.shape[-2]
        axes = sharding_.axes_of(sharding)
        peers = grid.peers(shards.coordinate, axes)
        ranks, me, heads = (
            my_peers(grid, axes),
            peers.index(shards.coordinate),
            (shards.size(("h", "g")), shards.size("h")),
        )
        held = [sharding_.runs(sharding, self.length, peer) for peer in peers]
        groups = 1 if stays or not heads[0] else head_groups(len(ranks), *heads, is_causal)
        runs = _dealt(self.length, len(ranks) // groups, is_causal) if is_causal or groups > 1 else held
        self.ring = Ring(ranks, range(me % groups, len(ranks), groups), me // groups, runs)

        def exchange(count: int, runs: list[list[Run]]) -> Exchange:
            if groups == 1:
                return Exchange(ranks, me, [-2], [[each] for each in held], [[each] for each in runs])
            shares = list(itertools.pairwise(range(0, count + 1, count // groups)))
            wanted = [[[share], each] for each in runs for share in shares]
            return Exchange(ranks, me, [-3, -2], [[[(0, count)], each] for each in held], wanted)

        self.queries, self.keys = exchange(heads[0], runs), exchange(heads[1], runs)
        self.all_keys = exchange(heads[1], [[(0, self.length)]] * len(runs))

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        query, key, value = map(_autocast, (query, key, value))
        mask = None if attn_mask is None else _autocast(attn_mask)
        ring, kernel = (
            self.ring,
            fused_kernel(Tile(query, key, value, mask, is_causal), dropout_p, options.get("scale")),
        )
        query = _fetched(self.queries, query)
        if kernel is not None and len(ring.members) > 1:
            pair = _fetched(self.keys, torch.stack([key, value])).contiguous()
            mask = mask if mask is None else mask[(None,) * (4 - mask.ndim)].expand(-1, -1, -1, self.length)
            if query.is_cuda and mask is not None and mask.is_floating_point():
                whole = [x.new_empty(x.shape[3]).expand(*x.shape[:2], self.length, -1) for x in (query, key, value)]
                whole.append(mask.new_empty(self.length).expand(*mask.shape[:2], self.length, -1))
                kernel.stands_in_for_formula = not is_fused_on_cuda(whole, options)
            query = query if query.stride(-1) == 1 else query.contiguous()
            out = RingAttention.apply(query, pair, mask, is_causal, ring, kernel)  # type: ignore[no-untyped-call]
        else:
            # Without a fused kernel the scores outweigh the keys, so those may as well come at once.
            key, value = (_fetched(self.all_keys, x) for x in (key, value))
            if is_causal and len(ring.members) > 1:
                rows = indices_in(ring.runs[ring.me], query.device)
                mask, is_causal = rows[:, None] >= torch.arange(self.length, device=query.device), False
            out = F.scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, **options)
        return _fetched(self.queries, out, is_return=True)


def _autocast(x: Tensor) -> Tensor:
    """Before it travels, as the op itself would."""
    is_cast = x.is_floating_point() and x.dtype != torch.float64 and not x.is_meta
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast and torch.is_autocast_enabled(x.device.type) else x


def sequence_rule(
    query: Operand, key: Operand, value: Operand, mask: Operand | None, is_causal: bool, enable_gqa: bool
) -> Rule | None:
    """For queries that are sharded along a sequence as long as the keys'."""
    operands = [query, key, value, *([] if mask is None else [mask])]
    if min(x.ndim for x in operands) < 2 or any(0 in x.shape for x in operands) or not query.is_sharded(-2):
        return None
    length = query.shape[-2]
    if (key.shape[-2], value.shape[-2]) != (length, length) or not (is_causal or key.is_sharded(-2)):
        return None
    if mask is not None and (is_causal or mask.shape[-1] not in (1, length)):
        return None
    found = attention_rule(query, key, value, [mask], False, enable_gqa)
    found.inputs = {x: [*dims[:-2], "l", None] if x in (key, value) else dims for x, dims in found.inputs.items()}
    stays = (mask is not None and any(size > 1 for size in mask.shape[-3:-1])) or min(query.ndim, key.ndim) < 3

    def local(shards: LocalShards) -> Callable[..., Tensor]:
        return _Division(shards, query, is_causal, stays) if shards.is_sharded("l") else F.scaled_dot_product_attention

    others = [sharding for x in operands for sharding in (*x.layout.shardings[:-2], x.layout.shardings[-1]) if sharding]
    found.local, found.spare, found.empty_ok = local, (), all(map(sharding_.smallest_shard, others))
    return found


@rule("scaled_dot_product_attention")
def along_a_sharded_sequence(query: Operand, key: Operand, value: Operand, *args: Any, **kwargs: Any) -> Rule | None:
    """`... l _` for all three: the sequence is traded for heads, goes round a ring, or both"""
    given = dict(zip(("attn_mask", "dropout_p", "is_causal"), args)) | kwargs
    flags = (bool(given.get(name)) for name in ("is_causal", "enable_gqa"))
    return None if given.get("dropout_p") else sequence_rule(query, key, value, given.get("attn_mask"), *flags)
