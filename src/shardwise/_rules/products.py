"""Matrix products."""

from __future__ import annotations

from shardwise._rules.notation import Notation
from shardwise._rules.rule import Operand, Rule, broadcast, numbered
from shardwise._rules.table import rule

_MATMUL = {
    (True, True): Notation("... m k, ... k n -> ... m n", summed="k"),
    (True, False): Notation("... m k, k -> ... m", summed="k"),
    (False, True): Notation("k, ... k n -> ... n", summed="k"),
    (False, False): Notation("k, k ->", summed="k"),
}


@rule("matmul linalg_matmul")
def matmul(input: Operand, other: Operand) -> Rule:
    """`... m k, ... k n -> ... m n`; summed k"""
    return _MATMUL[input.ndim > 1, other.ndim > 1].fit(input, other, empty_ok=True, orderly=True)


@rule("linear")
def linear(input: Operand, weight: Operand, bias: Operand | None = None) -> Rule | None:
    """`... k, n k, n -> ... n`; summed k, and one rank of the sum adds the bias"""
    if weight.ndim != 2 or not input.ndim:
        return None
    batch = numbered(input)[:-1]
    found = Rule({input: [*batch, "k"], weight: ["n", "k"]}, [[*batch, "n"]], summed="k", empty_ok=True, orderly=True)
    return with_addend(found, bias, (*input.shape[:-1], weight.shape[0]))


def with_addend(product: Rule, addend: Operand | None, shape: tuple[int, ...]) -> Rule | None:
    """Extend a product's rule by a term that broadcasts to its result, which has `shape`."""
    if addend is None:
        return product
    (out,) = product.outputs
    (dims, result), _ = broadcast(addend.shape, shape)
    if len(dims) > len(shape) or None in result or not isinstance(out, list):
        return None
    product.inputs = {**product.inputs, addend: [out[dim] if isinstance(dim, int) else None for dim in dims]}
    product.addends = [addend]
    return product
