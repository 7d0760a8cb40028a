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
from shardwise._layout.strides import order_of
from shardwise._reshard.batched import summation
from shardwise._tensor import buckets
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._tensor.gathered import Gathered
from shardwise._tensor.links import stamp_of
from shardwise._tensor.moves import Move

# An attribute would follow a plain tensor into its pickles and deep copies.
_of_plain_tensors: Any = WeakTensorKeyDictionary()
_SHORT_HISTORY = 6


def moved(source: Tensor, block: Tensor, move: Move) -> Tensor:
    """`move(block)`, where `block` is the local block of `source`, or `source` itself if it is plain."""
    needs_gradient = block.requires_grad and torch.is_grad_enabled()
    if move.forward.is_empty and not needs_gradient:
        return block
    is_distributed = type(source) is DistTensor
    if needs_gradient and (bucketed := _with_bucket(source, block, move)) is not None:
        return bucketed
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


def _with_bucket(source: Tensor, block: Tensor, move: Move) -> Tensor | None:
    """The moved block, if its gradient can wait in a bucket until the end of backward."""
    if isinstance(source, DistTensor):
        if isinstance(source._link, Gathered) and source._link.is_copy(block):
            return source._link.moved(move)
        if not (block.is_leaf and move.backward.communicates) or source._link is not None:
            return None
        order = source._spec.order
    elif move.backward.communicates and (block.is_leaf or _is_near_leaves(block)):
        order = order_of(block.shape, block.stride())
    else:
        return None
    is_parameter = isinstance(source, torch.nn.Parameter)
    if not (is_parameter or move.forward.is_empty) or summation(move.arriving, move.source.reduced(), order) is None:
        return None
    return buckets.used(move.lend(block.detach()), block, move, order, is_parameter)


def _is_near_leaves(plain: Tensor) -> bool:
    """As `weight.t()` and `1 + weight` are: a few nodes, none of which communicates, so little has to wait."""
    nodes: list[Any] = [plain.grad_fn]
    for node in nodes:
        if len(nodes) > _SHORT_HISTORY or isinstance(node, _internals.FunctionBase):
            return False
        nodes += [child for child, _ in node.next_functions if child is not None]
    return True


def _still_aliases(block: Tensor, copies: dict[object, Tensor]) -> bool:
    """`plain.data = ...` swaps the storage without a word."""
    return all(_internals.same_storage(block, copy) for copy in copies.values())
