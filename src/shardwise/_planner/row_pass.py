"""One recorded pass of a loss over a few rows of its batch."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise import _internals
from shardwise._comm import world
from shardwise._planner import batch as batches
from shardwise._planner.branches import place_of
from shardwise._planner.counts import Coupled, Statement, memory_of
from shardwise._planner.recorder import Recorder
from shardwise._planner.snapshot import Snapshot
from shardwise._rules.call import Call, Op
from shardwise._utils import generators
from shardwise._utils.trees import leaves

LossFunction = Callable[[Any, Any], Tensor]
_READS = frozenset("item tolist numpy __array__ __int__ __float__ __index__ __bool__ is_nonzero equal allclose".split())  # noqa: SIM905


def is_loss(op: Op) -> bool:
    """One of torch's, whose mean is a plain one over elements, or over targets that count."""
    is_torchs = inspect.isfunction(op.func) and getattr(torch.nn.functional, op.func.__name__, None) is op.func
    return is_torchs and op.title != "ctc_loss" and "reduction" in inspect.signature(op.func).parameters


class Test(NamedTuple):
    place: str
    answer: bool
    tensor: Tensor | None  # if it depends on the batch
    statements: int  # how many came before


class _Draws(_internals.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags and func.overloadpacket is not _internals.fused_attention:
            raise Coupled("the loss draws random numbers, as dropout does, and micro-batches would draw others")
        return func(*args, **kwargs or {})


class RowPass(Recorder):
    """Also keeps the calls that read no weights, and the tensors that they hand to the others."""

    def __init__(
        self, model: nn.Module, snapshot: Snapshot, loss_fn: LossFunction, batch: Any, rows: int, answers: list[bool]
    ) -> None:
        """It runs on copies of the batch's first row, and on its last. The model's first branches get `answers`."""
        super().__init__(model, snapshot)
        self.rows, self.tests, self._answers = rows, list[Test](), answers
        self.statements: list[Statement] = []
        self.constants: dict[int, Tensor] = {}
        self._calls = 0
        picked = batches.map_rows(lambda tensor: tensor[[0] * (rows - 1) + [-1]].to(world.device()), batch)
        self.inputs = batches.tensors_of(picked)
        self._of_batch = set(map(memory_of, self.inputs))
        states = generators.capture(generators.UNMANAGED)
        with (
            model.register_forward_pre_hook(lambda *_: setattr(self, "_calls", self._calls + 1)),
            model.register_forward_hook(lambda *_: setattr(self, "_calls", self._calls - 1)),
        ):
            self.record(lambda _: self._loss(loss_fn, picked))
        if generators.capture(generators.UNMANAGED) != states:
            raise Coupled("the loss draws random numbers from Python or NumPy, and micro-batches would draw others")

    def _loss(self, loss_fn: LossFunction, batch: Any) -> Tensor:
        with _Draws():  # type: ignore[no-untyped-call]
            return loss_fn(self.model, batch)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if getattr(func, "__name__", "") != "__bool__":
            return result
        answer = self._answers[len(self.tests)] if len(self.tests) < len(self._answers) else result
        tested = args[0] if memory_of(args[0]) in self._of_batch else None
        self.tests.append(Test(place_of(sys._getframe(1)), answer, tested, len(self.statements)))
        return answer

    def _opens(self, op: Op) -> bool:
        return super()._opens(op) and not is_loss(op)

    def _note(self, call: Call, result: Any) -> None:
        title, count = call.op.title, len(self.graph.nodes)
        if title == "scaled_dot_product_attention" and (any(call.args[4:5]) or call.kwargs.get("dropout_p")):
            raise Coupled("attention draws random numbers for its dropout, and micro-batches would draw others")
        super()._note(call, result)
        if len(self.graph.nodes) > count or any(tensor.layout is not torch.strided for tensor in call.tensors):
            return
        made, written = leaves(Tensor, result), call.op.written(Tensor, call.args, call.kwargs)
        is_of_batch = not self._of_batch.isdisjoint(map(memory_of, call.tensors))
        # Models ask whether a mask is all ones, to skip it. Their micro-batches get the whole batch's answer.
        may_read = title == "__bool__" and self._calls and not self._has_weights(call)
        if title in _READS and not may_read and (is_of_batch or (self._has_weights(call) and title != "item")):
            raise Coupled(f"the loss reads a value of the batch into Python, with {title.strip('_')}")
        if made or written:
            self.statements.append(Statement(title, call.op.func, (call.args, call.kwargs), made, written))
            self._of_batch.update(map(memory_of, made + written) if is_of_batch else ())

    def _input(self, tensor: Tensor) -> int:
        index = super()._input(tensor)
        if self.graph.values[index].is_constant:
            self.constants[index] = tensor
        return index
