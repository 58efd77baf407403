"""A peer's side of making connections between ranks. `brokered.py` explains the scheme."""

import socket
import struct
from collections.abc import Callable
from functools import partial

from phoenix._runtime.peer import Peer
from phoenix._transport.tcp import brokered
from phoenix._transport.tcp.transport import TcpTransport

# Each connection is labelled with the job's generation, the epoch and the rank that it is for. So
# a process from before a restart cannot reach one from after it.
_LABEL = struct.Struct("<IIQ")


class ConnectionBroker:
    """Connects this peer's ranks to other ranks, and passes them the connections that come in."""

    def __init__(
        self, peer: Peer, generation: int, channel_of: Callable[[int, int], socket.socket | None]
    ) -> None:
        """`channel_of(rank, epoch)` returns the socket to that process, if it is running here."""
        self.peers: list[int] = []  # by rank, in the latest epoch
        self._peer, self._generation, self._channel_of = peer, generation, channel_of
        assert isinstance(peer.transport, TcpTransport)
        self._transport = peer.transport
        self._transport.on_connection_for_ranks = self._on_incoming

    def connect(self, channel: socket.socket, epoch: int, other: int) -> None:
        """Connect to rank `other`, and pass the result to the process that asked on `channel`."""

        def on_done(connection: socket.socket | None, is_direct: bool) -> None:
            kind = brokered.DIRECT if is_direct else brokered.RELAYED
            brokered.deliver(channel, kind, other, connection)

        label = _LABEL.pack(self._generation, epoch, other)
        if self.peers[other] == self._peer.membership.me:
            near, far = brokered.connected_pair()
            self._on_incoming(label, far)
            on_done(near, True)
        else:
            on_trio_thread = self._peer.waiting.on_trio_thread
            self._transport.connect_for_ranks(
                self.peers[other], label, lambda *done: on_trio_thread(partial(on_done, *done))
            )

    def _on_incoming(self, label: bytes, connection: socket.socket) -> None:
        """Pass a connection to the rank that it is for. Any thread may call this."""

        def pass_on() -> None:
            generation, epoch, rank = _LABEL.unpack(label)
            if generation == self._generation and (channel := self._channel_of(rank, epoch)):
                brokered.deliver(channel, brokered.INCOMING, 0, connection)
            else:
                connection.close()

        self._peer.waiting.on_trio_thread(pass_on)
