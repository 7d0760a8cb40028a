"""What Dynamo calls in place of a compiled graph: it finds the program for the inputs' layouts, or compiles one.

Dynamo's graph is that of one device, and knows no layouts. So they are looked up here, at each call. A node that
cannot be traced cuts the graph into segments, and runs eagerly between them.
"""

from __future__ import annotations

import itertools
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from shardwise._comm import collectives, observer
from shardwise._compile import nodes, program, survey
from shardwise._compile.program import Backend, Program
from shardwise._compile.survey import Cut
from shardwise._ops import rng
from shardwise._rules import table
from shardwise._tensor.dist_tensor import DistTensor, local_of
from shardwise._tensor.tracing import GatheredLink
from shardwise._utils import callsite

_log = logging.getLogger("shardwise.compile")
_NUMBERS = (int, float, bool, torch.Size)


class _Rules:
    version = 0

    @classmethod
    def change(cls) -> None:
        cls.version += 1


table.on_change.append(_Rules.change)


def _signature(values: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """All that a program depends on: what all ranks agree on, and what is this rank's own."""
    shared: list[Any] = [_Rules.version, rng.current_mode()]
    own: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is DistTensor:
            shard, link = value._local, value._link
            history = shard
            if isinstance(link, GatheredLink) and shard is link.copy:  # whose own may be yet to come
                history = link.shard
                shared.append(link.tracks_gradients)
            shared += value._spec, type(link), history.requires_grad
            own += type(shard), shard.stride(), shard.device, history.is_leaf
        elif isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested:
            shared += value.shape, value.dtype, value.requires_grad
            own += kind, value.stride(), value.device, value.is_leaf
        else:
            shared += kind, repr(value) if kind in _NUMBERS else None
    return tuple(shared), tuple(own)


class Segment:
    """Consecutive nodes. For each signature it holds a program, or the segments that it is cut into."""

    def __init__(self, graph: Graph, body: Sequence[Node], is_eager: bool, siblings: list[Segment] | None) -> None:
        self.graph, self.body, self.is_eager, self.siblings = graph, body, is_eager, siblings
        inside = set(body)
        self.inputs = list(dict.fromkeys(used for node in body for used in node.all_input_nodes if used not in inside))
        self.outputs = [node for node in body if not inside.issuperset(node.users)]
        last = graph.order[body[-1]]
        self.dead = [used for used in self.inputs if all(graph.order[user] <= last for user in used.users)]
        self.dead_after = nodes.last_uses(body, {*self.outputs, *self.inputs} - set(self.dead))
        self.ways: dict[object, Program | list[Segment] | None] = {}
        self.compiled_for: set[object] = set()

    def run(self, values: nodes.Values) -> list[Segment] | None:
        """Updates `values`, or returns the parts to run in its place."""
        inputs = [values[node] for node in self.inputs]
        way = None if self.is_eager else self._way_for(inputs)
        if isinstance(way, list):
            return way
        if way is None or not way.can_take(inputs):
            del inputs
            self.run_eagerly(values)
            return None
        values.update(zip(self.outputs, way(inputs)))
        for node in self.dead:
            del values[node]
        return None

    def run_eagerly(self, values: nodes.Values) -> None:
        for node, dead in zip(self.body, self.dead_after):
            values[node] = nodes.run_node(node, values)
            for value in dead:
                del values[value]

    def _way_for(self, inputs: list[Any]) -> Program | list[Segment] | None:
        signature = _signature(inputs)
        if signature in self.ways:
            return self.ways[signature]
        if signature[0] not in self.compiled_for and len(self.compiled_for) >= torch._dynamo.config.recompile_limit:
            self.graph.warn(
                "has been compiled for as many shapes, layouts and numbers as torch._dynamo.config.recompile_limit "
                "allows, and runs eagerly for others; pad batches to a few shapes, or raise the limit"
            )
            return None
        way = self.ways[signature] = self._compile(inputs)
        self.compiled_for.add(signature[0])
        return way

    def _compile(self, inputs: list[Any]) -> Program | list[Segment] | None:
        shards = [local_of(value) for value in inputs if type(value) is DistTensor]
        if shards and not any(map(collectives.has_values, shards)):
            return None
        for value in inputs:
            if type(value) is DistTensor and isinstance(value._link, GatheredLink):
                value._link.connect(value)
        graph = self.graph
        found = program.build(
            self.body,
            dict(zip(self.inputs, inputs)),
            self.outputs,
            graph.backend,
            graph.size,
            self.siblings is not None,
        )
        if isinstance(found, Cut):
            return self._cut(found, dict(zip(self.inputs, inputs)))
        graph.is_eager = not found.is_traced()  # the backend only runs graphs, as that of eager flex_attention does
        return None if graph.is_eager else found

    def _cut(self, cut: Cut, inputs: nodes.Values) -> list[Segment]:
        body, eager = self.body, set(nodes.enclosing_region(self.body, cut.position))
        eager.update(nodes.switches_of_gradients(body, cut.position))
        if cut.reason is not None:
            _log.info("%s runs eagerly: %s", body[cut.position].format_node(), cut.reason)
            eager.update(range(cut.position, len(body) if cut.takes_the_rest else self._next_worth_trying(cut, inputs)))
        # A part that has never run takes its place among its siblings, so that many cuts do not nest.
        parts: list[Segment] = []
        home = self.siblings if self.siblings is not None and not self.ways else parts
        runs = itertools.groupby(range(len(body)), lambda index: (index in eager, index >= cut.position))
        parts += [Segment(self.graph, [body[index] for index in run], key[0], home) for key, run in runs]
        if home is not parts:
            home[home.index(self) : home.index(self) + 1] = parts
        return parts

    def _next_worth_trying(self, cut: Cut, inputs: nodes.Values) -> int:
        """After a node of another pipeline stage, that is the next to use a tensor of this rank's."""
        held = {
            node: collectives.has_values(value._local) for node, value in inputs.items() if type(value) is DistTensor
        }
        if all(held.get(used, True) for used in self.body[cut.position].all_input_nodes):
            return cut.position + 1
        later = range(cut.position + 1, len(self.body))
        return next((at for at in later if any(map(held.get, self.body[at].all_input_nodes))), len(self.body))


class Graph:
    def __init__(self, module: GraphModule, backend: Backend) -> None:
        self.module, self.backend = module, backend
        everything = list(module.graph.nodes)
        self.placeholders = [node for node in everything if node.op == "placeholder"]
        self.attributes = {node: nodes.attribute(node) for node in everything if node.op == "get_attr"}
        calls = [node for node in everything if node.op.startswith("call")]
        first = [node for node in calls if _unwraps_a_number(node)]
        rest = [node for node in calls if not _unwraps_a_number(node)]
        self.order = {node: index for index, node in enumerate([*first, *rest, everything[-1]])}
        self.result = everything[-1].args[0]
        self.segments = [
            Segment(self, body, is_eager, None) for body, is_eager in ((first, True), (rest, False)) if body
        ]
        self.size, self.is_eager, self._has_warned = 0, False, False

    def __call__(self, *args: Any) -> Any:
        values = dict(zip(self.placeholders, args))
        values.update(self.attributes)
        self.size = self.size or survey.gradient_bytes(list(values.values())) or 1
        is_watched = bool(observer.active) and any(watcher.needs_every_op for watcher in observer.active)
        waiting = self.segments[::-1]
        while waiting:
            if is_watched or self.is_eager:
                waiting.pop().run_eagerly(values)
            elif parts := waiting.pop().run(values):
                waiting += reversed(parts)
        return map_arg(self.result, values.__getitem__)

    def warn(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"this function of DistTensors {text}", stacklevel=callsite.stack_level())


def _unwraps_a_number(node: Node) -> bool:
    """Dynamo passes a float that has changed as a tensor, and the graph reads it back."""
    source = node.args[0] if node.op == "call_method" and node.target == "item" else None
    return isinstance(source, Node) and getattr(source.meta.get("grapharg"), "pass_arg_as_tensor", False)
