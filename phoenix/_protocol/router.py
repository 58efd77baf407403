"""Decides where one peer sends each message, while vps move between peers.

**Forwarding.** Each peer routes by its own copy of the ownership map, which may be out of date. So
a receiver keeps a frame only if the vp is in its `accepted` set, and forwards any other. That set
shrinks as soon as the peer gives vps up, and grows as soon as their state begins to arrive.

**Order.** Messages from one sender to one vp must arrive in the order sent (FIFO), even across a
move. The danger is that a message on the new, direct route overtakes an earlier one that the old
holder is still forwarding. A fence prevents that:

1. The sender keeps to the old route until the leader announces the move.
2. The sender then holds back its messages for the moved vps, and sends a Fence along the old route.
   Links are FIFO, so the fence reaches the destination after all the earlier messages.
3. The destination answers along the same route. One change of the map may hold many moves. When all
   its fences have cleared, the sender sends the held messages along the new routes.

**Broadcast.** A broadcast carries the set of vps that it has yet to reach. Each receiver keeps the
part that it accepts and divides the rest between at most two other peers, which forms a binary
tree. The parts never overlap and always add up to the target, so each vp gets exactly one copy
whatever each peer believes. An outdated map only costs extra hops: every step either divides the
target, or passes all of it to a more recent holder.

The router's memory grows with the number of peers and of moves under way, and never with the number
of vps that the program addresses.
"""

from collections import defaultdict

from phoenix._protocol import messages as m
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet


class Router:
    """One peer's routing table, its fences, and its counts of frames sent and received."""

    def __init__(self, me: int, ownership: Ownership) -> None:
        self.me = me
        self.ownership = ownership
        self.accepted = ownership.held_by(me)  # frames for other vps are forwarded
        self.fenced: dict[int, VpSet] = {}  # by change, the vps whose messages are held back
        self._open_fences: dict[int, int] = {}  # by change, how many have yet to clear
        # Frames exchanged with each peer, which quiescence detection adds up.
        self.sent: defaultdict[int, int] = defaultdict(int)
        self.received: defaultdict[int, int] = defaultdict(int)

    def fence_before(self, vp: int) -> int | None:
        """Return the change of the map that holds up messages to `vp`, or None if none does.

        They are held until this peer's Fence markers have travelled that change's old routes.
        """
        for change, vps in self.fenced.items():
            if vp in vps:
                return change
        return None

    def spread(self, target: VpSet) -> tuple[VpSet, list[tuple[int, VpSet]]]:
        """Divide a broadcast into the part that stays here and `(next peer, part)` pairs."""
        here = target & self.accepted
        return here, [] if here == target else split_broadcast(target - here, self.ownership)

    def sealed(self, vps: VpSet, destination: int) -> None:
        """Note that this peer has given up `vps`, and forward their frames from here on."""
        self.accepted -= vps
        self.ownership = self.ownership.assign(vps, destination)
        self.sent[destination] += (
            1  # the move counts as a frame in flight until its MoveEnd arrives
        )

    def arriving(self, vps: VpSet) -> None:
        """Note that the state of `vps` has begun to arrive, and keep their frames from here on.

        The map does not change yet. This peer's own messages stay on the old route until the leader
        announces the move, like those of any other sender.
        """
        self.accepted |= vps

    def moved(self, committed: m.MoveCommitted) -> list[m.Move]:
        """Update the map, and return the moves whose old routes need a Fence marker.

        The marker flushes the old route. It is not needed if this peer has never sent anything to
        the move's source.
        """
        for move in committed.moves:
            self.ownership = self.ownership.assign(move.vps, move.destination)
        to_fence = [move for move in committed.moves if move.source in self.sent]
        if to_fence:
            self.fenced[committed.change] = VpSet.union_of(move.vps for move in to_fence)
            self._open_fences[committed.change] = len(to_fence)
        return to_fence

    def cleared(self, change: int) -> bool:
        """Count a fence as cleared. If it was the last, release `change` and return True."""
        self._open_fences[change] -= 1
        if self._open_fences[change]:
            return False
        del self.fenced[change], self._open_fences[change]
        return True

    def forget(self, peer: int) -> None:
        """Drop the counts for a peer that has left, whose own counts have left with it."""
        self.sent.pop(peer, None)
        self.received.pop(peer, None)

    def balance(self) -> int:
        """Return frames sent minus frames received.

        The sum of this over all members is the number of frames in flight.
        """
        return sum(self.sent.values()) - sum(self.received.values())


def split_broadcast(target: VpSet, ownership: Ownership) -> list[tuple[int, VpSet]]:
    """Choose the next hops of a broadcast: at most two `(next peer, part)` pairs.

    `target` excludes the vps that the caller keeps. Each part covers half of the peers that hold
    the target, and goes to one of those peers. No peer's share is ever cut in two, so each holder
    gets one copy, after at most log2(peers) hops.
    """
    shares = ownership.partition(target)
    if len(shares) <= 2:
        return list(shares.items())
    holders = list(shares)
    middle = (len(holders) + 1) // 2
    first_half = VpSet.union_of(shares[holder] for holder in holders[:middle])
    return [(holders[0], first_half), (holders[middle], target - first_half)]
