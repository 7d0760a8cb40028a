"""`_foreach` ops and fused optimizers: lists of independent pointwise ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.dispatch import planned
from shardwise._reshard.run import in_order
from shardwise._rules.pointwise import pointwise
from shardwise._rules.table import Entry, families
from shardwise._tensor.dist_tensor import DistTensor, local_of, wrap
from shardwise._tensor.links import count_write
from shardwise._tensor.non_member import has_non_members
from shardwise._tensor.spec import Fit, Spec
from shardwise._utils.trees import leaves

_NOT_POINTWISE = {"_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm"}
_FUSED_OPTIMIZERS = {"_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"}
MIXED = object()


def is_pointwise_over_lists(name: str) -> bool:
    return name in _FUSED_OPTIMIZERS or (name.startswith("_foreach_") and name not in _NOT_POINTWISE)


def over_lists(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """items whose tensors all lie alike run in one call on their shards; each other item runs as a pointwise op"""
    name, values = func.__name__.split(".")[0], [*args, *kwargs.values()]
    if name.startswith("_foreach_addc") and isinstance(values[-1], Tensor):
        values[-1] = values[-1].tolist()  # one scalar for each item
    lists = [position for position, value in enumerate(values) if isinstance(value, list | tuple) and value]
    count = len(values[lists[0]])
    for position in lists:
        if len(values[position]) != count:
            raise RuntimeError(
                f"{name}: Tensor lists must have the same number of tensors, got {count} and {len(values[position])}"
            )
    columns = [values[position] for position in lists if isinstance(values[position][0], Tensor)]
    shared = [value for value in values if isinstance(value, Tensor)]
    groups: dict[object, list[int]] = {}
    for index, row in enumerate(zip(*columns)):
        groups.setdefault(group_of(row, shared), []).append(index)

    def call(run: Any, indices: Sequence[int], change: Any) -> Any:
        chosen = [
            [change(value[index]) for index in indices] if position in lists else change(value)
            for position, value in enumerate(values)
        ]
        return run(chosen[: len(args)], dict(zip(kwargs, chosen[len(args) :])))

    results: dict[int, Tensor] = {}
    for group, indices in groups.items():
        if group is MIXED:
            for index in indices:
                found = call(lambda a, k: _by_rule(func, a, k), [index], lambda value: value)
                results.update({index: found[0]} if found else {})
            continue
        found = call(lambda a, k: func(*a, **k), indices, local_of)
        if name.endswith("_"):
            # A fused step writes parameters and state, and the gradients only to unscale them.
            state = columns[1 if kwargs.get("grad_scale") is not None else 2 :] if name.startswith("_fused") else []
            for column in [columns[0], *state]:
                for index in indices:
                    count_write(local_of(column[index]))
        else:
            results.update((index, _like(columns[0][index], shard)) for index, shard in zip(indices, found))
    if name.endswith("_"):
        return None if name.startswith("_fused") else values[0]
    return tuple(results[index] for index in range(count))


def _by_rule(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return planned(func, args, kwargs) if leaves(DistTensor, (args, kwargs)) else func(*args, **kwargs)


def group_of(row: Sequence[Tensor], shared: Sequence[Tensor]) -> object:
    """Items of one group need no reshard: their mesh, None for plain ones, or MIXED."""
    first = row[0]
    spec = first._spec if type(first) is DistTensor else None
    for tensor in (*row, *shared) if shared else row:
        if type(tensor) is DistTensor:
            if tensor._link is not None:
                return MIXED
            other = tensor._spec
            if spec is not None and other.fit is Fit.DENSE and (other is spec or _lie_alike(spec, other)):
                continue
            is_everywhere = other.layout.grid is spec.layout.grid if spec else not has_non_members(other.layout.grid)
            if not is_everywhere or (spec is None and not first.ndim):
                return MIXED
        elif spec is None:
            continue
        # A scalar serves all shards, but its gradient would have to be summed.
        if tensor.ndim or (tensor.requires_grad and torch.is_grad_enabled()):
            return MIXED
    return spec and spec.layout.grid


def _lie_alike(first: Spec, second: Spec) -> bool:
    a, b = first.layout, second.layout
    return a.grid is b.grid and a.shape == b.shape and a.shardings == b.shardings and first.order == second.order


def _like(tensor: Tensor, shard: Tensor) -> Tensor:
    if not isinstance(tensor, DistTensor):
        return shard
    spec = tensor._spec
    if shard.dtype != spec.dtype or spec.offset:
        spec = Spec.dense(spec.layout, shard.dtype, spec.order)
    return wrap(in_order(shard, spec.order), spec)


families.append((is_pointwise_over_lists, Entry("handler", over_lists)))
families.append((is_pointwise_over_lists, Entry("rule", pointwise, reads_numbers=False)))
