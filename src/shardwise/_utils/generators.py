"""The states of the global random generators, as plain values."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch

from shardwise import _internals

States = dict[str, Any]
# shardwise keeps torch's generators equal on all ranks. These are the program's own affair.
UNMANAGED = ("python", "numpy")


def state_of(generator: torch.Generator) -> bytes:
    return _internals.generator_bytes(generator)


def set_state(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def default_for(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    current = torch.cuda.current_device()  # this also makes the generators
    return torch.cuda.default_generators[current if device.index is None else device.index]


def defaults() -> dict[str, torch.Generator]:
    on_gpu = {"cuda": torch.cuda.default_generators[torch.cuda.current_device()]} if torch.cuda.is_initialized() else {}
    return {"cpu": torch.default_generator, **on_gpu}


def capture(names: Sequence[str] = ("cpu", "cuda", *UNMANAGED)) -> States:
    """Two results are equal if the states are."""
    states: States = {name: state_of(generator) for name, generator in defaults().items() if name in names}
    if "python" in names:
        states["python"] = random.getstate()
    if "numpy" in names:
        states["numpy"] = _without_arrays(numpy.random.get_state(legacy=False))
    return states


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, numpy.ndarray) else value


def restore(states: Mapping[str, Any]) -> None:
    """Generators that `states` lacks stay as they are, and a GPU's state is ignored where there is none."""
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.init()
    for name, generator in defaults().items():
        if name in states:
            set_state(generator, states[name])
    if "python" in states:
        random.setstate(states["python"])
    if "numpy" in states:
        numpy.random.set_state(states["numpy"])


@contextlib.contextmanager
def kept(names: Sequence[str] = ("cpu", "cuda", *UNMANAGED)) -> Iterator[None]:
    """Undo all seeding and drawing on the way out."""
    before = capture(names)
    try:
        yield
    finally:
        restore(before)
