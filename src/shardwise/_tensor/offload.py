"""Copies between a device and pinned host memory. In a dry run both lie on `meta`, and a mark tells them apart."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardwise._internals import FakeTensor


def _is_hollow(shard: Tensor) -> bool:
    """In a dry run, a tensor on `meta` claims to lie on the rank's device."""
    return not isinstance(shard, FakeTensor) and shard.untyped_storage().device.type == "meta"


def was_offloaded(shard: Tensor) -> bool:
    """Whether `to_host` made it."""
    return getattr(shard.untyped_storage(), "shardwise_on_host", False)


def is_on_host(shard: Tensor) -> bool:
    return was_offloaded(shard) if _is_hollow(shard) else shard.is_cpu


def to_host(shard: Tensor) -> Tensor:
    """The host may read the result after `wait`."""
    if is_on_host(shard):
        return shard
    if isinstance(shard, FakeTensor):
        return shard.cpu()
    copy = torch.empty_like(shard) if _is_hollow(shard) else torch.empty_like(shard, device="cpu", pin_memory=True)
    storage: Any = copy.untyped_storage()
    storage.shardwise_on_host = True
    return copy.copy_(shard, non_blocking=True)


def wait(device: torch.device) -> None:
    """Until the copies from `device` have arrived."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
