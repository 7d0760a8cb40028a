"""Adam's update in one call on the shards. Op by op, its dozen small ops for each parameter cost more than they do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import observer
from shardwise._ops.foreach import MIXED, group_of
from shardwise._tensor.dist_tensor import DistTensor, local_of
from shardwise._tensor.links import count_write
from shardwise._tensor.non_member import has_non_members
from shardwise._utils.trees import leaves

_BYTES_OF_A_SMALL_SHARD = 2**15


def _need_no_reshard(columns: Sequence[Sequence[Tensor]], options: dict[str, Any]) -> bool:
    if observer.active or options.get("differentiable") or leaves(DistTensor, options):
        return False
    meshes: set[Any] = {group_of(row, ()) for row in zip(*filter(None, columns))}
    return MIXED not in meshes and not any(map(has_non_members, meshes - {None}))


def _update_shards(adam: Callable[..., None], columns: list[list[Tensor]], options: dict[str, Any]) -> None:
    """On the CPU torch loops over the parameters, which keeps each in the cache. For small ones the loop costs more."""
    is_chosen = options.get("foreach") is not None or options.get("fused") or options.get("capturable")
    # With complex numbers, or settings that are tensors, the two ways do not give the same bits.
    if is_chosen or options.get("has_complex") or leaves(Tensor, options):
        return adam(*columns, **options)
    are_small = [shard.is_cpu and shard.nbytes <= _BYTES_OF_A_SMALL_SHARD for shard in columns[0]]
    for chosen, foreach in ((are_small, True), ([not is_small for is_small in are_small], None)):
        if any(chosen):
            adam(*(list(compress(column, chosen)) for column in columns), **{**options, "foreach": foreach})


def update(adam: Callable[..., None], *columns: Any, **options: Any) -> None:
    is_compiled = torch.compiler.is_compiling() or _internals.compiles_calls()
    is_ours = not is_compiled and bool(columns) and any(type(p) is DistTensor for p in columns[0])
    if not (is_ours and all(type(column) is list for column in columns) and _need_no_reshard(columns, options)):
        return adam(*columns, **options)
    _update_shards(adam, [list(map(local_of, column)) for column in columns], options)
    # The second column holds the gradients, which it writes only to unscale them.
    for column in columns if options.get("grad_scale") is not None else (columns[0], *columns[2:]):
        for tensor in column:
            if type(tensor) is DistTensor:
                count_write(tensor._local)
