"""The lead's account of the job-wide call in progress.

A call is entered by all, opened, reported on, decided and closed. No vp is between two peers when
it opens or closes, so the parts that begin it tile the space, and no state outlives it in flight.
"""

from dataclasses import dataclass, field

from phoenix._protocol import messages as m
from phoenix._protocol.roster import Roster
from phoenix.errors import InternalError


@dataclass
class Tally:
    number: int = 0
    signature: m.Signature | None = None
    first: str = ""  # who gave the signature
    entered: set[int] = field(default_factory=set)
    opening: bool = False  # all have entered, and the last moves are landing
    senior: int | None = None  # set once the call is open
    values: dict[int, bytes] = field(default_factory=dict)
    weight: int = 0
    outcome: m.Outcome | None = None

    @property
    def name(self) -> str:
        return self.signature.name if self.signature else ""

    @property
    def ends_when_quiet(self) -> bool:
        return self.name in (m.MESSAGES, m.RETURN)

    def disagreement(self, signature: m.Signature, who: str) -> str | None:
        if self.signature is None or self.signature.matches(signature):
            return None
        advice = "branch around job-wide calls only on the program's arguments and job-wide results"
        if signature.name == self.name:
            advice += ", and compute with `once` any argument that could differ between peers"
        return (
            f"peers disagree on job-wide call {self.number + 1}: {self.first} is at "
            f"{self.signature}, and {who} at {signature}; {advice}"
        )

    def enter(self, peer: int, signature: m.Signature, who: str) -> None:
        if self.signature is None:
            self.signature, self.first = signature, who
        self.entered.add(peer)

    def destination_for(self, roster: Roster, source: int, destination: int) -> int | None:
        """Vps go to a peer that is at the same place in `main`, so that no code misses them."""
        entered = self.entered
        if source not in roster.leaving:
            has_returned = source in entered and self.name == m.RETURN
            return (
                destination
                if (source in entered) == (destination in entered) and not has_returned
                else None
            )
        if source in entered or destination not in entered:
            return destination
        return next((peer for peer in roster.staying() if peer not in entered), destination)

    def report(self, reported: m.Reported) -> None:
        assert self.signature is not None
        for key, weight, value in reported.reports:
            if key in self.values:
                raise InternalError(f"{self.signature} reported twice for key {key}")
            self.values[key] = value
            self.weight += weight
        if self.weight == self.signature.total:
            self.decide([self.values[key] for key in sorted(self.values)])

    def so_far(self) -> list[tuple[int, int, bytes]]:
        """Reports that would bring a fresh tally to this point."""
        return [
            (key, 0 if index else self.weight, value)
            for index, (key, value) in enumerate(self.values.items())
        ]

    def decide(
        self, values: list[bytes], error: bytes | None = None, *, cut_short: bool = False
    ) -> None:
        """The first decision stands."""
        if self.outcome is None:
            assert self.signature is not None
            self.outcome = m.Outcome(self.signature, values, error, cut_short)
            self.values = {}
