"""Measure a training run, and print it beside the same run on one device."""

import collections
import resource
import sys
from collections.abc import Iterable
from typing import Any, TypedDict

import torch
import torch.distributed as dist

import shardwise as sw


class Run(TypedDict):
    losses: list[float]
    state_bytes: int
    peak_bytes: int
    collectives: list[tuple[str, int, int]]  # kind, bytes of each, count


def measure(losses: list[float], optimizer: torch.optim.Optimizer, records: Iterable[Any]) -> Run:
    """`records` are those of a trace."""
    counts = collections.Counter((record.kind, record.nbytes) for record in records)
    tensors = [tensor for parameter, state in optimizer.state.items() for tensor in (parameter, *state.values())]
    tensors = [t for t in tensors if not isinstance(t, sw.DistTensor) or t.process_mesh.coordinate is not None]
    blocks = [tensor.local() if isinstance(tensor, sw.DistTensor) else tensor for tensor in tensors]
    return Run(
        losses=losses,
        state_bytes=sum(block.untyped_storage().nbytes() for block in blocks),
        peak_bytes=peak_bytes(),
        collectives=[(kind, size, count) for (kind, size), count in counts.most_common()],
    )


def peak_bytes() -> int:
    if sw.device().type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def show(run: Run, baseline: Run | None, layers: int) -> None:
    """Call on all ranks; rank 0 prints."""
    runs: list[Any] = [None] * sw.world_size()
    dist.all_gather_object(runs, run)
    if sw.rank() != 0:
        return
    show_losses(run["losses"], baseline["losses"] if baseline else None)

    print(f"\n{'memory, MB':12}{'peak':>8}{'parameters and optimizer state':>33}")
    named = {"one device": baseline} if baseline else {}
    for name, each in (named | {f"rank {rank}": each for rank, each in enumerate(runs)}).items():
        share = f" ({each['state_bytes'] / baseline['state_bytes']:.1%})" if baseline else ""
        state = f"{each['state_bytes'] / 1e6:,.1f}{share}"
        print(f"{name:12}{each['peak_bytes'] / 1e6:8,.0f}{state:>33}")

    print(f"\ncollectives of the last step on rank 0 ({layers} decoder layers)")
    for kind, size, count in run["collectives"]:
        print(f"{count:6} x {kind} of {size:,} bytes")
    if not run["collectives"]:
        print("  none")


def show_losses(losses: list[float], expected: list[float] | None) -> None:
    print(f"\nstep{'loss':>12}" + (f"{'one device':>12}{'difference':>12}" if expected else ""))
    for step, loss in enumerate(losses):
        beside = f"{expected[step]:12.6f}{abs(loss - expected[step]):12.1e}" if step < len(expected or ()) else ""
        print(f"{step + 1:4}{loss:12.6f}{beside}")
