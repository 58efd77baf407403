"""The stream of messages between a peer and one of its rank processes.

Both ends are the same program on one machine, so messages are pickles. A snapshot's arrays are
written beside the pickle, straight from their own memory, and the reader chooses where they land.
"""

import pickle
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

_COUNT = struct.Struct("<Q")


def pieces_of(message: object) -> list[memoryview]:
    """Return the bytes to write: a count of parts, the size of each part, and the parts."""
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    sizes = [len(body), *(buffer.raw().nbytes for buffer in buffers)]
    head = struct.pack(f"<{len(sizes) + 1}Q", len(sizes), *sizes)
    return [memoryview(head + body), *(buffer.raw() for buffer in buffers)]


def new_buffer(size_bytes: int) -> memoryview:
    import numpy as np  # not before it is needed, since a rank must first wrap `open`

    return np.empty(size_bytes, np.uint8).data


def reading(buffer_for: Callable[[int], memoryview]) -> Generator[memoryview, None, Any]:
    """Yield each piece of memory that must be filled from the stream, and return the message.

    `buffer_for` is called with the size of each part that lies beside the pickle.
    """
    yield memoryview(count := bytearray(_COUNT.size))
    yield memoryview(sizes := bytearray(_COUNT.size * _COUNT.unpack(count)[0]))
    body_size, *buffer_sizes = (size for (size,) in _COUNT.iter_unpack(sizes))
    yield memoryview(body := bytearray(body_size))
    buffers = []
    for size in buffer_sizes:
        buffers.append(buffer_for(size))
        yield buffers[-1]
    return pickle.loads(body, buffers=buffers)


class PeerChannel:
    """A rank's end of the stream. Any thread may send, and one at a time may receive."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.set_inheritable(False)
        self._lock = threading.RLock()
        self._expected: deque[memoryview] = deque()
        self.fileno = self._socket.fileno

    def send(self, message: object) -> None:
        pieces = pieces_of(message)
        with self._lock:
            for piece in pieces:
                self._socket.sendall(piece)

    def expect(self, buffers: list[memoryview]) -> None:
        """Have the next parts that come beside a pickle read into `buffers`, which must fit."""
        self._expected.extend(buffers)

    def receive(self) -> Any:
        """Block until a message has come. Raises EOFError if the peer has gone."""
        steps = reading(self._buffer_for)
        while True:
            try:
                room = next(steps)
            except StopIteration as stop:
                return stop.value
            while room:
                if not (count := self._socket.recv_into(room, 0, socket.MSG_WAITALL)):
                    raise EOFError
                room = room[count:]

    def _buffer_for(self, size_bytes: int) -> memoryview:
        buffer = self._expected.popleft() if self._expected else new_buffer(size_bytes)
        assert len(buffer) == size_bytes
        return buffer
