"""When to try for a checkpoint, and for how long. Every member reckons so, as any may come to lead.

A hold that times out has kept peers idle, so the next comes later and waits twice as long. Work
that rests only now and then is thus saved in the end, and holds never take most of a job's time.
"""

from phoenix._protocol import checkpoint_messages as s

LEAST_PATIENCE_S = 1.0
_FIRST_RETRY_S = 0.05
# Finding a deadlock takes most of a second without a hold.
_LONGEST_RETRY_S = 2.0
# A job that is deadlocked, or quiet, may well be savable. So even checkpoints that succeed leave
# gaps, which grow to that length and take this share of the time.
_LONGEST_GAP_S, _GAP_SHARE = 1.0, 0.1


class CheckpointSchedule:
    def __init__(self, every_s: float, now: float) -> None:
        self.due_at = now + every_s
        self.failures = 0  # in a row
        self._every_s = every_s
        self._patience_s = max(LEAST_PATIENCE_S, every_s / 10)
        self._began_at = self._gap_at = now
        self._attempt = 0
        self._held_at: float | None = None

    def is_due(self, now: float) -> bool:
        if now < self.due_at:
            return False
        self.due_at = now + self._every_s
        return True

    def is_overdue(self, now: float, attempt: int) -> bool:
        if attempt != self._attempt or self._held_at is None:
            self._attempt, self._held_at = attempt, now
        return now >= self._held_at + self._patience_s

    def ended(self, now: float, proceed: s.Proceed, *, hurry: bool) -> None:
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
