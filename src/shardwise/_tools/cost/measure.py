"""Measure the machine that a job runs on, in a few seconds."""

from __future__ import annotations

import os
import socket
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from shardwise import _internals
from shardwise._comm import background, collectives, mesh, world
from shardwise._tensor.create import shard_tensor
from shardwise._tools.cost.machine import Link, Machine
from shardwise._tools.display import dtype_text

_SECONDS_FOR_A_FIGURE = 0.1


def measure() -> Machine:
    """All ranks call it, and each gets the figures of the slowest. They work at once, as they will in a step."""
    mesh.start()
    everyone, device = collectives.all_ranks(), world.device()
    hosts = collectives.gather_objects(socket.gethostname(), everyone)
    local = tuple(rank for rank in everyone if hosts[rank] == hosts[world.rank()])
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        found = _measure_alone(device, len(local))
        within = _link(_pair_among(local), device)
        peers = tuple(rank for rank in everyone if hosts[:rank].count(hosts[rank]) == local.index(world.rank()))
        between = _link(_pair_among(peers), device)
        overlap = _overlap(_pair_among(peers if len(local) == 1 else local), device)
    rows = collectives.gather_objects((found, within, between, overlap), everyone)
    slowest = {name: min(row[0][name] for row in rows) for name in found}
    links: list[list[Any]] = [[row[place] for row in rows if row[place]] for place in (1, 2)]
    within, between = (Link(min(b for b, _ in each), max(t for _, t in each)) if each else None for each in links)
    return Machine(
        device=device.type,
        memory=int(slowest.pop("memory")),
        memory_bandwidth=slowest.pop("memory_bandwidth"),
        offload_bandwidth=slowest.pop("offload_bandwidth"),
        draws=slowest.pop("draws"),
        op_seconds=1 / slowest.pop("ops"),
        flops=slowest,
        ranks_per_host=max(map(hosts.count, set(hosts))),
        within_host=within or between or Machine.within_host,
        between_hosts=between,
        overlap=statistics.fmean(row[3] for row in rows),
    )


def _seconds(run: Callable[[], Any], device: torch.device, rounds: int | None = None) -> float:
    """The median of one run. What all ranks must do equally often takes `rounds`, and does not go by the clock."""
    times: list[float] = []
    while len(times) < (rounds or 2) or (not rounds and sum(times) < _SECONDS_FOR_A_FIGURE):
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _measure_alone(device: torch.device, neighbours: int) -> dict[str, float]:
    """Rates, so that the least is the slowest."""
    is_gpu = device.type == "cuda"
    found = {}
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        size, seconds = 64, 0.0
        while seconds < 0.002 and size < 8192:  # a dtype without hardware support is a hundred times slower
            size *= 2
            left, right = torch.ones(2, size, size, dtype=dtype, device=device)
            seconds = _seconds(lambda: F.linear(left, right), device, rounds=3)  # noqa: B023
        found[dtype_text(dtype)] = 2 * size**3 / _seconds(lambda: F.linear(left, right), device)  # noqa: B023
    rows = torch.ones(2, 2**26, device=device) if is_gpu else torch.ones(32, 2**20, device=device)  # beyond any cache
    large, result = rows[0], torch.zeros_like(rows)
    found["memory_bandwidth"] = 2 * rows.nbytes / _seconds(lambda: torch.mul(rows, 2, out=result), device)
    on_host = torch.ones(len(large), device="cpu", pin_memory=is_gpu)
    found["offload_bandwidth"] = large.nbytes / _seconds(lambda: on_host.copy_(large), device)
    dice = torch.Generator(device).manual_seed(0)
    found["draws"] = len(large) / _seconds(lambda: large.bernoulli_(0.9, generator=dice), device)
    step = _small_step(device)
    seconds = _seconds(step, device, rounds=200)
    with _Kernels() as kernels:  # type: ignore[no-untyped-call]
        step()
    found["ops"] = kernels.count / seconds
    if is_gpu:  # leave room for the context, NCCL's buffers and fragmentation
        found["memory"] = 0.9 * torch.cuda.get_device_properties(device).total_memory
    else:
        found["memory"] = 0.9 * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / neighbours
    return found


class _Kernels(_internals.TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **kwargs or {})


def _small_step(device: torch.device) -> Callable[[], None]:
    """Ops on DistTensors that are too small to take any time but the host's."""
    rows = shard_tensor(torch.ones(4, 2, 8, device=device), mesh.init_mesh(all=-1), [None, None, None])
    layer, seed = torch.nn.utils.skip_init(torch.nn.Linear, 8, 8, device=device), torch.ones_like(rows)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    return lambda: layer(F.silu(layer(rows)) * 2 + rows).backward(seed)


def _pair_among(ranks: collectives.Ranks) -> collectives.Ranks:
    first = ranks.index(world.rank()) // 2 * 2
    return ranks[first : first + 2]


def _link(pair: collectives.Ranks, device: torch.device) -> Link | None:
    """An all-reduce of two ranks sends its buffer once."""
    if len(pair) < 2:
        return None
    small, large = (
        torch.zeros(256, device=device),
        torch.zeros(2**24 if device.type == "cuda" else 2**20, device=device),
    )
    latency = _seconds(lambda: collectives.all_reduce(small, pair), device, rounds=40)
    seconds = _seconds(lambda: collectives.all_reduce(large, pair), device, rounds=12)
    return Link(large.nbytes / max(seconds - latency, seconds / 2), latency)


def _overlap(pair: collectives.Ranks, device: torch.device) -> float:
    """CPU ranks communicate on the cores with which they compute."""
    if len(pair) < 2 or device.type == "cpu":
        return 0.0
    buffer, matrix = torch.zeros(2**24, device=device), torch.ones(256, 256, dtype=torch.bfloat16, device=device)
    while len(matrix) < 4096 and _seconds(lambda: F.linear(matrix, matrix), device, rounds=3) < 0.002:  # noqa: B023
        matrix = matrix.repeat(2, 2)

    def both() -> None:
        wait = background.start_sum(buffer, pair)
        F.linear(matrix, matrix)
        wait()

    runs = (lambda: background.start_sum(buffer, pair)(), lambda: F.linear(matrix, matrix), both)
    sending, computing, together = (_seconds(run, device, rounds=6) for run in runs)
    return min(1.0, max(0.0, (sending + computing - together) / min(sending, computing)))
