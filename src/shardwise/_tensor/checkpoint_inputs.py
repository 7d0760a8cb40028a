"""Under hooks on saved tensors, checkpointing would get its inputs back detached. It saves their blocks instead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shardwise import _internals
from shardwise._tensor.dist_tensor import DistTensor, block_of, wrap


def _split(inputs: Sequence[Any]) -> tuple[Sequence[Any], Any]:
    if not _internals.saved_tensor_hooks_are_active():
        return inputs, list
    notes = [(value._spec, value._link) if type(value) is DistTensor else None for value in inputs]

    def join(blocks: Sequence[Any]) -> list[Any]:
        return [block if note is None else wrap(block, *note) for block, note in zip(blocks, notes, strict=True)]

    return list(map(block_of, inputs)), join


_internals.intercept_checkpoint_inputs(_split)
