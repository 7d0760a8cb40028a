"""The model, loss, batch and optimizer that are planned for, and dry runs of their twin."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise._ops import rng
from shardwise._parallel import patterns
from shardwise._parallel.plan import named_tensors
from shardwise._planner import batch as batches
from shardwise._planner import writing
from shardwise._planner.counts import Coupled
from shardwise._planner.job import Job, MakeOptimizer
from shardwise._planner.planner import derive_plan
from shardwise._planner.recorder import Recorder
from shardwise._planner.row_pass import LossFunction
from shardwise._planner.snapshot import Snapshot
from shardwise._planner.strategy import ROW_DIMS, Strategy
from shardwise._planner.twin import Twin
from shardwise._planner.weighting import find_weighting
from shardwise._tools.dry_run import running
from shardwise._tools.dry_run.report import Report


class Division(NamedTuple):
    """How the ranks that share a row of the batch, or the experts, divide a layer's work."""

    ep: int = 1
    cp: int = 1
    tp: int = 1
    is_sequence_parallel: bool = False


class Subject:
    def __init__(
        self, model: nn.Module, loss_fn: LossFunction, batch: Any, optimizer: MakeOptimizer, dtype: torch.dtype | None
    ) -> None:
        self.model, self.loss_fn, self.batch, self.optimizer, self.dtype = model, loss_fn, batch, optimizer, dtype
        self.twin, self.rows, self.guesses = Twin(model), batches.rows_of(batch), False
        largest = max((t for t in batches.tensors_of(batch) if t.shape[:1] == (self.rows,)), key=torch.numel)
        self.context_dim = 2 if largest.ndim > 3 else 1  # an image's height, or else a sequence
        self.context = largest.shape[self.context_dim] if largest.ndim > 1 else 1
        self._tensor_parallel = functools.cache(self._find_tensor_parallel)

    def with_rows(self, rows: int) -> Any:
        return batches.map_rows(lambda tensor: tensor[[row % self.rows for row in range(rows)]], self.batch)

    def _forward(self, model: nn.Module) -> object:
        return self.loss_fn(model, self.with_rows(min(self.rows, 4)))

    @functools.cached_property
    def coupling(self) -> str:
        """Why micro-batches cannot be used; empty if they can."""
        if self.rows < 2:
            return "the batch has one row"
        try:
            find_weighting(self.twin.fresh(), self.loss_fn, self.batch, [self.rows])
        except Coupled as reason:
            return str(reason)
        except Exception as error:
            return f"the loss fails on fewer rows ({type(error).__name__}: {error})"
        return ""

    @functools.cached_property
    def experts(self) -> dict[str, int]:
        """The twin's stacks of weights for grouped products, with their lengths."""
        model = self.twin.fresh()
        if not any(parameter.ndim == 3 for parameter in model.parameters()):
            return {}
        with Snapshot(model) as snapshot:
            graph = Recorder(model, snapshot).record(self._forward)
        grouped = (i for i, uses in graph.uses.items() if any("grouped_mm" in n.signature.op.title for n, _ in uses))
        return {v.names[0]: v.form.shape[0] for v in map(graph.values.__getitem__, grouped) if len(v.form.shape) == 3}

    def _find_tensor_parallel(self, ways: int) -> dict[str, Any]:
        """With an entry for each of the twin's names, in place of patterns."""
        model = self.twin.fresh()
        plan, complaint = derive_plan(model, ways, "tp", self._forward)
        if not plan:
            raise ValueError(f"no weight is worth sharding: {complaint}")
        names: dict[type, list[str]] = {dict: list(dict(model.named_modules())), list: list(named_tensors(model))}
        return {name: entry for key, entry in plan.items() for name in patterns.matching(key, names[type(entry)])}

    def twin_plan(self, division: Division) -> dict[str, Any]:
        plan = dict(self._tensor_parallel(division.tp)) if division.tp > 1 else {}
        for name in self.experts if division.ep > 1 else ():
            first, *others = plan.get(name, [None] * 3)
            plan[name] = [["ep", "tp"] if first else "ep", *others]
        return plan

    def plan(self, division: Division, of_twin: bool = False) -> dict[str, Any]:
        plan = self.twin_plan(division)
        if not of_twin:
            entries = {full: entry for name, entry in plan.items() for full in self.twin.names_for(name)}
            modules = {name: entry for name, entry in entries.items() if isinstance(entry, dict)}
            plan = writing.fold(modules, dict(self.model.named_modules(remove_duplicate=False)))
            tensors = {name: entry for name, entry in entries.items() if name not in modules}
            plan |= writing.fold(tensors, named_tensors(self.model, remove_duplicate=False))
        if division.is_sequence_parallel:  # the residual stream stays as it enters the first layer
            rows = list(ROW_DIMS) if division.ep > 1 else "dp"
            plan[self.twin.layers[0]] = {"inputs": [rows, ["cp", "tp"] if division.cp > 1 else "tp", None]}
        return plan

    @contextlib.contextmanager
    def dry_run(self, strategy: Strategy, rank: int = 0, of_twin: bool = True) -> Iterator[tuple[Job, Report]]:
        """Of the twin, or else of a copy with all layers."""
        model, mode = (self.twin if of_twin else Twin(self.model, is_short=False)).fresh(), rng.current_mode()
        strategy = dataclasses.replace(strategy, compute_dtype=self.dtype, context_dim=self.context_dim)

        def optimizer(parameters: Any) -> torch.optim.Optimizer:
            made, own = self.optimizer(parameters), set(map(id, model.parameters()))
            groups = getattr(made, "param_groups", None)
            if groups is None or not own.issuperset(id(p) for group in groups for p in group["params"]):
                raise ValueError("the optimizer function must return an optimizer of the parameters that it is given")
            return made

        with running(strategy.ranks, rank) as report, rng.random_mode(mode):  # type: ignore[arg-type]
            report._kernels.guesses, report._kernels.spares_constants = self.guesses, True
            yield Job(model, strategy, optimizer), report
