"""Attention and recurrent layers that drop out inside one torch op, and a question that encoders ask of their mask."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._dispatch.planning import spec_of
from shardwise._layout.layout import Layout
from shardwise._layout.sharding import axes_of
from shardwise._ops.attention_tiles import is_fused_on_cuda
from shardwise._ops.local_kernels import kernel, number_on_all_ranks
from shardwise._ops.long_attention import sequence_rule
from shardwise._ops.rng import Draw, current_mode, drawn
from shardwise._rules.attention import attention_rule
from shardwise._rules.infer import infer
from shardwise._rules.rule import LocalShards, Operand, Rule
from shardwise._rules.table import lowering
from shardwise._tensor import tracing
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._tensor.spec import Spec
from shardwise._utils import callsite
from shardwise._utils.trees import leaves, map_leaves

_ATTEND: Callable[..., Tensor] = F.scaled_dot_product_attention
_BY_SHARD = (
    "attention's dropout runs inside a fused CUDA kernel, whose mask cannot be reproduced, so it is drawn for each "
    'shard and differs from one device\'s; shardwise.random_mode("fast") accepts that, and '
    "sdpa_kernel(SDPBackend.MATH) gives one device's mask"
)


def _rule_of_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
    noise: Operand | None = None,
) -> Rule:
    found = attention_rule(query, key, value, [attn_mask, noise], is_causal, enable_gqa)
    found.order = found.order if noise is None else None  # only fused kernels follow the query's order in memory
    return found


def _rule_in_streams(draw: Draw, *args: Any, **options: Any) -> Rule:
    query, key, value, mask, _, is_causal = args
    found = sequence_rule(query, key, value, mask, is_causal, options["enable_gqa"])
    found = found or _rule_of_attention(*args, **options)
    divided = found.local

    def local(shards: LocalShards) -> Callable[..., Any]:
        held: list[object] = [shards.runs(label) for label in sorted(shards.shardings, key=str)]
        # Ranks with no part of the sequence would look alike, and attention deals it out again.
        held += [[shards.coordinate[axis] for axis in axes_of(shards.shardings.get("l", ()))]] if divided else []
        return functools.partial(shards.func, shard=held, attend=divided(shards) if divided else _ATTEND)

    found.local = local
    return found


@kernel(_rule_in_streams)
def _attend_in_streams(draw: Draw, *args: Any, shard: object = None, attend: Any = _ATTEND, **options: Any) -> Any:
    with draw.stream_of(shard):
        return attend(*args, **options)


@kernel(lambda *args, **kwargs: None)
def _with_exact_draws(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


@kernel(_rule_of_attention)
def _attend_with_noise(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
    noise: Tensor,
) -> Tensor:
    """As torch does where it has no fused kernel, with half precision widened."""
    device, dtype = query.device.type, query.dtype
    is_autocast = torch.is_autocast_enabled(device) and dtype != torch.float64
    if is_autocast:
        dtype = torch.get_autocast_dtype(device)
    with torch.autocast(device, enabled=False):
        query, key, value = (x.to(dtype).to(noise.dtype) for x in (query, key, value))
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if is_causal:
            attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = scores.masked_fill(~attn_mask, -math.inf)
        elif attn_mask is not None:
            scores = scores + (attn_mask.to(dtype) if is_autocast else attn_mask)
        sees_nothing = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
        return ((weights * noise) @ value).to(dtype)


def _drops_weights(*args: Any, **kwargs: Any) -> bool:
    drops = args[4] if args[4:] else kwargs.get("dropout_p")
    operands = leaves(Operand, (args, kwargs))
    if not drops or not any(operand.is_sharded() for operand in operands):
        return False
    infer(_rule_of_attention(*args, **kwargs), operands)  # a call that does not fit is left to the fallback
    return not any(0 in operand.shape for operand in operands)


@lowering("scaled_dot_product_attention", when=_drops_weights)
def attention_with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """with dropout, each rank applies its shard of the noise; a fused CUDA kernel draws for each shard"""
    args, options = (query, key, value, attn_mask, dropout_p, is_causal), {"scale": scale, "enable_gqa": enable_gqa}
    is_fused = query.is_cuda and is_fused_on_cuda(args, options)
    is_exact = current_mode() == "exact"
    # A compiled program cannot read the generator's state, and the exact noise does not need it.
    draw = None if tracing.current and is_exact and not is_fused else Draw(query.device, by_shard=is_fused)
    if is_fused and is_exact:
        warnings.warn(_BY_SHARD, stacklevel=callsite.stack_level())
    if draw is not None and (draw.is_fast or query.is_meta):
        result: Tensor = _attend_in_streams(draw, *args, **options)
        return result
    layout = _layout_of_weights(args, options) if _is_accepted(args, options) else None
    if layout is None:
        gathered: Tensor = _with_exact_draws(_ATTEND, *args, **options)
        return gathered
    spec = Spec.dense(layout, torch.promote_types(query.dtype, torch.float32))
    drop = torch.dropout if query.is_cuda else torch.dropout_  # on CUDA the two draw differently
    kind = "dropout" if dropout_p < 1 else "a constant"
    noise = drawn(spec, query.device, lambda like: drop(like.fill_(1), dropout_p, True), draw=draw, kind=kind)
    return _attend_with_noise(*args, **options, noise=noise)


def _is_accepted(args: Sequence[Any], options: dict[str, Any]) -> bool:
    """Torch's own checks of dtypes and flags, on tensors with no queries or keys."""
    query, key, value, mask, dropout_p, is_causal = args
    fits = key.shape[-2] == value.shape[-2] and (mask is None or (mask.ndim > 1 and not is_causal))
    if not fits or not 0 <= dropout_p <= 1 or (mask is not None and mask.shape[-1] not in (1, key.shape[-2])):
        return False
    rows = [torch.zeros(*[1] * (x.ndim - 1), x.shape[-1], dtype=x.dtype, device=x.device) for x in (query, key, value)]
    _ATTEND(*rows, None if mask is None else torch.ones(1, 1, dtype=mask.dtype, device=mask.device), **options)
    return True


