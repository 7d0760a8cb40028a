"""Once the ranks' headers differ: compare the facts behind them, and say what differs and what to do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardwise._comm import lineage
from shardwise._comm.samples import ON_A_GPU, Sample
from shardwise._utils import callsite

_TOLERANCE_OF_A_NUMBER, _TOLERANCE_OF_A_WEIGHT, _TOLERANCE_OF_A_GRADIENT = 1e-5, 1e-5, 1e-3
_SWITCH = "SHARDWISE_SPOT_CHECK=0 turns the checks of values off"
_SAME_OPS = (
    "All ranks must run the same ops on sharded tensors, in the same order: compute and save on every rank, and put "
    "only the printing under `if rank == 0`. Pass a decision by a clock or an unseeded draw through shardwise.agree, "
    "and sort a set before you loop over it"
)
_ONE_THREAD = "If several threads run ops that communicate, let one thread run them all"
_SAME_TENSOR = (
    "A plain tensor counts as replicated, so every rank must hold the same one. If each rank has its own part of a "
    "batch, join the parts with shardwise.from_local, or let shardwise.shard_dataloader do it; if the tensor is "
    "random, seed all ranks alike"
)
_SAME_WEIGHTS = (
    "Seed all ranks alike before you build the model, and load, clip and change weights and step schedulers on every "
    "rank, not under `if rank == 0`"
)
_WORDS = {
    lineage.NUMBER: (
        "a Python number",
        "Give every rank the same number: seed its generator alike, or pass it through shardwise.agree",
    ),
    lineage.OPERAND: ("a plain tensor", _SAME_TENSOR),
    lineage.SOURCE: ("data", _SAME_TENSOR),
    lineage.REPLICA: (
        "a shard",
        "Ranks along a mesh dim that the layout leaves replicated must pass the same one: choose a rank's rows by "
        "mesh.coordinate and not by its rank, or let shardwise.shard_dataloader do it",
    ),
    lineage.WEIGHT: ("a replicated weight", _SAME_WEIGHTS),
    lineage.GRADIENT: ("a replicated weight's gradient", _SAME_WEIGHTS),
    lineage.SETTING: ("a setting", _SAME_WEIGHTS),
    lineage.GENERATOR: (
        "a random generator's state",
        "Seed torch alike on all ranks, and make a draw that one rank needs alone, as a DataLoader's iterator does, "
        "from a torch.Generator of its own",
    ),
}


class Disagreement(RuntimeError):
    """All ranks of a collective raise it, so they are still in step."""


class Claim(NamedTuple):
    """A fact, in a form that can be sent."""

    key: int
    kind: int
    user: str
    value: Sample | float
    line: str
    is_void: bool


def claim_of(fact: lineage.Fact) -> Claim:
    key, kind, user, value, site, is_void = fact
    value = 0 if key == ON_A_GPU else value
    return Claim(key, kind, user, value, callsite.line_of(site), bool(is_void and is_void()))


class Evidence(NamedTuple):
    """One rank's side of a collective."""

    rank: int
    place: str  # the collective and the user's line
    claims: Sequence[Claim]  # earliest first
    description: int = 0
    digest: int = 0
    has_gaps: bool = False
    is_off_main_thread: bool = False


class Finding(NamedTuple):
    complaint: str | None = None
    drifts: bool = False  # weights or their gradients differ in their last bits
    are_alike: bool = True  # the ranks' claims pair up


def merged(findings: list[Finding]) -> Finding:
    complaints, drifts, are_alike = zip(*findings, strict=True)
    return Finding(next(filter(None, complaints), None), any(drifts), all(are_alike))


