"""Softmax and normalisation layers, where the dims that share statistics are whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shardwise._rules.rule import Decline, Operand, Rule, numbered
from shardwise._rules.table import rule


@rule("softmax log_softmax special_softmax special_log_softmax _softmax _log_softmax _safe_softmax")
def softmax(input: Operand, dim: int, *args: Any, **kwargs: Any) -> Rule:
    """`... k -> ... k`; whole k"""
    return Rule({input: numbered(input)}, [numbered(input)], [input.dim(dim)], empty_ok=True, orderly=True)


def normalised_dims(input: Operand, normalized_shape: Sequence[int]) -> range:
    if not normalized_shape or input.shape[-len(normalized_shape) :] != tuple(normalized_shape):
        raise Decline
    return range(input.ndim - len(normalized_shape), input.ndim)


@rule("layer_norm rms_norm")
def layer_norm(input: Operand, normalized_shape: Sequence[int], *args: Any, **kwargs: Any) -> Rule:
    """`... d, d, d -> ... d`; whole d"""
    whole = normalised_dims(input, normalized_shape)
    return Rule({input: numbered(input)}, [numbered(input)], whole, empty_ok=True, orderly=True)
