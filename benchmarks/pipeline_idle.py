"""Each schedule's idle time, if all work is a sleep: shardwise run -n 4 benchmarks/pipeline_idle.py"""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import harness
import shardwise as sw
import timing

LAYERS_ON_A_RANK = 2


class Sleep(torch.autograd.Function):
    """Takes its time in backward, and with `in_forward` there too."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, seconds: float, in_forward: bool) -> torch.Tensor:
        ctx.seconds = seconds
        time.sleep(seconds * in_forward)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        time.sleep(ctx.seconds)
        return gradient, None, None


class Layer(nn.Module):
    """Its forward, its input's gradient and its weight's gradient take the same time, as those of a product do."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.weight, self.seconds = nn.Parameter(torch.ones(4)), seconds

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return Sleep.apply(x, self.seconds, True) * Sleep.apply(self.weight, self.seconds, False)


def loss_of(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    # The first stage, too, is to have an input's gradient to compute.
    return model(x + 0 * model[0].weight).square().mean()


def pipelined(schedule: str, microbatches: list[torch.Tensor], seconds: float) -> Callable[[], torch.Tensor]:
    mesh = sw.init_mesh(pp=-1)
    layers = [Layer(seconds / LAYERS_ON_A_RANK) for _ in range(LAYERS_ON_A_RANK * mesh.size("pp"))]
    pipe = sw.Pipeline(nn.Sequential(*layers), mesh, "pp", schedule=schedule)
    for layer in layers:  # following another stage's layer takes no time
        layer.seconds *= layer.weight.process_mesh in pipe.meshes[pipe.stage :: mesh.size("pp")]
    return lambda: pipe.step(loss_of, microbatches)


def main() -> None:
    parser = harness.parser(__doc__, rounds=5)
    parser.add_argument("--microbatches", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=0.1, help="of a rank's forward of one micro-batch")
    options = parser.parse_args()
    harness.start(options)
    microbatches = list(torch.ones(options.microbatches, 4, device=sw.device()))
    steps = {name: pipelined(name, microbatches, options.seconds) for name in ("1f1b", "interleaved", "zero_bubble")}
    results = timing.interleave(steps, options.rounds, sw.device(), warmup=2)  # the first two may watch for effects
    work = 3 * options.microbatches * options.seconds
    idle = {name: [1e3 * (seconds - work) for seconds in series.seconds] for name, series in results.items()}
    harness.report(options, f"idle time, {options.microbatches} micro-batches on {sw.world_size()} ranks", idle, "ms")
    timing.check_losses(results)


if __name__ == "__main__":
    main()
