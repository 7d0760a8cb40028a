"""A source remembers its moved copy, so that its uses (q, k and v) share one move and one collective each way.

The source holds the copy strongly, and nothing in the key can differ between ranks: whether a rank
communicates must not depend on its garbage collector or on its caches.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from shardwise import _internals
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._tensor.links import stamp_of
from shardwise._tensor.moves import Move

# An attribute would follow a plain tensor into its pickles and deep copies.
_of_plain_tensors: Any = WeakTensorKeyDictionary()


def moved(source: Tensor, block: Tensor, move: Move) -> Tensor:
    """`move(block)`, where `block` is the local block of `source`, or `source` itself if it is plain."""
    needs_gradient = block.requires_grad and torch.is_grad_enabled()
    if move.forward.is_empty and not needs_gradient:
        return block
    is_distributed = type(source) is DistTensor
    if is_distributed:
        saves_traffic = move.forward.communicates or (needs_gradient and move.backward.communicates)
    else:
        # Writes to a plain tensor can escape both counters, so only an alias of it is safe to keep.
        saves_traffic = move.forward.is_empty
    # A parameter lives on, and would keep its gathered copy with it.
    if not saves_traffic or (block.requires_grad and block.is_leaf) or getattr(source, "_is_param", False):
        return move(block)

    stamp = (stamp_of(block), needs_gradient, _internals.current_graph_task(), torch.is_inference_mode_enabled())
    memo: Any = getattr(source, "_moved", None) if is_distributed else _of_plain_tensors.get(source)
    if memo is None or memo[0] != stamp or not (is_distributed or _still_aliases(block, memo[1])):
        memo = (stamp, {})
        if isinstance(source, DistTensor):
            source._moved = memo
        else:
            _of_plain_tensors[source] = memo
    key = (move.target, move.arriving)
    copy: Tensor | None = memo[1].get(key)
    if copy is None:
        copy = memo[1][key] = move(block)
    return copy


def _still_aliases(block: Tensor, copies: dict[object, Tensor]) -> bool:
    """`plain.data = ...` swaps the storage without a word."""
    return all(_internals.same_storage(block, copy) for copy in copies.values())
