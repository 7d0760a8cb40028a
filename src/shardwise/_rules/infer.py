"""The one engine: from a rule and its operands' layouts to the layouts of inputs, outputs and gradients."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardwise._layout import cut as cuts_
from shardwise._layout.cut import WHOLE, Cut
from shardwise._layout.layout import Layout
from shardwise._reshard.plan import plan_reshard
from shardwise._rules.rule import Decline, Dims, Each, Label, Operand, Rule, Window, labels_of

Assignment = dict[Label, Cut]
_COMPOUND = (tuple, Window)


class Output(NamedTuple):
    """An output's layout, less the sizes of its whole dims, which the kernel's result shows."""

    cuts: tuple[Cut, ...]
    partial: tuple[int, ...]


class Inference(NamedTuple):
    cuts: Assignment  # of the factors that are cut
    sizes: Mapping[Label, int]
    axes: frozenset[int]  # along which the work is divided
    inputs: list[Layout]
    gradients: list[Layout]  # as they come out of the kernel's own backward
    outputs: list[Output]
    carried: tuple[int, ...]  # axes along which the operands' pending sum passes through


def infer(rule: Rule, operands: Sequence[Operand], written: Collection[Operand] = ()) -> Inference:
    """Choose how to cut the rule's factors: as the operands are, or else so that the fewest bytes move.

    Raises Decline if the sizes of the operands do not fit the rule.
    """
    problem = _Problem(rule, operands, written)
    return problem.conclude(problem.choose())


def factors_of(
    rule: Rule, operands: Sequence[Operand], written: Collection[Operand] = ()
) -> tuple[Mapping[Label, int], set[Label]]:
    """The sizes of the rule's factors, and those of them that may be cut."""
    problem = _Problem(rule, operands, written)
    return problem.sizes, problem.free


class _Problem:
    def __init__(self, rule: Rule, operands: Sequence[Operand], written: Collection[Operand]) -> None:
        self.rule, self.operands, self.written = rule, operands, written
        self.grid = operands[0].layout.grid
        self.dims: list[Dims] = [rule.inputs.get(operand, (None,) * operand.ndim) for operand in operands]
        self.outputs: list[Dims] = [dims.dims if isinstance(dims, Each) else dims for dims in rule.outputs]
        self.sizes = _sizes_of_factors(rule)
        self.free = self._free_labels()

    def _free_labels(self) -> set[Label]:
        free = self.sizes.keys() - self.rule.whole
        of_outputs = list(map(_labels, self.outputs))
        for labels in [*map(_labels, self.dims), *of_outputs]:
            if len(set(labels)) < len(labels):
                free -= {label for label in labels if labels.count(label) > 1}
        for labels in of_outputs:
            free &= {*labels, *self.rule.summed}
        for operand in self.written:
            free &= set(_labels(self.rule.inputs.get(operand, ())))
        return free

    def choose(self) -> Assignment:
        offers = self._offers()
        as_they_are = {label: cuts[0] for label, cuts in offers.items()}
        if _axes_are_distinct(as_they_are) and not self._traffic(as_they_are):
            return as_they_are
        self._add_fallback_offers(offers)
        # `min` keeps the first of equals, and earlier operands' offers come first.
        return min(_assignments(list(offers.items()), frozenset()), key=self._price)

    def _offers(self) -> dict[Label, list[Cut]]:
        offers: dict[Label, list[Cut]] = {}
        for operand, dims in zip(self.operands, self.dims, strict=True):
            for dim, cut in zip(dims, operand.layout.cuts, strict=True):
                labels = labels_of(dim) if cut else ()
                for coarser in _coarsenings(cut) if labels else ():
                    parts = cuts_.split(coarser, [self.sizes[label] for label in labels])
                    for label, part in zip(labels, parts or (), strict=False):
                        self._offer(offers, label, part)
        return offers

    def _add_fallback_offers(self, offers: dict[Label, list[Cut]]) -> None:
        axes = sorted({axis for operand in self.operands for axis in operand.layout.cut_axes})
        for label in self.rule.spare:
            for cut in [*offers.get(label, ()), WHOLE]:
                for axis in axes:
                    if axis not in cuts_.axes_of(cut):
                        finer = cuts_.subdivide(cut, self.sizes[label], axis, self.grid.shape[axis])
                        self._offer(offers, label, finer)

    def _offer(self, offers: dict[Label, list[Cut]], label: Label, cut: Cut) -> None:
        if not cut or label not in self.free or cut in offers.get(label, ()):
            return
        if not self.rule.empty_ok and not cuts_.smallest_block(cut):
            return
        windows = [dim for dims in self.outputs for dim in dims if isinstance(dim, Window) and dim.label == label]
        if all(cuts_.window(cut, dim.picked) is not None for dim in windows):
            offers.setdefault(label, []).append(cut)

    def _cuts_of(self, dims: Dims, chosen: Assignment) -> tuple[Cut, ...]:
        if not chosen:
            return (WHOLE,) * len(dims)
        return tuple([self._cut_of(d, chosen) if isinstance(d, _COMPOUND) else chosen.get(d, WHOLE) for d in dims])  # type: ignore[arg-type]

    def _cut_of(self, dim: Window | tuple[Label, ...], chosen: Assignment) -> Cut:
        if isinstance(dim, Window):
            return cuts_.window(chosen.get(dim.label, WHOLE), dim.picked) or WHOLE
        return cuts_.join((self.sizes[label], chosen.get(label, WHOLE)) for label in dim)

    def _layouts(self, chosen: Assignment) -> list[Layout]:
        found = []
        for operand, dims in zip(self.operands, self.dims):
            have, cuts = operand.layout, self._cuts_of(dims, chosen)
            is_same = cuts == have.cuts and not (have.partial or have.idle)
            found.append(have if is_same else Layout(self.grid, have.shape, cuts))
        return found

    def _traffic(self, chosen: Assignment) -> float:
        """Pending sums are not priced: the choice must not depend on whether one was resolved earlier."""
        total = 0.0
        for operand, needed in zip(self.operands, self._layouts(chosen), strict=True):
            have = operand.layout.reduced()
            if have.cuts != needed.cuts:
                cost = plan_reshard(have, needed).cost
                if operand in self.written:
                    cost += plan_reshard(needed, have).cost
                total += cost * operand.dtype.itemsize
        return total

    def _pending_axes(self, dims: Dims, chosen: Assignment) -> list[int]:
        summed = chosen.keys() & self.rule.summed
        lacking = summed and summed - set(_labels(dims))
        return [axis for label in lacking for axis in cuts_.axes_of(chosen.get(label, WHOLE))]

    def _price(self, chosen: Assignment) -> tuple[float, int]:
        total = self._traffic(chosen)
        for dims in self.outputs:
            ways = math.prod(self.grid.shape[axis] for axis in self._pending_axes(dims, chosen))
            if ways > 1:
                labels = _labels(dims)
                axes = [axis for label in labels for axis in cuts_.axes_of(chosen.get(label, WHOLE))]
                block = math.prod(self.sizes.get(label, 1) for label in labels)
                block_bytes = block / math.prod(self.grid.shape[a] for a in axes) * self.operands[0].dtype.itemsize
                total += 2 * block_bytes * (1 - 1 / ways)
        return round(total, 3), -len(_axes(chosen))

    def conclude(self, chosen: Assignment) -> Inference:
        axes = frozenset(_axes(chosen))
        summed = {axis for label in self.rule.summed for axis in cuts_.axes_of(chosen.get(label, WHOLE))}
        inputs, gradients = self._layouts(chosen), []
        carried = self._carried(inputs, axes)
        for index, (operand, layout) in enumerate(zip(self.operands, inputs, strict=True)):
            # Where an operand is replicated and the work is divided, each rank gets a share of its gradient.
            shared = axes - layout.cut_axes
            if operand in self.rule.addends:
                shared -= summed
                inputs[index] = layout.with_partial(summed)
            elif carried and operand in self.rule.linear:
                inputs[index] = layout.with_partial(carried)
            gradients.append(layout.with_partial(shared) if shared else layout)
        outputs = [
            Output(self._cuts_of(dims, chosen), (*self._pending_axes(dims, chosen), *carried)) for dims in self.outputs
        ]
        return Inference(chosen, self.sizes, axes, inputs, gradients, outputs, carried)

    def _carried(self, inputs: list[Layout], axes: frozenset[int]) -> tuple[int, ...]:
        if not self.rule.linear:
            return ()
        pending = {operand.layout.partial if operand.layout.op == "sum" else () for operand in self.rule.linear}
        if len(pending) != 1 or self.written or self.rule.needs_copy or self.rule.reduction != "sum":
            return ()
        (carried,) = pending
        pairs = zip(self.operands, inputs, strict=True)
        stay = all(operand.layout.cuts == needed.cuts for operand, needed in pairs if operand in self.rule.linear)
        return carried if stay and axes.isdisjoint(carried) else ()


