"""Who can reach whom, and by which way.

Each process is a *node* with a random name, since a joiner has no id yet. It describes itself and
its lines in an advert, which spreads from neighbour to neighbour. So a route is found here, at
once, and a busy peer holds up no search.

- Only a node changes its own advert, and each change raises its serial.
- A line counts only while both its ends list it, so either end can strike it out.
- Once nothing is in flight, a node has the newest advert of every node that lines lead to.
- An advert is passed on only while its node can be reached, so those of the dead do not spread.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, Final, NamedTuple, TypeAlias

Route: TypeAlias = tuple[int, ...]  # nodes, with both ends

# An advert may come before the one that connects it, so this many unreachable ones are kept.
_MOST_UNREACHABLE: Final = 1024


class Announcement(NamedTuple):
    node: int
    serial: int = 0
    peer: int = -1
    neighbours: Sequence[int] = ()  # nodes
    wants: Sequence[int] = ()  # peers that it cannot dial, and seeks
    exited: Sequence[int] = ()  # peers whose lines were closed by their kernels
    silent: Sequence[int] = ()  # nodes whose lines it gave up for lack of an answer
    dependent: bool = False  # some link of its could not be dialled
    withdrawing: bool = False  # it is ending, and relays only until there is another way


class LinkStateTable:
    def __init__(self, node: int) -> None:
        self.node = node
        self.announcements = {node: Announcement(node, wants=[])}
        self._known: dict[int, dict[int, int]] = {}  # the serials that each neighbour has
        self._searches: dict[bool, dict[int, Route]] = {}

    @property
    def own(self) -> Announcement:
        return self.announcements[self.node]

    def declare(self, **fields: Any) -> None:
        changed = self.own._replace(**fields)
        if changed != self.own:
            self._store(changed._replace(serial=changed.serial + 1))

    def attach(self, neighbour: int) -> None:
        """Call this again when a line is replaced: what was sent on the old one may be lost."""
        self._known[neighbour] = {}
        silent = [node for node in self.own.silent if node != neighbour]
        self.declare(neighbours=sorted(self._known), silent=silent)

    def detach(self, neighbour: int) -> None:
        del self._known[neighbour]
        self.declare(neighbours=sorted(self._known))

    def learn(self, neighbour: int, announcements: Iterable[Announcement]) -> None:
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
        """What to send to each neighbour now."""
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
        """Nearest first. `lasting`: through no node that is withdrawing."""
        return [self.announcements[node] for node in self._search(lasting)]

    def route(self, peer: int) -> Route | None:
        """The shortest lasting route, or else the shortest."""
        for lasting in (True, False):
            for node, route in self._search(lasting).items():
                if self.announcements[node].peer == peer and node != self.node:
                    return route
        return None

    def is_intact(self, route: Route) -> bool:
        return all(map(self._are_joined, route, route[1:]))

    def has_fallen_silent(self, route: Route) -> bool:
        hops = pairwise(route)
        return any(
            here in self.announcements and there in self.announcements[here].silent
            for here, there in hops
        )

    def is_lasting(self, route: Route) -> bool:
        return all(map(self._stays, route[1:-1]))

    def relays(self, route: Route) -> list[int]:
        return [self.announcements[node].peer for node in route[1:-1] if node in self.announcements]

    def has_exited(self, peer: int) -> bool:
        return self.route(peer) is None and any(peer in each.exited for each in self.reachable())

    def would_partition(self) -> bool:
        """Whether peers that need relays are joined to the rest only by withdrawing nodes."""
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
        routes: dict[int, Route] = {start: (start,)}
        queue = [start]
        for node in queue:
            for neighbour in self.announcements[node].neighbours:
                if neighbour not in routes and self._are_joined(node, neighbour):
                    routes[neighbour] = (*routes[node], neighbour)
                    if may_relay(neighbour):
                        queue.append(neighbour)
        return routes
