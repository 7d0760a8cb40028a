"""Ops that treat every element on its own, with broadcasting."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from shardwise import _internals
from shardwise._rules.arguments import leaves
from shardwise._rules.rule import Each, Operand, Rule, broadcast
from shardwise._rules.table import Entry, families, rule

# Aliases, casts and composites, which torch does not tag.
UNTAGGED = """
    absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh clip fix negative multiply divide subtract
    true_divide floor_divide rsub rdiv rtruediv greater greater_equal less less_equal not_equal isclose isreal
    isposinf isneginf isfinite isinf square float_power heaviside complex polar copysign conj_physical
    resolve_conj resolve_neg masked_fill fill zero copy clone lerp gelu silu mish relu relu6 selu celu elu hardtanh
    hardsigmoid hardswish hardshrink softshrink leaky_relu log_sigmoid softplus threshold _threshold nan_to_num
    to _to_copy cpu cuda pin_memory bfloat16 half float double cfloat cdouble chalf bool byte char short int long
    zeros_like ones_like full_like empty_like bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift
    bitwise_right_shift pow div remainder eq ne lt le gt ge special_expit special_logit special_erf special_erfc
    special_erfinv special_exp2 special_expm1 special_log1p special_gammaln special_psi special_digamma
    special_polygamma special_i0 special_ndtr special_round special_sinc special_xlogy special_gammainc
    special_gammaincc special_multigammaln
"""
# Tagged, but with a form that is not pointwise.
_EXCEPTIONS = {"where", "max", "min", "equal"}


@functools.cache
def is_tagged(name: str) -> bool:
    tags = _internals.tags_of(name)
    return name not in _EXCEPTIONS and torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


@rule(UNTAGGED, reads_numbers=False)
def pointwise(*args: Any, **kwargs: Any) -> Rule:
    """`..., ... -> ...`"""
    operands = leaves(Operand, (args, kwargs))
    inputs, result = broadcast(*(operand.shape for operand in operands))
    is_orderly = kwargs.get("memory_format") in (None, torch.preserve_format)
    return Rule(dict(zip(operands, inputs)), [Each(result)], empty_ok=True, orderly=is_orderly)


families.append((is_tagged, Entry("rule", pointwise, reads_numbers=False)))


@rule("where", reads_numbers=False)
def where(*args: Any, **kwargs: Any) -> Rule | None:
    """`..., ..., ... -> ...`; with the condition alone it is `nonzero`"""
    return pointwise(*args, **kwargs) if len(args) + len(kwargs) == 3 else None


@rule("add sub subtract neg negative clone", reads_numbers=False)
def additive(*args: Any, alpha: Any = 1, memory_format: Any = None, **kwargs: Any) -> Rule:
    """`..., ... -> ...`; a pending sum passes if every term has it"""
    found, terms = pointwise(*args, alpha, **kwargs, memory_format=memory_format), [*args, *kwargs.values()]
    if all(isinstance(term, Operand) and term.dtype == terms[0].dtype for term in terms) and _is_plain_factor(alpha):
        found.linear = terms
    return found


@rule("mul multiply div divide true_divide", reads_numbers=False)
def scaling(input: Any, other: Any, *, rounding_mode: str | None = None) -> Rule:
    """`..., ... -> ...`; a pending sum passes a product with a number"""
    found = pointwise(input, other)
    if rounding_mode is not None:
        return dividing(input, other)
    if isinstance(input, Operand) and _is_plain_factor(other) and input.dtype.is_floating_point:
        found.linear = [input]
    return found


@rule("floor_divide remainder fmod", reads_numbers=False)
def dividing(*args: Any, **kwargs: Any) -> Rule:
    """`..., ... -> ...`; on the CPU, ranks compare whether one divided an integer by zero"""
    found = pointwise(*args, **kwargs)
    terms = [*args, *kwargs.values()]
    are_integers = not any(
        isinstance(t, float) or (isinstance(t, Operand) and t.dtype.is_floating_point) for t in terms
    )
    if are_integers and not _is_plain_factor(terms[-1]):
        found.checked = list(found.inputs)
    return found


def _is_plain_factor(value: Any) -> bool:
    """Zero and infinity would turn a term that is zero, or infinite, into NaN."""
    return type(value) in (int, float) and 0 < abs(value) < math.inf
