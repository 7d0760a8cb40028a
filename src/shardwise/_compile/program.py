"""One rank's compiled program for a segment of the graph, with inputs in given layouts."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from shardwise import _internals
from shardwise._autograd import buckets
from shardwise._comm import lineage
from shardwise._comm.lineage import Lineage
from shardwise._compile import casts, nodes, overlap, survey
from shardwise._compile.session import Session, tracing_session
from shardwise._compile.survey import Cut, Findings
from shardwise._dispatch import reshard_cache
from shardwise._layout.strides import Order
from shardwise._reshard.batched import summation
from shardwise._tensor import memory, provenance, tracing
from shardwise._tensor.dist_tensor import DistTensor, local_of, wrap
from shardwise._tensor.links import count_write, ensure_reduced
from shardwise._tensor.reshard import Reshard
from shardwise._tensor.spec import Spec
from shardwise._utils.trees import leaves, map_leaves

Backend = Callable[[GraphModule, list[Tensor]], Callable[..., Any]]


class _Made(NamedTuple):
    """A tensor that the compiled code returns."""

    position: int
    spec: Spec | None
    base: int | None  # the input that it is a view of


class _Given(NamedTuple):
    """An input that the segment returns as it is."""

    position: int


class _Slot:
    """Marks the place of a tensor among the results."""

    def __init__(self, index: int) -> None:
        self.index = index


def build(
    body: Sequence[Node], inputs: dict[Node, Any], outputs: Sequence[Node], backend: Backend, size: int, is_part: bool
) -> Any:
    """A Program, or the Cut that has to be made first. `size` is that of the whole graph's gradients."""
    from torch._functorch import config
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with tracing_session() as session:
        with torch._subclasses.FakeTensorMode():
            found = survey.Survey(session, inputs, size).run(body, outputs, is_part)
        if isinstance(found, Cut):
            return found
        program = Program(body, inputs, outputs, found)
        fake_mode = torch._subclasses.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        operands = program.operands_in_order(list(inputs.values()))
        are_gathered = [isinstance(getattr(operand, "_link", None), tracing.GatheredLink) for operand in operands]
        with fake_mode:
            examples = [survey.stand_in(local_of(operand)) for operand in operands]
        users_pass: Callable[[GraphModule, Any], GraphModule] | None = config.joint_custom_pass

        def joint_pass(module: GraphModule, arguments: Any) -> GraphModule:
            module = module if users_pass is None else users_pass(module, arguments)
            casts.recompute_casts(module, are_gathered)
            overlap.overlap_backward(module)
            return module

        try:
            # Replaying a returned view would also replay the `detach` inside a reshard, and lose the gradient.
            with (
                torch._guards.tracing(torch._guards.TracingContext(fake_mode)),
                config.patch(view_replay_for_aliased_outputs=False, joint_custom_pass=joint_pass),
            ):
                program.compile(backend, examples, found.made)
        except Exception:
            if session.refusal is None:
                raise
            return Cut(program.node_of(session.refused_node), f"{session.refusal} in backward")
        return program


