"""How the survivors of a loss agree on who goes on.

A peer that learns of a loss halts its generation for good. The longest-serving peer that is not
known to be lost is the candidate: Halt to all, Report from all, then Plan or Verdict to all.

- A loss is never forgotten. Each message carries the sender's losses, and its receiver adopts
  them, unless it has lost the sender. Any news starts a new ballot. So those who report in one
  ballot have all given up everybody else, and will report to no other side.
- A side goes on only if it outnumbers the other members that are not known to have exited, or
  equals them and has the longest-serving. Two sides cannot both do so, provided that each counts
  all of the other's voters.
- Hence a joiner has no vote until every member has noted it, and a leaver has none once it is
  dismissed. Neither takes part in an election.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from phoenix._protocol import messages as m
from phoenix._protocol.recovery_plan import Inventory, Plan
from phoenix._protocol.roster import Member


@dataclass(frozen=True)
class Loss:
    cause: str
    exited: bool  # false: it may still run, out of reach


Losses: TypeAlias = dict[int, Loss]


@m.message
class Alarm(m.Message):
    generation: int
    losses: Losses


@m.message
class Halt(m.Message):
    ballot: int
    losses: Losses


@m.message
class Report(m.Message):
    ballot: int
    losses: Losses
    stock: Inventory


@m.message
class Shunned(m.Message):
    """The sender has given the receiver up, and will not report to it."""


@m.message
class Expelled(m.Message):
    """The job has gone on without the receiver."""


@m.message
class Verdict(m.Message):
    """The receiver's side cannot go on."""

    outcome: str
    cause: str


@m.message
class Finished(m.Message):
    """The job has finished, so there is nothing to recover."""


class Election:
    def __init__(self, stock: Inventory, members: Iterable[Member]) -> None:
        self.me = stock.member.id
        self.members = {member.id: member for member in members}
        self.losses: Losses = {}
        self.ballot = 0
        self.reports: dict[
            int, Inventory
        ] = {}  # of the present ballot, if this peer is the candidate
        self._stock = stock
        self._heard: set[int] = set()

    @property
    def alive(self) -> tuple[int, ...]:
        return tuple(peer for peer in self.members if peer not in self.losses)

    @property
    def is_complete(self) -> bool:
        return len(self.reports) == len(self.alive)

    @property
    def has_majority(self) -> bool:
        counted = self._counted()
        margin = 2 * len(self.alive) - len(counted)
        return margin > 0 or (margin == 0 and counted[0] not in self.losses)

    def has_exited(self, peer: int) -> bool:
        return peer in self.losses and self.losses[peer].exited

    def begin(self, losses: Losses) -> list[m.Effect]:
        self._adopt(losses)
        effects = self._act()
        senior = self.losses.get(next(iter(self.members)))
        if senior is not None and not senior.exited and self.alive[0] != self.me:
            # Others may be out of reach too. Trying them in turn would take a timeout for each.
            effects.append((self._others()[1:], self._alarm()))
        return effects

    def lose(self, peer: int, loss: Loss) -> list[m.Effect]:
        return self._act() if self._adopt({peer: loss}) else []

    def handle(self, sender: int, message: Alarm | Halt | Report | Shunned) -> list[m.Effect]:
        if sender in self.losses:
            return [((sender,), Shunned())] if isinstance(message, Alarm | Halt) else []
        if isinstance(message, Shunned):
            return self.lose(sender, Loss(f"{self.members[sender]} has given us up", exited=False))
        if self._is_of_another_side(message.losses):
            loss = Loss(f"{self.members[sender]} is on the other side of a split", exited=False)
            return [((sender,), Shunned()), *self.lose(sender, loss)]
        self._heard.add(sender)
        has_news = self._adopt(message.losses)
        if isinstance(message, Halt):
            return [((sender,), Report(message.ballot, dict(self.losses), self._stock))]
        if has_news:
            return self._act()
        if isinstance(message, Report) and message.ballot == self.ballot:
            self.reports[sender] = message.stock
        return []

    def announce(self, decision: Plan | Verdict) -> list[m.Effect]:
        return [((*self._others(), self.me), decision)]

    def causes(self) -> str:
        return "; ".join(loss.cause for loss in self.losses.values())

    def minority(self) -> Verdict:
        return Verdict(
            "expelled",
            f"this peer stops, as its side has no majority ({len(self.alive)} of "
            f"{len(self._counted())} members) and the others may be going on: {self.causes()}",
        )

    def _counted(self) -> list[int]:
        return [peer for peer in self.members if not self.has_exited(peer)]

    def _is_of_another_side(self, theirs: Losses) -> bool:
        """A split can heal while links time out. To believe both sides would leave neither."""
        accused = {peer for peer, loss in theirs.items() if not loss.exited}
        silent = {peer for peer, loss in self.losses.items() if not loss.exited}
        return bool(accused & self._heard - self.losses.keys() and silent - theirs.keys())

    def _adopt(self, losses: Losses) -> bool:
        news = {
            peer: loss
            for peer, loss in losses.items()
            if peer in self.members and peer != self.me
            if peer not in self.losses or loss.exited > self.losses[peer].exited
        }
        self.losses |= news
        return bool(news)

    def _act(self) -> list[m.Effect]:
        if self.alive[0] != self.me:
            return [(self.alive[:1], self._alarm())]
        self.ballot += 1
        self.reports = {self.me: self._stock}
        return [(self._others(), Halt(self.ballot, dict(self.losses)))]

    def _alarm(self) -> Alarm:
        return Alarm(self._stock.generation, dict(self.losses))

    def _others(self) -> tuple[int, ...]:
        return tuple(peer for peer in self.alive if peer != self.me)
