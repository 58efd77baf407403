"""The protocol between a launcher and its agent on another host, over ssh's stdin and stdout.

The launcher sends lines of JSON. The first line sets up the remote interpreter (see ssh.py), and
each later line is a command whose "do" key is one of these:

    prepare          gives the options for this host's peers
    listen           binds the peers' ports; the agent replies with their addresses
    stop listening   closes those ports again
    start            starts the peers; the agent replies with their process ids
    signal           sends a signal to one peer
    input            carries a piece of stdin; the agent replies when it has written it
    wait             suspends the agent's timeout until the next command, for Ctrl-Z
    heartbeat        only shows that the launcher is alive

The agent sends GREETING, which marks the end of whatever the login scripts printed, and then
length-prefixed packets. A packet holds either bytes from one of a peer's streams or a JSON report
from the agent itself.

Each end sends something at least every HEARTBEAT_SECONDS, and takes a long silence to mean that the
other end is lost.
"""

import json
import struct
from typing import Any

VERSION = 1
GREETING = b"\0phoenix agent\0"
HEARTBEAT_SECONDS = 1.0
AGENT_STREAM = 0  # the stream number of the agent's own reports

_HEADER = struct.Struct("<BII")  # the stream, the peer's index on its host, the length


def encode_command(command: dict[str, Any]) -> bytes:
    return json.dumps(command).encode() + b"\n"


def encode_packet(stream: int, index: int, data: bytes) -> bytes:
    return _HEADER.pack(stream, index, len(data)) + data


def take_packet(buffer: bytearray) -> tuple[int, int, bytes] | None:
    """Remove the first packet from `buffer`, and return its stream, peer index and data.

    Returns None if the packet has not fully arrived.
    """
    if len(buffer) < _HEADER.size:
        return None
    stream, index, length = _HEADER.unpack_from(buffer)
    if len(buffer) < (end := _HEADER.size + length):
        return None
    data = bytes(buffer[_HEADER.size : end])
    del buffer[:end]
    return stream, index, data
