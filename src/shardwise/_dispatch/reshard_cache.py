"""A cache of a tensor's resharded copies, so that its uses (q, k and v) share one collective each way.

The source holds the copy strongly, and nothing in the key can differ between ranks: whether a rank
communicates must not depend on its garbage collector or on its caches.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from shardwise import _internals
from shardwise._autograd import buckets
from shardwise._layout.strides import order_of
from shardwise._reshard.batched import summation
from shardwise._tensor import tracing
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._tensor.links import Copies, stamp_of
from shardwise._tensor.reshard import Reshard

# An attribute would follow a plain tensor into its pickles and deep copies.
_of_plain_tensors: Any = WeakTensorKeyDictionary()
_SHORT_HISTORY = 6


def resharded(source: Tensor, shard: Tensor, reshard: Reshard) -> Tensor:
    """`reshard(shard)`, where `shard` is the local shard of `source`, or `source` itself if it is plain."""
    needs_gradient = shard.requires_grad and torch.is_grad_enabled()
    if reshard.forward.is_empty and not needs_gradient:
        return shard
    is_distributed = type(source) is DistTensor
    if needs_gradient:
        tracer = tracing.current
        found = _with_bucket(source, shard, reshard) if tracer is None else tracer.lifted(shard, reshard)
        if found is not None:
            return found
    if is_distributed:
        saves_traffic = reshard.forward.communicates or (needs_gradient and reshard.backward.communicates)
    else:
        # Writes to a plain tensor can escape both counters, so only an alias of it is safe to keep.
        saves_traffic = reshard.forward.is_empty
    # A parameter lives on, and would keep its gathered copy with it.
    if not saves_traffic or (shard.requires_grad and shard.is_leaf) or getattr(source, "_is_param", False):
        return reshard(shard)

    stamp = (stamp_of(shard), needs_gradient, _internals.current_graph_task(), torch.is_inference_mode_enabled())
    cache: Any = getattr(source, "_resharded", None) if is_distributed else _of_plain_tensors.get(source)
    if cache is None or cache[0] != stamp or not (is_distributed or _still_aliases(shard, cache[1])):
        cache = (stamp, Copies() if is_distributed else {})
        if isinstance(source, DistTensor):
            source._resharded = cache
        else:
            _of_plain_tensors[source] = cache
    key = (reshard.target, reshard.arriving)
    copy: Tensor | None = cache[1].get(key)
    if copy is None:
        copy = cache[1][key] = reshard(shard)
        if not reshard.forward.is_empty:
            cache[1].free_at_next_write(shard)
    return copy


def _with_bucket(source: Tensor, shard: Tensor, reshard: Reshard) -> Tensor | None:
    """The resharded shard, if its gradient can wait in a bucket until the end of backward."""
    if isinstance(source, DistTensor):
        if source._link is not None:
            return source._link.reshard_directly(shard, reshard)
        if not (shard.is_leaf and reshard.backward.communicates):
            return None
        order = source._spec.order
    elif reshard.backward.communicates and (shard.is_leaf or _is_near_leaves(shard)):
        order = tuple(range(shard.ndim)) if shard.is_contiguous() else order_of(shard.shape, shard.stride())
    else:
        return None
    is_parameter = isinstance(source, torch.nn.Parameter)
    if (
        not (is_parameter or reshard.forward.is_empty)
        or summation(reshard.arriving, reshard.source.reduced(), order) is None
    ):
        return None
    return buckets.used([(reshard.view_or_copy(shard.detach()), shard, reshard, order)], is_parameter)[0]


def _is_near_leaves(plain: Tensor) -> bool:
    """As `weight.t()` and `1 + weight` are: a few nodes, none of which communicates, so little has to wait."""
    nodes: list[Any] = [plain.grad_fn]
    for node in nodes:
        if len(nodes) > _SHORT_HISTORY or isinstance(node, _internals.FunctionBase):
            return False
        nodes += [child for child, _ in node.next_functions if child is not None]
    return True


def _still_aliases(shard: Tensor, copies: dict[object, Tensor]) -> bool:
    """`plain.data = ...` swaps the storage without a word."""
    return all(_internals.same_storage(shard, copy) for copy in copies.values())
