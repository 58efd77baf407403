"""When the next checkpoint is due, and how long members wait for each other to pause for it.

Every member keeps this schedule, because any of them may become the leader. Attempts use
exponential backoff. An attempt that times out has kept peers idle for nothing, so the next one
comes later and waits twice as long. Work that can pause only now and then is therefore saved in
the end, and pauses never take most of a job's time.
"""

from phoenix._protocol import checkpoint_messages as s

LEAST_PATIENCE_S = 1.0
_FIRST_RETRY_S = 0.05
# Deadlock detection needs most of a second with no attempt in it, so retries get this far apart.
_LONGEST_RETRY_S = 2.0
# Checkpoints of a deadlocked or idle job may well succeed. So successful checkpoints also leave
# gaps for deadlock detection, which grow to this length and take this share of the time.
_LONGEST_GAP_S, _GAP_SHARE = 1.0, 0.1


class CheckpointSchedule:
    """One member's timers for checkpoints. The caller passes in the time."""

    def __init__(self, every_s: float, now: float) -> None:
        self.due_at = now + every_s
        self.failures = 0  # attempts that have failed in a row
        self._every_s = every_s
        self._patience_s = max(LEAST_PATIENCE_S, every_s / 10)
        self._began_at = self._gap_at = now
        self._attempt = 0
        self._held_at: float | None = None

    def is_due(self, now: float) -> bool:
        """Whether a checkpoint has fallen due. If so, the next is due one interval later."""
        if now < self.due_at:
            return False
        self.due_at = now + self._every_s
        return True

    def is_overdue(self, now: float, attempt: int) -> bool:
        """Return whether this peer has been paused too long for the checkpoint `attempt`.

        The first call for each attempt starts the timer.
        """
        if attempt != self._attempt or self._held_at is None:
            self._attempt, self._held_at = attempt, now
        return now >= self._held_at + self._patience_s

    def ended(self, now: float, proceed: s.Proceed, *, hurry: bool) -> None:
        """Schedule the next attempt at a checkpoint. `proceed` says how the last one ended.

        The program gets to run for at least twice as long as it was paused, unless the job is in a
        `hurry` to take its last checkpoint.
        """
        held_s = 0.0 if self._held_at is None else now - self._held_at
        self._held_at = None
        if proceed.saved:
            self.failures, wait_s = 0, self._every_s
        else:
            self.failures += 1
            longest_s = max(self._every_s, _LONGEST_RETRY_S)
            wait_s = min(_FIRST_RETRY_S * 2 ** min(self.failures, 20), longest_s)
        if now >= self._gap_at:
            gap_s = min(_GAP_SHARE * (now - self._began_at), _LONGEST_GAP_S)
            self._gap_at, wait_s = now + gap_s / _GAP_SHARE, max(wait_s, gap_s)
        if proceed.timed_out:
            self._patience_s *= 2
        self.due_at = now + (_FIRST_RETRY_S if hurry else max(wait_s, 2 * held_s))
