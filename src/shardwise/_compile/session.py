"""The state of a rank while it traces: nothing that it does then may reach other ranks, observers or caches."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import lineage, observer, world
from shardwise._compile import comm_ops
from shardwise._tensor import tracing
from shardwise._tensor.dist_tensor import Made
from shardwise._tensor.reshard import Reshard


class Session(tracing.Tracer):
    def __init__(self) -> None:
        self.refusal: str | None = None  # also if other code has caught the exception
        self.refused_node: int | None = None  # the sequence number of the autograd node that was running
        self.lift: Any = None

    def lifted(self, shard: Tensor, reshard: Reshard) -> Tensor | None:
        found: Tensor | None = self.lift(shard, reshard) if reshard.forward.is_empty else None
        return found

    def keep(self, drawn: Tensor) -> None:
        if drawn.numel():
            comm_ops.add("keep", drawn.detach()[(0,) * drawn.ndim])

    def stored(self, tensor: Tensor) -> Tensor:
        copy: Tensor = comm_ops.add("store", tensor.detach())
        return copy

    def refuse(self, reason: str) -> NoReturn:
        node = _internals.current_node()
        self.refusal, self.refused_node = reason, None if node is None else node._sequence_nr()
        raise tracing.Untraceable(reason)


@contextlib.contextmanager
def tracing_session() -> Iterator[Session]:
    from torch._dynamo import utils

    here, session, recorder = world.current, Session(), comm_ops.ContextRecorder()
    before = here.transport, here.plans, observer.active[:], tracing.current, Made.tensors
    tracks_gradients, drawn = torch.is_grad_enabled(), random.getstate()
    here.transport, here.plans = comm_ops.TracingTransport(here.transport, recorder), {}
    observer.active[:], tracing.current, Made.tensors = [recorder], session, None
    try:
        with (
            lineage.untracked(),
            _internals.without_dispatch_modes(),
            utils._disable_saved_tensors_hooks_during_tracing(),
            torch.inference_mode(False),
            torch.set_grad_enabled(tracks_gradients),
        ):
            yield session
    finally:
        here.transport, here.plans, observer.active[:], tracing.current, Made.tensors = before
        random.setstate(drawn)
