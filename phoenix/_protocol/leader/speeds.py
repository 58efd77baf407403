"""Turns measured speeds into weights for balancing.

Rates are compared within one call only, where all peers do the same kind of work. A change needs
the same verdict in successive windows, and a gap well above the noise, so equal peers stay still.
"""

from dataclasses import dataclass, field

from phoenix._protocol import messages as m

# The slowest peer must hold this much more than its speed warrants.
OVERLOAD = 1.2
# Each change doubles the windows that the next needs, so that noise cannot undo it.
FIRST_WINDOWS = 2
MOST_WINDOWS = 16
# However slow a peer was, it keeps enough work to show that it has recovered.
LEAST_WEIGHT = 0.1


@dataclass
class Speeds:
    measured: dict[int, float] = field(default_factory=dict)  # on the scale of the hints
    window: dict[int, tuple[float, float]] = field(default_factory=dict)  # amount, seconds
    streak: list[dict[int, float]] = field(default_factory=list)  # rates that blamed `suspect`
    suspect: int = -1
    windows: int = FIRST_WINDOWS

    def weights(self, hints: dict[int, float]) -> dict[int, float]:
        return {peer: self.measured.get(peer, hint) for peer, hint in hints.items()}

    def restart(self) -> None:
        self.window, self.streak = {}, []

    def observe(self, peer: int, speed: m.Speed, hints: dict[int, float]) -> bool:
        """Say whether the weights of the peers in `hints` have changed."""
        amount, seconds = self.window.get(peer, (0.0, 0.0))
        self.window[peer] = (amount + speed.amount, seconds + speed.seconds)
        if not hints.keys() <= self.window.keys():
            return False
        rates = {each: self.window[each][0] / self.window[each][1] for each in hints}
        self.window = {}
        weights = self.weights(hints)
        scale = sum(weights.values()) / sum(rates.values())
        rates = {each: rate * scale for each, rate in rates.items()}
        slowest = max(hints, key=lambda each: weights[each] / rates[each])
        floor = LEAST_WEIGHT * max(rates.values())
        if weights[slowest] < OVERLOAD * max(rates[slowest], floor):
            self.streak = []
            return False
        self.streak = [*self.streak, rates] if slowest == self.suspect else [rates]
        self.suspect = slowest
        if len(self.streak) < self.windows:
            return False
        self.measured = {
            each: max(floor, sum(rates[each] for rates in self.streak) / len(self.streak))
            for each in hints
        }
        self.windows = min(2 * self.windows, MOST_WINDOWS)
        self.restart()
        return True
