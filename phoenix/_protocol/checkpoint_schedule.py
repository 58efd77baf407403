"""When the next checkpoint is due, and how long members wait for each other to pause for it.

Every member keeps this schedule, because any of them may become the leader. Attempts use
exponential backoff. An attempt that times out has kept peers idle for nothing, so the next one
comes later and waits twice as long. Work that can pause only now and then is therefore saved in
the end, and pauses never take most of a job's time.

Under `--checkpoint-every auto`, the interval is whatever makes the last checkpoint's cost 3% of the
time. That cost is the pause, and a share of the time that copying and writing then took. What a
larger state will cost has not been measured yet, so it is estimated from the number of new bytes.
"""

from phoenix._protocol import checkpoint_messages as s

LEAST_PATIENCE_S = 1.0
_UNITS_PER_PATIENCE = 2000
_FIRST_RETRY_S = 0.05
# Deadlock detection needs most of a second with no attempt in it, so retries get this far apart.
_LONGEST_RETRY_S = 2.0
# Checkpoints of a deadlocked or idle job may well succeed. So successful checkpoints also leave
# gaps for deadlock detection, which grow to this length and take this share of the time.
_LONGEST_GAP_S, _GAP_SHARE = 1.0, 0.1

AUTO_SHARE, _SHORTEST_AUTO_S = 0.03, 1.0
# The work goes on while a checkpoint is copied and written, but shares the cores and the memory.
_BACKGROUND_SHARE = 0.5
# A checkpoint is expected to cost one more second for this many new bytes of a peer's state.
BYTES_PER_S = 1 << 30


class CheckpointSchedule:
    """One member's timers for checkpoints. The caller passes in the time."""

    def __init__(self, every_s: float | None, now: float) -> None:
        """`every_s` is None for `auto`."""
        self._is_auto = every_s is None
        self._every_s = every_s or _SHORTEST_AUTO_S
        self.due_at = now + self._every_s
        self.failures = 0  # attempts that have failed in a row
        self._patience_s = max(LEAST_PATIENCE_S, self._every_s / 10)
        self._saved_at, self._pause_s = now, 0.0  # of the last checkpoint
        self._has_saved = False
        self._began_at = self._gap_at = now
        self._attempt = 0
        self._held_at: float | None = None

    def is_due(self, now: float) -> bool:
        """Whether a checkpoint has fallen due. If so, the next is due one interval later."""
        if now < self.due_at:
            return False
        self.due_at = now + self._every_s
        return True

    def allowed_growth_bytes(self, now: float) -> int | None:
        """How much new state the time since the last checkpoint pays for. None means any amount."""
        return int((now - self._saved_at) * AUTO_SHARE * BYTES_PER_S) if self._is_auto else None

    def held_s(self, now: float) -> float:
        """For how long this peer has been paused in the present attempt."""
        return 0.0 if self._held_at is None else now - self._held_at

    def is_overdue(self, now: float, attempt: int, units: int = 0) -> bool:
        """Return whether this peer has been paused too long for the checkpoint `attempt`.

        The first call for each attempt starts the timer. Pausing takes time for each of the call's
        `units`, such as ranks, so with many of them the wait is longer in proportion.
        """
        if attempt != self._attempt or self._held_at is None:
            self._attempt, self._held_at = attempt, now
        return now >= self._held_at + self._patience_s * max(1, units / _UNITS_PER_PATIENCE)

    def ended(self, now: float, proceed: s.Proceed, *, hurry: bool) -> None:
        """Schedule the next attempt at a checkpoint. `proceed` says how the last one ended.

        The program gets to run for at least twice as long as it was paused, unless the job is in a
        `hurry` to take its last checkpoint. Under `auto` it runs far longer, once there is a
        checkpoint to go back to.
        """
        held_s, self._held_at = self.held_s(now), None
        if proceed.saved:
            self._has_saved, self._saved_at, self._pause_s = True, now, proceed.cost_s
            self.failures, wait_s = 0, self._interval_s(proceed.cost_s)
        elif proceed.cost_s:
            affordable_at = self._saved_at + self._interval_s(proceed.cost_s)
            wait_s = max(affordable_at - now, 0) + self._every_s
        else:
            self.failures += 1
            longest_s = max(self._every_s, _LONGEST_RETRY_S)
            wait_s = min(_FIRST_RETRY_S * 2 ** min(self.failures, 20), longest_s)
        if now >= self._gap_at:
            gap_s = min(_GAP_SHARE * (now - self._began_at), _LONGEST_GAP_S)
            self._gap_at, wait_s = now + gap_s / _GAP_SHARE, max(wait_s, gap_s)
        if proceed.timed_out:
            self._patience_s *= 2
        running_s = held_s / AUTO_SHARE if self._is_auto and self._has_saved else 2 * held_s
        self.due_at = now + (_FIRST_RETRY_S if hurry else max(wait_s, running_s))

    def note_background_work(self, now: float) -> None:
        """Under `auto`, count the time for which the last checkpoint has been copied or written."""
        if self._is_auto:
            cost_s = self._pause_s + _BACKGROUND_SHARE * (now - self._saved_at)
            self.due_at = max(self.due_at, self._saved_at + self._interval_s(cost_s))

    def _interval_s(self, cost_s: float) -> float:
        return max(self._every_s, cost_s / AUTO_SHARE) if self._is_auto else self._every_s
