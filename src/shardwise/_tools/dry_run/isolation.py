"""Sets aside all that shardwise remembers of the real job, so that a dry run neither uses nor changes it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from shardwise._checkpoint import background
from shardwise._comm import observer, simulation
from shardwise._ops import streams
from shardwise._parallel.pipeline.scope import Scope
from shardwise._parallel.pipeline.stages import stages_of
from shardwise._reshard import transfer
from shardwise._rules import table
from shardwise._tensor import fallback, held_gradients, outside, staging


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    if simulation.is_running:
        raise RuntimeError("a dry run is in progress already; end it before you start the next")
    background.finish_earlier()  # its thread asks which rank this is
    # Ranks count these alike, and would be out of step if one alone had made a dry run.
    tables: list[Any] = [transfer._serials, outside._serials, outside._calls_in_backward, held_gradients._State.leaves]
    tables += [observer.active, staging.parents, fallback._warned, streams._modes]
    values = [(Scope, "passes_begun"), (streams, "_mode"), (streams, "_has_warned"), (held_gradients._State, "leaves")]
    with contextlib.ExitStack() as undo:
        for owner, name in values:
            undo.callback(setattr, owner, name, getattr(owner, name))
        for held in tables:
            undo.callback(_refill, held, held.copy())
            held.clear()
        undo.enter_context(torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []))
        undo.callback(_forget_plans)
        _forget_plans()
        yield


def _refill(held: Any, content: Any) -> None:
    held.clear()
    (held.extend if isinstance(held, list) else held.update)(content)


def _forget_plans() -> None:
    """They hold this rank's place in each mesh. A cache without a bound is no cache, but runs something only once."""
    for forget in table.on_change:
        forget()
    stages_of.cache_clear()
    for name, module in list(sys.modules.items()):
        if name.startswith("shardwise."):
            for value in list(vars(module).values()):
                if type(value) is type(stages_of) and value.cache_info().maxsize is not None:
                    value.cache_clear()
