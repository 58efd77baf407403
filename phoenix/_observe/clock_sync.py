"""Clock synchronisation, so that events from all hosts can be shown on one time axis in the trace.

The *job's time* is the monotonic clock of the host on which the job began. Each peer estimates its
offset from that clock with Cristian's algorithm: it asks the leader for the time several times in a
row, and uses the answer with the shortest round trip. The error is then at most half of that round
trip.

Corrections are slewed, as NTP does, which means that they are applied gradually. So the job's time
never runs backwards, a past moment always converts to the same value, and spans that nested on the
peer still nest in the trace.
"""

import math
import os
from bisect import bisect_right
from contextlib import suppress
from pathlib import Path

_SAMPLES = 8  # round trips in one round of synchronisation
_DRIFT = 1e-4  # the most by which two hosts' clocks drift apart, in seconds per second
_SLEW = 0.01  # how fast a correction is applied, in seconds per second
_KNOTS = 4096  # how many points of the offset's history are kept


def clock_identity() -> str:
    """Return a string that is equal in two processes only if they share a monotonic clock."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return os.urandom(8).hex()
    with suppress(OSError):
        identity += os.readlink("/proc/self/ns/time")
    return identity


class JobClock:
    """Converts this peer's local time to the job's time."""

    def __init__(self) -> None:
        self.is_set = False
        # The offset is piecewise linear. Each knot is a local time and the offset at that time.
        self._knots = [(0.0, 0.0)]
        self._samples: list[tuple[float, float]] = []  # error, offset
        self._error_s, self._error_at = math.inf, 0.0

    def at(self, local: float) -> float:
        """Return the job's time at the local time `local`, which may be in the past."""
        knots = self._knots
        if local >= knots[-1][0]:
            return local + knots[-1][1]
        place = bisect_right(knots, (local, math.inf))
        if place == 0:
            return local + knots[0][1]
        (start, before), (end, after) = knots[place - 1], knots[place]
        return local + before + (after - before) * (local - start) / (end - start)

    def set_provisional(self, offset: float) -> None:
        """Use `offset` until the first real measurement, in case the leader never answers."""
        if not self.is_set:
            self._knots = [(0.0, offset)]

    def sample(self, asked: float, told: float, now: float) -> bool:
        """Record one exchange with the leader. Return True if this round needs more samples.

        The leader read the job's time `told` at some point between the local times `asked` and
        `now`. The best sample of a round replaces the current estimate only if its error is no
        larger, allowing for the drift since that estimate was made.
        """
        self._samples.append(((now - asked) / 2, told - (asked + now) / 2))
        if len(self._samples) < _SAMPLES:
            self.set_provisional(min(self._samples)[1])
            return True
        (error_s, offset), self._samples = min(self._samples), []
        if error_s <= self._error_s + _DRIFT * (now - self._error_at):
            self._error_s, self._error_at = error_s, now
            self.set(offset, now)
        return False

    def set(self, offset: float, now: float) -> None:
        """Change the offset: at once the first time, and gradually from `now` on after that."""
        present = self.at(now) - now
        if not self.is_set:
            self._knots, self.is_set = [(0.0, offset)], True
        elif abs(offset - present) > 1e-6:
            past = [knot for knot in self._knots[-_KNOTS:] if knot[0] < now]
            self._knots = [*past, (now, present), (now + abs(offset - present) / _SLEW, offset)]
