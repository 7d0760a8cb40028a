"""How a pipeline's step ended on each rank, and the one error that all of them then raise."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardwise._comm.mailbox import PeerStopped
from shardwise._parallel.pipeline.reads import Counts


class Findings(NamedTuple):
    """What counts only if all ranks of the job have found it."""

    skippable: set[int]
    adopted: set[int]
    effect: str | None  # that keeps forwards from overlapping


def agreed(findings: Sequence[Findings]) -> Findings:
    skippable, adopted, effects = zip(*findings, strict=True)
    return Findings(set.intersection(*skippable), set.intersection(*adopted), next(filter(None, effects), None))


class Outcome(NamedTuple):
    """What a rank tells its partners on the other stages at the end."""

    error: BaseException | None
    microbatches: int
    is_interrupted: bool
    have_gradients: set[int]
    shared_gradients: set[int]
    findings: Findings
    reads: Counts  # since the step before


def raise_any_failure(own: BaseException | None, outcomes: list[Outcome], ranks: Sequence[int]) -> None:
    for rank, outcome in zip(ranks, outcomes, strict=True):
        if outcome.microbatches != outcomes[0].microbatches:
            raise ValueError(
                f"rank {ranks[0]} has {outcomes[0].microbatches} micro-batches and rank {rank} has "
                f"{outcome.microbatches}; give every rank the same ones"
            )
    if own is not None and not isinstance(own, PeerStopped):
        raise own
    errors = [(rank, o.error) for rank, o in zip(ranks, outcomes, strict=True) if o.error is not None]
    for rank, error in errors:
        if not isinstance(error, PeerStopped):
            error.add_note(f"This happened on rank {rank}.")
            raise error
    if errors:
        raise RuntimeError(
            f"rank {errors[0][0]} waited for a tensor that no stage sent; "
            "give every rank the same micro-batches, and run the same code on them"
        )


@contextlib.contextmanager
def interrupts_held_back() -> Iterator[threading.Event]:
    """A first Ctrl-C sets the event, and is raised on the way out: it reaches each rank at another line."""
    is_interrupted = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    takes_over = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def note(*_: object) -> None:
        is_interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    if takes_over:
        signal.signal(signal.SIGINT, note)
    try:
        yield is_interrupted
    finally:
        if takes_over and signal.getsignal(signal.SIGINT) is note:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if is_interrupted.is_set():
        raise KeyboardInterrupt
