"""Where one peer sends each frame.

- `accepted` is what this peer keeps on arrival: it shrinks when the peer seals vps, and grows when
  their state begins to come. A frame for any other vp is passed on.
- A sender changes to a move's new path only when the lead announces the move, and holds its
  messages until a fence has run through the old path. So none overtakes an earlier one.
- Bookkeeping grows with peers and with moves under way, never with the vps addressed.
"""

from collections import defaultdict

from phoenix._protocol import broadcast
from phoenix._protocol import messages as m
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet


class Router:
    def __init__(self, me: int, ownership: Ownership) -> None:
        self.me = me
        self.ownership = ownership
        self.accepted = ownership.held_by(me)
        self.fenced: dict[int, VpSet] = {}  # by move
        self.sent: defaultdict[int, int] = defaultdict(int)
        self.received: defaultdict[int, int] = defaultdict(int)

    def fence_before(self, vp: int) -> int | None:
        """The move for which a message to `vp` must be held, if any."""
        for move, vps in self.fenced.items():
            if vp in vps:
                return move
        return None

    def spread(self, target: VpSet) -> tuple[VpSet, list[tuple[int, VpSet]]]:
        """The part of a broadcast that stays here, and who gets the other parts."""
        here = target & self.accepted
        return here, [] if here == target else broadcast.split(target - here, self.ownership)

    def sealed(self, vps: VpSet, destination: int) -> None:
        self.accepted -= vps
        self.ownership = self.ownership.assign(vps, destination)
        self.sent[destination] += 1  # the hand-off is in flight until its End arrives

    def arriving(self, vps: VpSet) -> None:
        self.accepted |= vps

    def moved(self, moved: m.Moved) -> bool:
        """Take the new path, and say whether the old one needs a fence."""
        self.ownership = self.ownership.assign(moved.vps, moved.destination)
        if moved.source not in self.sent:
            return False
        self.fenced[moved.move] = moved.vps
        return True

    def released(self, move: int) -> None:
        del self.fenced[move]

    def forget(self, peer: int) -> None:
        self.sent.pop(peer, None)
        self.received.pop(peer, None)

    def balance(self) -> int:
        """Summed over the members, the number of frames in flight."""
        return sum(self.sent.values()) - sum(self.received.values())
