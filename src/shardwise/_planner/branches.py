"""A model's branches on its batch, such as skipping a mask of all ones. Micro-batches go the whole batch's way."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from shardwise._planner import batch as batches
from shardwise._planner.counts import Branch, Coupled
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._utils.patching import patched
from shardwise._utils.trees import map_leaves


def place_of(frame: FrameType) -> str:
    """The line that tests a tensor's truth, given the frame that has called us for it."""
    while frame.f_code.co_name == "__torch_function__" and frame.f_back is not None:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def answers_for(branches: Sequence[Branch], batch: Any) -> list[bool] | None:
    """None if a batch goes this way. Otherwise its answers, up to the first that differs."""
    for index, branch in enumerate(branches):
        if branch.condition is None:
            continue
        with torch.no_grad():
            tensors = map_leaves(Tensor, Tensor.clone, batches.tensors_of(batch))
            (tested,) = branch.condition(tensors, batches.rows_of(batch))
        if bool(tested) != branch.answer:
            return [*(earlier.answer for earlier in branches[:index]), not branch.answer]
    return None


def check_places(branches: Sequence[Branch]) -> None:
    """A step knows a branch only by its line, as layers may be recomputed, skipped or run out of order."""
    answers = _by_place(branches)
    for branch in branches:
        if answers.get(branch.place, branch.answer) != branch.answer:
            raise Coupled(f"the model branches on the batch at {branch.place}, now one way and now the other")


def repeat(branches: Sequence[Branch]) -> bool:
    """Whether a line tests the batch several times, as that of a layer does."""
    return len(_by_place(branches)) < sum(branch.condition is not None for branch in branches)


def _by_place(branches: Sequence[Branch]) -> dict[str, bool]:
    return {branch.place: branch.answer for branch in branches if branch.condition is not None}


@contextlib.contextmanager
def taking(branches: Sequence[Branch]) -> Iterator[None]:
    """Give these branches their answers, whatever the tensors that they test hold."""
    answers = _by_place(branches)

    def answering(usual: Callable[[Tensor], bool]) -> Callable[[Tensor], bool]:
        @functools.wraps(usual)
        def truth(tensor: Tensor) -> bool:
            answer = answers.get(place_of(sys._getframe(1)))
            return usual(tensor) if answer is None else answer

        return truth

    with contextlib.ExitStack() as stack:
        for kind in (Tensor, DistTensor) if answers else ():
            stack.enter_context(patched(kind, "__bool__", answering(kind.__bool__)))
        yield
