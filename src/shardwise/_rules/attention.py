"""Scaled dot-product attention."""

from __future__ import annotations

from typing import Any

from shardwise._layout.strides import order_of
from shardwise._rules.rule import Dim, Operand, Rule, broadcast
from shardwise._rules.table import rule


@rule("scaled_dot_product_attention")
def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Rule | None:
    """`... (h g) l _, ... h _ _, ... h _ _, ... (h g) l _ -> ... (h g) l _`; a cut sequence moves to the heads"""
    if dropout_p or min(query.ndim, key.ndim, value.ndim) < 3:
        return None
    heads, groups = query.shape[-3], key.shape[-3]
    if groups != value.shape[-3] or not (groups == heads or (enable_gqa and groups and heads % groups == 0)):
        return None
    operands = [query, key, value, *([attn_mask] if attn_mask is not None else [])]
    batches, batch = broadcast(*(operand.shape[:-3] for operand in operands))
    out: list[Dim] = [*batch, ("h", "g"), "l", None]
    inputs = {
        query: [*batches[0], *out[-3:]],
        key: [*batches[1], "h", None, None],
        value: [*batches[2], "h", None, None],
    }
    if attn_mask is not None:
        tail = zip(attn_mask.shape[-3:][::-1], out[::-1])
        inputs[attn_mask] = [*batches[3], *[None if size == 1 else dim for size, dim in tail][::-1]]
    # A causal mask is laid out from the block's corner, so it is right only for all queries.
    whole = ["g", "l"] if is_causal else ["g"]
    order = order_of(query.shape, query.strides) if query.ndim == 4 == len(out) else None
    return Rule(inputs, [out], whole, sizes={"h": groups}, spare=["h"], orderly=True, order=order)
