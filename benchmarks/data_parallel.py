"""Data parallel and ZeRO 3 steps of a Llama against DDP and FSDP2: shardwise run -n 2 benchmarks/data_parallel.py"""

import argparse
import ctypes
import gc
import pathlib
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, init_device_mesh

import shardwise as sw
import timing
import workload

Step = Callable[[], Any]
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_MMAP_THRESHOLD = 32 * 2**20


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
    for module in [*model.to(device).model.layers, model]:
        fsdp.fully_shard(module, mesh=mesh)
    return model


def with_zero(model: nn.Module, device: torch.device) -> nn.Module:
    return sw.fully_shard(model, sw.init_mesh(dp=-1), "dp").to(device)


PEERS = {"DDP": with_ddp, "FSDP2": with_fsdp}
OURS = {"data parallel": lambda model, device: model.to(device), "ZeRO 3": with_zero}


def make_step(name: str, options: argparse.Namespace, device: torch.device) -> Step:
    mesh = sw.init_mesh(dp=-1)

    def pick(ids: torch.Tensor) -> torch.Tensor:
        if name in PEERS:
            return ids.chunk(sw.world_size())[sw.rank()]
        return sw.shard_tensor(ids, mesh, ["dp", None], device=device)

    model = OwnRows((PEERS | OURS)[name](workload.build_llama(options.hidden), device), pick)
    step = workload.training_step(model, options.batch, options.sequence, device)
    return (lambda: MeanLoss(step())) if name in PEERS else step


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", pathlib.Path("/proc/self/status").read_text())[0])


def peak_bytes(make: Callable[[], Step], device: torch.device) -> int:
    """The most that any rank holds for the model in its second and third step. On the CPU it needs Linux and glibc."""
    is_cuda = device.type == "cuda"
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = torch.cuda.memory_allocated() if is_cuda else resident_bytes("VmRSS")
    step = make()
    step()
    gc.collect()
    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
    else:
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    step(), step()
    peak = torch.tensor((torch.cuda.max_memory_allocated() if is_cuda else resident_bytes("VmHWM")) - before)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)


def measure_peaks(names: tuple[str, ...], options: argparse.Namespace, device: torch.device) -> dict[str, int]:
    # Tensors get mappings of their own, so that resident memory follows them closely.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 2**16)
    tiny = argparse.Namespace(**vars(options) | {"hidden": 24})
    for name in names:
        make_step(name, tiny, device)()  # imports and caches are no part of a model's memory
    peaks = {name: peak_bytes(lambda name=name: make_step(name, options, device), device) for name in names}
    # The values that glibc settles on by itself in such a program.
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD)
    libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_MMAP_THRESHOLD)
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workload.add_options(parser)
    parser.add_argument("--rounds", type=int, default=30, help="timed steps of each contender")
    options = parser.parse_args()
    sw.init_mesh(dp=-1)
    if options.rounds < 2 or options.batch % sw.world_size():
        raise SystemExit(f"give at least 2 --rounds, and a --batch that {sw.world_size()} ranks divide evenly")
    torch.set_num_threads(1)
    device = sw.device() if options.device == "cuda" else torch.device("cpu")

    peaks = measure_peaks(("FSDP2", "ZeRO 3"), options, device)
    lines = [
        f"Llama, hidden {options.hidden}, {workload.LAYERS} layers, batch {options.batch} x {options.sequence}",
        f"{sw.world_size()} ranks on {device.type}, torch {torch.__version__}, {options.rounds} rounds",
    ]
    for pair in zip(PEERS, OURS, strict=True):
        results = timing.interleave({name: make_step(name, options, device) for name in pair}, options.rounds, device)
        lines += [
            timing.table(results, pair[0]),
            f"The losses agree within {timing.check_losses(results, pair[0]):.1e}.",
        ]
    lines += [f"{'peak':14}{'MiB':>8}{'ratio':>8}"]
    lines += [f"{name:14}{peak / 2**20:8.1f}{peak / peaks['FSDP2']:8.3f}" for name, peak in peaks.items()]
    if sw.rank() == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    main()
