"""Hooks that a backward pass needs only under `create_graph`, so that the graph which it builds is right in turn."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from shardwise import _internals
from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._tensor.reshard import Reshard
from shardwise._tensor.spec import Spec

Gradients = tuple[Tensor | None, ...]
# Nodes whose results depend on their incoming gradient on every rank whose shard is not empty.
_FORGETFUL = {"AsStridedBackward0", "CatBackward0"}
_TERMS = "shardwise_terms"


class _Seen:
    terms = False


def note_term(result: Tensor, grid: Grid, axes: Sequence[int]) -> None:
    """For a kernel's result that is one term of a sum. Its gradient needs no reshard, so it gets no node."""
    root = _internals.root_of(result)
    node: Any = root.grad_fn
    if node is not None:
        node.metadata.setdefault(_TERMS, []).append((root.output_nr, grid, axes))
        _Seen.terms = True


def add_hooks(roots: Iterable[Any]) -> list[Any]:
    """Hook the nodes behind `roots` (shards or gradient edges), and return the hooks' handles."""
    if not (_Seen.terms or Spec.has_seen_empty_shards):
        return []
    waiting: list[Any] = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    seen, handles = set(), []
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [child for child, _ in node.next_functions]
        handles += [node.register_prehook(functools.partial(_summed, *term)) for term in node.metadata.get(_TERMS, ())]
        if Spec.has_seen_empty_shards and type(node).__name__ in _FORGETFUL:
            handles.append(node.register_hook(_tied))
    return handles


def _summed(position: int, grid: Grid, axes: Sequence[int], gradients: Gradients) -> Gradients | None:
    """A term's replicated gradient meets divided work in backward, so its own gradient comes out as a partial sum."""
    gradient = gradients[position]
    if gradient is None or not gradient.requires_grad:
        return None
    replicated = Layout(grid, gradient.shape)
    marked = Reshard(replicated, replicated, replicated.with_partial(axes), None, True)(gradient)
    return (*gradients[:position], marked, *gradients[position + 1 :])


def _tied(results: Gradients, incoming: Gradients) -> Gradients | None:
    """Some of torch's formulas give zeros without a history for an empty shard, whose rank would skip collectives."""
    gradient = incoming[0]
    if gradient is None or not gradient.requires_grad:
        return None
    zero = gradient.reshape(-1)[:0].sum()
    return tuple(r if r is None or r.requires_grad else r + zero.to(r.dtype) for r in results)
