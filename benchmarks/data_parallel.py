"""Data parallel and ZeRO 3 steps of a Llama against DDP and FSDP2: shardwise run -n 2 benchmarks/data_parallel.py"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, init_device_mesh

import harness
import memory
import shardwise as sw
import timing
import workload


class OwnRows(nn.Module):
    """Gives a model its rank's rows of the whole batch."""

    def __init__(self, model: nn.Module, pick: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.model, self.pick = model, pick

    def forward(self, ids: torch.Tensor, labels: torch.Tensor) -> Any:
        ids = self.pick(ids)
        return self.model(ids, labels=ids)


class MeanLoss:
    """PyTorch's wrappers give each rank its own loss. They are averaged when read, after the clock has stopped."""

    def __init__(self, loss: torch.Tensor) -> None:
        self.loss = loss

    def item(self) -> float:
        dist.all_reduce(self.loss)
        return self.loss.item() / dist.get_world_size()


def with_ddp(model: nn.Module, device: torch.device) -> nn.Module:
    """Its fastest form: gradients are views of the buckets, and the constant buffers are not sent again."""
    options = {"gradient_as_bucket_view": True, "forward_sync_buffers": False}
    return nn.parallel.DistributedDataParallel(model.to(device), **options)


def with_fsdp(model: nn.Module, device: torch.device) -> nn.Module:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in [*model.to(device).get_decoder().layers, model]:
        fsdp.fully_shard(module, mesh=mesh)
    return model


def with_zero(model: nn.Module, device: torch.device) -> nn.Module:
    return sw.fully_shard(model, sw.init_mesh(dp=-1), "dp").to(device)


PEERS = {"DDP": with_ddp, "FSDP2": with_fsdp}
OURS = {"data parallel": lambda model, device: model.to(device), "ZeRO 3": with_zero}


def make_step(name: str, model: nn.Module, options: argparse.Namespace, device: torch.device) -> memory.Step:
    mesh = sw.init_mesh(dp=-1)

    def pick(ids: torch.Tensor) -> torch.Tensor:
        if name in PEERS:
            return ids.chunk(sw.world_size())[sw.rank()]
        return sw.shard_tensor(ids, mesh, ["dp", None], device=device)

    model = OwnRows((PEERS | OURS)[name](model, device), pick)
    step = workload.training_step(model, options.batch, options.sequence, device)
    return (lambda: MeanLoss(step())) if name in PEERS else step


def parse_options(description: str | None) -> tuple[argparse.Namespace, torch.device]:
    parser = harness.parser(description, rounds=30)
    workload.add_options(parser)
    options = parser.parse_args()
    if options.batch % sw.world_size():
        raise SystemExit(f"give a --batch that {sw.world_size()} ranks divide evenly")
    return options, harness.start(options)


def main() -> None:
    options, device = parse_options(__doc__)

    def make(name: str, hidden: int) -> memory.Step:
        return make_step(name, workload.build_llama(hidden), options, device)

    peaks = memory.peaks(("FSDP2", "ZeRO 3"), make, options.hidden, device)
    harness.report_peaks(options, "Peak memory of a ZeRO 3 step", peaks)
    for peer, ours in zip(PEERS, OURS, strict=True):
        steps = {name: make(name, options.hidden) for name in (peer, ours)}
        timing.compare(options, f"Step, {workload.describe(options)}, {ours}", steps, device)


if __name__ == "__main__":
    main()
