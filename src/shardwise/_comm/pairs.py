"""Point to point traffic. Each pair of ranks has its own groups, so that no third rank takes part."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm import observer, world
from shardwise._comm.buffers import bytes_of, packed
from shardwise._comm.collectives import has_values

UNNUMBERED = -1


def _on_wire(tensor: Tensor) -> Tensor:
    return packed(tensor.detach().to(_wire(tensor.device)))


def _wire(device: torch.device) -> torch.device:
    """Where a tensor lies while it travels."""
    return torch.device("cpu") if world.stages_through_cpu() else device


def _exchange(outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
    """All ranks take their peers in ascending order, which orders the pairs alike and rules out a deadlock."""
    me, requests = world.rank(), []
    for peer in sorted({*outgoing, *incoming}):
        group = world.group((min(me, peer), max(me, peer)))
        directions: Any = ((dist.isend, outgoing), (dist.irecv, incoming))
        batch = [dist.P2POp(op, bytes_of(held[peer]), peer, group) for op, held in directions if peer in held]
        requests += dist.batch_isend_irecv(batch)
    for request in requests:
        request.wait()


def send_and_receive(sends: Mapping[int, Tensor], receives: Mapping[int, Tensor], serial: int = UNNUMBERED) -> None:
    """Exchange flat tensors with other ranks, filling `receives`, which are contiguous.

    Each pair first compares `serial` and the sizes. If they differ both raise, and nothing moves between the two.
    """
    tensors, peers = [*sends.values(), *receives.values()], sorted({*sends, *receives})

    def sizes(peer: int) -> list[int]:
        return [held[peer].nbytes if peer in held else 0 for held in (sends, receives)]

    def run() -> None:
        if not all(map(has_values, tensors)) or world.is_simulated():
            return
        theirs = {peer: torch.empty(3, dtype=torch.long, device="cpu") for peer in peers}
        _exchange({peer: torch.tensor([serial, *sizes(peer)], device="cpu") for peer in peers}, theirs)
        strays = [peer for peer in peers if theirs[peer].tolist() != [serial, *reversed(sizes(peer))]]
        wire = _wire(tensors[0].device)
        outgoing = {p: _on_wire(t) for p, t in sends.items()}
        incoming = {p: t if t.device == wire else torch.empty_like(t, device=wire) for p, t in receives.items()}
        # The peer may have left out what is empty here.
        _exchange(*({p: t for p, t in held.items() if p not in strays and t.numel()} for held in (outgoing, incoming)))
        if strays:
            other, *their_sizes = theirs[strays[0]].tolist()
            raise RuntimeError(
                f"rank {world.rank()} reached {_describe(serial, sum(sizes(strays[0])))} between meshes where rank "
                f"{strays[0]} reached {_describe(other, sum(their_sizes))}; all ranks must run the same forward "
                "passes, and their backward passes in the same order"
            )
        for peer, tensor in receives.items():
            if incoming[peer] is not tensor:
                tensor.copy_(incoming[peer])

    if peers:
        event = observer.Collective("send_recv", (world.rank(), *peers), sum(t.nbytes for t in tensors))
        observer.observed(event, run)


def _describe(serial: int, nbytes: int) -> str:
    return f"{'a transfer' if serial == UNNUMBERED else f'transfer {serial}'} of {nbytes} bytes"


class PeerStopped(Exception):
    """What this rank waits for will never come, because another one has stopped."""


class Label(NamedTuple):
    """What a message is. Sender and receiver each work it out, and the receiver compares."""

    microbatch: int
    serial: int
    checksum: int


_NOTHING, _LAST = -1, -2


class _Header(NamedTuple):
    microbatch: int
    serial: int
    checksum: int
    nbytes: int  # of the tensor that follows, or _NOTHING or _LAST
    is_cuda: int
    acknowledged: int  # how many messages the sender has received the other way


def _lane(sender: int, receiver: int) -> dist.ProcessGroup:
    # NCCL runs a group's calls in order, so a send that waits for its receiver would hold up the other direction.
    return world.group((sender, receiver), purpose="mail")


def open_lanes(ranks: Sequence[int]) -> None:
    """All of `ranks` call this once before they use a Mailbox: making a group waits for both ends."""
    me = world.rank()
    for sender, receiver in itertools.permutations(sorted(ranks), 2):
        if me in (sender, receiver):
            lane, probe = _lane(sender, receiver), torch.zeros(1, device=_wire(world.device()))
            if probe.is_cuda and me == sender:  # NCCL connects at first use
                dist.send(probe, receiver, lane)
            elif probe.is_cuda:
                dist.recv(probe, sender, lane)


class Mailbox:
    """Labelled messages between some ranks, in order for each pair and direction. A send never waits."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.me = world.rank()
        self.open = [] if world.is_simulated() else [rank for rank in ranks if rank != self.me]
        self.peers = tuple(self.open)
        self.received: collections.Counter[int] = collections.Counter()
        self.released: collections.Counter[int] = collections.Counter()
        self.in_flight: dict[int, collections.deque[list[Any]]] = {peer: collections.deque() for peer in self.peers}

    def send(self, peer: int, label: Label, tensor: Tensor | None) -> None:
        """`tensor` is contiguous, and nobody writes to it afterwards."""
        if tensor is None or tensor.is_meta:
            self._post(peer, label, _NOTHING if tensor is None else 0)
            return
        payload = bytes_of(_on_wire(tensor))
        event = observer.Collective("send_recv", (self.me, peer), tensor.nbytes)
        observer.observed(event, lambda: self._post(peer, label, len(payload), payload))

    def receive(
        self, peer: int, label: Label, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor | None:
        """The next message from `peer`, which must have this label."""

        def run() -> Tensor | None:
            if world.is_simulated():
                return torch.zeros(shape, dtype=dtype, device=device)
            header, payload = self._take(peer)
            if header.nbytes == _LAST:
                raise PeerStopped
            if header[: len(label)] != label:
                raise RuntimeError(
                    f"rank {self.me} expected transfer {label.serial} of micro-batch {label.microbatch}, {list(shape)} "
                    f"{dtype}, but rank {peer} sent another: transfer {header.serial} of micro-batch "
                    f"{header.microbatch}, {max(header.nbytes, 0)} bytes; give every rank the same micro-batches, "
                    "and run the same code on them"
                )
            if payload is None:
                return None if header.nbytes == _NOTHING else torch.empty(shape, dtype=dtype, device=device)
            return payload.view(dtype).view(shape).to(device).detach()

        event = observer.Collective("send_recv", (self.me, peer), math.prod(shape) * dtype.itemsize)
        return observer.observed(event, run)

    def close(self) -> None:
        """All its ranks call this, also after an error. It discards what is unread, and leaves nothing in flight."""
        for peer in self.peers:
            self._post(peer, Label(0, 0, 0), _LAST)
        while self.open:
            self._take(self.open[0])
        for peer in self.peers:
            self._release(peer, len(self.in_flight[peer]))

    def _post(self, peer: int, label: Label, nbytes: int, payload: Tensor | None = None) -> None:
        if peer not in self.peers:
            return
        is_cuda = payload is not None and payload.is_cuda
        parts = [torch.tensor(_Header(*label, nbytes, is_cuda, self.received[peer]), device="cpu")]
        parts += [payload] if payload is not None and nbytes else []
        self.in_flight[peer].append([(dist.isend(part, peer, _lane(self.me, peer)), part) for part in parts])

    def _take(self, peer: int) -> tuple[_Header, Tensor | None]:
        lane, fields = _lane(peer, self.me), torch.empty(len(_Header._fields), dtype=torch.long, device="cpu")
        dist.recv(fields, peer, lane)
        header, payload = _Header(*fields.tolist()), None
        if header.nbytes > 0:
            payload = torch.empty(header.nbytes, dtype=torch.uint8, device=world.device() if header.is_cuda else "cpu")
            dist.recv(payload, peer, lane)
        if header.nbytes == _LAST:
            self.open.remove(peer)
        self.received[peer] += 1
        self._release(peer, header.acknowledged - self.released[peer])
        return header, payload

    def _release(self, peer: int, count: int) -> None:
        """Free sent tensors. gloo tells that a send is over only by a wait, which is safe once it has arrived."""
        for _ in range(count):
            for request, _tensor in self.in_flight[peer].popleft():
                request.wait()
        self.released[peer] += count