class Program:
    def __init__(self, body: Sequence[Node], inputs: dict[Node, Any], outputs: Sequence[Node], found: Findings) -> None:
        self.body, self.names, self.outputs = body, list(inputs), outputs
        self.written, self.lifts = found.written, found.lifts
        values = list(inputs.values())
        tensors = [position for position, value in enumerate(values) if isinstance(value, Tensor)]
        self.tensors = tensors
        self.operands = [at for at in found.shared if at not in found.written or type(values[at]) is DistTensor]
        changed = [index for index, at in enumerate(self.operands) if at in found.written]
        self.traits = provenance.Traits(
            "a compiled function", found.mark, draws=True, written=lambda args, _: [args[index] for index in changed]
        )
        self.linked = [position for position in tensors if getattr(values[position], "_link", None) is not None]
        links = {at: values[at]._link for at in self.linked if at in found.only_lifted}
        gathered = {at: type(link) for at, link in links.items() if isinstance(link, tracing.GatheredLink)}
        self.gathered = next(iter(gathered.values()), None)
        self.updated = [position for position in self.linked if position not in gathered]
        self.weights = self._own_weights(values)
        self.direct = [position for position in tensors if position not in found.only_lifted]
        self.specs = {at: value._spec.reduced for at, value in enumerate(values) if type(value) is DistTensor}
        self.constants = {node: value for node, value in inputs.items() if not isinstance(value, Tensor)}
        self.recipes: list[_Made | _Given] = []
        self.results: Any = None
        self.is_flat = False  # each result is a tensor of its own
        self.sequence_numbers: list[int] = []
        self.compiled: Callable[..., Any]

    # ---- compile time

    def _own_weights(self, values: Sequence[Any]) -> dict[int, tuple[int, Order]]:
        """The lifts whose gradients share their nodes on the way to a bucket, each with its input and its order.

        A weight with uses elsewhere would then travel twice. So those of other segments are left out, and embeddings.
        """
        found, inside = {}, set(self.body)
        for index, ((at, _), reshard) in enumerate(self.lifts.items()):
            value, users = values[at], self.names[at].users
            shard, is_weight = local_of(value), bool(isinstance(value, torch.nn.Parameter))
            if not (is_weight and shard.is_leaf and at not in self.linked):
                continue
            if any(user not in inside or "embedding" in getattr(user.target, "__name__", "") for user in users):
                continue
            if type(value) is not DistTensor and not shard.is_contiguous():
                continue
            order = value._spec.order if type(value) is DistTensor else tuple(range(shard.ndim))
            is_summed = reshard.backward.communicates and summation(reshard.arriving, reshard.source.reduced(), order)
            if is_summed and not reshard.zeros_for_none:
                found[index] = at, order
        return found if len({values[at].device for at, _ in found.values()}) == 1 else {}

    def operands_in_order(self, values: Sequence[Any]) -> list[Tensor]:
        """The tensor behind each argument of the compiled code."""
        return [values[position] for position in (*self.direct, *(at for at, _ in self.lifts))]

    def compile(self, backend: Backend, examples: list[Tensor], count: int) -> None:
        def rank_program(*shards: Tensor) -> Any:
            return self._trace(shards)

        graph = torch.fx.Graph()
        arguments = tuple(graph.placeholder(f"shard_{index}") for index in range(len(examples)))
        for argument, example in zip(arguments, examples, strict=True):
            argument.meta["example_value"] = example
        call = graph.call_function(rank_program, arguments)
        graph.output(tuple(graph.call_function(operator.getitem, (call, index)) for index in range(count)))
        self.compiled = backend(GraphModule(torch.nn.Module(), graph), examples)

    def _trace(self, shards: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The backend calls it as it traces. Dispatch runs as ever, and what it does to the shards is the program."""
        session = tracing.current
        if not isinstance(session, Session) or not all(type(shard) is FunctionalTensor for shard in shards):
            raise tracing.Untraceable("the backend does not trace with AOTAutograd")
        lifted = dict(zip(self.lifts, shards[len(self.direct) :], strict=True))
        own = {at: shard for (at, _), shard in lifted.items()} | dict(zip(self.direct, shards))
        owners = {id(shard): position for position, shard in own.items()}
        given = {at: wrap(shard, self.specs[at]) if at in self.specs else shard for at, shard in own.items()}

        def lift(shard: Tensor, reshard: Reshard) -> Tensor | None:
            return lifted.get((owners.get(id(shard), -1), reshard.arriving))

        session.lift, self.sequence_numbers = lift, []
        values = self.constants | {self.names[position]: value for position, value in given.items()}
        for node in self.body:
            self.sequence_numbers.append(torch.autograd._get_sequence_nr())
            values[node] = nodes.run_node(node, values)
        if (mode := get_proxy_mode()) is not None:
            self.traits.draws = any(map(nodes.may_draw, mode.tracer.graph.nodes))
        return self._describe([values[node] for node in self.outputs], given)

    def _describe(self, results: list[Any], given: dict[int, Tensor]) -> tuple[Tensor, ...]:
        positions = {id(value): position for position, value in given.items()}
        slots: dict[int, _Slot] = {}
        made: list[Tensor] = []
        self.recipes = []
        for tensor in {id(tensor): tensor for tensor in leaves(Tensor, results)}.values():
            slots[id(tensor)] = _Slot(len(slots))
            if id(tensor) in positions:
                self.recipes.append(_Given(positions[id(tensor)]))
                continue
            spec = ensure_reduced(tensor)._spec if type(tensor) is DistTensor else None
            shard = local_of(tensor)
            base = next((at for at in self.linked if _internals.same_storage(local_of(given[at]), shard)), None)
            self.recipes.append(_Made(len(made), spec, base))
            made.append(shard)
        self.results = map_leaves(Tensor, lambda tensor: slots[id(tensor)], results)
        self.is_flat = len(results) == len(slots) and all(isinstance(result, Tensor) for result in results)
        return tuple(made)

    def node_of(self, sequence_number: int | None) -> int:
        """The index of the node that made this node of autograd's."""
        return max(0, bisect.bisect_right(self.sequence_numbers, sequence_number or 0) - 1)

    # ---- run time

    def is_traced(self) -> bool:
        return self.results is not None

    def can_take(self, values: Sequence[Any]) -> bool:
        """It was compiled for inputs that do not see each other's writes."""
        if not self.written:
            return True
        homes = {position: memory.home_of(values[position]).untyped_storage()._cdata for position in self.tensors}
        written = {homes.pop(position) for position in self.written}
        return len(written) == len(self.written) and written.isdisjoint(homes.values())

    def __call__(self, values: Sequence[Any]) -> Sequence[Any]:
        """To the checks between ranks it is one op."""
        is_outermost = provenance.is_outermost()
        tensors: list[Any] = []
        own = provenance.follow(self.traits, self._run, [values[at] for at in self.operands], None, values, tensors)
        for index, recipe in enumerate(self.recipes if is_outermost else ()):
            if isinstance(recipe, _Made) and recipe.spec is not None:
                tensors[index]._lineage = Lineage(hash((own.digest, index)), own.trail, recipe.spec.layout.grid)
        if self.is_flat:
            return tensors
        results: Sequence[Any] = map_leaves(_Slot, lambda slot: tensors[slot.index], self.results)
        return results

    def _run(self, values: Sequence[Any], tensors: list[Any]) -> Lineage | None:
        """Appends the results to `tensors`."""
        for position in self.updated:
            ensure_reduced(values[position])
        shards = [value._local if type(value) is DistTensor else value for value in values]
        arguments = [shards[position] for position in self.direct]
        lifts = [(values[position], reshard) for (position, _), reshard in self.lifts.items()]
        together = {} if self.gathered is None else self.gathered.lift_together(lifts)
        if self.weights and all([isinstance(lifts[index][0], torch.nn.Parameter) for index in self.weights]):  # noqa: C419
            uses = [(shards[at], shards[at], lifts[index][1], order) for index, (at, order) in self.weights.items()]
            together.update(zip(self.weights, buckets.used(uses, is_parameter=True)))
        for index, (value, reshard) in enumerate(lifts):
            lifted = together.get(index)
            if lifted is None:
                if type(value) is DistTensor and value._link is not None:
                    ensure_reduced(value)
                lifted = reshard_cache.resharded(value, value._local if type(value) is DistTensor else value, reshard)
            arguments.append(lifted)
        made = self.compiled(*arguments)
        for position in self.written:
            count_write(shards[position])
        for recipe in self.recipes:
            if isinstance(recipe, _Given):
                tensors.append(values[recipe.position])
            else:
                link = None if recipe.base is None else values[recipe.base]._link
                tensors.append(
                    made[recipe.position] if recipe.spec is None else wrap(made[recipe.position], recipe.spec, link)
                )
        return lineage.running.lineage
