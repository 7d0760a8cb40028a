"""A call that can stop halfway and go on later. It has a thread, which never runs at the same time as its caller."""

from __future__ import annotations

import contextlib
import contextvars
import queue
import threading
from collections.abc import Callable

from shardwise import _internals
from shardwise._utils import scopes


class _Cancelled(BaseException):
    pass


class Coroutine:
    def __init__(self, run: Callable[[], None]) -> None:
        self.is_done = self._is_cancelled = False
        self._error: BaseException | None = None
        self._inside, self._outside = queue.SimpleQueue[None](), queue.SimpleQueue[None]()
        arguments = self._main, run, _internals.thread_modes(), list(scopes.current())
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True)
        self._thread.start()

    def resume(self) -> None:
        """Run until the next `suspend` or the end, and raise what the call raises."""
        if not self.is_done:
            self._inside.put(None)
            self._outside.get()
        if self.is_done:
            self._thread.join()
        error, self._error = self._error, None
        if error is not None and not self._is_cancelled:
            raise error

    def suspend(self) -> None:
        """Call it from inside."""
        self._outside.put(None)
        self._wait()

    def cancel(self) -> None:
        """Unwind the call, so that its `with` blocks end."""
        self._is_cancelled = True
        while not self.is_done:
            self.resume()

    def _wait(self) -> None:
        self._inside.get()
        if self._is_cancelled:
            raise _Cancelled

    def _main(self, run: Callable[[], None], modes: Callable[[], contextlib.ExitStack], names: list[str]) -> None:
        try:
            self._wait()
            scopes.current().extend(names)
            with modes():
                run()
        except BaseException as error:
            self._error = error
        finally:
            self.is_done = True
            self._outside.put(None)
