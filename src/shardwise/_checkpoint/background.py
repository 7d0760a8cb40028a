"""The one save that may be running in a thread."""

from __future__ import annotations

import threading
from collections.abc import Callable

from shardwise._utils.exits import check_at_exit

_latest: BackgroundSave | None = None


class BackgroundSave:
    """What `save(..., background=True)` returns. The process waits for it at exit, and fails if it does."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._error: Exception | None = None
        self._is_reported = False
        self._thread = threading.Thread(target=self._run, args=(work,), name="shardwise-save", daemon=False)
        self._thread.start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            error.add_note("It comes from a save that ran in the background.")
            self._error = error

    def wait(self) -> None:
        """Return once the checkpoint is complete and on the disk, or raise its error. Any ranks may call it."""
        self._thread.join()
        self._is_reported = True
        if self._error is not None:
            raise self._error


def start(work: Callable[[], None]) -> BackgroundSave:
    global _latest
    _latest = BackgroundSave(work)
    return _latest


def finish_earlier() -> None:
    """Wait for the latest save, and raise its error if nobody has seen it."""
    global _latest
    latest, _latest = _latest, None
    if latest is not None and not latest._is_reported:
        latest.wait()


check_at_exit(finish_earlier)