def _layout_of_weights(args: Sequence[Any], options: dict[str, Any]) -> Layout | None:
    """The attention weights are sharded as the output will be. None for the rare ways to broadcast a query."""
    grid = leaves(DistTensor, args)[0]._spec.layout.grid
    described = map_leaves(Tensor, lambda tensor: spec_of(tensor, grid).operand(), args)
    query, key, value = described[:3]
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3])
    if batch != torch.broadcast_shapes(batch, value.shape[:-3]) or max(key.ndim, value.ndim) > query.ndim:
        return None
    inference = infer(_rule_of_attention(*described, **options), leaves(Operand, described))
    return Layout(grid, (*batch, *query.shape[-3:-1], key.shape[-2]), inference.outputs[0].shardings)


def _drops_between_layers(
    input: Operand, hx: Any, params: Any, biases: Any, count: int, p: float, *flags: bool
) -> bool:
    train, bidirectional, _ = flags
    states = leaves(Operand, hx)
    fits = isinstance(biases, bool) and all(state.shape[0] == count * (1 + bidirectional) for state in states)
    return fits and train and count > 1 and 0 < p <= 1 and len(params) % count == 0 and input.is_sharded()


def _layer_by_layer(op: Callable[..., Any]) -> Callable[..., Any]:
    def run(input: Tensor, hx: Any, params: Any, biases: bool, count: int, p: float, *flags: bool) -> Any:
        """with dropout, one layer at a time; exact draws of cuDNN need full tensors"""
        _, bidirectional, batch_first = flags
        if input.is_cuda and not Draw(input.device).is_fast:
            return _with_exact_draws(op, input, hx, params, biases, count, p, *flags)
        steps, each, finals = input.transpose(0, 1) if batch_first else input, len(params) // count, []
        for layer in range(count):
            rows = slice(layer * (1 + bidirectional), (layer + 1) * (1 + bidirectional))
            state = hx[rows] if isinstance(hx, Tensor) else [part[rows] for part in hx]
            weights = params[layer * each : (layer + 1) * each]
            steps = torch.dropout(steps.contiguous(), p, True) if layer else steps
            steps, *final = op(steps, state, weights, biases, 1, 0.0, True, bidirectional, False)
            finals.append(final)
        return steps.transpose(0, 1) if batch_first else steps, *map(torch.cat, zip(*finals, strict=True))

    return run


for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    lowering(_name, when=_drops_between_layers)(_layer_by_layer(getattr(torch, _name)))


@lowering(
    "_nested_tensor_from_mask_left_aligned",
    when=lambda t, mask: t.ndim == 3 and t.shape[:2] == mask.shape and mask.dtype == torch.bool,
)
def is_left_aligned(t: Tensor, mask: Tensor) -> bool:
    """reads only the mask, with one all-reduce"""
    return not number_on_all_ranks((mask[:, 1:] & ~mask[:, :-1]).sum())
