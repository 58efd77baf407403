"""Asks a job one question, from a process that is not a peer, such as `phoenix status`.

The calls here block, and need neither trio nor a transport.
"""

import socket
import time
from contextlib import suppress

from phoenix import _limits
from phoenix._address import Address, show_address
from phoenix._transport import framing
from phoenix._transport.frame import CONTROL, AnyFrame, Frame
from phoenix._transport.handshake import WANTS_TLS, WILLING, Dialler
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.connection import ByteChannel, OpenConnection
from phoenix.errors import ProtocolError


def ask(address: Address, token: str, frame: Frame, timeout_s: float) -> AnyFrame:
    """Send `frame` to the peer at `address`, and return the first frame that the peer sends back.

    Raises OSError (TimeoutError after `timeout_s` in all) or ProtocolError.
    """
    deadline_s = time.monotonic() + timeout_s
    try:
        with socket.create_connection(address, timeout_s) as raw:
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            channel = _shake_hands(raw, token, deadline_s)
            for chunk in framing.chunks(CONTROL, frame):
                _send_all(channel, b"".join(chunk))
            try:
                return _first_frame(raw, channel, deadline_s)
            finally:
                with suppress(OSError):
                    _send_all(channel, framing.GOODBYE)
    except ProtocolError as error:
        raise ProtocolError(f"cannot ask {show_address(address)}: {error}") from None


def _shake_hands(raw: socket.socket, token: str, deadline_s: float) -> ByteChannel:
    stance = WILLING if sockets.is_local(raw) else WANTS_TLS
    handshake = Dialler(token, stance=stance, port=raw.getsockname()[1], mark=sockets.mark(raw))
    raw.sendall(handshake.hello)
    while not handshake.proved:
        if reply := handshake.receive(_receive(raw, raw, handshake.needed, deadline_s)):
            raw.sendall(reply)
    return OpenConnection(raw, handshake).channel


def _send_all(channel: ByteChannel, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[channel.send(rest, 0) :]


def _first_frame(raw: socket.socket, channel: ByteChannel, deadline_s: float) -> AnyFrame:
    decoder = framing.Decoder()
    while not decoder.ended:
        if frames := decoder.feed(_receive(raw, channel, 256 * _limits.KIB, deadline_s)):
            return frames[0]
    raise ConnectionError("the peer said goodbye without answering")


def _receive(raw: socket.socket, channel: ByteChannel, most_bytes: int, deadline_s: float) -> bytes:
    remaining_s = deadline_s - time.monotonic()
    if remaining_s <= 0:
        raise TimeoutError("timed out")
    raw.settimeout(remaining_s)
    if data := channel.recv(most_bytes):
        return data
    raise ConnectionError("the peer hung up without answering")
