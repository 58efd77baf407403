"""Socket tuning: write coalescing, quick acks, pacing and preferred-socket polling.

Everything here changes only how fast bytes move. A link would deliver the same frames without it.
"""

import socket
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Final

from phoenix._transport.framing import SHORT, SHORT_IN_BURST
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.sockets import ReadProbe

# A burst is this many short frames within this time, with no wait for a message between them.
_BURST_FRAMES: Final = 16
_BURST_SECONDS: Final = 0.0004
_QUICKACK: Final[int | None] = getattr(socket, "TCP_QUICKACK", None)

# After a full poll, the preferred socket may be read this often, for this long, before the next.
_PREFERRED_READS: Final = 8
_PREFERRED_SECONDS: Final = 0.0002
# Once the same socket has been found readable again this many times in a row, the next frame will
# probably come on it too. A waiting program then busy-polls that socket, with `_MANY_PROBES` (some
# tens of microseconds) in place of `_ONE_PROBE`.
_TRUSTED_STREAK: Final = 4
_MANY_PROBES: Final = range(128)
_ONE_PROBE: Final = range(1)
# Even while the program polls all the time, a link in shared memory checks its connection this
# often.
_RING_CHECK_SECONDS: Final = 0.005


class SharedTuning:
    """Tuning state shared by a transport's links, and used when the program waits for a frame.

    A wait ends every burst of writes, because the program may be waiting for the answer to a frame
    that the kernel still holds.

    A wait also uses *preferred-socket polling*. The socket that was readable last is likely to be
    readable next, and probing one socket costs a fraction of polling them all, so its frame is seen
    sooner. The other sockets are never left for long: after a few reads, or a fraction of a
    millisecond, the preference lapses until the next full poll renews it.

    A link in shared memory stays *awake* while polls are attentive: its socket stays readable, and
    the other end saves the system call that would wake it.
    """

    def __init__(self) -> None:
        self.waits = 0  # how many polls a waiting program has made
        self.bursts: list[WriteCoalescer] = []  # the links that are in a burst
        self._probe: ReadProbe | None = None
        self._read: Callable[[], bool] = bool
        self._streak = self._reads_left = 0
        self._lapses_s = self._ring_check_s = 0.0
        self.rings_may_sleep = True  # in the present poll
        self.idle_rings = 0  # the links that were awake in the present poll, and had nothing to do

    def begin_poll(self, attentive: bool, now_s: float) -> None:
        self.idle_rings = 0
        self.rings_may_sleep = not attentive or now_s > self._ring_check_s
        if self.rings_may_sleep:
            self._ring_check_s = now_s + _RING_CHECK_SECONDS

    def prefer(self, probe: ReadProbe, read: Callable[[], bool]) -> None:
        """Make `on_wait` try first the socket that a poll of all sockets has just found readable.

        `probe` tests whether that socket is readable, and `read` reads from it.
        """
        self._streak = self._streak + 1 if probe is self._probe else 0
        self._probe, self._read = probe, read

    def forget_preferred(self) -> None:
        self._probe, self._read = None, bool

    def renew_preferred(self, now_s: float) -> None:
        self._reads_left, self._lapses_s = _PREFERRED_READS, now_s + _PREFERRED_SECONDS

    def note_wait(self) -> None:
        self.waits += 1
        while self.bursts:
            self.bursts[-1].end_burst()

    def on_wait(self, patient: bool) -> bool:
        """Flush coalesced writes and try the preferred socket, as the program waits for a frame.

        Returns True if that socket had something to read. If `patient`, a socket that has been
        readable several times in a row is probed repeatedly and not just once.
        """
        self.note_wait()
        probe = self._probe
        if probe is not None and self._reads_left and monotonic() < self._lapses_s:
            for _ in _MANY_PROBES if patient and self._streak >= _TRUSTED_STREAK else _ONE_PROBE:
                if probe(0):
                    self._streak += 1
                    self._reads_left -= 1
                    return self._read()
        return False


class WriteCoalescer:
    """Has the kernel gather a burst of short frames on one link into few TCP segments.

    A segment costs several times as much as a write, so Nagle's algorithm is turned on during a
    burst. The kernel then holds bytes until the earlier ones are acknowledged, and sends them with
    no help from this process. Two rules keep that from delaying a frame:

    - Every frame written while Nagle's algorithm is on, and the frame before those, asks the
      receiver for a quick ack. So a receiver waits one round trip at most, and never for TCP's
      delayed-ack timer.
    - Any other write, and any wait in which the sender polls, ends the burst, which makes the
      kernel send what it holds.

    Coalescing inside the process would also save a system call for each frame, but the sender's
    later computing could then hold frames back.

    The link sends each short frame as `chunk_type` and counts down `frames_left`. At 0 it calls
    `review`. That keeps calls off the path of most frames.
    """

    def __init__(self, shared: SharedTuning) -> None:
        self.chunk_type = SHORT
        self.frames_left = _BURST_FRAMES
        self._is_nagle_on = False
        self._shared = shared
        self._socket: socket.socket | None = None
        self._reviewed_s, self._waits = 0.0, -1

    def use(self, connection: socket.socket | None) -> None:
        """Coalesce on `connection` from now on, or turn coalescing off if it is None.

        Pass None if the link has no connection, or if a proxy or a relay could delay TCP's acks.
        """
        self.end_burst()
        self._socket = connection if _QUICKACK is not None else None

    def review(self) -> None:
        """Turn coalescing on if the latest frames were sent in quick succession, and off if not."""
        self.frames_left = _BURST_FRAMES
        if self.chunk_type == SHORT_IN_BURST and not self._is_nagle_on:
            return self._set_nagle(True)
        now_s, waits = monotonic(), self._shared.waits
        is_slow = now_s - self._reviewed_s > _BURST_SECONDS
        if waits != self._waits or is_slow or self._socket is None:
            self.end_burst()
        elif self.chunk_type == SHORT:
            # One frame asks for a quick ack first. The next review turns Nagle's algorithm on.
            self.chunk_type, self.frames_left = SHORT_IN_BURST, 1
            self._shared.bursts.append(self)
        self._reviewed_s, self._waits = now_s, waits

    def end_burst(self) -> None:
        if self.chunk_type == SHORT_IN_BURST:
            self.chunk_type = SHORT
            self._shared.bursts.remove(self)
            self._set_nagle(False)

    def _set_nagle(self, on: bool) -> None:
        assert self._socket is not None
        self._is_nagle_on = on
        with suppress(OSError):  # the next read will show what is wrong
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, not on)


def quick_ack(connection: socket.socket) -> bool:
    """Have the kernel send its TCP ack now, without the usual delay.

    Returns False if the system cannot. The caller should then write something, since outgoing data
    carries the ack too.
    """
    if _QUICKACK is not None:
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, _QUICKACK, 1)
            return True
    return False


def disable_pacing_if_local(connection: socket.socket) -> None:
    """Switch a connection within one host to Reno congestion control.

    There is no congestion within a host, so an algorithm that paces its packets, such as BBR, only
    slows the connection down.
    """
    if sockets.is_local(connection) and hasattr(socket, "TCP_CONGESTION"):
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
