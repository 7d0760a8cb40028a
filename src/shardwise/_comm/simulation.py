"""A world of any size in one process, on torch's fake backend. The job's own world is set aside meanwhile."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from shardwise._comm import c10d, errands, observer, world
from shardwise._utils.patching import patched


def refuse_weights(reader: str) -> None:
    """A rank's share of a large model may not fit the machine that plans for it, and would be computed with."""
    if world.current.is_dry_run:
        raise RuntimeError(
            f"{reader} reads weights, and a dry run uses none; build the model from its configuration, and skip loading"
        )


@contextlib.contextmanager
def simulated(ranks: int, rank: int) -> Iterator[None]:
    if world.current.is_dry_run:
        raise RuntimeError("a dry run is in progress already; end it before you start the next")
    errands.finish()
    with (
        patched(sys, "excepthook", sys.excepthook),  # which starting a group replaces
        patched(observer, "active", []),
        patched(world, "current", world.World(is_dry_run=True)),
        c10d.fake_world(ranks, rank),
    ):
        world.current.connect()
        yield
