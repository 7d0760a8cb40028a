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
is_running = False


def refuse_weights(reader: str) -> None:
    """A rank's share of a large model may not fit the machine that plans for it, and would be computed with."""
    if is_running:
        raise RuntimeError(
            f"{reader} reads weights, and a dry run uses none; build the model from its configuration, and skip loading"
        )


@contextlib.contextmanager
def simulated(ranks: int, rank: int) -> Iterator[None]:
    global is_running
    joined, groups, excepthook = world._joined, dict(world._groups), sys.excepthook
    environment = {name: os.environ.get(name) for name in _ENVIRONMENT}
    with _internals.fake_world(ranks, rank):
        os.environ.update(_ENVIRONMENT)
        world._forget_groups()
        world._joined, is_running = dist.group.WORLD, True
        try:
            yield
        finally:
            world._forget_groups()
            world._groups.update(groups)
            world._joined, sys.excepthook, is_running = joined, excepthook, False
            for name, value in environment.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
