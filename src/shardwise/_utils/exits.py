"""Errors that come to light only as the process ends."""

from __future__ import annotations

import atexit
import ctypes
import sys
import traceback
from collections.abc import Callable


def has_failed() -> bool:
    """Whether the process is ending on an unhandled exception, which Python and the launcher leave there."""
    return getattr(sys, "last_value", None) is not None


def check_at_exit(check: Callable[[], None]) -> None:
    """If `check` raises then, its error is printed and the exit status is 1."""

    def run() -> None:
        try:
            check()
        except Exception:
            traceback.print_exc()
            # Python ignores what an exit handler raises, and `os._exit` here would lose what open files have buffered.
            # So the C library sets the status, once the interpreter has ended.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)

    atexit.register(run)
