from collections.abc import Sequence
from socket import socket
from ssl import SSLContext
from typing import Any

class Lock:
    """As `threading.RLock`, but quicker, and without timeouts."""

    def acquire(self) -> bool: ...
    def release(self) -> None: ...
    def __enter__(self) -> bool: ...
    def __exit__(self, *exception: object) -> None: ...
    def _is_owned(self) -> bool: ...

def create_segment(name: str, ring_bytes: int, /) -> int:
    """Make an anonymous file for two rings of that size, and return its descriptor."""

def open_segment(name: str, pid: int, fd: int, /) -> int:
    """Open the segment that another process of this user has made. Raises OSError."""

class _SocketLike:
    """The methods of a `ByteChannel`. This class exists only for the type checker."""

    def send(self, data: bytes | memoryview, flags: int = ..., /) -> int: ...
    def sendmsg(
        self, pieces: Sequence[bytes | memoryview], ancillary: tuple[()] = ..., flags: int = ..., /
    ) -> int: ...
    def recv(self, most_bytes: int, /) -> bytes: ...
    def recv_into(self, gap: memoryview, /) -> int: ...

class SharedChannel(_SocketLike):
    """One end of a segment. It is a `ByteChannel`, and is not safe for two threads at once.

    `socket_fd` is a connection to the other end. It is readable whenever the channel may have
    something to read, or has room again after a write that was refused.
    """

    is_blocked: bool  # the last write found the ring full
    written_bytes: int
    read_bytes: int
    unread_bytes: int  # written, and not yet read by the other end

    def __init__(self, segment_fd: int, is_acceptor: bool, socket_fd: int, /) -> None: ...
    def is_readable(self, timeout: int = ..., /) -> bool:
        """Whether a read would give bytes, or show that the connection has ended. Never waits."""

    def sleep(self) -> None:
        """If there is nothing to do, make the socket unreadable until there is.

        Until this is called, the last wake-up stays in the socket, and the other end sends no more.
        This is also what notices that the connection has ended.
        """

    def copy_unread(self) -> bytes: ...
    def close(self) -> None: ...

def write_short(link: object, frame: object, direct_frame_type: type, /) -> bool:
    """Write a frame to a link's ring, if the frame is short, the link is idle and there is room."""

def read_short(
    link: object, peer: int, events: object, frame_type: type, direct_frame_type: type, /
) -> bool:
    """Move the short frames at the start of a link's ring to `events`. False if there are none."""

def locate(buffer: memoryview, /) -> bytes:
    """Say where a contiguous buffer is, so that another process of this host can copy it."""

def revoke_locations() -> None:
    """Make every copy fail that uses an earlier location of this process and has not yet ended."""

def read_remote(location: bytes, offset: int, buffer: memoryview, /) -> int:
    """Fill `buffer` from a located one, without the GIL. Returns 0, or else an `errno`."""

def write_remote(location: bytes, offset: int, data: memoryview, /) -> int:
    """As `read_remote`, in the other direction. The located buffer must be writable."""

def load_libssl(path: str = ..., /) -> bool:
    """Find the OpenSSL of the module `_ssl`, which is at `path` unless it is built into Python."""

class TlsChannel(_SocketLike):
    """As `TlsSocket`, for a non-blocking socket. It is not safe for two threads at once.

    `session` is the `_SSLSocket` of a finished handshake, and nothing else may use it afterwards.
    Raises ValueError, and leaves the session as it was, if it cannot be taken over. A record that
    OpenSSL refuses makes every later read fail with EBADMSG.
    """

    def __init__(self, raw: socket, session: object, context: SSLContext, /) -> None: ...
    def has_buffered(self) -> bool: ...

class TransferThread:
    """A thread that works on `Loan`s (see lending.py) without the GIL, from now until `stop`.

    Nothing else may use their channels meanwhile. The thread writes one byte to the socket
    `wakeup_fd` when a link first needs Python. Raises OSError if the thread cannot start.
    """

    def __init__(self, wakeup_fd: int, loans: tuple[tuple[object, ...], ...], /) -> None: ...
    def needs_attention(self) -> bool: ...
    def stop(self) -> list[tuple[int, int, int, int, int, int]]:
        """End the thread, and return the fields of a `Carried` for each loan."""

class Splicer:
    """A thread that copies bytes both ways between pairs of sockets, without the GIL.

    It holds at most `held_bytes` for each direction, and writes a byte to the socket `wakeup_fd`
    whenever both directions of a pair have ended. Raises OSError if the thread cannot start.
    """

    def __init__(self, wakeup_fd: int, held_bytes: int, /) -> None: ...
    def add(self, one: socket, other: socket, /) -> None: ...
    def remove(self, either: socket, /) -> None:
        """Forget a pair. Only after this may its sockets be closed."""

    def list_ended(self) -> list[socket]: ...
    def close(self) -> None: ...

def find_reduction(name: str, /) -> int | None:
    """Return the number of a reduction such as "add float64", or None if there is no such one."""

class FastPath:
    """Does an MPI call if the case is simple. Otherwise a method declines, with False or None.

    A declined call has had no effect, except that a collective may have been entered in the
    driver's `unfinished`. `context` is a `BlockingContext`, and most other arguments are the
    program's own.
    """

    def __init__(self, parts: object, /) -> None: ...
    def send(self, context: object, buf: object, dest: object, tag: object, /) -> bool: ...
    def receive(self, context: object, buf: object, source: object, tag: object, /) -> bool: ...
    def receive_bytes(self, context: object, source: object, tag: object, /) -> bytes | None: ...
    def exchange(self, context: object, /, *send_and_receive: object) -> int:
        """Do a `Sendrecv`, and return how many of its two halves are done. The send is first."""

    def start_send(self, context: object, buf: object, dest: object, tag: object, /) -> Any:
        """Return a `Request`, as `start_receive` does."""

    def start_receive(
        self, context: object, buf: object, source: object, tag: object, /
    ) -> Any: ...
    def wait_all(self, requests: object, /) -> bool:
        """Wait for sends and for receives into buffers. If it declines, none has been collected."""

    def complete(self, receive: object, /) -> bool:
        """Match messages from the source of a posted receive, until that receive is done."""

    def barrier(self, context: object, /) -> bool: ...
    def allreduce(
        self, context: object, sendbuf: object, recvbuf: object, op: object, /
    ) -> bool: ...
    def allreduce_float(self, context: object, value: object, op: object, /) -> float | None: ...
    def bcast(self, context: object, buf: object, root: object, /) -> bool: ...
    def bcast_bytes(self, context: object, data: object, root: int, /) -> bytes | None:
        """Broadcast a pickle. `data` is None on every rank but the root."""
