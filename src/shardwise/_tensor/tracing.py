"""Where torch.compile steps into dispatch, while it runs a graph on shards that only stand for later values."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor


class Untraceable(Exception):
    """The op that raised it is left out of the compiled program, and runs eagerly."""


class Tracer(abc.ABC):
    @abc.abstractmethod
    def lifted(self, shard: Tensor, reshard: Any) -> Tensor | None:
        """`reshard(shard)` as an input of the program, if `shard` is one, so that its gradient travels outside."""

    @abc.abstractmethod
    def keep(self, drawn: Tensor) -> None:
        """Stop the compiler from dropping a draw that this rank does not use, but others may."""

    @abc.abstractmethod
    def stored(self, tensor: Tensor) -> Tensor:
        """A copy without a history, which the compiler cannot fuse into its readers."""

    @abc.abstractmethod
    def refuse(self, reason: str) -> NoReturn: ...


class GatheredLink:
    """The link of a weight whose `copy` was gathered from `shard`. In compiled code its history is provisional."""

    shard: Tensor
    copy: Tensor
    tracks_gradients: bool

    def connect(self, tensor: Any) -> None:
        """Give the copy the history that it is due, if `tensor` is the weight itself. It does not communicate."""
        raise NotImplementedError

    @staticmethod
    def lift_together(lifts: Sequence[tuple[Any, Any]]) -> dict[int, Tensor]:
        """By their index, the resharded values of those weights whose gradients can go to their shards in one node."""
        raise NotImplementedError


current: Tracer | None = None


def refuse(reason: str) -> None:
    """Call it before an effect that a compiled program would not repeat, such as a count or a post in the store."""
    if current is not None:
        current.refuse(reason)
