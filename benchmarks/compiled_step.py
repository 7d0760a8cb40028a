"""A compiled training step of a Llama, over eager hand-written code: shardwise run -n 2 benchmarks/compiled_step.py"""

import argparse
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._inductor.utils import fresh_cache
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard

import harness
import shardwise as sw
import tensor_parallel
import timing
import workload


class SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return functional.all_reduce(gradient.contiguous(), "sum", dist.group.WORLD)


class SumOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return functional.all_reduce(x, "sum", dist.group.WORLD)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


class Compiled(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()

        def run(ids: torch.Tensor, labels: torch.Tensor) -> Any:
            return model(ids, labels=labels)

        run.__code__ = run.__code__.replace()  # Dynamo caches by code object: none should wait for another's guards
        self.model, self.forward = model, torch.compile(run, dynamic=False)


def tensor_parallel_steps(options: argparse.Namespace, device: torch.device) -> timing.Steps:
    def build() -> nn.Module:
        return workload.build_llama(options.hidden)

    models = {"shardwise": Compiled(tensor_parallel.with_shardwise(build(), device))}
    if not options.alone:
        models["hand-compiled"] = Compiled(tensor_parallel.by_hand(build(), device, SumGradient, SumOutput))
        models["DTensor"] = Compiled(tensor_parallel.with_dtensor(build(), device))
    models = {"hand-written": tensor_parallel.by_hand(build(), device), **models}
    return {name: workload.training_step(m, options.batch, options.sequence, device) for name, m in models.items()}


def zero_3_steps(options: argparse.Namespace, device: torch.device) -> timing.Steps:
    """Both compile each layer. FSDP2 averages the ranks' gradients, and shardwise's loss is that of the whole batch."""
    mesh, models = sw.init_mesh(dp=-1), {name: workload.build_llama(options.hidden) for name in ("FSDP2", "shardwise")}
    for module in (*models["FSDP2"].to(device).model.layers, models["FSDP2"]):
        fully_shard(module, mesh=dist.init_device_mesh(device.type, (sw.world_size(),)))
    sw.fully_shard(models["shardwise"].to(device), mesh, "dp")
    ids = torch.randint(workload.VOCABULARY, (options.batch, options.sequence)).to(device)
    rows = sw.shard_tensor(ids, mesh, ["dp", None], device=device)

    def step_of(model: nn.Module, ids: torch.Tensor) -> Any:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        for layer in model.model.layers:
            layer.compile(dynamic=False)

        def step() -> torch.Tensor:
            (loss := model(ids, labels=ids).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            loss = loss.detach()
            return (
                loss
                if isinstance(loss, sw.DistTensor)
                else functional.all_reduce(loss, "sum", dist.group.WORLD) / mesh.size()
            )

        return step

    return {"FSDP2": step_of(models["FSDP2"], rows.local()), "shardwise": step_of(models["shardwise"], rows)}


def time_to_compile(options: argparse.Namespace, device: torch.device) -> None:
    """The first step, with empty caches. Kernels that both need are built by shardwise's, which goes first."""
    seconds = {}
    with fresh_cache():
        torch.compile(torch.sin)(torch.ones(4, device=device, requires_grad=True)).sum().backward()
        for name, prepare in (("shardwise", tensor_parallel.with_shardwise), ("one device", nn.Module.to)):
            model = Compiled(prepare(workload.build_llama(options.hidden), device))
            step, start = workload.training_step(model, options.batch, options.sequence, device), time.perf_counter()
            step()
            seconds[name] = [time.perf_counter() - start]
    harness.report(options, "Time to compile", dict(reversed(seconds.items())), "s")


def main() -> None:
    parser = harness.parser(__doc__, rounds=48)
    workload.add_options(parser)
    parser.add_argument("--free-wire", action="store_true", help="in one process, with collectives that move nothing")
    parser.add_argument("--alone", action="store_true", help="compile only shardwise's model, to save time")
    parser.add_argument("--work", choices=["tp", "zero3", "compile"], default="tp", help="what to time")
    options = parser.parse_args()
    if options.free_wire:
        harness.use_free_wire(2)
    device = harness.start(options)
    title = workload.describe(options) + ", free wire" * options.free_wire
    if options.work == "compile":
        time_to_compile(options, device)
    elif options.work == "zero3":
        timing.compare(options, f"Compiled ZeRO 3, {title}", zero_3_steps(options, device), device)
    else:
        results = timing.interleave(tensor_parallel_steps(options, device), options.rounds, device)
        timing.report(options, f"Compiled, {title}", results)
        if not options.alone:
            timing.report(
                options, f"Compiled, {title}", {name: results[name] for name in ("hand-compiled", "shardwise")}
            )
        timing.check_losses(results)


if __name__ == "__main__":
    main()
