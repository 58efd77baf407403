"""Notices that a joiner's replay is not catching up with the job, or only slowly."""

# The joiner's speed is judged over at least this time, and this many replayed calls.
_LEAST_S, _LEAST_CALLS = 3.0, 2
_TOO_LONG_S = 30.0


class LagWatch:
    """Compares how many job-wide calls a joiner and its job have finished, as time passes."""

    def __init__(self) -> None:
        self._since: tuple[float, int, int] | None = None  # the time, the replayed calls, the lag
        self._has_warned = False

    def observe(self, now: float, replayed: int, finished: int) -> str | None:
        """Note the joiner's and the job's counts of calls. Returns a warning, at most once."""
        lag = finished - replayed
        if self._since is None or not self._since[1]:  # the time for set-up does not count
            self._since = now, replayed, lag
        began_at, replayed_before, lag_before = self._since
        if (
            self._has_warned
            or now - began_at < _LEAST_S
            or replayed - replayed_before < _LEAST_CALLS
        ):
            return None
        self._since = now, replayed, lag
        gain_per_s = (lag_before - lag) / (now - began_at)
        if lag <= max(gain_per_s * _TOO_LONG_S, 0):
            return None
        self._has_warned = True
        outlook = "is not catching up"
        if gain_per_s > 0:
            outlook = f"needs about {lag / gain_per_s:,.0f} s to catch up"
        return (
            f"a joiner is {lag:,} job-wide calls behind the job, and {outlook}, since it runs all "
            "the code between those calls again; mark the long loop of main with phoenix.steps, so "
            "that joiners jump to its latest iteration"
        )
