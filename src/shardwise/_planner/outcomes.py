"""What one recorded call would do with given layouts. Rules are asked; lowerings and handlers are run on `meta`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardwise._comm import observer, world
from shardwise._dispatch.dispatch import dispatch
from shardwise._dispatch.results import terms_of
from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._layout.sharding import Sharding
from shardwise._layout.strides import dense_strides, order_of
from shardwise._ops.rng import random_mode
from shardwise._planner.graph import Form, Signature
from shardwise._reshard.plan import plan_reshard
from shardwise._reshard.run import my_coordinate
from shardwise._rules.infer import infer
from shardwise._rules.rule import Decline, Lowering, Operand, Rule
from shardwise._tensor.dist_tensor import DistTensor, local_of, wrap
from shardwise._tensor.links import PartialLink
from shardwise._tensor.spec import Spec
from shardwise._tools.dry_run.kernels import NoValues, aimed_at_meta
from shardwise._utils.trees import leaves, map_leaves

_T = TypeVar("_T")
AXIS = 0  # of the imagined grid: the one that shards


class Transfer(NamedTuple):
    """One collective, with the bytes that a rank receives in it."""

    kind: str
    nbytes: float


class Outcome(NamedTuple):
    needed: Sequence[Layout]  # by the kernel, for each input
    arriving: Sequence[Layout]  # each input's gradient, as the kernel gives it
    outputs: Sequence[Layout]
    share: float = 1.0  # of the op's work, on the busiest rank
    inner: Sequence[Transfer] = ()  # made inside the op, forward and backward
    shares_reshards: bool = False  # with other uses of the same tensor
    is_view: bool = False


def largest_share(shardings: Sequence[Sharding]) -> float:
    return math.prod(max(factor.lengths()) / factor.size for sharding in shardings for factor in sharding)


def transfers(source: Layout, target: Layout, dtype: torch.dtype) -> list[Transfer]:
    return [Transfer(step.kind, step.cost * dtype.itemsize) for step in plan_reshard(source, target).steps if step.cost]


class Oracle:
    """Answers for a mesh dim of `ways` ranks, which need not exist. It never communicates."""

    def __init__(self, ways: int) -> None:
        self.ways = ways
        # A second dim takes in the whole job, as an op on a smaller mesh would write to the ranks outside it.
        others = -(-world.world_size() // ways)
        self.grid = Grid(range(ways * others), (ways, others), ("cut", "others"))
        self._known: dict[tuple[Signature, tuple[Layout, ...]], Outcome] = {}

    def whole(self, form: Form) -> Layout:
        return Layout(self.grid, form.shape)

    def outcome(self, signature: Signature, layouts: tuple[Layout, ...]) -> Outcome:
        found = self._known.get((signature, layouts))
        if found is None:
            found = self._known[signature, layouts] = self._work_out(signature, layouts)
        return found

    def without_moves(self, signature: Signature, layouts: Sequence[Layout]) -> Sequence[Layout] | None:
        """The layouts of the outputs, if the forward pass of a call runs on these with no communication."""
        outcome = self._try_out(dataclasses.replace(signature, needs_gradient=(False,) * len(layouts)), layouts)
        return None if outcome is None or outcome.inner else outcome.outputs

    def _work_out(self, signature: Signature, layouts: tuple[Layout, ...]) -> Outcome:
        found, operands = signature.consult(layouts)
        op = signature.op
        outcome = None
        if op.handler is not None or isinstance(found, Lowering) or (found is None and op.can_open):
            outcome = self._try_out(signature, layouts)
        if outcome is None and isinstance(found, Rule):
            outcome = self._by_rule(signature, found, operands)
        if outcome is None:
            wholes = [layout.replicated() for layout in layouts]
            outcome = Outcome(wholes, wholes, list(map(self.whole, signature.outputs)))
        # A tensor that is written keeps its layout, so what was gathered or sharded for the op goes back.
        outputs, inner = list(outcome.outputs), list(outcome.inner)
        for output, position in signature.aliases.items():
            outputs[output] = layouts[position].reduced()
            inner += transfers(outcome.needed[position], outputs[output], signature.inputs[position].dtype)
        return outcome._replace(outputs=outputs, inner=inner)

    def _by_rule(self, signature: Signature, rule: Rule, operands: list[Operand]) -> Outcome | None:
        try:
            inference = infer(rule, operands, [operands[position] for position in signature.written])
            results = [inference.outputs[term] for term in terms(signature, rule)]
        except Decline:
            return None
        needed = [
            layout.reduced() if operand in rule.addends else layout
            for operand, layout in zip(operands, inference.inputs, strict=True)
        ]
        outputs, inner = [], []
        for form, (shardings, partial) in zip(signature.outputs, results, strict=True):
            if len(shardings) != len(form.shape):
                return None
            layout = Layout(self.grid, form.shape, shardings, partial, rule.reduction)
            if not form.shape or rule.reduction != "sum":
                inner += transfers(layout, layout.reduced(), form.dtype)
                layout = layout.reduced()
            outputs.append(layout)
        share = largest_share(list(inference.shardings.values()))
        return Outcome(needed, inference.gradients, outputs, share, inner, not rule.is_view, rule.is_view)

    def _try_out(self, signature: Signature, layouts: Sequence[Layout]) -> Outcome | None:
        inputs = list(map(self._stand_in, signature.inputs, layouts, signature.needs_gradient))
        try:
            # Exact draws of some fused kernels need full tensors. That is the mode's price, not the plan's.
            with _Trial(self.ways) as trial, random_mode("fast"), torch.inference_mode(False), torch.enable_grad():
                args, kwargs = signature.given(inputs)
                result = dispatch(signature.op.func, *aimed_at_meta(signature.op, args, kwargs))
                made = leaves(Tensor, result) or [inputs[position] for position in signature.written]
                outputs = [t._spec.layout if isinstance(t, DistTensor) else Layout(self.grid, t.shape) for t in made]
                shards = [shard for shard in map(local_of, made) if shard.requires_grad]
                torch.autograd.backward(shards, list(map(torch.empty_like, shards)))
        except Decline:  # it reached the fallback
            return None
        except Exception as error:
            if _needs_values(error) or not signature.runs_on_meta:
                return None
            error.add_note(f"It came from planning {signature.op.title} for the layouts {list(layouts)}.")
            raise
        if any(layout.partial for layout in layouts) and trial.transfers:
            # The caller resolves partial sums, as it knows which other tensors share them.
            return self._try_out(signature, [layout.reduced() for layout in layouts])
        if [layout.shape for layout in outputs] != [form.shape for form in signature.outputs]:
            return None
        is_summed = any(layout.partial for layout in outputs) or is_only_reduced(trial.transfers)
        share = min(largest_share(layout.shardings) for layout in [*outputs, *(layouts if is_summed else ())])
        return Outcome(layouts, [layout.reduced() for layout in layouts], outputs, share, trial.transfers)

    def _stand_in(self, form: Form, layout: Layout, needs_gradient: bool) -> Tensor:
        if not form.shape and not form.dtype.is_floating_point:
            return torch.zeros((), dtype=form.dtype, device="cpu")  # it may be read as a number
        shape, order = layout.local_shape(my_coordinate(self.grid)), order_of(form.shape, form.strides)
        with torch.inference_mode(False), torch.enable_grad():
            leaf = Form(shape, dense_strides(shape, order), form.dtype).on_meta()
            # Not a leaf, so that it can be written.
            shard = leaf.requires_grad_(needs_gradient).clone()
        return wrap(
            shard, Spec.dense(layout, form.dtype, order), PartialLink(shard, layout) if layout.partial else None
        )


def _needs_values(error: Exception) -> bool:
    """torch has no class of its own for reading a tensor on `meta`."""
    return isinstance(error, NotImplementedError | NoValues) or "cannot be called on meta tensors" in str(error)


def is_only_reduced(found: Sequence[Transfer]) -> bool:
    return all(transfer.kind == "all_reduce" for transfer in found)


def terms(signature: Signature, rule: Rule) -> list[int]:
    """For each output, the index of the rule's output that describes it."""
    return terms_of(signature.op, rule, map_leaves(Form, Form.on_meta, signature.result))


class _Trial(observer.Observer):
    """Counts collectives in place of running them, out of sight of other observers."""

    def __init__(self, ways: int) -> None:
        self.others = 1 - 1 / ways
        self.transfers: list[Transfer] = []

    def collective(self, event: observer.Collective, run: Callable[[], _T]) -> Any:
        kind = "all_gather" if event.kind == "broadcast" else event.kind
        self.transfers.append(Transfer(kind, event.nbytes * self.others * (2 if kind == "all_reduce" else 1)))

    def gather(self, event: observer.Gather) -> None:
        if event.is_fallback:
            raise Decline

    def __enter__(self) -> _Trial:
        self._hidden, observer.active[:] = observer.active[:], [self]
        return self

    def __exit__(self, *exception: object) -> None:
        observer.active[:] = self._hidden
