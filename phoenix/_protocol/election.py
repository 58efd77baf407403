"""The election that follows a loss: how the survivors agree on who goes on.

This is a view change, as in Viewstamped Replication, and a generation of the job is a view. Like
the leader's state machine it does no I/O: each method returns the messages to send.

A peer that learns of a loss halts its generation for good. The candidate is the longest-serving
member that is not known to be lost, so there is no contest for the role.

1. Every other peer sends the candidate a LossReport with the losses that it knows of.
2. The candidate starts a ballot by sending StartViewChange to all members that it has not lost.
3. Each answers with a ViewChangeVote, which lists the checkpoints and replicas that it holds.
4. When all have reported, the candidate sends them a RecoveryPlan for the next generation. It sends
   ViewChangeFailed instead if they are no majority, or lack some part of the checkpoint.

Three rules keep two sides of a split from both going on (split brain):

- A loss is never forgotten. Each message carries its sender's losses, and the receiver adopts them
  unless it has already lost the sender. Any news starts a new ballot. So the peers that report in
  one ballot have all given up on everybody else, and will never report to another side. That is
  why one round trip is enough, where Paxos needs two.
- A side goes on only if it outnumbers the other members that are not known to have exited, or
  equals them and includes the longest-serving. Two sides cannot both pass this test, provided that
  each counts all of the other's voters.
- To ensure that, a joiner has no vote until every member has noted it, and a leaver has no vote
  once it is dismissed. Neither takes part in an election.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from phoenix._protocol import messages as m
from phoenix._protocol.recovery_plan import Inventory, RecoveryPlan
from phoenix._protocol.roster import Member


@dataclass(frozen=True)
class Loss:
    """Why a peer is taken to be gone."""

    cause: str
    exited: bool  # False if the peer may still be running, out of reach


Losses: TypeAlias = dict[int, Loss]


@m.message
class LossReport(m.Message):
    """To the candidate: the sender has halted because of these losses."""

    generation: int
    losses: Losses


@m.message
class StartViewChange(m.Message):
    """From the candidate: stop the present generation, and report for this ballot."""

    ballot: int
    losses: Losses


@m.message
class ViewChangeVote(m.Message):
    """To the candidate: the sender's vote in a ballot, with the checkpoints that it holds."""

    ballot: int
    losses: Losses
    inventory: Inventory


@m.message
class VoteRefused(m.Message):
    """The sender counts the receiver as lost, and will never report to it."""


@m.message
class Expelled(m.Message):
    """The job has gone on without the receiver."""


@m.message
class ViewChangeFailed(m.Message):
    """From the candidate: the receiver's side cannot go on, and must exit for this cause."""

    outcome: str
    cause: str


@m.message
class JobFinished(m.Message):
    """The job has finished, so there is nothing to recover."""


