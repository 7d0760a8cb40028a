"""Point to point traffic. Each pair of ranks has its own groups, so that no third rank takes part."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from shardwise._comm import observer, world
from shardwise._comm.buffers import bytes_of, packed
from shardwise._comm.collectives import has_values
from shardwise._comm.transport import Collective
from shardwise._comm.verdicts import Disagreement

UNNUMBERED = -1


def on_wire(tensor: Tensor) -> Tensor:
    return packed(tensor.detach().to(wire(tensor.device)))


def wire(device: torch.device) -> torch.device:
    """Where a tensor lies while it travels."""
    return torch.device("cpu") if world.stages_through_cpu() else device


def send_and_receive(sends: Mapping[int, Tensor], receives: Mapping[int, Tensor], serial: int = UNNUMBERED) -> None:
    """Exchange flat tensors with other ranks, filling `receives`, which are contiguous.

    If a pair differs in `serial` or in the sizes, both raise, and nothing moves between the two.
    """
    tensors, peers = [*sends.values(), *receives.values()], sorted({*sends, *receives})
    purpose = "a transfer" if serial == UNNUMBERED else f"transfer {serial} between meshes"

    def run() -> None:
        if not all(map(has_values, tensors)) or world.is_simulated():
            return
        me, place, requests, failure = world.rank(), wire(tensors[0].device), [], None
        outgoing = {peer: on_wire(tensor) for peer, tensor in sends.items()}
        incoming = {p: t if t.device == place else torch.empty_like(t, device=place) for p, t in receives.items()}
        nothing = torch.empty(0, dtype=torch.uint8, device=place)
        # All ranks take their peers in ascending order, which orders the pairs alike and rules out a deadlock.
        for peer in peers:
            buffers = [bytes_of(held.get(peer, nothing)) for held in (incoming, outgoing)]
            pair, nbytes = (min(me, peer), max(me, peer)), max(buffer.nbytes for buffer in buffers)
            try:
                collective = Collective("send_recv", pair, nbytes, purpose=purpose, is_bare=True)
                requests.append(world.current.transport.start(collective, buffers))
            except Disagreement as error:  # the other peers must not be left waiting
                failure = failure or error
        for request in requests:
            request.wait()
        if failure is not None:
            raise failure
        for peer, tensor in receives.items():
            if incoming[peer] is not tensor:
                tensor.copy_(incoming[peer])

    if peers:
        event = observer.Collective("send_recv", (world.rank(), *peers), sum(t.nbytes for t in tensors))
        observer.observed(event, run)
