"""The Pipeline class: checks of its arguments, and placing a model on its stages."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from shardwise import _internals
from shardwise._comm import collectives, mailbox, world
from shardwise._comm.error_sync import together
from shardwise._comm.mesh import ProcessMesh, grid_of, mesh_of
from shardwise._layout.grid import Grid
from shardwise._parallel import ties
from shardwise._parallel.pipeline import placing, reads, schedules
from shardwise._parallel.pipeline.forwards import StagedForward, is_staged
from shardwise._parallel.pipeline.overlap import Verdicts
from shardwise._parallel.pipeline.split import Split, balanced, split_model
from shardwise._parallel.pipeline.stages import Stages, stages_of
from shardwise._parallel.pipeline.step import StepRunner
from shardwise._parallel.plan import named_tensors
from shardwise._tensor import pipeline_hooks
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._utils import scopes


class Pipeline:
    """Put a model's modules in stages along one mesh dim, in place.

    Each parameter stays the same object, and becomes a DistTensor on its stage's sub-mesh. It communicates: call it on
    every rank, after `parallelize`, and each stage gets the first rank's weights. A model on `meta` stays there.

    Args:
        model: The model, whose code stays as it is.
        mesh: A mesh of all ranks of the job.
        dim_name: The mesh dim along which the stages lie.
        split_at: The name of the module at which each stage after the first begins. By default stages are balanced.
        schedule: The order of the passes: "1f1b", "gpipe", "interleaved" or "zero_bubble".
        stages_per_rank: For "interleaved" only. By default it follows from `split_at`, or is 2.
        skip_modules: Whether a rank may leave out other stages' modules that were shown to have no effects.

    Raises:
        ValueError: On all ranks, before anything changes, if an argument does not fit or the ranks' models differ.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        >>> sw.Pipeline(model, sw.init_mesh(pp=2), "pp")
        Pipeline(2 stages, split_at=['2'], schedule='1f1b')
    """

    model: nn.Module
    split_at: tuple[str, ...]
    schedule: str
    stage: int
    """The index of this rank's stage; with several, of its first."""
    meshes: tuple[ProcessMesh, ...]
    """The sub-mesh of each stage."""

    @scopes.inside("Pipeline")
    def __init__(
        self,
        model: nn.Module,
        mesh: ProcessMesh,
        dim_name: str,
        *,
        split_at: Sequence[str] | None = None,
        schedule: Literal["1f1b", "gpipe", "interleaved", "zero_bubble"] = "1f1b",
        stages_per_rank: int | None = None,
        skip_modules: bool = True,
    ) -> None:
        grid = _checked_grid(model, mesh)
        turns = _turns(schedule, stages_per_rank, split_at, grid.shape[grid.axis(dim_name)])
        self._stages = stages = stages_of(grid, grid.axis(dim_name), turns)
        self._verdicts: Verdicts = {}
        self.model, self.schedule, self.stage = model, schedule, stages.position
        self.meshes = tuple(map(mesh_of, stages.grids))
        with _internals.without_weak_references(model):
            self._check_ranks_agree(together(functools.partial(self._prepare, split_at, skip_modules)))
            split = split_model(model, self.split_at)
            mailbox.open_lanes(stages.neighbours)
            self._place_tensors(split)
        for name, module in model.named_modules():
            if id(module) in split.modules:
                module.forward = StagedForward(module, name, model, stages, split.modules[id(module)], skip_modules)
        if len(stages.grids) > 1 and world.has_peers() and world.rank() == stages.grids[stages.position].ranks[0]:
            reads.end_reads_at_exit()

    @scopes.inside("Pipeline.step")
    def step(self, loss_fn: Callable[[Any, Any], Tensor], microbatches: Iterable[Any]) -> Tensor:
        """Run all micro-batches forward and backward, and add the gradients of their mean loss to `.grad`.

        It communicates: all ranks call it, with the same micro-batches. Under `torch.no_grad()` it only evaluates.

        Args:
            loss_fn: Called as `loss_fn(model, microbatch)`. It returns a floating-point tensor with one element.
            microbatches: Any number of any objects, such as `batch.chunk(8)`.

        Returns:
            The mean of the losses, as a plain tensor on every rank.

        Raises:
            ValueError: If there are no micro-batches, or `loss_fn` returns anything else. An error on one stage is
                raised on all, and leaves the gradients incomplete and the pipeline usable.

        Examples:
            >>> model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
            >>> pipe = sw.Pipeline(model, sw.init_mesh(pp=2), "pp")
            >>> loss = pipe.step(lambda model, x: model(x).sum(), torch.ones(6, 4, device=sw.device()).chunk(3))
            >>> round(model[1].bias.grad.item(), 3)
            2.0
        """
        if not callable(loss_fn):
            raise ValueError(f"step takes a function loss_fn(model, microbatch) first, not a {type(loss_fn).__name__}")
        if isinstance(microbatches, Tensor | Mapping | str) or not isinstance(microbatches, Iterable):
            raise ValueError(
                f"step takes a list of micro-batches, not one {type(microbatches).__name__}; "
                "split the batch, as in batch.chunk(8), or pass [batch]"
            )
        if pipeline_hooks.current is not None:
            raise RuntimeError("step cannot run inside a pipelined model or its loss_fn; call the model there instead")
        if not (listed := list(microbatches)):
            raise ValueError("step got no micro-batches, so there is no mean; pass at least one")
        _check_schedule(self.schedule)
        return StepRunner(self._stages, self.schedule, self._verdicts, self.model, loss_fn, listed).run()

    def __repr__(self) -> str:
        return f"Pipeline({len(self.meshes)} stages, split_at={list(self.split_at)}, schedule={self.schedule!r})"

    def _prepare(self, split_at: Sequence[str] | None, skip_modules: bool) -> tuple[str, str]:
        """Check all input, choose `split_at`, and describe both for comparison with the other ranks."""
        model, stages = self.model, self._stages
        _check_schedule(self.schedule)
        if any(map(is_staged, model.modules())):
            raise ValueError("this model, or a part of it, is already in a Pipeline; use that one")
        if next(model.parameters(), None) is None:
            raise ValueError("the model has no parameters to put in stages; run it without a Pipeline")
        self.split_at = _checked_split(model, split_at, stages)
        split, lines = split_model(model, self.split_at), []
        ties.refuse_shared_memory(model, split.tensors)
        for name, tensor in named_tensors(model).items():
            layout = None
            if id(tensor) in split.tensors:
                layout = placing.layout_on(tensor, name, stages, split.tensors[id(tensor)])
                placing.check_placeable(tensor, name)
            lines.append(
                (name, tensor.shape, tensor.dtype, tensor.is_meta, layout, tensor.is_leaf and tensor.grad is None)
            )
        return f"{self!r} with {skip_modules=}", hashlib.sha256(repr(lines).encode()).hexdigest()

    @staticmethod
    def _check_ranks_agree(described: list[tuple[str, str]]) -> None:
        for rank, (settings, model) in enumerate(described):
            if settings != described[0][0]:
                raise ValueError(f"rank 0 asks for {described[0][0]} and rank {rank} for {settings}; make them agree")
            if model != described[0][1]:
                raise ValueError(
                    f"the models of ranks 0 and {rank} differ in their tensors' names, shapes, dtypes or layouts, "
                    "or in being on meta; build the same model on every rank"
                )

    def _place_tensors(self, split: Split) -> None:
        stages = self._stages
        for name, tensor in named_tensors(self.model).items():
            if id(tensor) in split.tensors:
                placing.place(tensor, placing.layout_on(tensor, name, stages, split.tensors[id(tensor)]), stages.parent)
            elif not (isinstance(tensor, DistTensor) or tensor.is_meta):
                tensor.data = tensor.detach().to(world.device(), copy=True)
                collectives.broadcast(tensor, stages.parent.ranks)


