"""A backward pass in two halves: the gradients of a stage's inputs first, as others wait for those, and the rest later.

The first half runs only the nodes that lead to the inputs. A built-in node that also leads elsewhere, such as a product
with a weight, then computes only what is asked for. The second half calls it again for the remainder.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from shardwise import _internals
from shardwise._tensor.dist_tensor import local_of


class WeightGrads:
    """What the first half leaves to the second. It holds the graph."""

    def __init__(self) -> None:
        self._edges: list[GradientEdge] = []
        self._gradients: list[Tensor] = []
        self._roots: list[GradientEdge] = []
        self._forks: list[tuple[Any, tuple[Tensor | None, ...], list[int]]] = []

    def run_first_half(self, roots: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        edges = [get_gradient_edge(root) for root in roots]
        users = _users(edges)
        if any(map(_internals.runs_only_once, users)):
            torch.autograd.backward(roots, seeds)
            return
        self._roots = [] if _internals.NODES_ARE_OWNED else edges
        on_path = _leading_to([get_gradient_edge(tensor).node for tensor in inputs], users)
        now = [(root, seed) for root, edge, seed in zip(roots, edges, seeds, strict=True) if edge.node in on_path]
        for edge, seed in zip(edges, seeds, strict=True):
            if edge.node not in on_path:
                self._keep(edge, seed)
        with contextlib.ExitStack() as hooks:
            for node in on_path:
                exits = [i for i, (to, _) in enumerate(node.next_functions) if to is not None and to not in on_path]
                if exits:
                    hooks.callback(node.register_hook(functools.partial(self._note, node, exits)).remove)
            if now:
                roots, seeds = zip(*now, strict=True)
                torch.autograd.backward(roots, seeds, retain_graph=True, inputs=inputs)

    def run_second_half(self) -> None:
        if self._forks:
            # Within a pass that asks for these edges alone, the nodes leave out the inputs' gradients.
            wanted = {node.next_functions[i]: None for node, _, exits in self._forks for i in exits}
            start = torch.zeros((), device="cpu", requires_grad=True)
            with torch.enable_grad():
                end = _internals.native_apply(_InBackward)(start, self._run_forks)
            targets: list[Any] = [start, *(GradientEdge(*edge) for edge in wanted)]
            torch.autograd.grad([end], targets, allow_unused=True)
        if self._edges:
            torch.autograd.backward(self._edges, self._gradients)

    def _keep(self, edge: GradientEdge, gradient: Tensor) -> None:
        self._edges.append(edge)
        self._gradients.append(gradient)

    def _note(self, node: Any, exits: list[int], results: Sequence[Tensor | None], given: Any) -> None:
        """A Function written in Python has computed all its gradients already."""
        for index in exits:
            if (result := results[index]) is not None:
                self._keep(GradientEdge(*node.next_functions[index]), local_of(result))
        missing = [index for index in exits if results[index] is None]
        is_built_in = not isinstance(node, torch.autograd.function.BackwardCFunction)
        if missing and is_built_in and any(gradient is not None for gradient in given):
            self._forks.append((node, given, missing))

    def _run_forks(self) -> None:
        """Calling a node runs none of its hooks, which have had their turn."""
        self._forks.reverse()
        while self._forks:
            node, given, exits = self._forks.pop()
            results = node(*given)
            for index in exits:
                if results[index] is not None:
                    edge = GradientEdge(*node.next_functions[index])
                    self._keep(edge, _internals.as_gradient_for(edge, results[index]))


class _InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: Tensor, run: Callable[[], None]) -> Tensor:
        ctx.run = run
        return start.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.run()
        return None, None


def _users(edges: Sequence[GradientEdge]) -> dict[Any, list[Any]]:
    """Each node of the graph, with those that hand it a gradient."""
    users: dict[Any, list[Any]] = collections.defaultdict(list, {edge.node: [] for edge in edges})
    waiting = list(users)
    while waiting:
        node = waiting.pop()
        for to, _ in node.next_functions:
            if to is not None:
                waiting += [] if to in users else [to]
                users[to].append(node)
    return users


def _leading_to(nodes: list[Any], users: dict[Any, list[Any]]) -> set[Any]:
    found = set()
    while nodes:
        if (node := nodes.pop()) not in found:
            found.add(node)
            nodes += users[node]
    return found