def compare(first: Evidence, other: Evidence, awaits_mending: bool) -> Finding:
    """With `awaits_mending`, rounding has been seen to part the gradients, and an optimizer may have magnified that."""
    if first.description != other.description:
        return Finding(_out_of_step(first, other, "reached different collectives"))
    forms = [[(claim.kind, claim.user) for claim in side.claims] for side in (first, other)]
    digests_differ, drifts = first.digest != other.digest, False
    if forms[0] != forms[1]:
        digests_differ |= not (first.has_gaps or other.has_gaps)
        return Finding(_out_of_step(first, other, _DIFFERENT_TENSORS) if digests_differ else None, are_alike=False)
    pairs = [(a, b) for a, b in zip(first.claims, other.claims) if a.key != b.key and not (a.is_void or b.is_void)]
    # A gradient that is zero but for rounding has no digit in common, so all are held to the largest one's scale.
    gradients = [claim.value for claim in first.claims if claim.kind == lineage.GRADIENT]
    scale = max((value.largest() for value in gradients if isinstance(value, Sample)), default=0.0)
    is_rounded = any(a.kind == lineage.GRADIENT and _is_close(a, b, scale) for a, b in pairs)
    for a, b in pairs:
        if a.kind == lineage.TURN:
            digests_differ |= first.is_off_main_thread or other.is_off_main_thread
            continue
        if not (_is_close(a, b, scale) or (a.kind == lineage.WEIGHT and (is_rounded or awaits_mending))):
            return Finding(differing_values(first, other, a, b))
        drifts |= a.kind in (lineage.WEIGHT, lineage.GRADIENT)
    return Finding(_out_of_step(first, other, _DIFFERENT_TENSORS) if digests_differ else None, drifts)


_DIFFERENT_TENSORS = "reached a collective with different tensors, after different ops, passes or optimizer steps"


def _is_close(a: Claim, b: Claim, scale_of_gradients: float) -> bool:
    mine, theirs = a.value, b.value
    if not (isinstance(mine, Sample) and isinstance(theirs, Sample)):
        are_floats = isinstance(mine, float) and isinstance(theirs, float)
        return are_floats and math.isclose(mine, theirs, rel_tol=_TOLERANCE_OF_A_NUMBER)  # type: ignore[arg-type]
    if a.kind == lineage.GRADIENT:
        return mine.is_close_to(theirs, scale_of_gradients, _TOLERANCE_OF_A_GRADIENT)
    return mine.is_close_to(theirs, 0, _TOLERANCE_OF_A_WEIGHT) if a.kind == lineage.WEIGHT else mine.is_close_to(theirs)


def _rows(places: dict[int, str]) -> str:
    return "".join(f"\n  rank {rank}: {place}" for rank, place in sorted(places.items()))


def _sides(*sides: Evidence) -> str:
    return _rows({side.rank: side.place for side in sides})


def _threads(*sides: Evidence) -> str:
    return f". {_ONE_THREAD}" if any(side.is_off_main_thread for side in sides) else ""


def _out_of_step(first: Evidence, other: Evidence, how: str) -> str:
    return f"ranks {first.rank} and {other.rank} {how}:{_sides(first, other)}\n{_SAME_OPS}{_threads(first, other)}"


def waiting_for_each_other(places: dict[int, str]) -> str:
    return f"ranks wait for each other in different collectives:{_rows(places)}\n{_SAME_OPS}"


def racing_threads(place: str) -> str:
    return f"two threads communicate at once, in an order that may differ between ranks: {place}. {_ONE_THREAD}"


def differing_values(first: Evidence, other: Evidence, a: Claim, b: Claim) -> str:
    if isinstance(a.value, Sample) and isinstance(b.value, Sample):
        forms = [f"{list(sample.shape)} {sample.dtype}" for sample in (a.value, b.value)]
        how = f" ({forms[0]} with other values)" if forms[0] == forms[1] else f" ({forms[0]} against {forms[1]})"
    else:
        how = "" if a.kind == lineage.GENERATOR else f" ({a.value!r} against {b.value!r})"
    subject, advice = _WORDS[a.kind]
    line = a.line if a.line == b.line else f"{a.line} and {b.line}"
    return (
        f"the ranks were stopped before they could mix different values:{_sides(first, other)}\n"
        f"{line}: {a.user} reads {subject} that differs between ranks {first.rank} and {other.rank}{how}. "
        f"{advice}{_threads(first, other)}. {_SWITCH}"
    )
