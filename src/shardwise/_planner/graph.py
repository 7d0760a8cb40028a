"""The record of one pass: the ops that depend on weights, and the tensors between them. It holds no real tensor."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._rules import table
from shardwise._rules.call import Op
from shardwise._rules.infer import factors_of
from shardwise._rules.rule import Decline, Dims, Each, Lowering, Misfit, Operand, Rule, labels_of
from shardwise._tools.dry_run.kernels import aimed_at_meta
from shardwise._utils.trees import leaves, replace_leaves


@dataclasses.dataclass(frozen=True)
class Form:
    """A tensor's metadata."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> Form:
        return Form(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


@dataclasses.dataclass(eq=False)
class Signature:
    """A call with a Form for each tensor. Repeated layers share theirs, so all analysis is cached on it."""

    op: Op
    arguments: tuple[Sequence[Any], dict[str, Any]]
    result: Any
    needs_gradient: tuple[bool, ...]  # of each input
    written: list[int]  # positions among the inputs
    aliases: dict[int, int]  # from an output to the input that it is, for an op in place

    @functools.cached_property
    def inputs(self) -> list[Form]:
        return leaves(Form, self.arguments)

    @functools.cached_property
    def outputs(self) -> list[Form]:
        return leaves(Form, self.result)

    def given(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        found: tuple[Sequence[Any], dict[str, Any]] = replace_leaves(Form, self.arguments, inputs)
        return found

    def consult(self, layouts: Sequence[Layout]) -> tuple[Rule | Lowering | None, list[Operand]]:
        operands = [Operand(layout, form.strides, 0, form.dtype) for layout, form in zip(layouts, self.inputs)]
        try:
            return table.consult(self.op.spelling.key, self.op.func, *self.given(operands)), operands
        except (Decline, Misfit):
            return None, operands

    def run_on_meta(self) -> None:
        args, kwargs = aimed_at_meta(self.op, *self.given([form.on_meta() for form in self.inputs]))
        with torch.no_grad():
            self.op.func(*args, **kwargs)

    @functools.cached_property
    def runs_on_meta(self) -> bool:
        """An op may have no kernel for `meta`, or need values."""
        try:
            self.run_on_meta()
        except Exception:  # nothing of ours runs here, and a user's function may raise anything
            return False
        return True

    @functools.cached_property
    def work(self) -> int:
        """Operations in matrix products. They are counted on `meta`, so that all devices give one figure."""
        if sum(len(form.shape) > 1 for form in self.inputs) < 2:
            return 0
        if not self.runs_on_meta:
            return self._work_by_rule()
        with FlopCounterMode(display=False) as counter:
            self.run_on_meta()
        return counter.get_total_flops() or self._work_by_rule()

    def _work_by_rule(self) -> int:
        """For a product that torch's counter does not know: each result sums over the factors that inputs share."""
        alone = Grid((0,), (1,), ("alone",))
        rule, operands = self.consult([Layout(alone, form.shape) for form in self.inputs])
        if not isinstance(rule, Rule) or not rule.summed:
            return 0
        try:
            sizes, _ = factors_of(rule, operands)
        except Decline:
            return 0
        kept = {label for output in rule.outputs for dim in dims_of(output) for label in labels_of(dim)}
        counts = collections.Counter(label for dims in rule.inputs.values() for dim in dims for label in labels_of(dim))
        shared = [label for label, count in counts.items() if count > 1 and label not in kept]
        return 2 * self.outputs[0].numel * math.prod(sizes[label] for label in shared) if shared else 0


def dims_of(output: Dims | Each) -> Dims:
    return output.dims if isinstance(output, Each) else output


class Node(NamedTuple):
    signature: Signature
    inputs: tuple[int, ...]  # indices of values
    outputs: tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Value:
    form: Form
    needs_gradient: bool = False
    # Made without weights, so every rank has it whole and can take any slice for free.
    is_constant: bool = False
    # The parameters that it is, or is made from alone: a transposed weight, one expert of a stack.
    weights: frozenset[int] = frozenset()
    # For a parameter or buffer: all its names.
    names: tuple[str, ...] = ()
    # Each node that reads or makes it, with its position among that node's inputs and outputs.
    ports: list[tuple[Node, int]] = dataclasses.field(default_factory=list)

    @property
    def is_matrix(self) -> bool:
        """A weight with two dims or more."""
        return bool(self.weights) and len(self.form.shape) > 1


@dataclasses.dataclass
class Graph:
    values: list[Value] = dataclasses.field(default_factory=list)
    nodes: list[Node] = dataclasses.field(default_factory=list)
    parameters: list[int] = dataclasses.field(default_factory=list)
    # What each module that holds parameters returned, call by call, where that was one tensor.
    module_outputs: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    results: list[int] = dataclasses.field(default_factory=list)  # what the pass returned

    def add_value(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def add_node(self, node: Node) -> None:
        self.nodes.append(node)
        for slot, index in enumerate(node.inputs + node.outputs):
            self.values[index].ports.append((node, slot))

    @functools.cached_property
    def uses(self) -> dict[int, list[tuple[Node, int]]]:
        """For each parameter, the nodes at which it meets something other than weights, and its position there."""
        found: dict[int, list[tuple[Node, int]]] = {index: [] for index in self.parameters}
        for node in self.nodes:
            if not all(self.values[index].weights for index in node.outputs):
                for slot, index in enumerate(node.inputs):
                    for parameter in self.values[index].weights:
                        found[parameter].append((node, slot))
        return found
