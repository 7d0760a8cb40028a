"""The peak memory of a model's steps. On the CPU it is resident memory, and needs Linux and glibc."""

import ctypes
import gc
import pathlib
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

Step = Callable[[], Any]
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_MMAP_THRESHOLD = 32 * 2**20
TINY_HIDDEN = 24


def resident_bytes(field: str = "VmRSS") -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", pathlib.Path("/proc/self/status").read_text())[0])


def peak_bytes(make: Callable[[], Step], device: torch.device) -> int:
    """The most that any rank holds for the model in its second and third step."""
    is_cuda = device.type == "cuda"
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = torch.cuda.memory_allocated() if is_cuda else resident_bytes()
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


def peaks(names: Iterable[str], make: Callable[[str, int], Step], hidden: int, device: torch.device) -> dict[str, int]:
    """`make(name, hidden)` builds a contender's model and returns its step."""
    # Tensors get mappings of their own, so that resident memory follows them closely.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 2**16)
    for name in names:
        make(name, TINY_HIDDEN)()  # imports and caches are no part of a model's memory
    found = {name: peak_bytes(lambda name=name: make(name, hidden), device) for name in names}
    # The values that glibc settles on by itself in such a program.
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD)
    libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_MMAP_THRESHOLD)
    return found
