"""Pairs of `SharedChannel`s and of sockets, outside any link."""

import fcntl
import os
import select
import socket
import struct
import termios
from contextlib import contextmanager
from typing import NamedTuple

from phoenix._native import _datapath
from phoenix._transport.frame import DATA
from phoenix._transport.framing import chunks

HEADER_BYTES = 4096


class Pair(NamedTuple):
    channels: list
    sockets: list
    segment_fd: int


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pair = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for each in pair:
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return pair


@contextmanager
def channel_pair(ring_bytes, connect=socket.socketpair):
    """A socket pair delivers a wake-up before `send` returns, so a test can look for it at once."""
    fd, (one, other) = _datapath.create_segment("test", ring_bytes), connect()
    channels = [
        _datapath.SharedChannel(fd, False, one.fileno()),
        _datapath.SharedChannel(fd, True, other.fileno()),
    ]
    try:
        yield Pair(channels, [one, other], fd)
    finally:
        for each in (*channels, one, other):
            each.close()
        os.close(fd)


def encoded(frame):
    return b"".join(piece for chunk in chunks(DATA, frame) for piece in chunk)


def is_readable(fd, timeout_s=0):
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(timeout_s * 1000))


def waiting_bytes(connection):
    return struct.unpack("i", fcntl.ioctl(connection, termios.FIONREAD, bytes(4)))[0]
