"""Memory over steps that each have a new shape: shardwise run -n 2 benchmarks/pipeline_memory.py [--sub-mesh]"""

import gc
from collections.abc import Callable

import psutil
import torch
from torch import nn

import harness
import shardwise as sw


def in_stages(model: nn.Module) -> Callable[[torch.Tensor], object]:
    pipe = sw.Pipeline(model, sw.init_mesh(pp=-1), "pp")
    return lambda x: pipe.step(lambda model, x: model(x).square().mean(), [x])


def on_last_rank(model: nn.Module) -> Callable[[torch.Tensor], object]:
    """The first rank, whose memory is shown, is outside the mesh."""
    mesh = sw.init_mesh(pp=-1)[-1]
    for layer in model.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, sw.shard_tensor(weight, mesh, [None] * weight.ndim))
    return lambda x: model(x).square().mean().backward()


def main() -> None:
    parser = harness.parser(__doc__, rounds=8)
    parser.add_argument("--steps", type=int, default=500, help="in each round")
    parser.add_argument("--sub-mesh", action="store_true", help="no pipeline: a rank outside the model's mesh")
    options = parser.parse_args()
    harness.start(options)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(2)))
    run = (on_last_rank if options.sub_mesh else in_stages)(model)
    harness.say(f"{'steps':>8}{'MiB':>8}{'objects':>10}")
    for step in range(1, options.rounds * options.steps + 1):
        run(torch.ones(step // 64 + 1, step % 64 + 1, 2))
        if not step % options.steps:
            gc.collect()
            harness.say(f"{step:8}{psutil.Process().memory_info().rss / 2**20:8.0f}{len(gc.get_objects()):10}")


if __name__ == "__main__":
    main()
