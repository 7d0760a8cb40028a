"""The replacement for the `forward` of a pipelined model's modules."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import nn

from shardwise import _internals
from shardwise._dispatch.cross_mesh import widened
from shardwise._parallel.pipeline.effects import unwatched
from shardwise._parallel.pipeline.router import Router
from shardwise._parallel.pipeline.skipping import Recipe, Recipes, Watch, signature_of
from shardwise._parallel.pipeline.stages import Stages
from shardwise._parallel.pipeline.step_router import StepRouter
from shardwise._tensor import convert, pipeline_hooks
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._tensor.links import stamp_of
from shardwise._utils import callsite, scopes


class _Inside:
    stage = -1  # of the innermost running module, into whose compiled graph others of that stage may go


class StagedForward:
    """Brings a module's inputs to its stage, if it has one, and skips it on the others where that is safe."""

    def __init__(
        self, module: nn.Module, name: str, model: nn.Module, stages: Stages, stage: int | None, may_skip: bool
    ) -> None:
        self.__wrapped__ = module.forward  # under this name `inspect.signature` finds it
        self.module, self.name, self.model = module, name, model
        self.stages, self.stage, self.may_skip = stages, stage, may_skip
        self.recipes: Recipes = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "recipes": {}}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and self.stage == _Inside.stage:
            return self.__wrapped__(*args, **kwargs)
        return self._call(args, kwargs)

    @_internals.between_graphs
    def _call(self, args: Any, kwargs: Any) -> Any:
        router = pipeline_hooks.current
        if not isinstance(router, Router):
            return self._call_from_outside(args, kwargs)
        if router.stages.grids != self.stages.grids:
            raise RuntimeError(
                f"module {self.name!r} is pipelined over other ranks than the model that calls it; "
                "give both the same mesh and mesh dim"
            )
        router.models[id(self.model)] = self.model
        is_in_backward = isinstance(router, StepRouter) and router.backward_stage is not None
        if isinstance(router, StepRouter) and is_in_backward and self.stage not in (None, router.backward_stage):
            raise router.unshared(f"runs {self.name!r} of stage {self.stage}")
        if self.stage is None:
            return self.__wrapped__(*args, **kwargs)
        return self._call_on_stage(router, self.stage, args, kwargs)

    def _call_from_outside(self, args: Any, kwargs: Any) -> Any:
        """The results go to all ranks, so that the caller can use them as on one device."""
        with Router(self.stages).forward_pass():
            result = self(*args, **kwargs)
        # A checkpoint recomputes a layer from outside, too, and that must do just what it did the first time.
        if self.module is not self.model and _internals.current_graph_task() >= 0:
            return result
        found, structure = _internals.flatten(result)
        held = {id(value): value for value in found if self.stages.holder_of(value) is not None}
        if not held or len(self.stages.grids) == 1:
            return result
        with scopes.inside("Pipeline"):
            shared = {key: convert.resharded(t, widened(t._spec.layout, self.stages.parent)) for key, t in held.items()}
        return _internals.unflatten([shared.get(id(value), value) for value in found], structure)

    def _call_on_stage(self, router: Router, stage: int, args: Any, kwargs: Any) -> Any:
        arrivals: list[tuple[DistTensor, DistTensor, object]] = []
        args, kwargs = self._brought(router, stage, args, kwargs, arrivals)
        if not self.stages.is_mine(stage):
            _internals.count_as_compiled()
        if isinstance(router, StepRouter) and self.may_skip and not router.is_private and len(self.stages.grids) > 1:
            result = self._run_or_skip(router, stage, args, kwargs)
        else:
            result = self._run(stage, *args, **kwargs)
        for original, copy, stamp in arrivals:
            if stamp_of(copy._local) != stamp:
                router.migrate(original, copy, repr(self.name))
        return result

    @unwatched
    def _brought(self, router: Router, stage: int, args: Any, kwargs: Any, arrivals: list[Any]) -> tuple[Any, Any]:
        """Lists and dicts are left alone, as the module may add to them. Ops fetch what they hold."""
        bring = functools.partial(self._bring, router, stage, arrivals)
        found = bring(args), {key: bring(value) for key, value in kwargs.items()}
        router.reach(stage)
        return found

    def _bring(self, router: Router, stage: int, arrivals: list[Any], value: Any) -> Any:
        if type(value) is tuple:
            return tuple(self._bring(router, stage, arrivals, part) for part in value)
        holder = self.stages.holder_of(value)
        if holder is not None and holder > stage:
            self._warn_of_late_input(holder)
        if holder is None or holder >= stage:
            return value
        with scopes.inside("Pipeline"):
            copy = router.resharded(value, stage)
        arrivals.append((value, copy, stamp_of(copy._local)))
        return copy

    def _run(self, stage: int, /, *args: Any, **kwargs: Any) -> Any:
        outer, _Inside.stage = _Inside.stage, stage
        try:
            if self.stages.is_mine(stage):
                return self.__wrapped__(*args, **kwargs)
            return _follow(self.__wrapped__, args, kwargs)
        finally:
            _Inside.stage = outer

    def _run_or_skip(self, step: StepRouter, stage: int, args: Any, kwargs: Any) -> Any:
        signature, run = signature_of(self.module, (args, kwargs)), functools.partial(self._run, stage)
        recipe = self.recipes.get(signature)
        if signature is None or (recipe is None and signature in self.recipes):
            return run(*args, **kwargs)
        if recipe is not None and not self.stages.is_mine(stage):
            return recipe.placeholders((args, kwargs))
        watch = Watch(step, self.module, stage, (args, kwargs))
        if recipe is None:
            result = watch.run(run)
            step.lessons.note(self.recipes, signature, watch.recipe(result))
            return result
        step.is_private, step.lessons.module_name = True, self.name
        try:
            result = watch.run(run)
            found = watch.recipe(result)
        finally:
            step.is_private = False
        if found != recipe:
            raise step.unshared("returns other shapes" if isinstance(found, Recipe) else found)
        return result

    def _warn_of_late_input(self, holder: int) -> None:
        warnings.warn(
            f"a module of pipeline stage {self.stage} gets an input from stage {holder}, so it runs there on copies of "
            "its weights. The result is right, but slow; register the modules in the order in which they run.",
            stacklevel=callsite.stack_level(),
        )


def _follow(forward: Any, args: Any, kwargs: Any) -> Any:
    """There is nothing to compile for tensors without values."""
    return forward(*args, **kwargs)


_internals.run_eagerly(_follow)


def is_staged(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), StagedForward)
