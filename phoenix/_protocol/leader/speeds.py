"""Turns the speeds that peers measure into weights for balancing.

Speeds are compared only within one job-wide call, where all peers do the same kind of work. Samples
are collected in *windows*, and a window ends when every peer has sent at least one.

Timings are noisy and moves are costly, so the weights change reluctantly. The same peer must be
clearly overloaded in several windows in a row, and each change doubles the number of windows that
the next one needs. Peers of equal speed therefore do not pass vps back and forth.
"""

from dataclasses import dataclass, field

from phoenix._protocol import messages as m

# A peer is overloaded if its weight is this many times what its speed warrants.
_OVERLOAD = 1.2
# How many windows in a row must agree before the weights change: at first, and at most.
_FIRST_WINDOWS = 2
_MOST_WINDOWS = 16
# No weight falls below this fraction of the greatest, so that even a very slow peer keeps enough
# work to show when it has recovered.
_LEAST_WEIGHT = 0.1


@dataclass
class SpeedEstimator:
    """The leader's estimate of how fast each peer works, relative to the others."""

    # Each peer's measured weight, on the same scale as the configured weights.
    measured: dict[int, float] = field(default_factory=dict)
    # Each peer's amount of work in the current window, and the seconds that it took.
    window: dict[int, tuple[float, float]] = field(default_factory=dict)
    # The rates of the latest windows in a row in which `suspect` was the most overloaded peer.
    streak: list[dict[int, float]] = field(default_factory=list)
    suspect: int = -1
    windows_needed: int = _FIRST_WINDOWS

    def weights(self, hints: dict[int, float]) -> dict[int, float]:
        """Return each peer's measured weight, or else its configured weight from `hints`."""
        return {peer: self.measured.get(peer, hint) for peer, hint in hints.items()}

    def restart(self) -> None:
        """Discard the samples so far, because the peers' shares are about to change."""
        self.window, self.streak = {}, []

    def add_sample(self, peer: int, speed: m.SpeedSample) -> int:
        """Record how fast `peer` has worked, and return how many peers the window now covers."""
        amount, seconds = self.window.get(peer, (0.0, 0.0))
        self.window[peer] = (amount + speed.amount, seconds + speed.seconds)
        return len(self.window)

    def compare(self, hints: dict[int, float]) -> bool:
        """End the window if it is full, and return whether the balancing weights have changed.

        `hints` has the configured weight of every peer that is staying. Once each of them has sent
        a sample, their speeds are scaled to the same total as their weights, and compared with
        those. If the same peer is the most overloaded, and clearly so, in `windows_needed`
        comparisons in a row, the mean speeds over those comparisons become the new weights.
        """
        if not hints.keys() <= self.window.keys():
            return False
        rates = {each: self.window[each][0] / self.window[each][1] for each in hints}
        self.window = {}
        weights = self.weights(hints)
        scale = sum(weights.values()) / sum(rates.values())
        rates = {each: rate * scale for each, rate in rates.items()}
        slowest = max(hints, key=lambda each: weights[each] / rates[each])
        floor = _LEAST_WEIGHT * max(rates.values())
        if weights[slowest] < _OVERLOAD * max(rates[slowest], floor):
            self.streak = []
            return False
        self.streak = [*self.streak, rates] if slowest == self.suspect else [rates]
        self.suspect = slowest
        if len(self.streak) < self.windows_needed:
            return False
        self.measured = {
            each: max(floor, sum(rates[each] for rates in self.streak) / len(self.streak))
            for each in hints
        }
        self.windows_needed = min(2 * self.windows_needed, _MOST_WINDOWS)
        self.restart()
        return True
