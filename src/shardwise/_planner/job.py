"""`distribute`: apply a strategy to a model, and run its steps."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise import _internals
from shardwise._autograd.no_sync import no_sync
from shardwise._checkpoint import background
from shardwise._comm import simulation, world
from shardwise._comm.error_sync import together
from shardwise._comm.mesh import ProcessMesh, init_mesh, start
from shardwise._parallel import models, patterns
from shardwise._parallel.parallelize import parallelize
from shardwise._parallel.pipeline.pipeline import Pipeline
from shardwise._parallel.zero.fully_shard import fully_shard
from shardwise._parallel.zero.optimizer import shard_optimizer
from shardwise._planner import batch as batches
from shardwise._planner import branches
from shardwise._planner import strategy as strategies
from shardwise._planner.counts import Branch, Coupled, Weighting
from shardwise._planner.recompute import RecomputedForward
from shardwise._planner.row_pass import LossFunction
from shardwise._planner.strategy import Strategy
from shardwise._planner.twin import Twin
from shardwise._planner.weighting import find_weighting
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._utils import generators
from shardwise._utils.documents import Document

MakeOptimizer = Callable[[Iterable[nn.Parameter]], Optimizer]
_JOB = "_shardwise_job"
_MOST_WEIGHTINGS = 1024


def distribute(model: nn.Module, strategy: Document | Strategy, *, optimizer: MakeOptimizer | None = None) -> Job:
    """Apply a strategy to a model, in place.

    It communicates: call it on every rank, and all take the first rank's weights. A model on `meta` stays there, for
    `materialize` or `load`. See docs/strategies.md.

    Args:
        model: Any module that is not sharded yet.
        strategy: What `auto_strategy` returns, a dict of that form, or the path of a JSON file of one.
        optimizer: Makes the optimizer from the parameters, as in `lambda p: torch.optim.AdamW(p, 1e-4)`.

    Returns:
        A job, with `step(loss_fn, batch)`, `model`, `optimizer`, `mesh` and `strategy`.

    Raises:
        ValueError: On all ranks and before any change, if the strategy has an unknown key or a newer version, does not
            fit the job or the model, or differs between ranks.

    Examples:
        >>> model, strategy = nn.Linear(3, 1, bias=False), {"mesh": {"dp": 2}, "zero": {"stage": 1}}
        >>> job = sw.distribute(model, strategy, optimizer=lambda p: torch.optim.SGD(p, 0.1))
        >>> loss = job.step(lambda model, x: model(x).mean(), torch.ones(4, 3))
        >>> model.weight.grad.tolist()
        [[1.0, 1.0, 1.0]]
    """
    start()
    found: list[Strategy] = []
    described = together(lambda: _describe(found, _checked(model, strategy, optimizer)))
    if other := next((rank for rank, text in enumerate(described) if text != described[0]), 0):
        raise ValueError(f"ranks 0 and {other} give distribute different strategies; give all ranks the same")
    return Job(model, found[0], optimizer)


def _describe(found: list[Strategy], strategy: Strategy) -> str:
    found.append(strategy)
    return json.dumps(strategy.to_json(), default=repr)


def check_model(caller: str, model: object, optimizer: object) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"{caller} takes a torch.nn.Module, not a {type(model).__name__}")
    if models.grids_of(model) or job_of(model):
        raise ValueError(f"this model is distributed already; give {caller} one as it is built for one device")
    if lazy := [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]:
        raise ValueError(f"{lazy[0]} is lazy and has no shape yet; run the model once before {caller}")
    if optimizer is not None and not callable(optimizer):
        raise ValueError(
            f"optimizer is a {type(optimizer).__name__}; give a function that makes one, "
            "as in optimizer=lambda parameters: torch.optim.AdamW(parameters, 1e-4)"
        )


def _checked(model: nn.Module, document: Document | Strategy, optimizer: MakeOptimizer | None) -> Strategy:
    """The calls that apply a strategy each check their own part. A rehearsal hears them all before the first acts."""
    check_model("distribute", model, optimizer)
    strategy = strategies.read(document)
    if strategy.ranks != world.world_size():
        sizes = ", ".join(f"{name}={size}" for name, size in strategy.mesh.items() if size > 1) or "one rank"
        raise ValueError(
            f"the strategy's mesh ({sizes}) has {strategy.ranks} ranks, and the job has {world.world_size()}; "
            f"plan for this job, or start it with `shardwise run -n {strategy.ranks}`"
        )
    if not world.current.is_dry_run:
        background.finish_earlier()  # a save's thread must not meet the rehearsal's world
        with simulation.simulated(strategy.ranks, world.rank()):
            Job(Twin(model, is_short=False).fresh(), strategy, None)
    return strategy


def job_of(model: nn.Module) -> Job | None:
    link: _Link | None = vars(model).get(_JOB)
    return None if link is None else link.job


class _Link:
    """From a model to its job. A copy of the model has none."""

    def __init__(self, job: Job | None = None) -> None:
        self.job = job

    def __reduce__(self) -> tuple[Any, ...]:
        return _Link, ()


class Job:
    """A model that is spread over all ranks, with what its steps need. `distribute` makes one."""

    model: nn.Module
    mesh: ProcessMesh
    """It has the dims pp, dp, ep, cp and tp."""
    pipeline: Pipeline | None

    def __init__(self, model: nn.Module, strategy: Strategy, optimizer: MakeOptimizer | None) -> None:
        self.model, self._strategy, self.pipeline = model, strategy, None
        recomputed = _recomputed(model, strategy.recompute)
        is_checked = strategy.microbatches > 1 and strategy.weighting == "exact" and not world.current.is_dry_run
        self._twins = [Twin(model), Twin(model, is_short=False)] if is_checked else []
        self._weightings: dict[object, list[Weighting]] = {}  # one for each way through the model's branches
        self._checked_sizes: dict[object, set[object]] = {}
        self.mesh = init_mesh(**strategy.mesh)
        with _internals.without_weak_references(model):
            parallelize(model, self.mesh, strategy.plan)
        for module in recomputed:
            module.forward = RecomputedForward(module)
        if strategy.zero_stage == 3:
            fully_shard(model, self.mesh, strategy.zero_dims, compute_dtype=strategy.compute_dtype, **self._offload())
        elif strategy.compute_dtype is not None:
            fully_shard(model, self.mesh, (), compute_dtype=strategy.compute_dtype)
        if strategy.mesh["pp"] > 1:
            schedule: Any = strategy.schedule
            self.pipeline = Pipeline(model, self.mesh, "pp", split_at=strategy.split_at, schedule=schedule)
        self._optimizer = None if optimizer is None else self.shard_optimizer(optimizer(model.parameters()))
        vars(model)[_JOB] = _Link(self)

    def _offload(self) -> dict[str, Any]:
        return {"offload": True} if self._strategy.offload else {}

    @property
    def strategy(self) -> dict[str, Any]:
        """The strategy, as JSON data."""
        return self._strategy.to_json()

    @property
    def microbatches(self) -> int:
        """Into how many parts `step` splits a batch."""
        return self._strategy.microbatches

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer, sharded as the strategy says."""
        if self._optimizer is None:
            raise AttributeError("this job has no optimizer; give distribute one, or use job.shard_optimizer(yours)")
        return self._optimizer

    def shard_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Shard an optimizer that was made after `distribute` as the strategy says, in place, and return it."""
        stage, dims = self._strategy.zero_stage, self._strategy.zero_dims
        if not isinstance(optimizer, Optimizer):
            raise ValueError(f"expected a torch.optim.Optimizer, not a {type(optimizer).__name__}")
        if stage not in (1, 2):
            return optimizer
        return shard_optimizer(optimizer, self.mesh, dims, stage=stage, **self._offload())

    def shard_batch(self, batch: Any) -> Any:
        """A copy of a batch, sharded as `step` shards it, for calls of your own. A plain one needs no communication."""
        return batches.sharded(batch, self.mesh, self._strategy.context_dim)

    def step(self, loss_fn: LossFunction, batch: Any) -> Tensor:
        """Add the gradients of `loss_fn(model, batch)` to `.grad`, and return that loss, as one device would.

        All ranks call it, and communicate. Under `torch.no_grad()` it only evaluates.

        Args:
            loss_fn: Returns a tensor with one element. It is called once for each micro-batch.
            batch: The whole batch, the same on all ranks, or one from `shard_dataloader`. Its tensors, in any
                containers, have the rows along their first dim.

        Returns:
            The loss, as a plain tensor without a gradient, on every rank.

        Raises:
            ValueError: Before any gradient changes, if the strategy has micro-batches and they would change the result.
        """
        if not callable(loss_fn) or loss_fn is self.model:
            raise ValueError(f"step takes a function loss_fn(model, batch) first, not a {type(loss_fn).__name__}")
        parts, taken = self._weighted_parts(loss_fn, batch)
        states = generators.capture(("cpu", "cuda") if self._twins else ())
        with branches.taking(taken):
            loss = self._run(loss_fn, parts)
        if len(parts) > 1 and generators.capture(tuple(states)) != states:
            raise RuntimeError(
                "this step drew random numbers, which the model did not when it was distributed, and micro-batches "
                'draw others than one device; add dropout before distribute, or set the strategy\'s "microbatches" to 1'
            )
        return loss

    def _run(self, loss_fn: LossFunction, parts: list[tuple[Any, float]]) -> Tensor:
        if self.pipeline is not None:
            scaled = [(self.shard_batch(part), weight * len(parts)) for part, weight in parts]
            return self.pipeline.step(lambda model, pair: _loss(loss_fn, model, *pair), scaled)
        losses = []
        for index, (part, weight) in enumerate(parts, 1):
            loss = _loss(loss_fn, self.model, self.shard_batch(part), weight)
            if torch.is_grad_enabled():
                with no_sync() if index < len(parts) else contextlib.nullcontext():
                    loss.backward()
            losses.append(loss.detach().full() if isinstance(loss, DistTensor) else loss.detach())
        return functools.reduce(torch.add, losses).reshape(())

    def _weighted_parts(self, loss_fn: LossFunction, batch: Any) -> tuple[list[tuple[Any, float]], Sequence[Branch]]:
        count = min(self._strategy.microbatches, batches.rows_of(batch))
        if count < 2:
            return [(batch, 1.0)], ()
        batch = batches.plain(batch)
        parts = [batches.map_rows(lambda t, i=index: t.tensor_split(count)[i], batch) for index in range(count)]  # type: ignore[misc]
        if not self._twins:
            return [(part, 1 / count) for part in parts], ()
        weighting = self._weighting(loss_fn, batch, tuple(map(batches.rows_of, [batch, *parts])))
        pairs = zip(parts, weighting.weights(parts), strict=True)
        return [(part, weight) for part, weight in pairs if weight], weighting.branches

    def _weighting(self, loss_fn: LossFunction, batch: Any, sizes: Sequence[int]) -> Weighting:
        kind = _identity(loss_fn), tuple(module.training for module in self.model.modules())
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in batches.tensors_of(batch))
        if len(self._weightings) >= _MOST_WEIGHTINGS:
            self._weightings.clear()
            self._checked_sizes.clear()
        known = self._weightings.setdefault((kind, shapes), [])
        for weighting in known:
            if branches.answers_for(weighting.branches, batch) is None:
                return weighting
        try:
            known.append(self._find_weighting(loss_fn, batch, sizes, self._checked_sizes.setdefault(kind, set())))
        except Coupled as reason:
            raise ValueError(
                f"micro-batches would not give one device's result, as {reason}; set the strategy's "
                '"microbatches" to 1, or its "weighting" to "equal" to train on the mean of their losses'
            ) from None
        return known[-1]

    def _find_weighting(
        self, loss_fn: LossFunction, batch: Any, sizes: Sequence[int], checked: set[object]
    ) -> Weighting:
        def with_twin(twin: Twin) -> Weighting:
            model, modules = twin.fresh(), dict(self.model.named_modules())
            for name, module in model.named_modules():
                module.training = modules.get(name, self.model).training
            return find_weighting(model, loss_fn, batch, sizes, checked)

        if self._twins[0].is_short:
            with contextlib.suppress(LookupError):  # the model asks for its layers by number
                # A layer's branch may go another way in the layers that this twin lacks.
                if not branches.repeat((weighting := with_twin(self._twins[0])).branches):
                    return weighting
        return with_twin(self._twins[1])


def _loss(loss_fn: LossFunction, model: nn.Module, batch: Any, weight: float) -> Tensor:
    loss = loss_fn(model, batch)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise ValueError(f"loss_fn returned {found}; it must return the loss, as a tensor with one element")
    return loss if weight == 1 else loss * weight


def _identity(function: Any) -> object:
    """The same for a function that is made anew in each step."""
    if isinstance(function, functools.partial):
        inner = [function.func, *function.args, *function.keywords.values()]
        return tuple(_identity(value) for value in inner if callable(value))
    if not inspect.isfunction(function):
        return function
    closed = [*inspect.getclosurevars(function).nonlocals.values(), *(function.__defaults__ or ())]
    return function.__code__, *(getattr(value, "__code__", id(value)) for value in closed if callable(value))


def _recomputed(model: nn.Module, wanted: Sequence[str]) -> list[nn.Module]:
    modules = dict(model.named_modules())
    found: dict[str, nn.Module] = {}
    for pattern in wanted:
        if not (names := patterns.matching(pattern, modules)):
            nearest = ", ".join(map(repr, patterns.nearest(pattern, modules))) or "none"
            raise ValueError(f"recompute names {pattern!r}, which matches no module; the nearest are {nearest}")
        found.update({name: modules[name] for name in names})
    for name, module in found.items():
        if type(module).forward is nn.Module.forward:
            raise ValueError(f"recompute names {name!r}, which is never called; name its items, as in '{name}.*'")
    return list(found.values())
