"""Ops that join a list of tensors."""

from __future__ import annotations

from collections.abc import Sequence

from shardwise._rules.rule import Decline, Dim, Operand, Rule, numbered
from shardwise._rules.table import rule


@rule("cat concat concatenate")
def cat(tensors: Sequence[Operand], dim: int = 0) -> Rule:
    """`[a _ c] -> a _ c`; pieces of one size may be cut along the joined dim too"""
    # torch skips tensors of shape (0,), whatever the others' dims.
    pieces = [piece for piece in tensors if piece.shape != (0,)] or list(tensors)
    first, joined = pieces[0], pieces[0].dim(dim)
    dims, out = numbered(first), numbered(first)
    alike = {(piece.shape[joined], piece.layout.cuts[joined]) for piece in pieces}
    if len(alike) == 1:
        out[joined] = ("piece", joined)
    else:
        dims[joined] = out[joined] = None
    return _joining(pieces, dims, out)


@rule("stack")
def stack(tensors: Sequence[Operand], dim: int = 0) -> Rule:
    """`[a b] -> a _ b`"""
    dims = numbered(tensors[0])
    if not -len(dims) - 1 <= dim <= len(dims):
        raise Decline
    at = dim % (len(dims) + 1)
    return _joining(tensors, dims, [*dims[:at], None, *dims[at:]])


def _joining(pieces: Sequence[Operand], dims: list[Dim], out: list[Dim]) -> Rule:
    linear = pieces if len({piece.dtype for piece in pieces}) == 1 else ()
    inputs = dict.fromkeys(pieces, dims)
    return Rule(inputs, [out], sizes={"piece": len(pieces)}, linear=linear, empty_ok=True, orderly=True)
