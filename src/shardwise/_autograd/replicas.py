"""At each optimizer step: note what the replicas must have in common, and join those that rounding has parted."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._autograd.grad_proxy import GradProxy
from shardwise._comm import collectives, lanes, late_checks, lineage, samples, world
from shardwise._comm.lanes import Lane
from shardwise._comm.lineage import GRADIENT, SETTING, WEIGHT, Node
from shardwise._comm.transport import Ranks
from shardwise._layout.layout import Layout
from shardwise._reshard.run import my_peers
from shardwise._tensor import provenance
from shardwise._tensor.dist_tensor import DistTensor, local_of
from shardwise._utils.callsite import site_here
from shardwise._utils.trees import leaves

_STEPS_BETWEEN_AUDITS = 8
_steps = world.local(weakref.WeakKeyDictionary[Optimizer, int])


@world.cached
def _holders_of(layout: Layout) -> tuple[Ranks, Ranks] | None:
    grid = layout.grid
    if grid.coordinate(world.rank()) is None:
        return None
    return grid.ranks, my_peers(grid, [axis for axis in range(grid.ndim) if axis not in layout.sharded_axes])


def _holders(parameters: list[Tensor]) -> list[tuple[Tensor, Ranks, Ranks]]:
    """Each parameter that this rank shares with others, the ranks of its mesh, and those with the same shard."""
    found: list[tuple[Tensor, Ranks, Ranks]] = []
    for parameter in parameters:
        if type(parameter) is DistTensor:
            if (holders := _holders_of(parameter._spec.layout)) is not None:
                found.append((parameter, *holders))
        elif (grid := provenance.grid_met_by(parameter)) is not None:
            found.append((parameter, grid.ranks, grid.ranks))
    return found


class _Notes:
    """What goes into the history of some ranks."""

    def __init__(self) -> None:
        self.parts: list[int] = []
        self.trail: Node | None = None


class _Step:
    def __init__(self, optimizer: Optimizer) -> None:
        count = _steps()[optimizer] = _steps().get(optimizer, -1) + 1
        self.optimizer, self.is_audit = optimizer, count % _STEPS_BETWEEN_AUDITS == 0
        self.site, self.title = site_here(), f"{type(optimizer).__name__}.step"
        self.notes: dict[Ranks, _Notes] = {}
        self._by_identity: dict[int, _Notes] = {}  # hashing thousands of ranks for each parameter would be slow

    def of(self, ranks: Ranks) -> _Notes:
        return self._by_identity.get(id(ranks)) or self._by_identity.setdefault(
            id(ranks), self.notes.setdefault(ranks, _Notes())
        )

    def add_sample(self, notes: _Notes, kind: int, sample: samples.Sample | None, user: str = "") -> None:
        notes.trail = lineage.with_sample(notes.trail, kind, user or self.title, sample, self.site)

    def add_settings(self, notes: _Notes, group: dict[str, Any]) -> None:
        for name, setting in group.items():
            for value in setting if type(setting) is tuple else (setting,):
                if isinstance(value, float) or (name == "lr" and type(value) is int):
                    user = f"{self.title}, as {name},"
                    notes.trail = lineage.with_number(notes.trail, SETTING, user, float(value), self.site)
                elif type(value) is Tensor:
                    self.add_sample(notes, SETTING, samples.take(value), f"{self.title}, as {name},")

    def add_shard(self, notes: _Notes, parameter: DistTensor) -> None:
        """Shards have no replica to compare with. So: has it a gradient, was that cleared, and did ops change it?"""
        gradient = None if isinstance(parameter._local.grad, GradProxy) else parameter.grad  # which would communicate
        if type(gradient) is DistTensor:
            marks = gradient._local.__dict__
            notes.parts.append("shardwise_was_used" in marks)
            marks["shardwise_was_used"] = True
            self._add_lineage(notes, gradient)
        else:
            notes.parts.append(2)
        for state in self.optimizer.state.get(parameter, {}).values() if self.is_audit else ():
            if type(state) is DistTensor:
                self._add_lineage(notes, state)

    def _add_lineage(self, notes: _Notes, tensor: DistTensor) -> None:
        if (own := tensor._lineage) is not None:
            notes.parts.append(own.digest)
            notes.trail = lineage.joined(notes.trail, own.trail)

    def add_replica(self, notes: _Notes, shard: Tensor) -> None:
        if shard.grad is not None:
            self.add_sample(notes, GRADIENT, samples.take(shard.grad, samples.OF_A_WEIGHT))
        if self.is_audit:
            self.add_sample(notes, WEIGHT, samples.fold(shard))


def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not (lineage.checks_values and provenance.is_outermost()):
        return
    late_checks.note_step(optimizer)
    groups = [(group, _holders(group["params"])) for group in optimizer.param_groups]
    replicated = [(parameter, ranks) for _, held in groups for parameter, _, ranks in held if len(ranks) > 1]
    step = _Step(optimizer)
    if replicated and world.has_peers():
        _mend(optimizer, replicated)
    for group, held in groups:
        notes = [step.of(ranks) for _, ranks, _ in held]
        for each in dict.fromkeys(notes):
            step.add_settings(each, group)
        for (parameter, _, _), each in zip(held, notes, strict=True):
            # A kernel may give an empty shard no gradient.
            if type(parameter) is DistTensor and parameter._spec.layout.thinnest:
                step.add_shard(each, parameter)
    for parameter, ranks in replicated:
        step.add_replica(step.of(ranks), local_of(parameter))
    samples.copy_views()
    for ranks, each in step.notes.items():
        lineage.record(ranks, hash(tuple(each.parts)), each.trail)


def _mend(optimizer: Optimizer, replicated: list[tuple[Tensor, Ranks]]) -> None:
    """Once: take the first replica's weights and state. From then on its gradients, so that they stay together."""
    drifting = [lane for lane in list(lanes.current().all.values()) if lane.must_mend and not lane.label]
    for lane in sorted(drifting, key=lambda lane: lane.name):
        parameters = [parameter for parameter, ranks in replicated if lane.lies_within(ranks)]
        shared = [shard.grad for shard in map(local_of, parameters) if shard.grad is not None]
        if optimizer not in lane.mended:
            for parameter in parameters:
                state = leaves(Tensor, optimizer.state.get(parameter, {}))
                shared += [local_of(t) for t in (parameter, *state) if _lies_like(t, parameter)]
        _broadcast([tensor for tensor in shared if samples.is_readable(tensor)], lane)
        lane.mended.add(optimizer)
        lane.is_mended = all(known in lane.mended for known in _steps())


def _lies_like(tensor: Tensor, parameter: Tensor) -> bool:
    """Under ZeRO the state of a replicated parameter is sharded."""
    if type(tensor) is DistTensor:
        return type(parameter) is DistTensor and tensor._spec.layout is parameter._spec.layout
    return tensor.shape == parameter.shape and type(parameter) is not DistTensor


def _broadcast(tensors: list[Tensor], lane: Lane) -> None:
    kinds: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor.data)
    for alike in kinds.values():
        flat = torch.cat([tensor.flatten() for tensor in alike])
        collectives.broadcast(flat, lane.ranks)
        for tensor, values in zip(alike, flat.split([tensor.numel() for tensor in alike])):
            tensor.copy_(values.view(tensor.shape))
