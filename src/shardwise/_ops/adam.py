"""Adam's update in one call on the blocks. Op by op, its dozen small ops for each parameter cost more than they do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardwise import _internals
from shardwise._comm import observer
from shardwise._ops.foreach import MIXED, group_of
from shardwise._rules.arguments import leaves
from shardwise._tensor.dist_tensor import DistTensor, block_of
from shardwise._tensor.links import count_write
from shardwise._tensor.outside import has_outsiders


def _need_no_move(columns: Sequence[Sequence[Tensor]], options: dict[str, Any]) -> bool:
    if observer.active or options.get("differentiable") or leaves(DistTensor, options):
        return False
    meshes: set[Any] = {group_of(row, ()) for row in zip(*filter(None, columns))}
    return MIXED not in meshes and not any(map(has_outsiders, meshes - {None}))


def _on_blocks(adam: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(adam)
    def update(*columns: Any, **options: Any) -> None:
        is_ours = bool(columns) and any(type(parameter) is DistTensor for parameter in columns[0])
        if not (is_ours and all(type(column) is list for column in columns) and _need_no_move(columns, options)):
            return adam(*columns, **options)
        blocks = [list(map(block_of, column)) for column in columns]
        adam(*blocks, **options)
        for column in columns:
            for tensor in column:
                if type(tensor) is DistTensor:
                    count_write(tensor._local)

    return update


_internals.intercept_adam(_on_blocks)
