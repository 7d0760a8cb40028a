"""`flex_attention` on shards of the batch or the heads. The user's functions still see global indices."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._layout.sharding import Run
from shardwise._ops.local_kernels import kernel
from shardwise._rules.names import spelling_of
from shardwise._rules.rule import Dim, Dims, LocalShards, Operand, Rule
from shardwise._rules.table import handler
from shardwise._tensor import convert, tracing
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._utils.trees import leaves, map_leaves

_flex = torch.ops.higher_order.flex_attention


def _rule(query: Operand, key: Operand, value: Operand, score_mod: Any, blocks: Any, *rest: Any) -> Rule:
    """`b (h g) _ _, b h _ _, b h _ _ -> b (h g) _ _`; what the user's functions capture is needed in full"""
    batch, heads, groups = query.shape[0], query.shape[1], key.shape[1]
    rows: list[Dim] = ["b", ("h", "g")]
    inputs: dict[Operand, Dims] = {query: [*rows, None, None]}
    for operand in (key, value):
        inputs[operand] = ["b" if operand.shape[0] == batch else None, "h", None, None]
    whole = ["h"] if groups == 1 else []
    for table in leaves(Operand, blocks):
        tied = [dim if size == full else None for dim, size, full in zip(rows, table.shape, (batch, heads))]
        inputs[table] = [*tied, *[None] * (table.ndim - 2)]
        # The kernel repeats a table that is shorter than its dim, counting from the shard's start.
        whole += [*"b" * (table.shape[0] not in (1, batch)), *"hg" * (table.shape[1] not in (1, heads))]
    outputs = [inputs[query], [*rows, None], [*rows, None]]
    sizes: Any = {"h": groups, "g": heads // groups}
    return Rule(inputs, outputs, whole, sizes=sizes, spare=["h"], local=_with_global_indices)


@kernel(_rule)
def flex_attention(*args: Any) -> Any:
    return _flex(*args)


def _global(index: Tensor, runs: Sequence[Run]) -> Tensor:
    result, seen = index + runs[0][0], 0
    for (start, stop), (following, _) in itertools.pairwise(runs):
        seen += stop - start
        result = result + (index >= seen).to(index.dtype) * (following - stop)
    return result


def _with_global_indices(shards: LocalShards) -> Callable[..., Any]:
    group = shards.sizes["g"]
    heads = [
        (h * group + a, h * group + b) for run in shards.runs("h") for h in range(*run) for a, b in shards.runs("g")
    ]
    if not shards.is_sharded("g"):
        heads = [(start * group, stop * group) for start, stop in shards.runs("h")]
    batch = shards.runs("b")

    def run(query: Tensor, key: Tensor, value: Tensor, score_mod: Any, blocks: Any, *rest: Any) -> Any:
        def score(score: Tensor, b: Tensor, h: Tensor, *others: Any) -> Any:
            return score_mod(score, _global(b, batch), _global(h, heads), *others)

        def mask(b: Tensor, h: Tensor, *others: Any) -> Any:
            return blocks[-1](_global(b, batch), _global(h, heads), *others)

        if (tracer := tracing.current) is not None and query.is_cpu:
            # Inductor's kernel fails on a captured tensor that is still a formula, as one that was gathered is.
            rest = map_leaves(Tensor, lambda t: t if t.requires_grad else tracer.stored(t), rest)
        return shards.func(query, key, value, score, (*blocks[:-1], mask), *rest)

    return run


@handler([spelling_of(_flex).key])
def _as_a_kernel(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`b (h g) _ _, b h _ _, b h _ _ -> b (h g) _ _`; what the user's functions capture is needed in full"""
    return flex_attention(*args, *kwargs.values())


class _OnFullTensors(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(DistTensor, full_under_transform, (args, kwargs or {}))
        return func(*args, **kwargs)


def full_under_transform(tensor: DistTensor) -> Tensor:
    """For a constant of a function under `vmap`, which cannot see collectives."""
    with _internals.without_transforms():
        return convert.as_plain(tensor.detach())


def create_mask(original: Callable[..., Tensor], mod_fn: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """A mask's function runs under `vmap`, so the DistTensors that it reads, such as document ids, are gathered."""
    if torch.compiler.is_dynamo_compiling():
        return original(mod_fn, *args, **kwargs)

    def on_full_tensors(*indices: Tensor) -> Tensor:
        with _OnFullTensors():
            return mod_fn(*indices)

    required = [p for p in inspect.signature(mod_fn).parameters.values() if p.default is p.empty]
    by_count = {  # by which torch tells a mask from a change of scores
        4: lambda b, h, q, k: on_full_tensors(b, h, q, k),
        5: lambda score, b, h, q, k: on_full_tensors(score, b, h, q, k),
    }
    return original(by_count.get(len(required), mod_fn), *args, **kwargs)
