"""Collectives that run while the caller goes on. Each returns a function that waits and gives the result.

Like all collectives, they must be started in one order on all of their ranks. Buffers are flat and contiguous.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._comm import observer, world
from shardwise._comm.buffers import movable, packed, reducible, restored
from shardwise._comm.collectives import has_values
from shardwise._comm.transport import DONE, Collective, Ranks, Work
from shardwise._internals import FakeTensor
from shardwise._utils import scopes

Blocks = Sequence[tuple[int, Tensor]]  # rows of consecutive ranks, each with the position of the first


def _start(
    kind: str, ranks: Ranks, *buffers: Tensor, splits: tuple[Sequence[int], Sequence[int]] | None = None
) -> Callable[[], object]:
    """With `splits` it travels as an all-to-all, whatever its kind."""
    if len(ranks) == 1 or isinstance(buffers[0], FakeTensor) or not (splits or buffers[0].numel()):
        return DONE.wait
    collective = Collective(kind, ranks, max(buffers[0].nbytes, buffers[-1].nbytes), is_async=True)
    return start(
        collective if splits is None else collective._replace(kind="all_to_all", splits=splits, meant=kind), *buffers
    )


def start(collective: Collective, *buffers: Tensor) -> Callable[[], object]:
    """Observers are shown the kind that it stands in for."""

    def begin() -> Work:
        return world.current.transport.start(collective, buffers) if has_values(buffers[0]) else DONE

    def wait() -> None:
        if running:
            running.pop().wait()  # and lets go of the buffers

    if not (observer.active or observer.is_profiling()):
        running = [begin()]
        return wait
    shown = collective._replace(kind=collective.meant, splits=((), ()), meant="") if collective.meant else collective
    running = [observer.observed(shown, begin)]
    return observer.awaited(shown.kind, wait)


def _prefers_all_to_all(like: Tensor, ranks: Ranks) -> bool:
    """gloo's all-gather and reduce-scatter take several times the work of an all-to-all of the same bytes."""
    return len(ranks) <= world.MOST_FULLY_CONNECTED and (not like.is_cuda or world.stages_through_cpu())


def _swap_rows(kind: str, arrived: Tensor, sent: Tensor, ranks: Ranks) -> Callable[[], object]:
    """Both buffers have a row for every rank but this one."""
    target, source = movable(arrived.view(-1)), movable(sent.view(-1))
    me, width = world.rank(), len(source) // len(sent)
    splits = [0 if rank == me else width for rank in ranks]
    return _start(kind, ranks, target, source, splits=(splits, splits))


def _sum_into(target: Tensor, buffer: Tensor) -> Tensor:
    return target if buffer is target else target.copy_(restored(buffer, target.dtype, "sum", 1))


def _then(wait: Callable[[], object], result: Callable[[], Any]) -> Callable[[], Any]:
    def finish() -> Any:
        wait()
        return result()

    return finish


@scopes.inside("packing")
def start_sum(flat: Tensor, ranks: Ranks) -> Callable[[], Tensor]:
    """All-reduce in place."""
    buffer = reducible(flat, "sum")
    return _then(_start("all_reduce", ranks, buffer), lambda: _sum_into(flat, buffer))


@scopes.inside("packing")
def start_gather(row: Tensor, ranks: Ranks) -> Callable[[], list[Tensor]]:
    """Every rank's `row`, all of one length, in a few consecutive blocks of rows."""
    count, position = len(ranks), ranks.index(world.rank())
    if count == 1 or not row.numel():
        return lambda: [row.expand(count, -1)]
    if not _prefers_all_to_all(row, ranks):
        rows = row.new_empty(count, len(row))
        return _then(_start("all_gather", ranks, movable(rows.view(-1)), movable(row)), lambda: [rows])
    arrived = row.new_empty(count - 1, len(row))
    wait = _swap_rows("all_gather", arrived, row.expand_as(arrived).contiguous(), ranks)
    return _then(wait, lambda: [arrived[:position], row[None], arrived[position:]])


@scopes.inside("packing")
def start_scattered_sum(fill: Callable[[Blocks], None], mine: Tensor, ranks: Ranks) -> Callable[[], Tensor]:
    """Reduce-scatter into `mine`. `fill` writes this rank's terms, a row for each rank."""
    count, position = len(ranks), ranks.index(world.rank())
    if count == 1 or not mine.numel():
        fill([(position, mine[None])])
        return lambda: mine
    if not _prefers_all_to_all(mine, ranks):
        rows = mine.new_empty(count, len(mine))
        fill([(0, rows)])
        piece, terms = reducible(mine, "sum"), reducible(rows.view(-1), "sum")
        return _then(_start("reduce_scatter", ranks, piece, terms), lambda: _sum_into(mine, piece))
    sent = mine.new_empty(count - 1, len(mine))
    blocks = (0, sent[:position]), (position, mine[None]), (position + 1, sent[position:])
    fill([(first, rows) for first, rows in blocks if len(rows)])
    arrived = torch.empty_like(sent)
    wait = _swap_rows("reduce_scatter", arrived, sent, ranks)
    return _then(wait, lambda: mine.add_(arrived[0] if count == 2 else arrived.sum(0)))


@scopes.inside("packing")
def start_all_to_all(flat: Tensor, sent: Sequence[int], received: Sequence[int], ranks: Ranks) -> Callable[[], Tensor]:
    """Send `sent[i]` elements of `flat` to rank i of `ranks`. The result is what arrives, end to end."""
    if len(ranks) == 1:
        return flat.clone
    arrived = flat.new_empty(sum(received))
    width = flat.itemsize // movable(arrived).itemsize
    splits = [count * width for count in received], [count * width for count in sent]
    return _then(_start("all_to_all", ranks, movable(arrived), movable(packed(flat)), splits=splits), lambda: arrived)
