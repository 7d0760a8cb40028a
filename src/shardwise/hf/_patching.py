"""Change the libraries for the length of one call, and quieten them."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import transformers

# On the CPU, `TrainingArguments` finds our process group and tells every rank to switch to DDP.
logging.getLogger("transformers.training_args").addFilter(lambda record: "to use Torch DDP" not in record.getMessage())


@contextlib.contextmanager
def patched(owner: Any, name: str, value: object) -> Iterator[None]:
    """`owner` is a module or a class that defines `name` itself."""
    if name not in vars(owner):
        raise RuntimeError(
            f"{owner.__name__} has no {name}, so shardwise.hf does not know this version of it; "
            "install the versions that docs/huggingface.md names"
        )
    before = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(max(level, logging.ERROR))
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
