"""The routing of a pipelined model's ops: each runs on the latest stage among its operands, which are sent there.

So tensors only ever flow to later stages, and gradients to earlier ones. A tied weight is one tensor on
its first stage, and flows in the same way.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise import _internals
from shardwise._comm import store, world
from shardwise._comm.mailbox import PeerStopped
from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._parallel.pipeline.progress import Progress, passes, post_progress
from shardwise._parallel.pipeline.stages import Stages
from shardwise._rules.call import Call
from shardwise._tensor import convert, non_member, pipeline_hooks, sub_mesh, tracing
from shardwise._tensor.dist_tensor import DistTensor, Link, local_of
from shardwise._tensor.links import ensure_reduced, stamp_of
from shardwise._utils import callsite

BETWEEN_STAGES = "it involves other stages of a pipeline"


class Copy(NamedTuple):
    source: DistTensor  # held, so that its id stays its own
    tensor: DistTensor


class _Overtaken(Link):
    """The link of a tensor whose memory was since changed in place on a later stage."""

    def update(self, tensor: DistTensor | None = None) -> None:
        raise RuntimeError(
            "a view or alias of this tensor was changed in place by a later pipeline stage, so its values are out of "
            "date; write that op out of place (x = x + y), or split the model elsewhere"
        )


class Router(pipeline_hooks.PipelineHooks):
    """The hooks for a plain `model(...)` call, whose transfers block and are nodes of the graph on every rank."""

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.models: dict[int, nn.Module] = {}  # that have been called, by id
        self.made = []
        self.copies: dict[object, Copy] = {}
        self.crossings = 0  # of tensors between meshes, so far
        self.notices = 0
        self._number: int | None = None
        self._topics: collections.Counter[object] = collections.Counter()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        pipeline_hooks.activate(self)
        try:
            yield
        finally:
            pipeline_hooks.activate(None)

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        # Ranks may recompute different parts of a checkpoint, so passes in backward cannot be counted.
        if _internals.current_graph_task() < 0:
            passes().begun += 1
            if self._number is None:  # a step's later passes tell no more than the end of the one before
                self.report(Progress(passes().begun, passes().begun - 1))
            self._number, self._topics = passes().begun, collections.Counter()
        with self.running():
            has_failed = True
            try:
                yield
                has_failed = False
            finally:
                if self._number is not None:
                    self.report(Progress(self._number, self._number, has_failed))

    # ---- tensors

    def resharded(self, tensor: DistTensor, stage: int) -> DistTensor:
        """A stage's tensor on a later one. All uses there share one copy."""
        tracing.refuse(BETWEEN_STAGES)
        key = (id(tensor), stamp_of(ensure_reduced(tensor)._local), tensor._spec.layout, stage, torch.is_grad_enabled())
        if key not in self.copies:
            self.copies[key] = Copy(tensor, convert.resharded(tensor, self.stages.on_stage(tensor._spec.layout, stage)))
        return self.copies[key].tensor

    def on_latest_stage(self, values: Sequence[Any]) -> list[Any]:
        stage = max(self.stages.holders_of(values), default=0)
        found = [
            value if self.stages.holder_of(value) in (None, stage) else self.resharded(value, stage) for value in values
        ]
        self.reach(stage)
        return found

    def reach(self, stage: int) -> None:
        """Call it once all tensors that `stage` needs next have been sent there, and before they are used."""

    def for_function(self, args: Sequence[Any]) -> Sequence[Any]:
        return self.on_latest_stage(args)

    def gathered(self, call: Call) -> list[Tensor] | None:
        if len(self.stages.holders_of(call.tensors)) < 2:
            return None
        operands = self.on_latest_stage(call.tensors)
        for position in call.written_positions():
            original, copy = call.tensors[position], operands[position]
            if isinstance(original, DistTensor) and isinstance(copy, DistTensor) and original is not copy:
                self.migrate(original, copy, call.op.title)
                operands[position] = original
        return operands

    def migrate(self, tensor: DistTensor, copy: DistTensor, writer: str) -> None:
        """A tensor that a later stage changes in place lies there from then on."""
        if tensor._local is copy._local:
            return
        residents = (held for model in self.models.values() for held in (*model.parameters(), *model.buffers()))
        if any(_internals.same_storage(local_of(held), tensor._local) for held in residents):
            raise RuntimeError(
                f"{writer} changes a parameter or buffer of stage {self.stages.holder_of(tensor)} with values of stage "
                f"{self.stages.holder_of(copy)}; choose split_at so that a module runs no later than its own stage"
            )
        for reference, grid in self.made:
            alias: Any = reference() if grid is tensor._spec.layout.grid else None
            if alias is not None and alias is not tensor and _internals.same_storage(alias._local, tensor._local):
                alias._link = _Overtaken()
        tensor._become(copy)

    def borrowed(self, tensor: DistTensor, target: Layout) -> DistTensor | None:
        return None

    def adopts(self, call: Call, written: list[Tensor], grid: Grid) -> bool:
        return False

    def allow_backward(self) -> None:
        pass

    def allow_transfer(self, shard: Tensor) -> None:
        tracing.refuse(BETWEEN_STAGES)
        self.crossings += 1

    def redirected(self, tensor: Tensor, target: Layout) -> tuple[Tensor, Layout]:
        """A plan speaks of the whole mesh. Asking for a layout on it keeps a tensor on its stage."""
        stages, holder = self.stages, self.stages.holder_of(tensor)
        wanted = stages.indices.get(target.grid)
        if not isinstance(tensor, DistTensor) or len(stages.grids) == 1:
            return tensor, target
        if holder is None:
            is_inside = wanted is not None and sub_mesh.restricted(tensor._spec.layout, target.grid) is not None
            return sub_mesh.joined(tensor, target.grid) if is_inside else tensor, target
        if target.grid is stages.parent:
            return tensor, sub_mesh.restricted(target, tensor._spec.layout.grid) or target
        if wanted is not None and wanted > holder:
            tensor = self.resharded(tensor, wanted)
            self.reach(wanted)
        return tensor, target

    # ---- values that steer the program

    def read(self, tensor: DistTensor, what: str) -> Tensor | None:
        holder = self.stages.holder_of(tensor)
        if holder is None or self.is_private or len(self.stages.grids) == 1:
            return None
        if self._number is None:
            raise RuntimeError(
                f"{what} reads a stage's values while a checkpoint is recomputed, which the other stages cannot "
                "follow; train this model with Pipeline.step"
            )
        layout = tensor._spec.layout
        shard = convert.local_in(tensor.detach(), layout.replicated())
        own = shard.cpu().clone() if self.stages.is_mine(holder) else None
        return non_member.tell_non_members(layout.grid, f"{what} of {layout}", own)

    def notice_key(self, grid: Grid, topic: object) -> str | None:
        if self._number is None or grid not in self.stages.indices:
            return None
        tracing.refuse(BETWEEN_STAGES)
        self.notices += 1
        # Counted by line, so that a value which only one stage prints does not shift the others.
        topic = (grid.ranks, topic, callsite.user_line().rpartition(":")[2])
        self._topics[topic] += 1
        key = "stage/" + hashlib.sha256(repr((self._number, topic, self._topics[topic])).encode()).hexdigest()[:24]
        if grid.coordinate(world.rank()) is None:
            self._wait_for(key, grid, self._number)
        return key

    def report(self, progress: Progress) -> None:
        if len(self.stages.grids) > 1 and world.rank() == self.stages.grids[self.stages.position].ranks[0]:
            post_progress(progress)

    def _wait_for(self, key: str, grid: Grid, number: int) -> None:
        """A stage that has left this pass will never post the notice."""
        left = store.wait_unless(key, f"progress/{grid.ranks[0]}", lambda progress: progress.ended >= number)
        if left is not None and left.has_failed:
            raise PeerStopped(f"stage {self.stages.indices[grid]} of the pipeline failed; see rank {grid.ranks[0]}")
        if left is not None:
            raise RuntimeError(
                f"at {callsite.user_line()} rank {world.rank()} needs values of stage {self.stages.indices[grid]}, "
                "which did not run this line; inside a pipelined model and its loss_fn, read a value on all ranks"
            )
