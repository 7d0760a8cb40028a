"""Tools for lowerings that reduce across a sharded dim, and for making their results act as the native op's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._ops.local_kernels import kernel
from shardwise._rules.pointwise import pointwise
from shardwise._rules.reductions import without
from shardwise._rules.rule import Operand, Rule
from shardwise._tensor.dist_tensor import DistTensor, local_of, wrap
from shardwise._tensor.links import ensure_reduced
from shardwise._utils.trees import map_leaves


def wide(dtype: torch.dtype) -> torch.dtype:
    """Kernels compute half precision in single."""
    return torch.promote_types(dtype, torch.float32)


def trial(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The native op on tiny tensors. It raises torch's error for bad arguments, and shows dtypes under autocast."""

    def tiny(tensor: Tensor) -> Tensor:
        return torch.ones([min(size, 2) for size in tensor.shape], dtype=tensor.dtype, device=tensor.device)

    args, kwargs = map_leaves(Tensor, tiny, (args, kwargs))
    return op(*args, **kwargs)


def _combined_rule(combine: str, dims: list[int], terms: Any, x: Operand, *others: Operand) -> Rule:
    result, order = [None, *without(x, dims, True)], tuple(range(x.ndim + 1))
    return Rule(pointwise(x, *others).inputs, [result], summed=dims, reduction=combine, empty_ok=True, order=order)


@kernel(_combined_rule)
def _stacked(combine: str, dims: list[int], terms: Callable[..., list[Tensor]], *shards: Tensor) -> Tensor:
    return torch.stack(terms(*shards)).contiguous()


def combined(combine: str, dims: list[int], terms: Callable[..., list[Tensor]], x: Tensor, *others: Tensor) -> Tensor:
    """Each rank's `terms` of its shards, in which `dims` have size 1, stacked and combined in one all-reduce."""
    stack = _stacked(combine, dims, terms, x, *others)
    return ensure_reduced(stack) if isinstance(stack, DistTensor) else stack


def extreme_of_shard(shard: Tensor, dims: list[int], largest: bool, empty: float) -> Tensor:
    if shard.numel():
        return shard.amax(dims, True) if largest else shard.amin(dims, True)
    return shard.sum(dims, True, dtype=shard.dtype).fill_(empty)


def extreme(x: Tensor, dims: list[int], largest: bool = True) -> Tensor:
    """`amax` or `amin` with `keepdim`, and without a gradient."""
    if x.dtype.is_floating_point:
        bounds = -math.inf, math.inf
    else:
        bounds = (False, True) if x.dtype is torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)

    def terms(shard: Tensor) -> list[Tensor]:
        return [extreme_of_shard(shard, dims, largest, bounds[not largest])]

    return combined("max" if largest else "min", dims, terms, x.detach())[0]


def moments(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    """The mean, and the sum of squared distances from it, in double precision and with `keepdim`.

    Each rank measures from its own mean. Moving those sums to a common origin cancels digits, which
    double precision has to spare for any narrower input; doubles are centred first.
    """
    count, double = math.prod(x.shape[dim] for dim in dims), torch.promote_types(x.dtype, torch.float64)
    origin = x.detach().mean(dims, True).nan_to_num(0, 0, 0) if x.dtype is double else None

    def terms(shard: Tensor) -> list[Tensor]:
        held, values = math.prod(shard.shape[dim] for dim in dims), shard.to(wide(shard.dtype))
        centre = (values.detach().sum(dims, True) / max(held, 1)).nan_to_num(0, 0, 0)
        offsets = values - centre
        first, second = offsets.sum(dims, True).to(double), _inner(offsets, offsets).sum(dims, True).to(double)
        centre = centre.to(double)
        return [first + held * centre, second + _inner(centre, 2 * first + held * centre)]

    total, squares = combined("sum", dims, terms, x if origin is None else x - origin)
    mean = total / count
    spread = torch.real(squares - _inner(mean, total))
    # Unlike a clamp, this lets the gradient of a NaN through.
    return mean if origin is None else mean + origin, spread.masked_fill(spread < 0, 0)


def _inner(first: Tensor, second: Tensor) -> Tensor:
    return (first.conj() * second).real if first.is_complex() else first * second


def raised(base: Tensor, exponent: float) -> Tensor:
    """A power whose gradient at zero is zero, as that of a norm is."""
    is_zero = base == 0
    return base.masked_fill(is_zero, 1).pow(exponent).masked_fill(is_zero, 0)


class _Watch(torch.autograd.Function):
    """Changes nothing, but makes backward fail if one of some tensors was written, as saving it would."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, versions: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*versions)
        return shard.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        _ = ctx.saved_tensors
        return gradient, None


_watch = _internals.native_apply(_Watch)


def _version_only(tensor: Tensor) -> Tensor:
    """Shares the tensor's version counter, and does not keep its memory."""
    alias = local_of(tensor).detach()
    alias.data = alias.new_empty(0)
    return alias


def as_result(
    value: Tensor,
    like: Tensor,
    *saved: Tensor | None,
    saves_result: bool = False,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """A fresh copy of `value` with the dtype of a `trial`'s result. `saved` is what the native op saves."""
    result = value.to(like.dtype, copy=True, memory_format=memory_format)
    if not (result.requires_grad and isinstance(result, DistTensor)):
        return result
    watched = [*saved, ensure_reduced(result) if saves_result else None]
    versions = [_version_only(t) for t in watched if t is not None and not local_of(t).is_inference()]
    return wrap(_watch(ensure_reduced(result)._local, versions), result._spec)
