"""A world of any size in one process, on torch's fake backend. The job's own world is set aside meanwhile."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from shardwise._comm import world

# Nobody will ever answer a rank that waits for a notice.
_ENVIRONMENT = {"SHARDWISE_TIMEOUT": "0.1"}
NoAnswer = dist.DistStoreError


@contextlib.contextmanager
def simulated(ranks: int, rank: int) -> Iterator[None]:
    joined, groups, excepthook = world._joined, dict(world._groups), sys.excepthook
    environment = {name: os.environ.get(name) for name in _ENVIRONMENT}
    with _private_torch_fake_world(ranks, rank):
        os.environ.update(_ENVIRONMENT)
        world._groups.clear()
        world._joined = dist.group.WORLD
        try:
            yield
        finally:
            world._groups.clear()
            world._groups.update(groups)
            world._joined, sys.excepthook = joined, excepthook
            for name, value in environment.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


@contextlib.contextmanager
def _private_torch_fake_world(ranks: int, rank: int) -> Iterator[None]:
    """torch keeps its groups in global tables, and destroying the default group shuts down all that they hold."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 (registers the backend)

    c10d: Any = dist.distributed_c10d
    state = c10d._world
    names = [
        "pg_map",
        "pg_names",
        "pg_group_ranks",
        "pg_backend_config",
        "pg_to_tag",
        "tags_to_pg",
        "pg_coalesce_state",
        "comms",
    ]
    tables = [(table, table.copy()) for name in names if (table := getattr(state, name, None)) is not None]
    default, count, method = state.default_pg, state.group_count, c10d._default_pg_init_method
    for table, _ in tables:
        table.clear()
    c10d._unregister_all_process_groups()
    c10d._update_default_pg(None)
    try:
        dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=ranks)
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
        for table, content in tables:
            (table.update if isinstance(table, dict) else table.extend)(content)
        for group, name in state.pg_names.items():
            c10d._register_process_group(name, group)
        c10d._update_default_pg(default)
        state.group_count, c10d._default_pg_init_method = count, method
