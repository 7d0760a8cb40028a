"""Time contenders in turns, so that a machine's drift reaches all of them alike."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

WARMUP_ROUNDS = 3
LOSS_TOLERANCE = 1e-4


@dataclasses.dataclass
class Series:
    """One contender's measurements, one for each round."""

    seconds: list[float] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)


def interleave(
    steps: Mapping[str, Callable[[], torch.Tensor]], rounds: int, device: torch.device, warmup: int = WARMUP_ROUNDS
) -> dict[str, Series]:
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


def check_losses(results: Mapping[str, Series], base: str) -> float:
    """The largest difference from the base's losses. Times mean nothing if it is large, so that raises."""
    differences = {
        name: (torch.tensor(series.losses) - torch.tensor(results[base].losses)).abs().max().item()
        for name, series in results.items()
    }
    for name, difference in differences.items():
        if not difference <= LOSS_TOLERANCE:
            raise AssertionError(f"the losses of {name} and {base} differ by {difference:.2g}")
    return max(differences.values())


def table(results: Mapping[str, Series], base: str) -> str:
    """Median times, and the median and quartiles of each round's ratio to the base."""
    lines = [f"{'':14}{'ms':>8}{'ratio':>8}   quartiles"]
    for name, series in results.items():
        ratios = [mine / theirs for mine, theirs in zip(series.seconds, results[base].seconds)]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        spread = "" if name == base else f"   {low:.3f} to {high:.3f}"
        lines.append(f"{name:14}{statistics.median(series.seconds) * 1e3:8.1f}{median:8.3f}{spread}")
    return "\n".join(lines)