def _checked_grid(model: nn.Module, mesh: ProcessMesh) -> Grid:
    if not isinstance(model, nn.Module):
        raise ValueError(f"Pipeline takes a torch.nn.Module, not a {type(model).__name__}")
    grid = grid_of(mesh)
    if len(grid.ranks) != world.world_size():
        raise ValueError(
            f"a Pipeline needs a mesh of all {world.world_size()} ranks of the job, not {mesh}; "
            "pass the whole mesh, and the name of the dim along which the stages lie"
        )
    return grid


def _turns(schedule: object, stages_per_rank: object, split_at: object, ranks: int) -> int:
    if stages_per_rank is None:
        named = (len(split_at) + 1) // ranks if isinstance(split_at, list | tuple) else 0
        return max(named, 2) if schedule == "interleaved" and ranks > 1 else 1
    if type(stages_per_rank) is not int or stages_per_rank < 1:
        raise ValueError(f"stages_per_rank is {stages_per_rank!r}; give a positive integer, such as 2")
    if stages_per_rank > 1 and schedule != "interleaved":
        raise ValueError(f'with schedule={schedule!r} a rank has one stage; use schedule="interleaved"')
    return stages_per_rank if ranks > 1 else 1


def _check_schedule(schedule: object) -> None:
    if not isinstance(schedule, str) or schedule not in schedules.NAMES:
        raise ValueError(f"there is no schedule {schedule!r}; use one of {list(schedules.NAMES)}")


def _checked_split(model: nn.Module, split_at: Sequence[str] | None, stages: Stages) -> tuple[str, ...]:
    count = len(stages.grids)
    if split_at is None:
        return tuple(balanced(model, count)) if count > 1 else ()
    if not isinstance(split_at, list | tuple) or not all(isinstance(name, str) for name in split_at):
        raise ValueError(f"split_at is {split_at!r}; give a list of module names, such as ['model.layers.8']")
    if len(split_at) != count - 1:
        each = f", with {stages.turns} stages for each rank" if stages.turns > 1 else ""
        raise ValueError(
            f"split_at makes {len(split_at) + 1} stages, but mesh dim {stages.parent.names[stages.axis]!r} has size "
            f"{stages.ranks}{each}; name {count - 1} modules, or leave split_at out to have the stages balanced"
        )
    return tuple(split_at)
