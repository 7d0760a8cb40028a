"""The job's ranks: starting or adopting the default process group, and the groups inside it."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwise import _internals

_DEFAULT_TIMEOUT_SECONDS = 1800
_groups: dict[tuple[int | str, ...], dist.ProcessGroup] = {}
# Hashing thousands of ranks costs more than an op, and plans ask with the same tuple each time.
_by_identity: dict[tuple[int, str], tuple[tuple[int, ...], dist.ProcessGroup]] = {}
_MOST_BY_IDENTITY = 256
_joined: object = None


def rank() -> int:
    """This process's rank in the job. It never communicates, and works before the first mesh."""
    everyone = dist.group.WORLD
    return int(os.environ.get("RANK", "0")) if everyone is None else everyone.rank()


def world_size() -> int:
    """The number of ranks in the job: 1 without a launcher."""
    everyone = dist.group.WORLD
    return int(os.environ.get("WORLD_SIZE", "1")) if everyone is None else everyone.size()


def device() -> torch.device:
    """This rank's device: the GPU of its local rank, or the CPU where there is no GPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if "LOCAL_RANK" not in os.environ:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def timeout() -> timedelta:
    text = os.environ.get("SHARDWISE_TIMEOUT") or str(_DEFAULT_TIMEOUT_SECONDS)
    with contextlib.suppress(ValueError, OverflowError):
        if float(text) > 0:  # to the backends, 0 means no limit
            return timedelta(seconds=max(float(text), 0.001))
    raise ValueError(f"SHARDWISE_TIMEOUT is {text!r}; set it to a positive number of seconds")


def join() -> bool:
    """Adopt the default process group or start it. Returns whether this call was the first to."""
    global _joined
    if dist.is_initialized() and _joined is dist.group.WORLD:
        return False
    if torch.cuda.is_available():
        torch.cuda.set_device(device())
    if not dist.is_initialized():
        if world_size() > 1:
            dist.init_process_group(_preferred_backend(), timeout=timeout())
        else:
            dist.init_process_group(_preferred_backend(), store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(_leave, os.getpid())
    elif os.environ.get("SHARDWISE_TIMEOUT") and not is_simulated() and dist.group.WORLD is not None:
        dist.group.WORLD.set_timeout(timeout())
        _internals.default_store().set_timeout(timeout())
    _forget_groups()
    _joined = dist.group.WORLD
    return True


def _leave(pid: int) -> None:
    global _joined
    if os.getpid() != pid:  # a forked child has none of the threads that a group waits for as it ends
        return
    _forget_groups()
    _joined = None
    if dist.is_initialized():
        dist.destroy_process_group()


def _forget_groups() -> None:
    _groups.clear()
    _by_identity.clear()


def _preferred_backend() -> str:
    """NCCL refuses two ranks on one GPU, so ranks that must share one use gloo."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    has_own_gpu = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) <= gpus
    return "cpu:gloo,cuda:nccl" if has_own_gpu and dist.is_nccl_available() else "gloo"


def is_simulated() -> bool:
    """Whether the backend is torch's fake one, which moves no data and has no other ranks behind it."""
    return str(dist.get_backend()) == "fake"


def _backend() -> str:
    adopted = str(dist.get_backend())
    if adopted in ("gloo", "fake"):
        return adopted
    return "cpu:gloo,cuda:nccl" if "nccl" in adopted else _preferred_backend()


def stages_through_cpu() -> bool:
    """Whether CUDA tensors travel by gloo, which offers only some of its collectives for them."""
    return _backend() == "gloo"


def group(ranks: tuple[int, ...], purpose: str = "") -> dist.ProcessGroup:
    """The group of `ranks`, in that order, one for each purpose. Its members make it together, when they first ask."""
    known = _by_identity.get((id(ranks), purpose))
    if known is not None:
        return known[1]
    key: tuple[int | str, ...] = (*ranks, purpose) if purpose else ranks
    if len(_by_identity) >= _MOST_BY_IDENTITY:
        _by_identity.clear()
    found = _groups.get(key)
    if found is None:
        name = "shardwise-" + hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        found = _groups[key] = _internals.new_member_group(ranks, _backend(), name, timeout())
    _by_identity[id(ranks), purpose] = ranks, found
    return found
