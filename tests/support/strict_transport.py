"""A transport that holds the code above it to the least that NCCL promises.

- There are no tags: the ranks of a communicator must make the same calls in the same order, or all of them raise.
- A rank has one order for all its communicators, as CUDA does not promise that two streams progress apart. A call
  returns only once all its ranks have made it, so a send blocks until it is received.
- Until the wait, a buffer that is written holds garbage, and no buffer may be changed.

Lanes whose name begins with "host" carry CPU tensors, which gloo moves in every job, and are left alone.
"""

import contextlib
import copy
import ctypes
import zlib

import torch

from shardwise import _internals
from shardwise._comm import world
from shardwise._comm.transport import Collective, Transport
from shardwise._utils.patching import patched


@contextlib.contextmanager
def strict_transport():
    """All ranks enter this together. Tensors are on the CPU, or on the stand-in for a GPU."""
    world.join()
    with patched(world.current, "transport", StrictTransport(world.current.transport, world.current.backend)):
        yield


@contextlib.contextmanager
def strict_backend():
    """The same rules where NCCL itself would be: below the checks between ranks, which see a difference first."""
    world.join()
    backend = world.current.backend
    strict = StrictTransport(inner := copy.copy(backend), inner)
    with patched(backend, "start", strict.start):
        yield


class StrictTransport(Transport):
    sends_block = True

    def __init__(self, inner, backend):
        self.inner, self.backend = inner, backend

    def start(self, collective, buffers):
        if collective.lane.startswith("host"):
            assert all(buffer.is_cpu for buffer in buffers), f"{collective} has a tensor of the device"
            return self.inner.start(collective, buffers)
        assert all(buffer.is_contiguous() for buffer in buffers), f"{collective} has a buffer with gaps"
        self._meet(collective, buffers)
        with _internals.without_dispatch_modes():  # gloo copies the input of a reduce-scatter, which NCCL does not
            self.inner.start(collective, buffers).wait()
        return _Unfinished(collective, buffers)

    def _meet(self, collective, buffers):
        call = _as_all_ranks_see_it(collective, buffers)
        with _internals.without_dispatch_modes():
            mine = torch.tensor([zlib.crc32(repr(call).encode())], device="cpu")
            found = mine.new_empty(len(collective.ranks))
            meeting = Collective("all_gather", collective.ranks, found.nbytes, lane=f"meeting {collective.lane}")
            self.backend.start(meeting, [found, mine]).wait()
            if len(set(found.tolist())) > 1:
                raise AssertionError(f"ranks {collective.ranks} made different calls; rank {world.rank()} made {call}")


def _as_all_ranks_see_it(collective, buffers):
    sizes = [buffer.nbytes for buffer in buffers]
    if collective.kind == "all_to_all":
        sizes = []
    elif collective.kind == "send_recv" and world.rank() != collective.ranks[0]:
        sizes.reverse()
    kind = "send" if collective.kind == "recv" else collective.kind
    return kind, collective.op, collective.root, buffers[0].dtype, buffers[0].device.type, sizes


def _memory_of(buffer):
    """Read past torch, so that no kernel and no wait for the device is counted."""
    return ctypes.string_at(buffer.data_ptr(), buffer.nbytes) if buffer.nbytes else b""


class _Unfinished:
    def __init__(self, collective, buffers):
        only_reads = collective.kind == "send" or (collective.kind == "broadcast" and collective.root == world.rank())
        self.collective, self.buffers = collective, list(buffers)
        self.result = b"" if only_reads else _memory_of(buffers[0])
        ctypes.memset(buffers[0].data_ptr(), 0xFF, len(self.result))  # NaN, or -1
        self.left = list(map(_memory_of, buffers))

    def wait(self, timeout=None):
        if self.buffers:
            assert list(map(_memory_of, self.buffers)) == self.left, f"{self.collective} had a buffer changed early"
            ctypes.memmove(self.buffers[0].data_ptr(), self.result, len(self.result))
            self.buffers = self.left = self.result = None


# Like the transports that it stands in for, it is not for torch.compile to trace.
with patched(_internals, "_PACKAGE", __file__):
    _internals.run_eagerly(StrictTransport, _Unfinished)