class Election:
    """One peer's state in one election, as the candidate or as a follower."""

    def __init__(self, inventory: Inventory, members: Iterable[Member]) -> None:
        self.me = inventory.member.id
        self.members = {member.id: member for member in members}
        self.losses: Losses = {}
        self.ballot = 0
        self.reports: dict[int, Inventory] = {}  # of the present ballot; only the candidate has any
        self._inventory = inventory
        # The peers whose election messages were accepted while some peer was out of reach. One that
        # was heard earlier may have been cut off since, by a split that began during the election.
        self._heard: set[int] = set()

    @property
    def alive(self) -> tuple[int, ...]:
        """The members that are not known to be lost. The first is the candidate."""
        return tuple(peer for peer in self.members if peer not in self.losses)

    @property
    def is_complete(self) -> bool:
        """Whether this peer is the candidate, and every survivor has voted in this ballot."""
        return len(self.reports) == len(self.alive)

    @property
    def has_majority(self) -> bool:
        """Whether the peers that this one can reach are enough to go on with the job.

        They must outnumber the lost members that may still be running, or equal them and include
        the longest-serving.
        """
        counted = self._counted()
        margin = 2 * len(self.alive) - len(counted)
        return margin > 0 or (margin == 0 and counted[0] not in self.losses)

    def has_exited(self, peer: int) -> bool:
        return peer in self.losses and self.losses[peer].exited

    def begin(self, losses: Losses) -> list[m.Effect]:
        """Enter the election, with the losses that this peer already knows of."""
        self._adopt(losses)
        effects = self._alarm_or_start_ballot()
        senior = self.losses.get(next(iter(self.members)))
        if senior is not None and not senior.exited and self.alive[0] != self.me:
            # Others may be out of reach too. Trying them in turn would take a timeout for each.
            effects.append((self._others()[1:], self._alarm()))
        return effects

    def lose(self, peer: int, loss: Loss) -> list[m.Effect]:
        """Record that `peer` is lost, and return the messages to send if that is news."""
        return self._alarm_or_start_ballot() if self._adopt({peer: loss}) else []

    def handle(
        self, sender: int, message: LossReport | StartViewChange | ViewChangeVote | VoteRefused
    ) -> list[m.Effect]:
        """Take an election message from another member, and return the messages to send."""
        if sender in self.losses:
            return (
                [((sender,), VoteRefused())]
                if isinstance(message, LossReport | StartViewChange)
                else []
            )
        if isinstance(message, VoteRefused):
            return self.lose(sender, Loss(f"{self.members[sender]} has given us up", exited=False))
        if self._is_of_another_side(message.losses):
            loss = Loss(f"{self.members[sender]} is on the other side of a split", exited=False)
            return [((sender,), VoteRefused()), *self.lose(sender, loss)]
        has_news = self._adopt(message.losses)
        if not all(loss.exited for loss in self.losses.values()):
            self._heard.add(sender)
        if isinstance(message, StartViewChange):
            return [((sender,), ViewChangeVote(message.ballot, dict(self.losses), self._inventory))]
        if has_news:
            return self._alarm_or_start_ballot()
        if isinstance(message, ViewChangeVote) and message.ballot == self.ballot:
            self.reports[sender] = message.inventory
        return []

    def announce(self, decision: RecoveryPlan | ViewChangeFailed) -> list[m.Effect]:
        """Address the candidate's decision to every surviving peer, and to itself last."""
        return [((*self._others(), self.me), decision)]

    def causes(self) -> str:
        return "; ".join(loss.cause for loss in self.losses.values())

    def no_majority(self) -> ViewChangeFailed:
        """Return the message that stops the survivors, when they are too few to go on."""
        return ViewChangeFailed(
            "expelled",
            f"this peer stops, as its side has no majority ({len(self.alive)} of "
            f"{len(self._counted())} members) and the others may be going on: {self.causes()}",
        )

    def _counted(self) -> list[int]:
        """The members among which a majority is needed, longest-serving first."""
        return [peer for peer in self.members if not self.has_exited(peer)]

    def _is_of_another_side(self, theirs: Losses) -> bool:
        """Whether a peer with the losses `theirs` was on the other side of a split.

        A split can heal after only some of its links have timed out. Accusations from both sides
        then arrive, and believing them all would leave no majority. The sign of the other side is
        that it accuses a peer that this one has heard from since the split, and has not lost a
        peer that this one cannot reach.
        """
        accused = {peer for peer, loss in theirs.items() if not loss.exited}
        silent = {peer for peer, loss in self.losses.items() if not loss.exited}
        return bool(accused & self._heard - self.losses.keys() and silent - theirs.keys())

    def _adopt(self, losses: Losses) -> bool:
        """Merge `losses` into this peer's, and return whether it has learned anything.

        Learning that a peer which was already lost has exited counts too.
        """
        news = {
            peer: loss
            for peer, loss in losses.items()
            if peer in self.members and peer != self.me
            if peer not in self.losses or loss.exited > self.losses[peer].exited
        }
        self.losses |= news
        return bool(news)

    def _alarm_or_start_ballot(self) -> list[m.Effect]:
        """React to news of a loss: tell the candidate, or as the candidate start a new ballot."""
        if self.alive[0] != self.me:
            return [(self.alive[:1], self._alarm())]
        self.ballot += 1
        self.reports = {self.me: self._inventory}
        return [(self._others(), StartViewChange(self.ballot, dict(self.losses)))]

    def _alarm(self) -> LossReport:
        return LossReport(self._inventory.generation, dict(self.losses))

    def _others(self) -> tuple[int, ...]:
        return tuple(peer for peer in self.alive if peer != self.me)
