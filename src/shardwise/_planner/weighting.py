"""The weights with which the losses of micro-batches add up to that of the whole batch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _internals
from shardwise._planner import batch as batches
from shardwise._planner import branches
from shardwise._planner.counts import PROBE_ROWS, Coupled, Weighting
from shardwise._planner.row_pass import LossFunction, RowPass
from shardwise._planner.row_proof import RowProof
from shardwise._planner.snapshot import Snapshot
from shardwise._utils import scopes


def find_weighting(
    model: nn.Module, loss_fn: LossFunction, batch: Any, sizes: Sequence[int] = (), checked: set[object] | None = None
) -> Weighting:
    """`model` is a twin, which this spoils. It raises `Coupled`, and does not communicate.

    `sizes` are the numbers of rows for which it must hold. `checked` remembers those for which that was shown.
    """
    rows, checked = batches.rows_of(batch), set() if checked is None else checked
    if any(len(items) == rows and not batches.tensors_of(items) for items in _lists_in(batch)):
        raise Coupled("the batch holds a list with an item for each row, and only tensors can be split")

    def record(count: int, answers: list[bool]) -> RowPass:
        with torch.compiler.set_stance("force_eager"):
            return RowPass(model, snapshot, loss_fn, batch, count, answers)

    with Snapshot(model) as snapshot:
        answers: list[bool] | None = []
        while answers is not None:  # until the two rows go the way that the whole batch does
            first, state = record(PROBE_ROWS, answers), _state_of(model)
            taken = [test.answer for test in first.tests]
            second = record(2 * PROBE_ROWS, taken)
            if _state_of(model) != state:
                raise Coupled("each call changes a buffer or an attribute of the model, as batch norm does")
            with _planning():
                proof = RowProof(first, second)
                found = proof.branches()
            answers = branches.answers_for(found, batch)
        branches.check_places(found)
        with _planning():
            weighting = proof.weighting()
        for size in sorted(set(sizes) - {first.rows, second.rows}):
            if (size, *taken) not in checked:
                proof.check_size(record(size, taken))
                checked.add((size, *taken))
    return weighting._replace(branches=found)


@contextlib.contextmanager
def _planning() -> Iterator[None]:
    with scopes.inside("planning"), torch.inference_mode(False):
        yield


def _lists_in(batch: Any) -> list[Sequence[Any]]:
    values = batch.values() if hasattr(batch, "values") and not isinstance(batch, Tensor) else [batch]
    found = [value for value in values if isinstance(value, list | tuple)]
    return found + [inner for items in found for item in items for inner in _lists_in(item)]


def _state_of(model: nn.Module) -> list[object]:
    numbers = [value for each in model.modules() for value in vars(each).values() if type(value) in (int, float)]
    return [*numbers, *((id(buffer), _internals.version_of(buffer)) for buffer in model.buffers())]
