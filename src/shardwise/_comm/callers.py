"""Finding the user's line behind an op or a collective."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType

import torch

LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    contextlib.__file__,
    "<frozen ",  # such as runpy, which runs the script under the launcher
)


def is_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(LIBRARIES)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def frames() -> Iterator[FrameType]:
    """The stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _first_outside() -> tuple[FrameType, int]:
    frame, level = sys._getframe(2), 1
    while frame.f_back is not None and is_library(frame):
        frame, level = frame.f_back, level + 1
    return frame, level


def stack_level() -> int:
    """The `stacklevel` at which a warning issued by the caller points outside shardwise and torch."""
    return _first_outside()[1]


def user_line() -> str:
    frame = _first_outside()[0]
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
