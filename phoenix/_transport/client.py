"""One question to a job, from a process that is not its peer. Blocking, and without trio."""

import socket
import time
from contextlib import suppress

from phoenix import _limits
from phoenix._address import Address, show_address
from phoenix._transport import framing
from phoenix._transport.frame import CONTROL, AnyFrame, Frame
from phoenix._transport.handshake import WANTS_TLS, WILLING, Dialler
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.connection import Opened, Stream
from phoenix.errors import ProtocolError


def ask(address: Address, token: str, frame: Frame, timeout_s: float) -> AnyFrame:
    """Send `frame` to the peer at `address`, and give the first frame that it sends back.

    Raises OSError (TimeoutError after `timeout_s` in all) or ProtocolError.
    """
    deadline_s = time.monotonic() + timeout_s
    try:
        with socket.create_connection(address, timeout_s) as raw:
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = _shake_hands(raw, token, deadline_s)
            for chunk in framing.chunks(CONTROL, frame):
                connection.sendall(b"".join(chunk))
            try:
                return _first_frame(connection, deadline_s)
            finally:
                with suppress(OSError):
                    connection.sendall(framing.GOODBYE)
    except ProtocolError as error:
        raise ProtocolError(f"cannot ask {show_address(address)}: {error}") from None


def _shake_hands(connection: socket.socket, token: str, deadline_s: float) -> Stream:
    stance = WILLING if sockets.is_local(connection) else WANTS_TLS
    port, mark = connection.getsockname()[1], sockets.mark(connection)
    handshake = Dialler(token, stance=stance, port=port, mark=mark)
    connection.sendall(handshake.hello)
    while not handshake.proved:
        if reply := handshake.receive(_receive(connection, handshake.needed, deadline_s)):
            connection.sendall(reply)
    return Opened(connection, handshake).connection


def _first_frame(connection: Stream, deadline_s: float) -> AnyFrame:
    decoder = framing.Decoder()
    while not decoder.ended:
        if frames := decoder.feed(_receive(connection, 256 * _limits.KIB, deadline_s)):
            return frames[0]
    raise ConnectionError("the peer said goodbye without answering")


def _receive(connection: Stream, most_bytes: int, deadline_s: float) -> bytes:
    remaining_s = deadline_s - time.monotonic()
    if remaining_s <= 0:
        raise TimeoutError("timed out")
    (connection if isinstance(connection, socket.socket) else connection.raw).settimeout(
        remaining_s
    )
    if data := connection.recv(most_bytes):
        return data
    raise ConnectionError("the peer hung up without answering")
