"""Headers between ranks that share no memory. They go over sockets of our own, beside the backend's traffic.

A collective of gloo's for each header would cost as much as the one that it guards, and NCCL's would wait for the GPU.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable

import psutil

from shardwise._comm import store, waits, world
from shardwise._comm.transport import HEADER, Ranks, differences

_HELLO = struct.Struct("<16s32sq")  # the listener's token, the lane, and the rank that calls
_MESSAGE = struct.Struct(f"<{HEADER.size}sq")
_SECONDS_FOR_A_HELLO = 5.0
_AN_ATTEMPT = struct.pack("@ll", 0, int(waits.SECONDS_OF_AN_ATTEMPT * 1e6))


def _listen() -> socket.socket:
    """Where gloo does: on the interface that its variable names, else under the host's name, else on loopback."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    hosts = [found.address for found in psutil.net_if_addrs().get(interface, ())] or [socket.gethostname()]
    for host in hosts:
        with contextlib.suppress(OSError):
            family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
            return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    return socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)


class _Listener:
    """Only a caller that knows the token, and so can read the job's store, is heard."""

    def __init__(self) -> None:
        self._socket, self._token, self._lock = _listen(), secrets.token_bytes(16), threading.Lock()
        self._socket.settimeout(waits.SECONDS_OF_AN_ATTEMPT)
        self._callers: dict[tuple[bytes, int], socket.socket] = {}
        store.post(f"{store.prefix()}/address/{world.rank()}", (self._socket.getsockname()[:2], self._token))

    def call_from(self, rank: int, lane: bytes) -> socket.socket:
        def has_called() -> bool:
            with self._lock, contextlib.suppress(OSError, struct.error):
                if (lane, rank) not in self._callers:
                    self._accept()
            return (lane, rank) in self._callers

        waits.until(has_called)
        return self._callers.pop((lane, rank))

    def _accept(self) -> None:
        caller = self._socket.accept()[0]
        with contextlib.ExitStack() as unless_known:
            unless_known.enter_context(caller).settimeout(_SECONDS_FOR_A_HELLO)
            token, lane, rank = _HELLO.unpack(caller.recv(_HELLO.size))
            if secrets.compare_digest(token, self._token):
                caller.settimeout(None)  # Python's own would cost a second system call for each header
                caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _AN_ATTEMPT)
                self._callers[lane, rank] = caller
                unless_known.pop_all()


_listeners = world.local(dict[int, _Listener])
_making_one = threading.Lock()


def _listener() -> _Listener:
    with _making_one:
        known, connection = _listeners(), world.current.connections
        return known.get(connection) or known.setdefault(connection, _Listener())


def _call(rank: int, lane: bytes) -> socket.socket:
    address, token = store.read(f"{store.prefix()}/address/{rank}")
    try:
        line = socket.create_connection(address, world.timeout().total_seconds())
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        line.sendall(_HELLO.pack(token, lane, world.rank()))
        line.settimeout(None)  # it is never more than two headers ahead, so a send cannot block
    except OSError as error:
        raise store.StoreError(
            f"rank {world.rank()} cannot reach rank {rank} at {address[0]} ({error}); if that rank is alive, set "
            "GLOO_SOCKET_IFNAME to an interface by which the hosts reach each other"
        ) from None
    return line


class Sockets:
    """In each round a rank tells another, twice as far away as the last, all that it has learnt."""

    def __init__(self, lane: str, ranks: Ranks) -> None:
        name, listener, position = lane.encode().ljust(32, b"\0"), _listener(), ranks.index(world.rank())
        distances = [1 << power for power in range((len(ranks) - 1).bit_length())]
        targets = [ranks[(position + distance) % len(ranks)] for distance in distances]
        sources = [ranks[position - distance] for distance in distances]
        outgoing = [(rank, _call(rank, name)) for rank in targets]
        self._rounds = list(zip(outgoing, [(rank, listener.call_from(rank, name)) for rank in sources]))

    def exchange(self, header: bytes, meanwhile: Callable[[], bool] | None = None) -> int:
        """`meanwhile` is an attempt to wait for something else, once no other rank needs more of this one."""
        found = 0
        for (target, outgoing), (source, incoming) in self._rounds:
            try:
                outgoing.sendall(_MESSAGE.pack(header, found))
            except ConnectionError:
                raise waits.lost(target) from None
            if meanwhile is not None and incoming is self._rounds[-1][1][1]:
                waits.until(meanwhile)
            theirs, known = _MESSAGE.unpack(_receive(incoming, source))
            found |= known | differences(header, theirs)
        return found


def _receive(line: socket.socket, rank: int) -> bytearray:
    message = bytearray()

    def is_whole() -> bool:
        try:
            part = line.recv(_MESSAGE.size - len(message))
        except BlockingIOError:
            return False
        except ConnectionError:
            part = b""
        if not part:
            raise waits.lost(rank)
        message.extend(part)
        return len(message) == _MESSAGE.size

    waits.until(is_whole)
    return message
