"""What a loss computes from its batch alone, such as a count of tokens, as a program that runs on other rows too."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._planner import batch as batches
from shardwise._utils.trees import leaves, map_leaves, replace_leaves

PROBE_ROWS = 2  # of the first of two recorded passes; the second has twice as many


class Coupled(Exception):
    """Micro-batches would change the result, or cannot be shown not to. The message says why."""


class Statement(NamedTuple):
    """One call that reads no weights, as the two passes made it."""

    title: str
    func: Callable[..., Any]
    arguments: tuple[Sequence[Any], dict[str, Any]]
    results: list[Tensor]
    written: list[Tensor]
    doubled: Any = None  # the second pass's arguments


class _Slot(NamedTuple):
    position: int


def memory_of(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())


def needed_for(tensors: Iterable[Tensor], statements: Sequence[Statement]) -> list[Statement]:
    """The statements that make these tensors, or write to their memory."""
    wanted, found = set(map(memory_of, tensors)), []
    for statement in reversed(statements):
        if not wanted.isdisjoint(map(memory_of, statement.results + statement.written)):
            found.append(statement)
            wanted.update(map(memory_of, leaves(Tensor, statement.arguments)))
    return found[::-1]


class Program:
    """It keeps no tensor of the recorded passes, other than the constants that the statements read."""

    def __init__(self, inputs: Sequence[Tensor], statements: Sequence[Statement], outputs: Sequence[Tensor]) -> None:
        slots = {id(tensor): _Slot(index) for index, tensor in enumerate(inputs)}

        def slot_of(tensor: Tensor) -> _Slot | Tensor:
            if tensor.untyped_storage().device.type == "meta":
                raise Coupled("the loss needs a count or a condition that cannot be computed from the batch alone")
            return slots.get(id(tensor), tensor)

        self._steps = []
        for statement in statements:
            numbers = list(zip(leaves(int, statement.arguments), leaves(int, statement.doubled), strict=True))
            if any(second not in (first, 2 * first) or (second != first and first % 2) for first, second in numbers):
                raise Coupled(f"{statement.title} depends on the number of rows")
            if leaves(float, statement.arguments) != leaves(float, statement.doubled):
                raise Coupled(f"{statement.title} takes a number that depends on the batch")
            growing = [first != second for first, second in numbers]
            arguments = map_leaves(Tensor, lambda tensor: _Held(slot_of(tensor)), statement.arguments)
            made = [slots.setdefault(id(tensor), _Slot(len(slots))) for tensor in statement.results]
            self._steps.append((statement.func, arguments, growing, made))
        self._outputs = [_Held(slot_of(tensor)) for tensor in outputs]

    def __call__(self, inputs: Sequence[Tensor], rows: int = PROBE_ROWS) -> list[Tensor]:
        values = {_Slot(index): tensor for index, tensor in enumerate(inputs)}
        for func, arguments, growing, made in self._steps:
            numbers = zip(leaves(int, arguments), growing, strict=True)
            sized = replace_leaves(int, arguments, (n * rows // PROBE_ROWS if grows else n for n, grows in numbers))
            args, kwargs = map_leaves(_Held, lambda held: held.value(values), sized)
            values.update(zip(made, leaves(Tensor, func(*args, **kwargs))))
        return [held.value(values) for held in self._outputs]


class _Held:
    """A tensor among a statement's arguments. One from outside the program is copied, as it may be written."""

    def __init__(self, source: _Slot | Tensor) -> None:
        self._source = source

    def value(self, values: Mapping[_Slot, Tensor]) -> Tensor:
        return values[self._source] if isinstance(self._source, _Slot) else self._source.clone()


def count_targets(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """What `cross_entropy` and `nll_loss` divide by."""
    counted = target != ignore_index
    return counted.sum() if weight is None else torch.where(counted, weight[target * counted], 0).sum()


class Branch(NamedTuple):
    """One test of a tensor's truth, inside the model."""

    place: str
    answer: bool
    condition: Program | None  # from a batch to that tensor; None if it does not depend on one


class Weighting(NamedTuple):
    """The loss is a sum over rows, times `rows ** power`, times each factor to its exponent."""

    power: int
    exponents: tuple[int, ...] = ()
    counts: Program | None = None  # from a batch to its counts, which add up over rows
    factors: Program | None = None  # from counts to factors
    branches: tuple[Branch, ...] = ()  # it holds for batches that take these

    def weights(self, microbatches: Sequence[Any]) -> list[float]:
        """Zero for one in which nothing counts, whose own loss is undefined."""
        sizes = list(map(batches.rows_of, microbatches))
        found = [(sum(sizes) / rows) ** self.power for rows in sizes]
        if self.counts is None or self.factors is None:
            return found
        with torch.no_grad():
            copies = (map_leaves(Tensor, Tensor.clone, batches.tensors_of(each)) for each in microbatches)
            counts = [self.counts(tensors, rows) for tensors, rows in zip(copies, sizes, strict=True)]
            counts.append([torch.stack(each).sum() for each in zip(*counts, strict=True)])
            factors = torch.stack([torch.stack([f.double().reshape(()) for f in self.factors(c)]) for c in counts])
            *scales, whole = factors.cpu().pow(torch.tensor(self.exponents, device="cpu")).prod(1).tolist()
        if not (math.isfinite(whole) and whole):
            return [1 / len(sizes)] * len(sizes)  # and the loss is what one device makes of that
        if 0 in scales:
            raise ValueError("a micro-batch's loss is multiplied by a count of zero; use a strategy without them")
        return [weight * whole / scale for weight, scale in zip(found, scales, strict=True)]
