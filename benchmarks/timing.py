"""Time contenders in turns, so that a machine's drift reaches all of them alike."""

import argparse
import dataclasses
import itertools
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

import harness

Steps = Mapping[str, Callable[[], torch.Tensor]]
WARMUP_ROUNDS = 3
LOSS_TOLERANCE = 1e-4


@dataclasses.dataclass
class Series:
    """One contender's measurements, one for each round."""

    seconds: list[float] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)


def interleave(steps: Steps, rounds: int, device: torch.device, warmup: int = WARMUP_ROUNDS) -> dict[str, Series]:
    """Call on all ranks. A step's time is that of its slowest rank."""
    results = {name: Series() for name in steps}
    # Every order in turn, so that none always inherits the same neighbour's caches.
    orders = itertools.cycle(itertools.permutations(steps))
    for order in itertools.islice(orders, warmup + rounds):
        for name in order:
            dist.all_reduce(torch.zeros(1))
            start = time.perf_counter()
            loss = steps[name]()
            if device.type == "cuda":
                torch.cuda.synchronize()
            seconds = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
            results[name].seconds.append(seconds.item())
            results[name].losses.append(loss.item())
    return {name: Series(series.seconds[warmup:], series.losses) for name, series in results.items()}


def check_losses(results: Mapping[str, Series]) -> None:
    """Times mean nothing if a contender's losses are not those of the first, so that raises."""
    base = next(iter(results))
    differences = {
        name: (torch.tensor(series.losses) - torch.tensor(results[base].losses)).abs().max().item()
        for name, series in results.items()
    }
    for name, difference in differences.items():
        if not difference <= LOSS_TOLERANCE:
            raise AssertionError(f"the losses of {name} and {base} differ by {difference:.2g}")
    harness.say(f"The losses agree within {max(differences.values()):.1e}.")


def report(options: argparse.Namespace, title: str, results: Mapping[str, Series], per: int = 1) -> None:
    """`per` is how many times a step repeats the work."""
    times = {name: [1e3 * seconds / per for seconds in series.seconds] for name, series in results.items()}
    harness.report(options, title, times, "ms")


def compare(options: argparse.Namespace, title: str, steps: Steps, device: torch.device, per: int = 1) -> None:
    """Time the steps against the first of them."""
    results = interleave(steps, options.rounds, device)
    report(options, title, results, per)
    check_losses(results)
