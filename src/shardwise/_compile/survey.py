"""A first run of a segment on stand-ins, which finds how much of it can be compiled, and what that part needs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx import Node

from shardwise import _internals
from shardwise._autograd import buckets
from shardwise._comm import collectives
from shardwise._compile import nodes
from shardwise._compile.fingerprint import Fingerprint
from shardwise._compile.session import Session
from shardwise._tensor import sub_mesh
from shardwise._tensor.dist_tensor import DistTensor, local_of, wrap
from shardwise._tensor.links import ensure_reduced
from shardwise._tensor.reshard import Reshard
from shardwise._utils.trees import leaves

# Gradients reach their buckets only when a program's backward has ended, so a large one is compiled in parts.
_MOST_PARTS = 8


class Cut(NamedTuple):
    """The segment must end before this node. If there is a reason, the node itself runs eagerly."""

    position: int
    reason: str | None
    takes_the_rest: bool = False  # so do all later nodes


@dataclasses.dataclass
class Findings:
    """Inputs are named by their position."""

    lifts: dict[tuple[int, Any], Reshard]  # by the input, and the layout in which its gradient arrives
    written: list[int]
    only_lifted: set[int]  # no gradient reaches these but through their lifts
    mark: int = 0
    shared: Sequence[int] = ()  # the tensors that all ranks must have in common
    made: int = 0  # how many new tensors it returns


def stand_in(shard: Tensor) -> Tensor:
    """Under a fake mode: a tensor that autograd and the compiler cannot tell from `shard`."""
    fake = torch.empty_strided(shard.shape, shard.stride(), dtype=shard.dtype, device=shard.device)
    fake.requires_grad_(shard.requires_grad)
    return fake if shard.is_leaf else _internals.with_history(fake)


def _is_routed(value: Any) -> bool:
    return any(tensor._link is not None and tensor._link.planner is not None for tensor in leaves(DistTensor, value))


def _why_not(value: Any) -> str | None:
    if not isinstance(value, Tensor):
        return "it takes a list of tensors from an eager op" if leaves(Tensor, value) else None
    shard = local_of(value)
    if type(shard) not in (Tensor, torch.nn.Parameter) or not collectives.has_values(shard):
        return "an operand is no ordinary tensor on this rank"
    if not sub_mesh.is_strided(shard) or shard.is_conj() or shard.is_neg():
        return "an operand is sparse, nested or lazily conjugated"
    if _is_routed(value):
        return "the sizes of an operand's shards depend on data"
    return None


class Survey:
    def __init__(self, session: Session, inputs: dict[Node, Any], gradient_bytes: int) -> None:
        self.session, self.inputs = session, inputs
        self.positions = {node: position for position, node in enumerate(inputs)}
        self.values: nodes.Values = {}
        self.shards: dict[int, Tensor] = {}  # the stand-ins of the inputs that were used so far
        self.taken: list[Tensor] = []  # the same as the nodes see them: complete, up to date and with no link
        self.owners: dict[int, int] = {}  # by the id of a stand-in
        self.findings = Findings({}, [], set())
        self.lifted: dict[tuple[int, Any], Tensor] = {}
        self.lifted_bytes, self.most_bytes = 0, max(buckets.BUCKET_BYTES, gradient_bytes // _MOST_PARTS)
        self.makers: dict[Any, int] = {}  # the index of the node that made each link
        self.routed: set[Node] = set()  # the living values of whose shards the sizes may depend on data
        self.fingerprint = Fingerprint()
        self.tracks_gradients = torch.is_grad_enabled()
        session.lift = self._lift

    def run(self, body: Sequence[Node], outputs: Sequence[Node], is_part: bool) -> Findings | Cut:
        regions: dict[Node, Any] = {}
        start = 0
        with _closing(regions), FunctionalTensorMode(_allow_token_discovery=True):
            for index, (node, dead) in enumerate(zip(body, nodes.last_uses(body, set(outputs)), strict=True)):
                # Neither a transform can be cut, nor the life of rows that are not where their layout says.
                in_transform = _internals.transforms_are_active()
                self.routed = {made for made in self.routed if _is_routed(self.values.get(made))}
                start = start if in_transform or self.routed else index
                is_due = self.lifted_bytes >= self.most_bytes and start == index and not regions
                if is_due and self._is_good_to_cut(body[index:]):
                    return Cut(index, None)
                if (reason := self._try(node, index)) is not None:
                    return Cut(start, reason, takes_the_rest=in_transform)
                if nodes.opens_region(node):
                    regions[node] = self.values[node]
                elif nodes.closes_region(node):
                    regions.pop(node.all_input_nodes[0], None)
                for value in dead:
                    del self.values[value]
            results = leaves(Tensor, [self.values[node] for node in outputs])
            for tensor in leaves(DistTensor, results):
                if tensor._link is not None and not tensor._link.is_partial:
                    return Cut(self.makers[tensor._link], "it returns a view that had to be resharded")
                ensure_reduced(tensor)
            if is_part and (alias := self._second_of_one_memory(outputs)) is not None:
                return Cut(body.index(alias), "it returns a view of another result, and a later op may write to either")
            self.findings.made = len(set(map(id, results)) - set(map(id, self.taken)))
            reached = _reached(list(map(local_of, results)))
            self.findings.only_lifted = {
                position
                for position, _ in self.findings.lifts
                if torch.autograd.graph.get_gradient_edge(self.shards[position]).node not in reached
            }
        self.findings.mark, shared = self.fingerprint.finish()
        self.findings.shared = [at for node, at in self.positions.items() if node in shared and at in self.shards]
        return self.findings

    def _second_of_one_memory(self, outputs: Sequence[Node]) -> Node | None:
        owners: dict[int, tuple[Node, Tensor]] = {}
        for node in outputs:
            for tensor in filter(sub_mesh.is_strided, leaves(Tensor, self.values[node])):
                first, same = owners.setdefault(local_of(tensor).untyped_storage()._cdata, (node, tensor))
                if first is not node and same is not tensor:
                    return node
        return None

    def _try(self, node: Node, index: int) -> str | None:
        """Runs the node, or says why it cannot be traced."""
        for used in node.all_input_nodes:
            if used not in self.values:
                if (reason := _why_not(self.inputs[used])) is not None:
                    return reason
                self.values[used] = self._take(used)
        operands = leaves(Tensor, [self.values[used] for used in node.all_input_nodes])
        forms = list(map(_form, operands))
        try:
            result = self.values[node] = nodes.run_node(node, self.values)
        except Exception as error:  # one that is the user's comes again when the node runs eagerly
            return self.session.refusal or f"{type(error).__name__}: {error}"
        if self.session.refusal:
            return self.session.refusal
        if forms != list(map(_form, operands)):
            return "it changes the shape or the memory of an operand"
        for tensor in leaves(DistTensor, result):
            self.makers.setdefault(tensor._link, index)
        self.routed.add(node)
        self.fingerprint.add(node, self.values)
        return self._note_writes(operands)

    def _take(self, node: Node) -> Any:
        value = self.inputs[node]
        if not isinstance(value, Tensor):
            return value
        with _internals.without_transforms():
            with torch.utils._python_dispatch._pop_mode_temporarily():
                fake = stand_in(local_of(value))
            shard = self.shards[self.positions[node]] = FunctionalTensor.to_functional(fake)
        self.owners[id(shard)] = self.positions[node]
        self.taken.append(wrap(shard, value._spec.reduced) if type(value) is DistTensor else shard)
        return self.taken[-1]

    def _note_writes(self, operands: list[Tensor]) -> str | None:
        for shard in filter(_was_written, map(local_of, operands)):
            position = self.owners.get(id(shard))
            if position is None:
                position = next((at for at, own in self.shards.items() if _internals.same_storage(own, shard)), None)
            if position is None or position in self.findings.written:
                continue
            is_lifted = any(at == position for at, _ in self.findings.lifts)
            if is_lifted or getattr(list(self.inputs.values())[position], "_link", None) is not None:
                return "it writes to an operand that other tensors stand for"
            self.findings.written.append(position)
        return None

    def _lift(self, shard: Tensor, reshard: Reshard) -> Tensor | None:
        position = self.owners.get(id(shard))
        if position is None or position in self.findings.written or not self.tracks_gradients:
            return None
        key = (position, reshard.arriving)
        if key not in self.lifted:
            self.findings.lifts[key], self.lifted[key] = reshard, shard.detach().requires_grad_()
            self.lifted_bytes += int(reshard.source.mean_shard * shard.itemsize)
        return self.lifted[key]

    def _is_good_to_cut(self, rest: Sequence[Node]) -> bool:
        """A cut must not add a collective, and it gains nothing near the end."""
        live = leaves(DistTensor, list(self.values.values()))
        if any(tensor._link is not None or tensor._resharded is not None for tensor in live):
            return False
        later = {used for node in rest for used in node.all_input_nodes if used in self.inputs}
        unused = [self.inputs[used] for used in later if self.positions[used] not in self.shards]
        return gradient_bytes(unused) >= self.most_bytes // 2


def gradient_bytes(values: Sequence[Any]) -> int:
    """Of an average rank, so that all ranks agree on it."""
    trained = [tensor for tensor in leaves(Tensor, values) if tensor.requires_grad]
    return int(
        sum((t._spec.layout.mean_shard if type(t) is DistTensor else t.numel()) * t.dtype.itemsize for t in trained)
    )


def _form(tensor: Tensor) -> object:
    spec = tensor._spec.reduced if type(tensor) is DistTensor else None
    return spec, id(local_of(tensor))


def _was_written(shard: Tensor) -> bool:
    return type(shard) is FunctionalTensor and torch._functionalize_has_data_mutation(shard.elem)  # type: ignore[attr-defined]


def _reached(shards: list[Tensor]) -> set[Any]:
    waiting: list[Any] = [torch.autograd.graph.get_gradient_edge(t).node for t in shards if t.requires_grad]
    seen = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return seen


@contextlib.contextmanager
def _closing(regions: dict[Node, Any]) -> Iterator[None]:
    """Undo what the nodes have done to the modes of this thread."""
    functorch: Any = torch._C._functorch
    depth = functorch.get_dynamic_layer_stack_depth()
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        try:
            yield
        finally:
            for region in reversed(regions.values()):
                region.__exit__(None, None, None)
            torch.clear_autocast_cache()
            functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
