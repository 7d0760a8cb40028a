"""Collectives over a tuple of ranks, for any dtype and device. None is differentiable.

Only the ranks named call them. Tensors without values (`meta`, or outside their mesh) move nothing.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from shardwise._comm import observer, world
from shardwise._comm.buffers import movable, packed, reducible, restored
from shardwise._comm.transport import Collective
from shardwise._comm.transport import Ranks as Ranks
from shardwise._internals import FakeTensor

_T = TypeVar("_T")
_SHORT = 248  # bytes


def has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and not isinstance(tensor, FakeTensor)


def run(collective: Collective, *buffers: Tensor) -> None:
    """Start a collective and wait for it, in sight of the observers."""
    if isinstance(buffers[0], FakeTensor):
        return
    if observer.active or observer.is_profiling():
        observer.observed(collective, functools.partial(_run, collective, *buffers))
    elif not buffers[0].is_meta:
        world.current.transport.start(collective, buffers).wait()


def _run(collective: Collective, *buffers: Tensor) -> None:
    if not buffers[0].is_meta:
        world.current.transport.start(collective, buffers).wait()


def _on_wire(op: str) -> str:
    """gloo has no average."""
    return "sum" if op == "avg" else op


def all_reduce(tensor: Tensor, ranks: Ranks, op: str = "sum", purpose: str = "") -> None:
    """Reduce `tensor` in place."""
    if len(ranks) == 1 or not tensor.numel():
        return
    buffer = reducible(tensor, op)
    run(Collective("all_reduce", ranks, buffer.nbytes, _on_wire(op), purpose=purpose), buffer)
    if buffer is not tensor or op == "avg":
        tensor.copy_(restored(buffer, tensor.dtype, op, len(ranks)))


def reduce_scatter(flat: Tensor, ranks: Ranks, op: str = "sum") -> Tensor:
    """Reduce `flat`, and return this rank's one of its equal pieces."""
    if len(ranks) == 1:
        return flat.clone()
    buffer = reducible(flat, op)
    piece = buffer.new_empty((len(buffer) // len(ranks), *buffer.shape[1:]))
    if flat.numel():
        run(Collective("reduce_scatter", ranks, buffer.nbytes, _on_wire(op)), piece, buffer)
    return restored(piece, flat.dtype, op, len(ranks))


def all_gather(flat: Tensor, ranks: Ranks, is_bare: bool = False) -> Tensor:
    """Every rank's `flat`, all of one length, end to end."""
    if len(ranks) == 1:
        return flat.clone()
    gathered = flat.new_empty(flat.numel() * len(ranks))
    if flat.numel():
        run(Collective("all_gather", ranks, gathered.nbytes, is_bare=is_bare), movable(gathered), movable(packed(flat)))
    return gathered


def all_to_all(flat: Tensor, sent: Sequence[int], received: Sequence[int], ranks: Ranks) -> Tensor:
    """Send `sent[i]` elements of `flat` to rank i of `ranks`, and return what arrives, end to end."""
    if len(ranks) == 1:
        return flat.clone()
    arrived = flat.new_empty(sum(received))
    width = flat.itemsize // movable(arrived).itemsize
    splits = [count * width for count in received], [count * width for count in sent]
    run(
        Collective("all_to_all", ranks, max(flat.nbytes, arrived.nbytes), splits=splits),
        movable(arrived),
        movable(packed(flat)),
    )
    return arrived


def broadcast(tensor: Tensor, ranks: Ranks, source: int | None = None) -> None:
    """Overwrite `tensor` with that of `source`, by default the first of `ranks`."""
    if len(ranks) == 1 or not tensor.numel():
        return
    root, values = ranks[0] if source is None else source, tensor.data
    buffer = packed(values)
    run(Collective("broadcast", ranks, buffer.nbytes, root=root), movable(buffer.view(-1)))
    if buffer is not values and root != world.rank():
        values.copy_(buffer)


def gather_objects(value: _T, ranks: Ranks) -> list[_T]:
    """Every rank's small picklable `value`. It travels on the CPU."""
    if len(ranks) == 1 or world.is_simulated():
        return [value] * len(ranks)
    data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    lengths = all_gather(torch.tensor([len(data)], device="cpu"), ranks, True).tolist()
    rows = all_gather(torch.nn.functional.pad(data, (0, max(lengths) - len(data))), ranks, True).view(len(ranks), -1)
    return [pickle.loads(row[:length].numpy().tobytes()) for row, length in zip(rows, lengths, strict=True)]


def broadcast_bytes(data: bytes, ranks: Ranks, purpose: str) -> bytes:
    """Those of the first of `ranks`. Short ones take a single collective."""

    def send(part: bytes, size: int) -> bytes:
        buffer = torch.frombuffer(bytearray(part.ljust(size, b"\0")), dtype=torch.uint8)
        run(Collective("broadcast", ranks, size, root=ranks[0], purpose=purpose, is_bare=True), buffer)
        return buffer.numpy().tobytes()

    head = send(len(data).to_bytes(8) + data[:_SHORT], 8 + _SHORT)
    length = int.from_bytes(head[:8])
    return head[8 : 8 + length] + (send(data[_SHORT:], length - _SHORT) if length > _SHORT else b"")


def any_rank(flag: bool, ranks: Ranks) -> bool:
    flags = torch.tensor([flag], dtype=torch.int32, device="cpu")
    all_reduce(flags, ranks, "max")
    return bool(flags)


def all_ranks() -> Ranks:
    return tuple(range(world.world_size()))
