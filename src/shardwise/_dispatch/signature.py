"""A call's signature: all that its plan may depend on. It is the key of the cache of plans."""

from __future__ import annotations

import enum
import math
import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._autograd import transforms
from shardwise._tensor.dist_tensor import DistTensor

HASHABLE = {type(None), type(...), str, torch.dtype, torch.device, torch.memory_format, torch.layout, torch.Size}
BOUNDS = (int, type(None))
# By whether a number is finite and not zero.
NUMBER_KEYS = {kind: ((kind, False), (kind, True)) for kind in (int, float)}


def scan(values: Iterable[Any], key: list[Any], tensors: list[Tensor], reads_numbers: bool) -> list[Any]:
    """Add to `key` all that a plan may depend on, collect the tensors, and return the values with local shards."""
    local = []
    for value in values:
        kind = type(value)
        if kind is DistTensor:
            if value._link is not None:
                if value._link.planner is None:
                    value._link.update(value)
                else:
                    key.append(value._link.planner)
            key.append(value._spec)
            tensors.append(value)
            value = value._local
        elif kind is int:
            key.append(value if reads_numbers else NUMBER_KEYS[kind][value != 0])
        elif kind in HASHABLE:
            key.append(value)
        elif kind is float:
            # 1, 1.0 and True are equal as keys, and index differently.
            key.append((value,) if reads_numbers else NUMBER_KEYS[kind][0 < abs(value) < math.inf])
        elif kind is tuple or kind is list:
            key += kind, len(value)
            value = kind(scan(value, key, tensors, reads_numbers))
        elif kind is slice and value.step is None and type(value.start) in BOUNDS and type(value.stop) in BOUNDS:
            key.append((slice, value.start, value.stop))
        elif kind is bool:
            key.append((bool, value))
        elif isinstance(value, Tensor):
            if _internals.is_transforming():
                transforms.refuse_transformed(value)
            is_strided = value.layout is torch.strided and not value.is_nested
            key.append((value.shape, value.stride(), value.dtype) if is_strided else Tensor)
            tensors.append(value)
        else:
            value = _scan_other(value, key, tensors, reads_numbers)
        local.append(value)
    return local


def _scan_other(value: Any, key: list[Any], tensors: list[Tensor], reads_numbers: bool) -> Any:
    kind = type(value)
    key.append(kind)
    if kind is slice:
        return slice(*scan((value.start, value.stop, value.step), key, tensors, True))
    if kind is dict:
        key.append(tuple(value))
        return dict(zip(value, scan(value.values(), key, tensors, reads_numbers)))
    if isinstance(value, tuple | list):
        key.append(len(value))
        items = scan(value, key, tensors, reads_numbers)
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    if isinstance(value, numbers.Number | enum.Enum | range):
        key.append(value)
    elif hasattr(value, "__array__"):
        # Rules may look at an array's shape and dtype, but not at its values.
        key.append((getattr(value, "shape", None), str(getattr(value, "dtype", None))))
    return value
