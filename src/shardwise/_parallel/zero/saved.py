"""Autograd would keep every gathered weight until backward. These hooks make it keep a note instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._autograd.unsharded import sharded_form
from shardwise._parallel.zero.gathered import Origin, origin_of


class _Kept(NamedTuple):
    tensor: Tensor
    version: int


class _Note(NamedTuple):
    """Of a view of a gathered weight, or of its copy in `dtype`."""

    origin: Origin
    version: int
    dtype: torch.dtype
    view: tuple[torch.Size, tuple[int, ...], int]
    time: int


def forgetting_weights(
    now: Callable[[], int], regather: Callable[[Origin, int], Tensor]
) -> torch.autograd.graph.saved_tensors_hooks:
    """`regather` gets the time at which the weight was saved. With hooks, torch leaves the version check to them."""

    def pack(tensor: Tensor) -> _Kept | _Note:
        # What a compiled program saves has no history, and most of it is no weight.
        is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
        may_be = is_dense and (tensor.requires_grad or hasattr(tensor.untyped_storage(), "shardwise_origin"))
        origin = origin_of(tensor) if may_be else None
        if origin is None:
            return _Kept(tensor.detach(), _internals.version_of_normal(tensor))
        view = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        return _Note(origin, _internals.version_of_normal(origin.shard), tensor.dtype, view, now())

    def unpack(packed: _Kept | _Note) -> Tensor:
        if isinstance(packed, _Kept):
            _check_version(packed.tensor, packed.version)
            return packed.tensor
        _check_version(sharded_form(packed.origin.parameter)._local, packed.version)
        return regather(packed.origin, packed.time).detach().to(packed.dtype).as_strided(*packed.view)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _check_version(shard: Tensor, expected: int) -> None:
    found = _internals.version_of(shard)
    if found != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {shard.dtype} tensor is at version {found}, and was saved at version {expected}; "
            "change it after backward, or change a clone"
        )
