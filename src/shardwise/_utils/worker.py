"""A thread that runs calls in the order in which they were submitted."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future


class Worker:
    """Unlike an executor's, its thread is a daemon: a call that waits for a lost rank must not hold up the exit."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], None], Future[None]]] = queue.SimpleQueue()
        self._last: Future[None] | None = None

    @property
    def is_idle(self) -> bool:
        return self._last is None or self._last.done()

    def submit(self, call: Callable[[], None]) -> Future[None]:
        if self._last is None:
            threading.Thread(target=self._serve, name="shardwise", daemon=True).start()
        future = self._last = Future()
        self._calls.put((call, future))
        return future

    def _serve(self) -> None:
        while True:
            call, future = self._calls.get()
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
            del call, future  # they may hold large buffers
