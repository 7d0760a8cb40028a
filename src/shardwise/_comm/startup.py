"""Starting the job's default process group on a backend that all ranks choose together, and ending it."""

from __future__ import annotations

import contextlib
import itertools
import os
import pathlib
import re
import sys
import time
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwise._comm import c10d, settings
from shardwise._utils.exits import has_failed

_WITH_NCCL = "cpu:gloo,cuda:nccl"
_TIME_TO_LEAVE_TOGETHER = timedelta(seconds=2)
_MOST_SECONDS_FOR_GLOO_TO_REST = 5.0
_meetings = itertools.count()


def _own_keys(store: dist.Store) -> dist.Store:
    """A restarted job may find the store of the one before."""
    return dist.PrefixStore(f"shardwise/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meetings)}", store)


def _meet(keys: dist.Store, size: int, timeout: timedelta) -> None:
    if keys.add("arrived", 1) == size:
        keys.set("met", "")
    keys.wait(["met"], timeout)


def _choose_backend(store: dist.Store, size: int, device: torch.device) -> str:
    """NCCL needs a GPU for each rank. Counting those in sight would not tell: a scheduler may show each rank one."""
    keys, has_gpu = _own_keys(store), device.type == "cuda" and dist.is_nccl_available()
    if not has_gpu or keys.add(f"gpu/{torch.cuda.get_device_properties(device).uuid}", 1) > 1:
        keys.set("without nccl", "")
    _meet(keys, size, settings.timeout())
    if not keys.check(["without nccl"]):
        return _WITH_NCCL
    if has_gpu and keys.add("warned", 1) == 1:
        warnings.warn(
            "some ranks share a GPU or have none, so CUDA tensors travel by gloo, through the host; "
            "for NCCL, start one rank for each GPU",
            stacklevel=1,
        )
    return "gloo"


def start_default_group(size: int, device: torch.device) -> None:
    store: dist.Store = dist.HashStore()
    rank = 0
    if size > 1:
        store, rank, size = next(dist.rendezvous("env://", timeout=settings.timeout()))
        store.set_timeout(settings.timeout())
    backend, keys = _choose_backend(store, size, device), _own_keys(store)
    dist.init_process_group(backend, store=keys, rank=rank, world_size=size, timeout=settings.timeout())


def backend_of_new_groups(device: torch.device) -> str:
    adopted = str(dist.get_backend())
    if adopted in ("gloo", "fake"):
        return adopted
    return _WITH_NCCL if "nccl" in adopted else _choose_backend(c10d.default_store(), dist.get_world_size(), device)


def end_groups() -> None:
    """NCCL's orderly end waits for all ranks, so it is only for ranks that are all ending, and none with an error."""
    is_orderly = "nccl" not in str(dist.get_backend())
    with contextlib.suppress(dist.DistError):
        if not is_orderly and not has_failed():
            _meet(dist.PrefixStore("leaving", c10d.default_store()), dist.get_world_size(), _TIME_TO_LEAVE_TOGETHER)
            is_orderly = True
    if is_orderly:
        dist.destroy_process_group()
    else:
        c10d.abort_all()


def let_gloo_rest() -> None:
    """Return once no thread of gloo's wants the GIL, which it would abort the process to get while Python is ending.

    Such a thread frees a collective's tensors after the wait has returned. It is joined only when its group is freed,
    and the default group seldom is: some of torch's modules keep it as a default argument.
    """
    deadline, before = time.monotonic() + _MOST_SECONDS_FOR_GLOO_TO_REST, None
    while (now := _activity_of_gloo()) and time.monotonic() < deadline:
        if now == before and not any("running" in state for state in now):
            return
        before = now
        time.sleep(2 * sys.getswitchinterval())  # a thread that waits for the GIL wakes within one


def _activity_of_gloo() -> list[str]:
    """For each of its threads that runs collectives: whether it sleeps, and how often it has."""
    found = []
    for path in pathlib.Path("/proc/self/task").glob("*/status"):
        with contextlib.suppress(OSError):
            if "pt_gloo_runloop" in (status := path.read_text()):
                found += re.findall(r"(?m)^(?:State|voluntary_ctxt_switches):.*", status)
    return found
