"""Link-state routing: which peers can reach which, and by what route. It does no I/O.

Each process is a *node* with a random name, since a joiner has no peer id yet. A node describes
itself and its control links in an *announcement*, which is flooded from neighbour to neighbour.
Every node thus knows the whole graph and finds routes locally, so a busy peer cannot hold up a
search.

- Only a node changes its own announcement, and each change raises the serial number.
- A control link counts only while both its ends list it, so either end can remove it.
- Once nothing is in flight, a node has the newest announcement of every node that it can reach.
- An announcement is passed on only while its node can be reached, so those of dead nodes do not
  spread.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, Final, NamedTuple, TypeAlias

Route: TypeAlias = tuple[int, ...]  # a sequence of nodes, including both ends

# A node's announcement may arrive before the one that makes the node reachable. So the
# announcements of this many unreachable nodes are kept.
_MOST_UNREACHABLE: Final = 1024


class Announcement(NamedTuple):
    """What one node says about itself. Of two from the same node, the higher serial is newer."""

    node: int
    serial: int = 0
    peer: int = -1
    neighbours: Sequence[int] = ()  # the nodes to which it has control links
    wants: Sequence[int] = ()  # the peers that it needs a route to, and cannot dial
    exited: Sequence[int] = ()  # peers whose control links were closed in order, by an exit
    silent: Sequence[int] = ()  # nodes whose control links it gave up for lack of an answer
    dependent: bool = False  # at least one of its links could not be dialled
    withdrawing: bool = False  # its process is ending, and relays only until others can


class LinkStateTable:
    """The newest announcement of each known node, and the routes from this node that follow."""

    def __init__(self, node: int) -> None:
        self.node = node
        self.announcements = {node: Announcement(node, wants=[])}
        self._known: dict[int, dict[int, int]] = {}  # the serials that each neighbour has
        self._searches: dict[bool, dict[int, Route]] = {}

    @property
    def own(self) -> Announcement:
        return self.announcements[self.node]

    def declare(self, **fields: Any) -> None:
        """Change fields of this node's own announcement."""
        changed = self.own._replace(**fields)
        if changed != self.own:
            self._store(changed._replace(serial=changed.serial + 1))

    def attach(self, neighbour: int) -> None:
        """Record a control link to `neighbour`, who is then sent every announcement.

        Call this again when a control link is replaced, since what was sent on the old one may be
        lost.
        """
        self._known[neighbour] = {}
        silent = [node for node in self.own.silent if node != neighbour]
        self.declare(neighbours=sorted(self._known), silent=silent)

    def detach(self, neighbour: int) -> None:
        del self._known[neighbour]
        self.declare(neighbours=sorted(self._known))

    def learn(self, neighbour: int, announcements: Iterable[Announcement]) -> None:
        """Take in the announcements that `neighbour` has sent."""
        known = self._known[neighbour]
        for announcement in announcements:
            node = announcement.node
            known[node] = max(announcement.serial, known.get(node, -1))
            if (
                node not in self.announcements
                or announcement.serial > self.announcements[node].serial
            ):
                self._store(announcement)

    def news(self) -> dict[int, list[Announcement]]:
        """Return the announcements that each neighbour lacks. The caller must send them."""
        reached = self._search(lasting=False)
        for stray in [node for node in self.announcements if node not in reached][
            :-_MOST_UNREACHABLE
        ]:
            del self.announcements[stray]
        news = {}
        for neighbour, known in self._known.items():
            announcements = [self.announcements[node] for node in reached]
            if fresh := [each for each in announcements if each.serial > known.get(each.node, -1)]:
                news[neighbour] = fresh
            self._known[neighbour] = {each.node: each.serial for each in announcements}
        return news

    def reachable(self, *, lasting: bool = False) -> list[Announcement]:
        """Return the announcements of the nodes to which there is a route, nearest first.

        With `lasting`, routes through a relay whose process is ending do not count.
        """
        return [self.announcements[node] for node in self._search(lasting)]

    def route(self, peer: int) -> Route | None:
        """Return the shortest route to `peer`, or None. Ending relays are a last resort."""
        for lasting in (True, False):
            for node, route in self._search(lasting).items():
                if self.announcements[node].peer == peer and node != self.node:
                    return route
        return None

    def is_intact(self, route: Route) -> bool:
        """Whether every control link along the route still exists."""
        return all(map(self._are_joined, route, route[1:]))

    def has_fallen_silent(self, route: Route) -> bool:
        """Whether a node on the route reports that the next node's host has stopped answering."""
        hops = pairwise(route)
        return any(
            here in self.announcements and there in self.announcements[here].silent
            for here, there in hops
        )

    def is_lasting(self, route: Route) -> bool:
        """Whether none of the route's relays has announced that its process is ending."""
        return all(map(self._stays, route[1:-1]))

    def relays(self, route: Route) -> list[int]:
        """The ids of the peers between the route's two ends."""
        return [self.announcements[node].peer for node in route[1:-1] if node in self.announcements]

    def has_exited(self, peer: int) -> bool:
        """Whether some node saw `peer` exit, and no route to `peer` contradicts that."""
        return self.route(peer) is None and any(peer in each.exited for each in self.reachable())

    def would_partition(self) -> bool:
        """Whether losing the nodes that are ending would split the rest, while some need relays."""
        staying = [each for each in self.reachable() if not each.withdrawing]
        if not any(each.dependent for each in staying):
            return False
        together = self._spread(staying[0].node, self._stays)
        return any(each.node not in together for each in staying)

    def _store(self, announcement: Announcement) -> None:
        self.announcements[announcement.node] = announcement
        self._searches.clear()

    def _stays(self, node: int) -> bool:
        return node in self.announcements and not self.announcements[node].withdrawing

    def _are_joined(self, one: int, other: int) -> bool:
        first, second = self.announcements.get(one), self.announcements.get(other)
        return bool(first and second and other in first.neighbours and one in second.neighbours)

    def _search(self, lasting: bool) -> dict[int, Route]:
        if lasting not in self._searches:
            may_relay = self._stays if lasting else lambda _: True
            self._searches[lasting] = self._spread(self.node, may_relay)
        return self._searches[lasting]

    def _spread(self, start: int, may_relay: Callable[[int], bool]) -> dict[int, Route]:
        """Breadth-first search: the shortest route to each node, through nodes that `may_relay`."""
        routes: dict[int, Route] = {start: (start,)}
        queue = [start]
        for node in queue:
            for neighbour in self.announcements[node].neighbours:
                if neighbour not in routes and self._are_joined(node, neighbour):
                    routes[neighbour] = (*routes[node], neighbour)
                    if may_relay(neighbour):
                        queue.append(neighbour)
        return routes
