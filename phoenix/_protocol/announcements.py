"""Carries the leader's messages to the members along a tree, in the order in which it sent them.

A leader that sent every announcement to each of a thousand members would spend all its time and
bandwidth on that. So it sends a message that has many receivers to only a few of them. Each of
those passes it on to a few more, and so on.

Messages then reach a member by different paths, and may overtake each other. So the leader numbers
its messages to each member, and a member holds a message back until it has handled all the earlier
ones. The numbering for a member starts when a tree first includes it. Its number 0 comes straight
from the leader, and so behind all the messages that had no number. A small job never has a tree.

- A member passes a message on only when it is about to handle it. It has then heard of every joiner
  that the message is for.
- A dismissed leaver is in no tree. It flushes the links on which it has passed messages on, as it
  does those that carried the program's messages (see leader/departures.py).
- Any other member that exits is a loss, which ends the generation. So no tree is ever repaired.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

from phoenix._codec.packed_value import pack, unpack
from phoenix._protocol import messages as m

# The most peers to which one peer sends the same announcement.
FAN_OUT = 8

# Each receiver's id, and the number of the message among those to that receiver.
Receivers: TypeAlias = list[tuple[int, int]]


@m.message
class TreeMessage(m.Message):
    """A numbered message from `leader`, which the receiver handles and passes on to `others`."""

    leader: int
    number: int
    packed: bytes  # the message, or nothing if this only starts the numbering
    others: Receivers
    depth: int = 0  # how many members have passed it on


class Announcer:
    """The leader's side: turns messages with many receivers into `TreeMessage`s for a few."""

    def __init__(self) -> None:
        self.dismissed: set[int] = set()
        self._next_numbers: dict[int, int] = {}  # by member

    def route(self, me: int, effects: Iterable[m.Effect]) -> list[m.Effect]:
        """Return what the leader `me` must send, so that each message reaches its receivers."""
        routed: list[m.Effect] = []
        for peers, message in effects:
            uses_tree = len(peers) - (me in peers) > FAN_OUT
            if _may_overtake(message) or not (uses_tree or self._next_numbers):
                routed.append((peers, message))
            else:
                routed += self._numbered(me, peers, message, uses_tree)
            if isinstance(message, m.LeaveGranted):
                self.dismissed.update(peers)
            elif isinstance(message, m.MemberLeft):
                self.dismissed.discard(message.peer)
                self._next_numbers.pop(message.peer, None)
        return routed

    def _numbered(
        self, me: int, peers: tuple[int, ...], message: m.Message, uses_tree: bool
    ) -> list[m.Effect]:
        numbers, packed = self._next_numbers, pack(message)
        routed: list[m.Effect] = []
        unnumbered, in_tree = [], []
        for peer in peers:
            is_in_tree = uses_tree and peer != me and peer not in self.dismissed
            if peer not in numbers:
                if not is_in_tree:
                    unnumbered.append(peer)
                    continue
                routed.append(((peer,), TreeMessage(me, 0, b"", [])))
                numbers[peer] = 1
            if is_in_tree:
                in_tree.append((peer, numbers[peer]))
            else:
                routed.append(((peer,), TreeMessage(me, numbers[peer], packed, [])))
            numbers[peer] += 1
        return [*routed, *_branches(me, packed, in_tree, 0), (tuple(unnumbered), message)]


class AnnouncementQueue:
    """A member's side: puts `TreeMessage`s in order, and says to whom to pass each one on."""

    def __init__(self) -> None:
        self.passed_to: set[int] = set()
        self._next_numbers: defaultdict[int, int] = defaultdict(int)  # by leader
        self._early: dict[tuple[int, int], TreeMessage] = {}  # by leader and number

    def receive(self, announcement: TreeMessage) -> tuple[list[m.Effect], list[m.Message]]:
        """Return the messages to send, and those to handle next as if the leader had sent them.

        The last of those may be a `TreeMessage` that came early, to be received again.
        """
        leader, number, packed = announcement.leader, announcement.number, announcement.packed
        if number != self._next_numbers[leader]:
            self._early[leader, number] = announcement
            return [], []
        self._next_numbers[leader] += 1
        onward = _branches(leader, packed, announcement.others, announcement.depth + 1)
        self.passed_to.update(peer for (peer,), _ in onward)
        messages: list[m.Message] = [unpack(packed)] if packed else []
        if (following := self._early.pop((leader, number + 1), None)) is not None:
            messages.append(following)
        return onward, messages


def _branches(leader: int, packed: bytes, receivers: Receivers, depth: int) -> list[m.Effect]:
    """Divide `receivers` into groups, and address the message to the first member of each.

    The groups go by one digit of the ids, in base `FAN_OUT`. So a join or a leave changes only one
    path of the tree, and peers do not keep opening new links.
    """
    groups: defaultdict[int, Receivers] = defaultdict(list)
    place_value = FAN_OUT**depth
    for receiver in receivers:
        groups[receiver[0] // place_value % FAN_OUT].append(receiver)
    return [
        ((first,), TreeMessage(leader, number, packed, others, depth))
        for (first, number), *others in groups.values()
    ]


def _may_overtake(message: m.Message) -> bool:
    """Whether `message` goes straight to each receiver, even ahead of earlier announcements.

    The leader exits after the messages that end the job, so those must arrive before its link
    closes, and so must log lines. OpenLink is sent only for the sake of the direct link.
    """
    match message:
        case m.Abort() | m.OpenLink():
            return True
        case m.CallClosed(outcome):
            return outcome.signature.name == m.RETURN
        case m.PublishedEvent(event):
            return bool(event["event"] != "progress")
    return False
