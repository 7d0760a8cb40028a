"""A pass over the traced graph that hides backward's collectives behind the products that they do not need.

Autograd computes a weight's gradient together with the input's, and only then sums the input's over the ranks. Here
the sum starts first, and is waited for once the weight's gradient is done. Collectives keep their order.
"""

from __future__ import annotations

import operator

import torch
from torch.fx import GraphModule, Node

from shardwise._compile import comm_ops

# A smaller collective is over before a second op could be called.
LEAST_BYTES = 2**18
# Each product that is put off keeps its operands alive. Three are those of q, k and v, or of a gated MLP.
_MOST_PRODUCTS = 3
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)


def overlap_backward(module: GraphModule) -> None:
    """`module` has both passes, and is changed in place."""
    stretch: list[Node] = []  # the nodes of backward since its last effect
    for node in list(module.graph.nodes):
        if node.meta.get("partitioner_tag") not in ("is_backward", "must_be_in_backward"):
            continue
        if node.target is not torch.ops.higher_order.with_effects:
            stretch.append(node)
            continue
        if (number := comm_ops.in_background(node.args[1:], LEAST_BYTES)) is not None:
            _overlap(node, number, stretch)
        stretch = []
    module.graph.lint()
    module.recompile()


def _overlap(collective: Node, number: int, stretch: list[Node]) -> None:
    needed = set(collective.all_input_nodes)
    for node in reversed(stretch):
        if node in needed or node.is_impure():  # such as a draw, which must keep its place among the others
            needed.update((node, *node.all_input_nodes))
    products = [node for node in stretch if node.target in _PRODUCTS and node not in needed][-_MOST_PRODUCTS:]
    if not products:
        return
    start = _split(collective, number, products)
    later, early = set(products), set(products)
    for node in stretch:
        if not later.isdisjoint(node.all_input_nodes):
            later.add(node)
    for node in reversed(stretch):  # one product may lead to another
        if node in early:
            early.update(later.intersection(node.all_input_nodes))
    for node in reversed(stretch):
        if node in later:
            (start if node in early else collective).append(node)


def _split(collective: Node, number: int, products: list[Node]) -> Node:
    """Turn the node into the wait for itself, which needs the products. Returns the last node of its start."""
    graph, ops = collective.graph, torch.ops.shardwise
    token, _, source, _, shape = collective.args
    passed, result = collective.meta["val"]
    values = passed, result.new_empty((), dtype=torch.long, device="cpu")
    with graph.inserting_before(collective):
        start = graph.call_function(
            torch.ops.higher_order.with_effects, (token, ops.start.default, source, number, shape)
        )
        token, ticket = parts = [graph.call_function(operator.getitem, (start, index)) for index in range(2)]
    for node, value in zip((start, *parts), (values, *values), strict=True):
        node.meta = {**collective.meta, "val": value}
    collective.args = token, ops.wait.default, ticket, shape, result.dtype, result.device, products
    return ticket
