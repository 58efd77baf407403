"""What passes through ssh between a launcher and its agent on another host.

To the agent go lines of JSON: the set-up, then orders {"do": ...}. Back come GREETING, which ends
whatever the login printed, and then packets. Each end speaks every BEAT_SECONDS at least, and
takes a long silence for the loss of the other.
"""

import json
import struct
from typing import Any

VERSION = 1
GREETING = b"\0phoenix agent\0"
HEARTBEAT_SECONDS = 1.0
AGENT_STREAM = 0  # a packet of JSON from the agent itself; the others carry a peer's streams

_HEADER = struct.Struct("<BII")  # the stream, the peer's index on its host, the length


def encode_command(command: dict[str, Any]) -> bytes:
    return json.dumps(command).encode() + b"\n"


def encode_packet(stream: int, index: int, data: bytes) -> bytes:
    return _HEADER.pack(stream, index, len(data)) + data


def take_packet(buffer: bytearray) -> tuple[int, int, bytes] | None:
    if len(buffer) < _HEADER.size:
        return None
    stream, index, length = _HEADER.unpack_from(buffer)
    if len(buffer) < (end := _HEADER.size + length):
        return None
    data = bytes(buffer[_HEADER.size : end])
    del buffer[:end]
    return stream, index, data
