"""Where the user's program is, in a form that ranks can compare, and what it calls its tensors."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from types import FrameType

import torch
import xxhash
from torch import Tensor

from shardwise._comm import callers

_SHARDWISE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_ITEMS = 64


def user_frames() -> list[FrameType]:
    """Innermost first."""
    return [frame for frame in callers.frames() if not callers.is_library(frame)]


def site(*details: object) -> int:
    """Names the chain of the user's calls, so that a helper which one rank calls alone is told apart."""
    chain = [(frame.f_code.co_name, frame.f_lineno) for frame in user_frames()]
    return xxhash.xxh3_64_intdigest(ascii((chain, details)).encode())


def entry_point() -> FrameType | None:
    """The outermost frame of shardwise's below the user's innermost one."""
    entry = None
    for frame in callers.frames():
        if not callers.is_library(frame):
            break
        entry = frame if frame.f_code.co_filename.startswith(_SHARDWISE) else entry
    return entry


def tensors_in(frame: FrameType) -> Iterator[tuple[str, Tensor]]:
    """Each tensor that a frame's variables hold, directly or in a container or module, with the expression for it."""
    variables = list(frame.f_locals.items())
    yield from ((name, value) for name, value in variables if isinstance(value, Tensor))
    for name, value in variables:
        if isinstance(value, torch.nn.Module):
            held = (*value.named_parameters(), *value.named_buffers())
            yield from ((f"{name}.{path}", tensor) for path, tensor in held)
        elif isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS:
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from ((f"{name}[{key!r}]", item) for key, item in items if isinstance(item, Tensor))


def described(is_it: Callable[[Tensor], bool]) -> str:
    """The user's name for a tensor, from the outermost function that has one. Empty if none has."""
    for frame in reversed(user_frames()):
        for name, tensor in tensors_in(frame):
            if is_it(tensor):
                return f"`{name}` in {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return ""
