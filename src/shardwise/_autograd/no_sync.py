"""`no_sync`: each rank adds up its own terms of the parameters' gradients, and they are sent once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise._autograd.grad_proxy import GradProxy
from shardwise._comm import world
from shardwise._reshard.batched import Summation
from shardwise._reshard.run import in_order
from shardwise._tensor.links import count_write


class _State:
    """The open `no_sync` blocks and the held gradients. Not per thread, as CUDA's backward runs on others."""

    def __init__(self) -> None:
        self.depth = self.traffic = 0
        # Strongly, because what is sent must not depend on garbage collection.
        self.leaves: dict[int, Tensor] = {}


_state = world.local(_State)


@contextlib.contextmanager
def no_sync() -> Iterator[None]:
    """A context in which `backward()` adds up each rank's own terms of the gradients, and does not communicate them.

    The next `backward()` outside sends them, once. Gradients that ZeRO shards, and those of parameters with gradient
    hooks, are reduced anyway.

    Returns:
        A context manager, which may be nested.

    Raises:
        RuntimeError: Later, if a gradient that is still held back is used, other than to zero or drop it.

    Examples:
        >>> mesh, model = sw.init_mesh(dp=2), nn.Linear(3, 1, device=sw.device())
        >>> first, last = (sw.ones((4, 3), mesh, ["dp", None]) for _ in range(2))
        >>> with sw.no_sync():
        ...     model(first).sum().backward()
        >>> model(last).sum().backward()
        >>> model.bias.grad.tolist()
        [8.0]
    """
    _state().depth += 1
    try:
        yield
    finally:
        _state().depth -= 1


def is_quiet() -> bool:
    return _state().depth > 0


def any_held() -> bool:
    return bool(_state().leaves)


def in_play() -> bool:
    return is_quiet() or any_held()


def note_traffic() -> None:
    _state().traffic += 1


def traffic_count() -> int:
    """Changes in every backward that reduces a parameter's gradient, or adds to one that is held."""
    return _state().traffic


class HeldGradient(GradProxy):
    """The terms that `no_sync` holds back. It lies in `.grad`, so that dropping the gradient drops them too."""

    leaf_id: int
    complete: Tensor | None  # the part that needs no sum
    terms: dict[object, tuple[Summation, Tensor]]

    def absorb(self, gradient: Tensor) -> None:
        note_traffic()
        self.complete = _plus(self.complete, gradient, _state().leaves[self.leaf_id])

    @classmethod
    def run_other(cls, func: Any, args: Any) -> Any:
        if func is torch.ops.aten._foreach_zero_.default:
            for gradient in args[0]:
                gradient.zero_()
            return None
        if func is not torch.ops.aten.zero_.default:
            raise RuntimeError(
                f"{func} needs a gradient that no_sync has held back, of which this rank has only its own term; "
                "run the last backward() of the step outside `with shardwise.no_sync():`"
            )
        leaf = _state().leaves.get(args[0].leaf_id)
        if leaf is not None and isinstance(held := leaf.grad, cls) and held.terms is args[0].terms:
            leaf.grad = torch.zeros_like(leaf) if held.complete is None else held.complete.zero_()
            del _state().leaves[id(leaf)]
        return args[0]

    def shown(self, shape: torch.Size) -> Tensor:
        twin = self.like(self, shape)
        twin.leaf_id, twin.terms = self.leaf_id, self.terms
        return twin

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<gradient of shape {list(self.shape)}, held back by no_sync>"


def _plus(total: Tensor | None, gradient: Tensor, leaf: Tensor) -> Tensor:
    return torch.empty_like(leaf).copy_(gradient) if total is None else total.add_(gradient)


def hold(leaf: Tensor, way: Summation, term: Tensor) -> None:
    held = leaf.grad
    if not isinstance(held, HeldGradient):
        complete, held = held, HeldGradient.like(leaf)
        held.leaf_id, held.complete, held.terms = id(leaf), complete, {}
        leaf.grad = held
        _state().leaves[id(leaf)] = leaf
    if way.terms in held.terms:
        held.terms[way.terms][1].add_(term)
    else:
        held.terms[way.terms] = way, in_order(term.to(leaf.dtype), way.order, copy=term.dtype == leaf.dtype)


def take(leaf: Tensor, way: Summation) -> list[Tensor]:
    """The held term, if any, that can travel with a new one."""
    held = leaf.grad
    if not isinstance(held, HeldGradient) or way.terms not in held.terms:
        return []
    _, term = held.terms.pop(way.terms)
    if not held.terms:
        leaf.grad = held.complete
        del _state().leaves[id(leaf)]
    return [term]


def take_all() -> Iterator[tuple[Summation, Tensor, Callable[[Tensor], None]]]:
    """All held terms, each with the function that adds its sum to the gradient."""
    leaves, _state().leaves = _state().leaves, {}
    for leaf in leaves.values():
        if isinstance(held := leaf.grad, HeldGradient):
            leaf.grad = held.complete
            for way, term in held.terms.values():
                yield way, term, functools.partial(_accumulate, leaf)


def _accumulate(leaf: Tensor, total: Tensor) -> None:
    leaf.grad = total if leaf.grad is None else leaf.grad.add_(total)
    count_write(leaf.grad)
