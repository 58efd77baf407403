"""Appends events to the trace file, which several processes may share.

The file is in Chrome's JSON trace format, with one event on each line. Every append rewrites the
closing brackets, so the file is valid JSON at any time between appends. The first line names the
job, and a process appends only if that is its own job. Appends take an `flock` on the file.
"""

import fcntl
import json
import os
import re
import time

from phoenix import _limits

# Peer N is process FIRST_PID + N in the trace, because Perfetto treats process 0 specially.
FIRST_PID = 1000
OPENING = b'{"traceEvents":['

_END = b"\n]}\n"
# The events that are left out once the file has reached its size limit.
_FREQUENT = re.compile(rb',\n\{"ph":"[Xsf]",[^\n]*?"cat":"(?:message|operation|compute|wait)".*\}')
_LOCK_PATIENCE_S = 2.0
_LONGEST_LINE_BYTES = 1 << 16


class TraceFile:
    """One process's access to the trace file of the job named `job`."""

    def __init__(self, path: str, job: str) -> None:
        self.path = path
        self.was_created_here = False
        # The header ends with an event, so every later event can start with a comma.
        first = {"ph": "M", "name": "phoenix_job", "pid": FIRST_PID, "args": {"job": job}}
        self._head = OPENING + json.dumps(first).encode()

    def add(self, lines: bytes, *, claim: bool) -> bool:
        """Append events to the file. Return False, with nothing written, if it is not this job's.

        Each event in `lines` must be preceded by a comma and a newline. If the file is missing or
        belongs to another job, `claim` says whether to start it afresh. After an OSError the file
        is still valid.
        """
        try:
            # Open the file each time, so that a network file system shows what others have added.
            fd = os.open(self.path, os.O_RDWR | (os.O_CREAT if claim else 0), 0o666)
        except OSError:
            if claim:
                raise
            return False
        try:
            _lock(fd)
            if os.pread(fd, len(self._head), 0) == self._head:
                end = self._end_of_events(fd)
                is_full = end > _limits.TRACE_FILE_BYTES
                self._write(fd, _FREQUENT.sub(b"", lines) if is_full else lines, end)
            elif claim:
                self.was_created_here = True
                os.ftruncate(fd, 0)
                self._write(fd, self._head, 0)
                self._write(fd, lines, len(self._head))
            else:
                return False
            return True
        finally:
            os.close(fd)

    def _end_of_events(self, fd: int) -> int:
        """Return the offset at which to append, first removing any half-written last event."""
        size = os.fstat(fd).st_size
        start = max(size - _LONGEST_LINE_BYTES, len(self._head))
        tail = os.pread(fd, size - start, start)
        if tail.endswith(_END):
            return size - len(_END)
        end = start + max(tail.rfind(b",\n"), 0)  # a peer was killed while it wrote
        os.ftruncate(fd, end)
        return end

    def _write(self, fd: int, data: bytes, start: int) -> None:
        """Write `data` and the closing brackets at `start`. On an error, restore the ending."""
        rest, place = memoryview(data + _END), start
        try:
            while rest:
                written = os.pwrite(fd, rest, place)
                rest, place = rest[written:], place + written
        except OSError:
            if start:
                os.ftruncate(fd, start + len(_END))
                os.pwrite(fd, _END, start)
            raise


def _lock(fd: int) -> None:
    """Lock the file, or raise BlockingIOError after a while, as the holder may be suspended."""
    give_up_at = time.monotonic() + _LOCK_PATIENCE_S
    while True:
        try:
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > give_up_at:
                raise
            time.sleep(0.002)
