"""Which of a job's failures came first. The others usually only say that a peer has gone."""

import dataclasses
import json
import math
import signal
from collections.abc import Mapping

from shardwise._cli.rank import error_path


@dataclasses.dataclass(frozen=True, order=True)
class Failure:
    time: float
    rank: int
    text: str
    exit_status: int


def first_failure(folder: str, exit_codes: Mapping[int, int | None]) -> Failure:
    """`exit_codes` is by rank, from just before the launcher stopped those still running (None)."""
    first = min(failure for rank, code in exit_codes.items() if (failure := _failure_of(folder, rank, code)))
    text = f"rank {first.rank} {first.text}"
    if finished := [str(rank) for rank, code in exit_codes.items() if code == 0]:
        text = f"rank {', '.join(finished)} had reached the end of the script; {text}"
    return dataclasses.replace(first, text=text)


def _failure_of(folder: str, rank: int, code: int | None) -> Failure | None:
    path = error_path(folder, rank)
    if path.exists():
        record = json.loads(path.read_text())
        return Failure(record["time"], rank, record["text"], code if code and code > 0 else 1)
    if not code:
        return None
    # A death with no record has no time. It explains its peers' errors, unless it is an abort, which is
    # how a backend's own thread answers a lost peer.
    time = math.inf if code == -signal.SIGABRT else -math.inf
    if code > 0:
        return Failure(time, rank, f"exited with status {code}", code)
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = "; if nobody sent it, the machine probably ran out of memory" if code == -signal.SIGKILL else ""
    return Failure(time, rank, f"was killed by {name}{hint}", 128 - code)
