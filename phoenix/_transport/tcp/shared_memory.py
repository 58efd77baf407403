"""Gives a connection within one host a pair of rings in shared memory, to carry its bytes.

The dialler makes a *segment*, an anonymous file that ends with its last user, and names it in its
greeting. The acceptor opens the segment through /proc, once the dialler has proved the token, and
repeats the name in its welcome. If either step fails, as it does between containers or users, the
connection simply carries the bytes itself.
"""

from __future__ import annotations

import os
import socket
import struct
from typing import TYPE_CHECKING, Final

from phoenix import _limits, _native
from phoenix._transport.handshake import NO_SEGMENT

if _native.IS_COMPILED:
    from phoenix._native import _datapath

if TYPE_CHECKING:
    from phoenix._native._datapath import SharedChannel

_SEGMENT_NAME: Final = struct.Struct("<II16s")  # the maker's pid, its descriptor, random bytes


def ring_bytes(shared_links: int) -> int:
    """The size of each ring for a new link, if this peer will then have that many shared links."""
    is_one_of_few = shared_links <= _limits.LARGE_RING_LINKS
    return _limits.LARGE_RING_BYTES if is_one_of_few else _limits.SMALL_RING_BYTES


class SegmentOffer:
    """The dialler's side: a new segment for the connection `raw`. Raises OSError.

    Call `close` when the handshake is over. The channel does not need the segment's descriptor.
    """

    def __init__(self, raw: socket.socket, size_bytes: int) -> None:
        random = os.urandom(16)
        self._fd = _datapath.create_segment(_file_name(random), size_bytes)
        self.name = _SEGMENT_NAME.pack(os.getpid(), self._fd, random)
        try:
            self.channel = _datapath.SharedChannel(self._fd, False, raw.fileno())
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._fd)


def accept_segment(name: bytes, raw: socket.socket) -> SharedChannel | None:
    """The acceptor's side: return a channel on the segment `name`, or None if there can be none."""
    if name == NO_SEGMENT:
        return None
    pid, their_fd, random = _SEGMENT_NAME.unpack(name)
    try:
        fd = _datapath.open_segment(_file_name(random), pid, their_fd)
        try:
            return _datapath.SharedChannel(fd, True, raw.fileno())
        finally:
            os.close(fd)
    except OSError:
        return None


def _file_name(random: bytes) -> str:
    return f"phoenix-{random.hex()}"
