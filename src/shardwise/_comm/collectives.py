"""Collectives over a tuple of ranks, for any dtype and device. None is differentiable.

Only the ranks named call them. Tensors without values (`meta`, or outside their mesh) move nothing.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm import observer, world
from shardwise._comm.buffers import movable, packed, reducible, restored
from shardwise._internals import FakeTensor

Ranks = tuple[int, ...]
_T = TypeVar("_T")

# gloo has no average.
REDUCE_OPS = {"sum": dist.ReduceOp.SUM, "avg": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and not isinstance(tensor, FakeTensor)


def _run(kind: str, ranks: Ranks, call: Callable[..., Any], written: Tensor, *read: Tensor) -> None:
    """Call `call(written, *read, group=...)`. Buffers are contiguous."""

    def run() -> None:
        if written.is_meta:
            return
        if written.is_cuda and world.stages_through_cpu():
            staged = written.cpu()
            call(staged, *(tensor.cpu() for tensor in read), group=world.group(ranks))
            written.copy_(staged)
        else:
            call(written, *read, group=world.group(ranks))

    if isinstance(written, FakeTensor):
        return
    if observer.active or observer.is_profiling():
        observer.observed(observer.Collective(kind, ranks, max(t.nbytes for t in (written, *read))), run)
    else:
        run()


def _reducer(op: Any) -> Callable[..., None]:
    """Calls the group itself: the checks of `dist.all_reduce` cost a tenth of a small all-reduce."""
    options = dist.AllreduceOptions()
    options.reduceOp, options.asyncOp = op, False

    def call(tensor: Tensor, group: dist.ProcessGroup) -> None:
        if (work := group.allreduce([tensor], options)) is not None:
            work.wait()

    return call


REDUCERS = {name: _reducer(op) for name, op in REDUCE_OPS.items()}


def all_reduce(tensor: Tensor, ranks: Ranks, op: str = "sum") -> None:
    """Reduce `tensor` in place."""
    if len(ranks) == 1 or not tensor.numel():
        return
    buffer = reducible(tensor, op)
    _run("all_reduce", ranks, REDUCERS[op], buffer)
    if buffer is not tensor or op == "avg":
        tensor.copy_(restored(buffer, tensor.dtype, op, len(ranks)))


def reduce_scatter(flat: Tensor, ranks: Ranks, op: str = "sum") -> Tensor:
    """Reduce `flat`, and return this rank's one of its equal pieces."""
    if len(ranks) == 1:
        return flat.clone()
    buffer = reducible(flat, op)
    piece = buffer.new_empty((len(buffer) // len(ranks), *buffer.shape[1:]))
    if flat.numel():
        _run("reduce_scatter", ranks, lambda *pair, group: _reduce_scatter(*pair, REDUCE_OPS[op], group), piece, buffer)
    return restored(piece, flat.dtype, op, len(ranks))


def all_gather(flat: Tensor, ranks: Ranks) -> Tensor:
    """Every rank's `flat`, all of one length, end to end."""
    if len(ranks) == 1:
        return flat.clone()
    gathered = flat.new_empty(flat.numel() * len(ranks))
    if flat.numel():
        _run("all_gather", ranks, _all_gather, movable(gathered), movable(packed(flat)))
    return gathered


def all_to_all(flat: Tensor, sent: Sequence[int], received: Sequence[int], ranks: Ranks) -> Tensor:
    """Send `sent[i]` elements of `flat` to rank i of `ranks`, and return what arrives, end to end."""
    if len(ranks) == 1:
        return flat.clone()
    arrived = flat.new_empty(sum(received))
    width = flat.itemsize // movable(arrived).itemsize
    splits = [count * width for count in received], [count * width for count in sent]

    def call(target: Tensor, source: Tensor, group: dist.ProcessGroup) -> None:
        dist.all_to_all_single(target, source, *splits, group=group)

    _run("all_to_all", ranks, call, movable(arrived), movable(packed(flat)))
    return arrived


def broadcast(tensor: Tensor, ranks: Ranks, source: int | None = None) -> None:
    """Overwrite `tensor` with that of `source`, by default the first of `ranks`."""
    if len(ranks) == 1 or not tensor.numel():
        return
    root, values = ranks[0] if source is None else source, tensor.data
    buffer = packed(values)
    _run("broadcast", ranks, lambda t, group: dist.broadcast(t, root, group), movable(buffer.view(-1)))
    if buffer is not values and root != world.rank():
        values.copy_(buffer)


def gather_objects(value: _T, ranks: Ranks) -> list[_T]:
    """Every rank's small picklable `value`. It travels on the CPU."""
    if len(ranks) == 1 or world.is_simulated():
        return [value] * len(ranks)
    data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    lengths = all_gather(torch.tensor([len(data)], device="cpu"), ranks).tolist()
    rows = all_gather(torch.nn.functional.pad(data, (0, max(lengths) - len(data))), ranks).view(len(ranks), -1)
    return [pickle.loads(row[:length].numpy().tobytes()) for row, length in zip(rows, lengths, strict=True)]


def any_rank(flag: bool, ranks: Ranks) -> bool:
    flags = torch.tensor([flag], dtype=torch.int32, device="cpu")
    all_reduce(flags, ranks, "max")
    return bool(flags)


def all_ranks() -> Ranks:
    return tuple(range(world.world_size()))


def share_generator_state() -> None:
    """Give every rank the state of rank 0's default generators."""
    for generators in [torch, torch.cuda] if torch.cuda.is_available() else [torch]:
        state = generators.get_rng_state()
        broadcast(state, all_ranks())
        generators.set_rng_state(state)
