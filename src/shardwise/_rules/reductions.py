"""Reductions over some dims."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from shardwise._rules.rule import Blocks, Decline, Dim, Operand, Rule, numbered
from shardwise._rules.table import rule


def reduced_dims(x: Operand, dim: Any) -> list[int]:
    """A `dim` argument as a list of indices. None and an empty list mean all."""
    if dim is None or dim == () or dim == []:
        return list(range(x.ndim))
    dims = [x.dim(index) for index in (dim if isinstance(dim, tuple | list) else [dim])]
    if len(set(dims)) < len(dims):
        raise Decline
    return dims


def without(x: Operand, dims: list[int], keepdim: bool) -> list[Dim]:
    """The dims of a reduction's result."""
    return [None if dim in dims else dim for dim in range(x.ndim) if keepdim or dim not in dims]


@rule("sum")
def total(input: Operand, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Rule:
    """`a k -> a`; summed k"""
    dims = reduced_dims(input, dim)
    linear = [input] if dtype is None and input.dtype.is_floating_point else []
    out = without(input, dims, keepdim)
    return Rule({input: numbered(input)}, [out], summed=dims, linear=linear, empty_ok=True, orderly=True)


@rule("mean")
def mean(input: Operand, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Rule | None:
    """`a k -> a`; summed k, each rank dividing its sum by the global count"""
    result_dtype, dims = dtype or input.dtype, reduced_dims(input, dim)
    if not (result_dtype.is_floating_point or result_dtype.is_complex):
        return None
    found, count = total(input, dim, keepdim, dtype=dtype), math.prod(input.shape[index] for index in dims)
    wide = torch.promote_types(result_dtype, torch.float32)  # a sum overflows half precision long before the mean

    def local(blocks: Blocks) -> Callable[..., torch.Tensor]:
        if not any(map(blocks.is_cut, dims)):
            return blocks.func
        return lambda input, *_, **__: (input.sum(dims, keepdim, dtype=wide) / count).to(result_dtype)

    found.local = local
    return found
