"""A world of any size in one process, on torch's fake backend. The job's own world is set aside meanwhile."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

import torch.distributed as dist

from shardwise import _internals
from shardwise._comm import world

# Nobody will ever answer a rank that waits for a notice.
_ENVIRONMENT = {"SHARDWISE_TIMEOUT": "0.1"}
NoAnswer = dist.DistStoreError


@contextlib.contextmanager
def simulated(ranks: int, rank: int) -> Iterator[None]:
    joined, groups, excepthook = world._joined, dict(world._groups), sys.excepthook
    environment = {name: os.environ.get(name) for name in _ENVIRONMENT}
    with _internals.fake_world(ranks, rank):
        os.environ.update(_ENVIRONMENT)
        world._forget_groups()
        world._joined = dist.group.WORLD
        try:
            yield
        finally:
            world._forget_groups()
            world._groups.update(groups)
            world._joined, sys.excepthook = joined, excepthook
            for name, value in environment.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
