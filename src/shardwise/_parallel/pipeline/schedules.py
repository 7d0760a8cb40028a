"""The order in which a stage runs its passes. Forwards keep one order on all stages, and so do backwards."""

from collections.abc import Callable, Iterator
from typing import Literal

# From a stage's index and the numbers of stages and micro-batches: the forwards that it runs before its first backward.
LEADS: dict[str, Callable[[int, int, int], int]] = {
    "gpipe": lambda stage, stages, microbatches: microbatches,
    "1f1b": lambda stage, stages, microbatches: min(stages - stage, microbatches),
}


def passes(
    schedule: str, stage: int, stages: int, microbatches: int
) -> Iterator[tuple[Literal["forward", "backward"], int]]:
    """No stage leads by more than an earlier one, so a forward may wait for any other stage to reach the same line."""
    lead = LEADS[schedule](stage, stages, microbatches)
    for index in range(lead):
        yield "forward", index
    for index in range(microbatches):
        yield "backward", index
        if index + lead < microbatches:
            yield "forward", index + lead
