"""Time a pipelined training step of a Llama against one rank: shardwise run -n 2 benchmarks/pipeline_step.py"""

from collections.abc import Callable

import torch
from torch import nn

import harness
import shardwise as sw
import timing
import workload

BASE = "one rank"


def loss_of(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return model(ids, labels=ids).loss


def with_optimizer(model: nn.Module, accumulate: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> torch.Tensor:
        loss = accumulate()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def on_first_rank(model: nn.Module, microbatches: list[torch.Tensor]) -> Callable[[], torch.Tensor]:
    """The other ranks idle, so that this one has the machine to itself."""

    def accumulate() -> torch.Tensor:
        mean = torch.zeros((), device=microbatches[0].device)
        for ids in microbatches if sw.rank() == 0 else ():
            share = loss_of(model, ids) / len(microbatches)
            share.backward()
            mean += share.detach()
        return mean

    return with_optimizer(model, accumulate)


def pipelined(model: nn.Module, microbatches: list[torch.Tensor], schedule: str) -> Callable[[], torch.Tensor]:
    pipe = sw.Pipeline(model, sw.init_mesh(pp=-1), "pp", schedule=schedule)
    return with_optimizer(model, lambda: pipe.step(loss_of, microbatches))


def main() -> None:
    parser = harness.parser(__doc__, rounds=6)
    workload.add_options(parser)
    parser.add_argument("--microbatches", type=int, default=8)
    options = parser.parse_args()
    harness.start(options)
    device = sw.device()
    if options.device != device.type:
        raise SystemExit(f"a Pipeline runs on each rank's own device; use --device {device.type}")

    shape = (options.microbatches, options.batch, options.sequence)
    microbatches = list(torch.randint(workload.VOCABULARY, shape).to(device))
    steps = {BASE: on_first_rank(workload.build_llama(options.hidden).to(device), microbatches)}
    steps |= {name: pipelined(workload.build_llama(options.hidden), microbatches, name) for name in ("1f1b", "gpipe")}
    results = timing.interleave(steps, options.rounds, device, warmup=1)  # a step is many passes already
    timing.report(options, f"{options.microbatches} micro-batches, {workload.describe(options)}", results)
    if sw.rank() == 0:
        timing.check_losses(results)


if __name__ == "__main__":
    main()
