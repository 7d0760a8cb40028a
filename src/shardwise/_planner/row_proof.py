"""Show that a loss is a sum over its batch's rows, and find what scales that sum.

The loss is recorded on `meta` with two rows and with four. What grows between the passes has the rows. Up to the final
sums, each op on it must run with a row on each of four ranks and no communication. After them, the loss may only be
scaled: by constants, by the number of rows, and by counts over the batch.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._layout.layout import Layout
from shardwise._layout.sharding import REPLICATED, even_sharding
from shardwise._planner.counts import (
    PROBE_ROWS,
    Branch,
    Coupled,
    Program,
    Statement,
    Weighting,
    count_targets,
    memory_of,
    needed_for,
)
from shardwise._planner.graph import Form, Node, Signature
from shardwise._planner.outcomes import AXIS, Oracle, largest_share
from shardwise._planner.row_pass import RowPass, is_loss
from shardwise._utils.trees import leaves

_WAYS = 2 * PROBE_ROWS
_RESHAPES = frozenset("view reshape expand broadcast_to unflatten new_zeros new_ones new_full new_empty".split())  # noqa: SIM905
_KEEP_A_SUM = frozenset("to float double clone contiguous squeeze view reshape neg mean sum type_as".split())  # noqa: SIM905
_CLASS_LOSSES = ("cross_entropy", "nll_loss")


@dataclasses.dataclass(frozen=True)
class _Sum:
    """A sum over rows, with all that has scaled it."""

    growth: float = 1.0  # of its constant factor, when the rows double
    factors: tuple[tuple[int, int], ...] = ()  # each count's place among the proof's, and its exponent
    has_offset: bool = False  # a term without rows, such as a penalty on the weights, was added


class RowProof:
    def __init__(self, first: RowPass, second: RowPass) -> None:
        self.first, self.second, self.oracle = first, second, Oracle(_WAYS)
        steps = [
            [node.signature.op.func for node in each.graph.nodes]
            + [(s.func, len(s.results), len(leaves(int, s.arguments))) for s in each.statements]
            for each in (first, second)
        ]
        if steps[0] != steps[1] or len(first.graph.values) != len(second.graph.values):
            raise Coupled("which ops run depends on the batch's rows")
        self.layouts: dict[int, Layout] = {}
        self.sums: dict[int, _Sum] = {}
        self.statements: list[Statement] = []
        self.roots: list[Statement] = []  # they reduce rows of the batch to a count
        self.factors: list[Tensor] = []
        self._with_rows = {memory_of(a) for a, b in zip(first.inputs, second.inputs) if a.shape != b.shape}
        self._pooled: dict[int, str] = {}  # what depends on all rows at once, and the op that made it so
        self._checked: dict[tuple[Signature, tuple[Layout, ...]], Sequence[Layout] | None] = {}
        for statement, other in zip(first.statements, second.statements, strict=True):
            self._follow_statement(statement._replace(doubled=other.arguments), other)

    def _follow_statement(self, statement: Statement, other: Statement) -> None:
        self.statements.append(statement)
        read = set(map(memory_of, leaves(Tensor, statement.arguments)))
        cause = next((self._pooled[each] for each in read & self._pooled.keys()), None)
        for made, doubled in zip(statement.results + statement.written, other.results + other.written, strict=True):
            if not read.isdisjoint(self._with_rows):
                if made.shape != doubled.shape:
                    self._with_rows.add(memory_of(made))
                elif memory_of(made) not in read or not statement.written:
                    self._pooled[memory_of(made)] = statement.title
                    self.roots.append(statement)
            if cause:
                self._pooled[memory_of(made)] = cause

    def branches(self) -> tuple[Branch, ...]:
        def condition(tensor: Tensor | None, count: int) -> Program | None:
            if tensor is None:
                return None
            return Program(self.first.inputs, needed_for([tensor], self.statements[:count]), [tensor])

        return tuple(Branch(t.place, t.answer, condition(t.tensor, t.statements)) for t in self.first.tests)

    def check_size(self, third: RowPass) -> None:
        """Python may branch on the number of rows, so a pass with the real number must do what the two foretell."""
        first, second, rows = self.first, self.second, third.rows
        refusal = Coupled(f"the model or the loss does something else with {rows} rows than with {PROBE_ROWS}")
        ops = [[node.signature.op.func for node in each.graph.nodes] for each in (first, third)]
        if ops[0] != ops[1] or first.constants.keys() != third.constants.keys():
            raise refusal
        for nodes in zip(first.graph.nodes, second.graph.nodes, third.graph.nodes, strict=True):
            numbers = [leaves(int | float, node.signature.arguments) for node in nodes]  # type: ignore[arg-type]
            is_foretold = len(numbers[0]) == len(numbers[2]) and all(_follow(rows, *each) for each in zip(*numbers))
            if not is_foretold and nodes[0].signature.op.title not in _RESHAPES:
                raise refusal
        for index, tensor in first.constants.items():
            if memory_of(tensor) not in self._pooled and not _end_alike(tensor, third.constants[index]):
                raise refusal

    def weighting(self) -> Weighting:
        for node, other in zip(self.first.graph.nodes, self.second.graph.nodes, strict=True):
            if not self.sums.keys().isdisjoint(node.inputs):
                self.sums.update(dict.fromkeys(node.outputs, self._scaled(node, other)))
            else:
                self._follow_rows(node, other)
        results = self.first.graph.results
        total = self.sums.get(results[0]) if len(results) == 1 else None
        if total is None:
            raise Coupled("the loss is not a sum or a mean over the batch's rows")
        power = math.log2(total.growth) if 0 < total.growth < math.inf else math.nan
        if not abs(power - round(power, 0)) < 1e-6:
            raise Coupled("the loss is not one sum over the rows, times a constant, the number of rows or a count")
        tensors = [self.factors[place] for place, _ in total.factors]
        exponents = tuple(exponent for _, exponent in total.factors)
        roots = [root for root in needed_for(tensors, self.statements) if any(root is each for each in self.roots)]
        counts = [root.results[0] for root in roots]
        # The weights of a plain mean sum to one, so a term without rows counts once.
        is_mean = (power, exponents) in ((-1, ()), (0, (-1,))) and list(map(id, counts)) == list(map(id, tensors))
        if total.has_offset and not is_mean:
            raise Coupled("the loss adds a term without rows to a sum over them")
        if not tensors:
            return Weighting(round(power))
        for root in roots:
            if root.title not in ("sum", "count_nonzero") or root.results[0].numel() != 1:
                raise Coupled(f"the loss is scaled by a {root.title} over the batch, which does not add up over rows")
        before = needed_for(counts, self.statements)
        before = before[: max(place for place, each in enumerate(before) if any(each is root for root in roots)) + 1]
        after = [each for each in needed_for(tensors, self.statements) if not any(each is done for done in before)]
        for root in roots:
            if any(memory_of(tensor) in self._pooled for tensor in leaves(Tensor, root.arguments)):
                raise Coupled(f"the loss is scaled by a {root.title} of values that depend on several rows")
        if any(leaves(int, each.arguments) != leaves(int, each.doubled) for each in after):
            raise Coupled("the loss is scaled by a count that is mixed with the number of rows")
        programs = Program(self.first.inputs, before, counts), Program(counts, after, tensors)
        return Weighting(round(power), exponents, *programs)

    def _follow_rows(self, node: Node, other: Node) -> None:
        signature, title = other.signature, node.signature.op.title
        layouts = tuple(self._layout(index, title) for index in node.inputs)
        numbers = [leaves(int | float, each.signature.arguments) for each in (node, other)]  # type: ignore[arg-type]
        if title not in _RESHAPES and (numbers[0] != numbers[1] or any(map(math.isnan, numbers[0]))):
            raise Coupled(f"{title} takes a number that depends on the batch")
        if all(layout.is_replicated for layout in layouts) and node.signature.outputs == signature.outputs:
            return
        if len(node.outputs) == 1 and signature.outputs[0].numel == 1:
            self.sums[node.outputs[0]] = self._summed(node, layouts)
            return
        if (signature, layouts) not in self._checked:
            self._checked[signature, layouts] = self.oracle.without_moves(signature, layouts)
        outputs = self._checked[signature, layouts]
        if outputs is None:
            raise Coupled(f"{title} mixes the batch's rows")
        for index, layout in zip(node.outputs, outputs, strict=True):
            forms = [each.graph.values[index].form for each in (self.first, self.second)]
            share = largest_share(layout.shardings)
            if layout.is_replicated and forms[0].shape != forms[1].shape and title.startswith(("expand", "new_")):
                layout, share = self._by_shapes(forms[0], forms[1], title), 1 / _WAYS
            if forms[0].numel and (layout.partial or share != 1 / _WAYS or forms[1].numel != 2 * forms[0].numel):
                raise Coupled(f"{title} mixes the batch's rows")
            self.layouts[index] = layout

    def _layout(self, index: int, title: str) -> Layout:
        forms = [each.graph.values[index].form for each in (self.first, self.second)]
        if index not in self.first.constants:
            return self.layouts.get(index) or self.oracle.whole(forms[1])
        tensor, doubled = self.first.constants[index], self.second.constants[index]
        if cause := self._pooled.get(memory_of(tensor)):
            raise Coupled(f"{title} reads the result of a {cause} over the batch")
        layout = self._by_shapes(forms[0], forms[1], title)
        if not _end_alike(tensor, doubled):
            raise Coupled(f"{title} reads values that depend on a row's neighbours or its place in the batch")
        return layout

    def _by_shapes(self, form: Form, doubled: Form, title: str) -> Layout:
        if form.shape == doubled.shape:
            return self.oracle.whole(doubled)
        if len(form.shape) != len(doubled.shape) or doubled.numel != 2 * form.numel:
            raise Coupled(f"{title} reads a tensor that does not grow in step with the batch")
        sizes, grid = zip(form.shape, doubled.shape, strict=True), self.oracle.grid
        shardings = [REPLICATED if size == now else even_sharding(now, [AXIS], grid.shape) for size, now in sizes]
        return Layout(grid, doubled.shape, shardings)

    def _summed(self, node: Node, layouts: Sequence[Layout]) -> _Sum:
        op = node.signature.op
        if op.title in ("sum", "mean"):
            return _Sum(0.5 if op.title == "mean" else 1.0)
        dims = {(len(each.shape), bool(each.shardings[0])) for each in layouts if not each.is_replicated}
        is_aligned = all(is_first for _, is_first in dims) and (len(dims) == 1 or op.title in _CLASS_LOSSES)
        if not (is_loss(op) and is_aligned):
            raise Coupled(f"{op.title} reduces the batch's rows, and not by a sum or a mean")
        args, kwargs = node.signature.given([self.first.constants.get(index, ...) for index in node.inputs])
        bound = inspect.signature(op.func).bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        if given.get("size_average") is not None or given.get("reduce") is not None:
            raise Coupled(f"{op.title} is called with size_average or reduce; use reduction")
        if given["reduction"] == "sum":
            return _Sum()
        is_by_class = op.title in _CLASS_LOSSES and not node.signature.inputs[1].dtype.is_floating_point
        if not is_by_class and (given.get("weight") is None or "cross_entropy" in op.title):
            return _Sum(0.5)
        if not is_by_class or given["target"] is ... or given["weight"] is ...:
            raise Coupled(f"{op.title} divides by a total that depends on the weights")
        arguments: Any = (given["target"], given["weight"], given["ignore_index"]), {}
        self.roots.append(Statement("sum", count_targets, arguments, [torch.zeros(())], [], arguments))
        self.statements.append(self.roots[-1])
        return _Sum(factors=(self._factor(self.roots[-1].results[0], -1),))

    def _factor(self, tensor: Tensor, exponent: int) -> tuple[int, int]:
        if not any(tensor is known for known in self.factors):
            self.factors.append(tensor)
        return next(place for place, known in enumerate(self.factors) if known is tensor), exponent

    def _scaled(self, node: Node, other: Node) -> _Sum:
        """What an op makes of a sum over rows."""
        title = node.signature.op.title.strip("_")
        title = {"imul": "mul", "rmul": "mul", "iadd": "add", "radd": "add", "isub": "sub"}.get(title, title)
        title = "div" if title in ("truediv", "itruediv", "true_divide", "divide") else title
        (args, kwargs), doubled = node.signature.given(list(map(_Index, node.inputs))), other.signature.arguments[0]
        sums = [self.sums[index] for index in node.inputs if index in self.sums]
        total, has_rows = sums[0], any(index in self.layouts for index in node.inputs)
        refusal = Coupled(f"{title} is applied to a sum over the batch's rows, which it does not scale or add")
        if has_rows or any(form.numel != 1 for form in node.signature.outputs):
            raise refusal
        if title in _KEEP_A_SUM and node.inputs[0] in self.sums:
            return total
        if title not in ("add", "sub", "rsub", "mul", "div") or kwargs or len(args) != 2:
            return _Sum(math.nan)  # it may serve a log, but not the loss
        if len(sums) == 2:
            is_alike = (total.growth, total.factors) == (sums[1].growth, sums[1].factors)
            offset = total.has_offset or sums[1].has_offset
            is_sum = is_alike and title not in ("mul", "div")
            return dataclasses.replace(total, has_offset=offset) if is_sum else _Sum(math.nan)
        place = 1 if isinstance(args[0], _Index) and args[0].index in self.sums else 0
        operand, second, exponent = args[place], doubled[place], -1 if title == "div" else 1
        if isinstance(operand, _Index) and operand.index in self.first.constants:
            index = operand.index
            operand, second = self.first.constants[index], self.second.constants[index]
            if memory_of(operand) in self._pooled:
                is_factor = (title == "mul" or (title == "div" and place)) and not total.has_offset
                factors = (*total.factors, self._factor(operand, exponent))
                return dataclasses.replace(total, factors=factors) if is_factor else _Sum(math.nan)
            is_known = operand.untyped_storage().device.type != "meta"
            operand, second = (operand.item(), second.item()) if is_known else (1.0, 1.0)
        elif isinstance(operand, _Index):
            operand = second = 1.0  # made of weights alone
        if title not in ("mul", "div"):
            has_offset = total.has_offset or operand != 0
            return dataclasses.replace(total, has_offset=has_offset) if operand == second else _Sum(math.nan)
        growth = 1.0 if operand == second else (second / operand) ** exponent if operand and second else math.nan
        if (title == "div" and not place) or (total.has_offset and growth != 1):
            growth = math.nan
        return dataclasses.replace(total, growth=total.growth * growth)


@dataclasses.dataclass
class _Index:
    index: int


def _end_alike(first: Tensor, second: Tensor) -> bool:
    """Every pass ends with the same rows."""
    if first.ndim != second.ndim:
        return False
    if any(each.untyped_storage().device.type == "meta" for each in (first, second)):
        return True
    ends = tuple(slice(-min(sizes), None) for sizes in zip(first.shape, second.shape, strict=True))
    return torch.allclose(first[ends], second[ends], equal_nan=True)


def _follow(rows: int, first: float, second: float, third: float) -> bool:
    """Whether a number stays as it is, or goes with a power of the rows."""
    if first == second or not first or second / first <= 0:
        return first == second == third
    return math.isclose(third, first * (rows / PROBE_ROWS) ** math.log2(second / first))