def _labels(dims: Dims) -> list[Label]:
    found: list[Label] = []
    for dim in dims:
        if isinstance(dim, _COMPOUND):
            found += labels_of(dim)
        elif dim is not None:
            found.append(dim)
    return found


def _axes(chosen: Assignment) -> list[int]:
    return [axis for cut in chosen.values() for axis in cuts_.axes_of(cut)]


def _axes_are_distinct(chosen: Assignment) -> bool:
    axes = _axes(chosen)
    return len(axes) == len(set(axes))


def _coarsenings(cut: Cut) -> list[Cut]:
    """The cut itself, then what is left of it after gathering along some of its axes."""
    found, axes = [cut], cuts_.axes_of(cut)
    for dropped in reversed(axes) if len(axes) > 1 else ():
        coarser = cuts_.keep_axes(cut, set(axes) - {dropped})
        found += _coarsenings(coarser) if coarser else ()
    return found


def _assignments(offers: list[tuple[Label, list[Cut]]], taken: frozenset[int]) -> Iterator[Assignment]:
    if not offers:
        yield {}
        return
    (label, cuts), rest = offers[0], offers[1:]
    for cut in cuts:
        if taken.isdisjoint(axes := cuts_.axes_of(cut)):
            yield from ({label: cut, **others} for others in _assignments(rest, taken.union(axes)))
    yield from _assignments(rest, taken)


def _sizes_of_factors(rule: Rule) -> dict[Label, int]:
    sizes, products = dict(rule.sizes), []
    for operand, dims in rule.inputs.items():
        if len(dims) != operand.ndim:
            raise Decline
        for dim, size in zip(dims, operand.shape, strict=True):
            if isinstance(dim, tuple):
                products.append((dim, size))
            elif isinstance(dim, (str, int)) and sizes.setdefault(dim, size) != size:
                raise Decline
    for labels, size in sorted(products, key=lambda product: sum(label not in sizes for label in product[0])):
        unknown = [label for label in labels if label not in sizes]
        known = math.prod(sizes[label] for label in labels if label in sizes)
        if len(unknown) == 1 and known and size % known == 0:
            sizes[unknown[0]] = size // known
        elif unknown or known != size:
            raise Decline
    return sizes
