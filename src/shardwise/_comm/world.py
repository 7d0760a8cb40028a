"""The World: all that belongs to this rank of this job. A dry run swaps it for another."""

from __future__ import annotations

import atexit
import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from shardwise._comm import c10d, startup
from shardwise._comm.backend import Backend
from shardwise._comm.settings import timeout as timeout
from shardwise._comm.transport import Ranks, Transport

_T = TypeVar("_T")
_P = ParamSpec("_P")
MOST_FULLY_CONNECTED = 32  # in a larger group, no rank talks to all others directly


class World:
    """A rank's transport, and its counters, modes and caches, which the layers above keep here through `local`."""

    backend: Backend
    transport: Transport

    def __init__(self, is_dry_run: bool = False) -> None:
        self.is_dry_run = is_dry_run
        self.default_group: object = None
        self.connections = 0
        self.keeps_lineages = False
        self.state: dict[object, Any] = {}
        self.plans: dict[tuple[Any, ...], Any] = {}  # dispatch's cache, which cannot afford a call of `local`

    def connect(self) -> None:
        """Use the default process group as it is now."""
        self.default_group = dist.group.WORLD
        self.transport = self.backend = Backend(startup.backend_of_new_groups(device()))
        self.connections += 1
        self.keeps_lineages = world_size() > 1 and not self.is_dry_run
        for callback in on_connect:
            callback()

    def disconnect(self) -> None:
        self.default_group = None
        del self.transport, self.backend


current = World()
on_connect: list[Callable[[], None]] = []


def local(make: Callable[[], _T]) -> Callable[[], _T]:
    """State that each world has for itself. The result gives the current world's, which `make` builds at first use."""

    def get() -> _T:
        try:
            return current.state[get]  # type: ignore[no-any-return]
        except KeyError:
            return current.state.setdefault(get, make())  # type: ignore[no-any-return]

    return get


def cached(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """A bounded cache, one for each world, for results that bake in this rank's place in a mesh."""
    cache: Callable[[], Any] = local(lambda: functools.lru_cache(maxsize=4096)(function))

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return cache()(*args, **kwargs)  # type: ignore[no-any-return]

    return call


def rank() -> int:
    """This process's rank in the job. It does not communicate, and works before the first mesh.

    Returns:
        A number from 0 to `world_size() - 1`.

    Examples:
        >>> sw.rank() in (0, 1)
        True
    """
    everyone = dist.group.WORLD
    return int(os.environ.get("RANK", "0")) if everyone is None else everyone.rank()


def world_size() -> int:
    """The number of ranks in the job. It does not communicate, and works before the first mesh.

    Returns:
        1 without a launcher.

    Examples:
        >>> sw.world_size()
        2
    """
    everyone = dist.group.WORLD
    return int(os.environ.get("WORLD_SIZE", "1")) if everyone is None else everyone.size()


def device() -> torch.device:
    """This rank's device. It does not communicate.

    Returns:
        The GPU of its local rank, or the CPU where there is no GPU.

    Examples:
        >>> torch.ones(2, device=sw.device()).device == sw.device()
        True
    """
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if "LOCAL_RANK" not in os.environ:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def is_joined() -> bool:
    return dist.is_initialized() and current.default_group is dist.group.WORLD


def join() -> None:
    """Adopt the default process group, or start it."""
    if is_joined():
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(device())
    if world_size() > MOST_FULLY_CONNECTED:
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")  # or each group would open a socket for every peer
    if not current.connections and not current.is_dry_run:
        atexit.register(startup.let_gloo_rest)  # first, so that it runs last
    if not dist.is_initialized():
        startup.start_default_group(world_size(), device())
        atexit.register(_leave, os.getpid())
    elif os.environ.get("SHARDWISE_TIMEOUT") and not is_simulated() and dist.group.WORLD is not None:
        dist.group.WORLD.set_timeout(timeout())
        c10d.default_store().set_timeout(timeout())
    current.connect()


def _leave(pid: int) -> None:
    if os.getpid() != pid:  # a forked child has none of the threads that a group waits for as it ends
        return
    if current.default_group is not None:
        current.disconnect()
    if dist.is_initialized():
        startup.end_groups()


def is_simulated() -> bool:
    """Whether the backend is torch's fake one, which moves no data and has no other ranks behind it."""
    return dist.is_initialized() and str(dist.get_backend()) == "fake"


def has_peers() -> bool:
    """Whether the job has started, and other processes are part of it."""
    return dist.is_initialized() and world_size() > 1 and not is_simulated()


def stages_through_cpu() -> bool:
    """Whether CUDA tensors travel by gloo."""
    return current.backend.stages_through_cpu


def group(ranks: Ranks) -> dist.ProcessGroup:
    """A group for the user's own collectives, which must not fall between ours."""
    return current.backend.group(ranks, "user")
