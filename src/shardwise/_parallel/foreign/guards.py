"""Tools that take each rank for a model of its own refuse a cut one. With other models they do what they did."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from shardwise._parallel.foreign import generation
from shardwise._parallel.foreign.imports import after_import
from shardwise._parallel.foreign.models import grids_of

_TRAINER = "shardwise.hf.Trainer(model=model, args=args, mesh=mesh)"
_LOOP = "call the model as it is, on batches from shardwise.shard_dataloader"
_MIXES_BATCHES = "it gives each rank a different batch, but the ranks of a cut model work on one batch together"


class TakesCutModels:
    """Marks our own subclasses of the guarded classes."""


def install() -> None:
    register_module_module_registration_hook(_guard_torchs_wrappers)
    after_import("transformers.trainer", _guard_trainer)
    after_import("accelerate.accelerator", _guard_accelerator)
    after_import("transformers.generation.utils", _adapt_generation)


def _refusal(what: str, reason: str, way_out: str) -> ValueError:
    return ValueError(f"{what} cannot take a model that shardwise has cut: {reason}; {way_out}")


def _guard_torchs_wrappers(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """DistributedDataParallel and DataParallel store their model under this name before they communicate."""
    if name == "module":
        for kind in type(parent).__mro__:
            if kind.__module__.startswith("torch.nn.parallel.") and grids_of(child):
                reason = "it would mix up the ranks' blocks, and shardwise sums the gradients already"
                raise _refusal(kind.__name__, reason, f"{_LOOP}, or use {_TRAINER}")


def _wrap(module: ModuleType, class_name: str, name: str, around: Callable[..., Any]) -> None:
    """Calls of the method go to `around(method, self, ...)`. A version that lacks it must still be importable."""
    owner = getattr(module, class_name, None)
    if owner is not None and (method := getattr(owner, name, None)) is not None:

        @functools.wraps(method)
        def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return around(method, self, *args, **kwargs)

        setattr(owner, name, wrapper)


def _refusing(what: str, reason: str, way_out: str) -> Callable[..., Any]:
    def around(method: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, TakesCutModels) and any(map(grids_of, (self, *args, *kwargs.values()))):
            raise _refusal(what, reason, way_out)
        return method(self, *args, **kwargs)

    return around


def _guard_trainer(module: ModuleType) -> None:
    _wrap(module, "Trainer", "__init__", _refusing("transformers.Trainer", _MIXES_BATCHES, f"use {_TRAINER}"))


def _guard_accelerator(module: ModuleType) -> None:
    # The stock Trainer comes here too, with a model from `model_init` or one that was cut after it was given.
    for name in ("prepare", "prepare_model"):
        way_out = f"use {_TRAINER}, or {_LOOP}"
        _wrap(module, "Accelerator", name, _refusing(f"Accelerator.{name}", _MIXES_BATCHES, way_out))


def _adapt_generation(module: ModuleType) -> None:
    _wrap(module, "GenerationMixin", "generate", generation.generate)
    reason = "each rank would form its batches by its own clock"
    refusing = _refusing("Continuous batching", reason, "use generate() with a dynamic or static cache")
    _wrap(module, "GenerationMixin", "init_continuous_batching", refusing)
