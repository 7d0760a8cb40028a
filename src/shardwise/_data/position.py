"""A loader's position in an epoch, and how to get back to it: rewind the generators, and replay the order."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from shardwise._data import batches
from shardwise._data.draws import ON_HOST, own_draws
from shardwise._utils import generators


@dataclasses.dataclass
class Position:
    """Checkpoints store these fields by name."""

    seed: int
    unshared: list[str]  # the global generators that differ between ranks, and that `seed` therefore stands in for
    batches: int = 0  # that the program has been given
    at_start: dict[str, Any] | None = None  # generator states
    at_first_batch: dict[str, Any] | None = None
    first_digest: str = ""
    last_digest: str = ""
    is_by_row: bool = True  # whether each row draws from generators of its own, and not as on one device


class LoaderGenerators:
    """The global generators, and those of a loader and its samplers."""

    def __init__(self, loader: Any) -> None:
        batch_sampler = getattr(loader, "batch_sampler", None)
        owners = [loader, getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
        found = {id(held): held for owner in owners if (held := getattr(owner, "generator", None)) is not None}
        self.own = [g for g in found.values() if isinstance(g, torch.Generator) and g is not torch.default_generator]
        self._reads_ahead = getattr(loader, "num_workers", 0) > 0

    def own_states(self) -> list[bytes]:
        return [generators.state_of(generator) for generator in self.own]

    def set_own_states(self, states: Sequence[bytes]) -> None:
        if len(states) != len(self.own):
            raise ValueError(
                f"the loader has {len(self.own)} generators of its own, but was saved with {len(states)}; "
                "build it as it was saved"
            )
        for generator, state in zip(self.own, states):
            generators.set_state(generator, state)

    def capture(self, unshared: Sequence[str]) -> dict[str, Any]:
        return {**generators.capture([name for name in ON_HOST if name not in unshared]), "own": self.own_states()}

    def peek(self) -> list[int]:
        """The next number of each of torch's, without drawing it."""
        copies = [generator.clone_state() for generator in self.own or [torch.default_generator]]
        return [int(torch.randint(2**62, (), generator=copy, device=copy.device)) for copy in copies]

    @contextlib.contextmanager
    def rewound(self, states: dict[str, Any]) -> Iterator[None]:
        own = self.own_states()
        with generators.kept(ON_HOST):
            generators.restore(states)
            self.set_own_states(states["own"])
            yield
        # With workers the sampler had run ahead when it was saved, and will now make those draws again.
        if not self._reads_ahead:
            self.set_own_states(own)


class Replay:
    """Iterates over numbered items of `source`, batches or their indices, from `position` on."""

    def __init__(
        self,
        source: Iterable[Any],
        position: Position,
        states: LoaderGenerators,
        convert: Callable[[Any], Any] = lambda item: item,
    ) -> None:
        self._position, self._states, self._convert = position, states, convert
        self._number, self._has_begun = 0, False
        with own_draws(position.unshared, position.seed, "start"):
            self.items = iter(source)

    def __iter__(self) -> Replay:
        return self

    def __next__(self) -> tuple[int, Any]:
        if not self._has_begun:
            self._has_begun = True
            if self._position.batches and self._position.at_first_batch is not None:
                with self._states.rewound(self._position.at_first_batch):
                    self._skip()
            else:
                self._position.at_first_batch = self._states.capture(self._position.unshared)
        return self._number, self._pull()

    def _pull(self) -> Any:
        self._number += 1
        with own_draws(self._position.unshared, self._position.seed, "order", self._number):
            return self._convert(next(self.items))

    def _skip(self) -> None:
        position = self._position
        for number in range(position.batches):
            try:
                item = self._pull()
            except StopIteration:
                raise _cannot_resume(f"it ends after {number} batches, and had given {position.batches}") from None
            if number == 0 and position.first_digest and batches.digest(item) != position.first_digest:
                raise _cannot_resume("its epoch begins with another batch than it did")
        if position.last_digest and batches.digest(item) != position.last_digest:
            warnings.warn(
                f"the loader resumes after batch {position.batches}, which is not the batch that it was, so samples "
                "may be repeated or missed; let the dataset or sampler draw from a generator of its own",
                stacklevel=2,
            )


def _cannot_resume(reason: str) -> ValueError:
    return ValueError(
        f"the loader cannot resume, as {reason}; use the dataset, batch size and sampler (and its epoch) that were "
        "saved, or leave the loader out of the state to start a new epoch"
    )
