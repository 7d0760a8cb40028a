"""Values in the job's store that several ranks may change at the same time. No call waits for another rank."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from shardwise import _internals
from shardwise._comm import world

_T = TypeVar("_T")
StoreError = dist.DistError


def has_peers() -> bool:
    """Whether the job has started, and other processes share its store."""
    return dist.is_initialized() and world.world_size() > 1 and not world.is_simulated()


def first_posted(key: str, value: _T) -> _T:
    """The value of the rank that came first with this key, which may be this one."""
    store: Any = _internals.default_store()
    first: _T = pickle.loads(store.compare_set(f"shardwise/{key}", "", pickle.dumps(value)))
    return first


class SharedValue(Generic[_T]):
    def __init__(self, key: str, initial: _T) -> None:
        self._store: Any = _internals.default_store()  # whose annotations do not admit bytes
        self._key = f"shardwise/{key}"
        first_posted(key, initial)

    def read(self) -> _T:
        value: _T = pickle.loads(self._store.get(self._key))
        return value

    def update(self, change: Callable[[_T], None]) -> _T:
        """Change the value in place, as one step. `change` starts over if another rank got in between."""
        stored = self._store.get(self._key)
        while True:
            value: _T = pickle.loads(stored)
            change(value)
            changed = pickle.dumps(value)
            stored = self._store.compare_set(self._key, stored, changed)
            if stored == changed:
                return value
