"""Small messages through the job's store. The sender never waits, so nobody has to read them."""

from __future__ import annotations

import hashlib
import pickle
import time
from collections.abc import Callable
from typing import Any

from shardwise import _internals
from shardwise._comm import world


def post(key: str, value: object) -> None:
    store: Any = _internals.default_store()
    store.set(f"shardwise/{key}", pickle.dumps(value))


def read(key: str, readers: int | None = None) -> Any:
    """Wait for a notice. If `readers` says how many ranks read it, the last one removes it."""
    store, key = _internals.default_store(), f"shardwise/{key}"
    store.wait([key], world.timeout())
    value = pickle.loads(store.get(key))
    if readers is not None and store.add(f"{key}/read", 1) == readers:
        store.delete_key(key)
        store.delete_key(f"{key}/read")
    return value


def wait_unless(key: str, watched: str, is_hopeless: Callable[[Any], bool]) -> Any:
    """Wait for a notice and return None, or return the value of the notice `watched` once that rules it out."""
    store: Any = _internals.default_store()
    deadline, pause = time.monotonic() + world.timeout().total_seconds(), 1e-4
    while not store.check([f"shardwise/{key}"]):
        if store.check([f"shardwise/{watched}"]) and is_hopeless(value := read(watched)):
            return None if store.check([f"shardwise/{key}"]) else value
        if world.is_simulated() or time.monotonic() > deadline:
            raise RuntimeError(f"rank {world.rank()} needs values that another rank has not sent; has it died?")
        time.sleep(pause)
        pause = min(2e-3, 1.5 * pause)
    return None


def meet(ranks: tuple[int, ...], seconds: float) -> bool:
    """Whether all of `ranks` call this within `seconds`. Those that do get the same answer."""
    if len(ranks) == 1 or world.is_simulated():
        return True
    store: Any = _internals.default_store()
    name = "shardwise/meeting/" + hashlib.sha256(repr(ranks).encode()).hexdigest()[:24]
    # The round is kept in the store, as a rank that missed a meeting cannot count it.
    number = int(store.compare_set(name, "", "0"))
    verdict, deadline = f"{name}/{number}/verdict", time.monotonic() + seconds
    is_last = store.add(f"{name}/{number}", 1) == len(ranks)
    while not (is_last or store.check([verdict]) or time.monotonic() > deadline):
        time.sleep(0.001)
    store.compare_set(name, str(number), str(number + 1))
    return bool(store.compare_set(verdict, "", "met" if is_last else "missed") == b"met")
