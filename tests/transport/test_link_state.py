import random
from collections import deque
from itertools import combinations, pairwise

import pytest

from phoenix._transport.relay.link_state import Announcement, LinkStateTable


class Web:
    """Link-state tables joined by ordered control links. A node's name is its peer's id."""

    def __init__(self, size, links=(), seed=0):
        self.random = random.Random(seed)
        self.tables = [LinkStateTable(node) for node in range(size)]
        self.queues = {}
        self.sent = 0
        for table in self.tables:
            table.declare(peer=table.node)
        for link in links:
            self.join(*link)
        self.settle()

    def join(self, one, other):
        for here, there in ((one, other), (other, one)):
            self.queues[here, there] = deque()
            self.tables[here].attach(there)

    def cut(self, one, other):
        for here, there in ((one, other), (other, one)):
            del self.queues[here, there]
            self.tables[here].detach(there)

    def step(self):
        for table in self.tables:
            for neighbour, announcements in table.news().items():
                self.queues[table.node, neighbour].append(announcements)
                self.sent += len(announcements)
        if busy := [link for link, queue in self.queues.items() if queue]:
            sender, receiver = self.random.choice(busy)
            self.tables[receiver].learn(sender, self.queues[sender, receiver].popleft())
        return bool(busy)

    def settle(self):
        assert any(not self.step() for _ in range(10_000)), "announcements go round for ever"

    def distances(self, start, dropped=()):
        found, edge = {start: 0}, {start}
        while edge:
            further = {b: found[a] + 1 for a, b in self.queues if a in edge and b not in found}
            found |= further
            edge = set(further) - set(dropped)
        return found


@pytest.mark.parametrize("first_seed", [0, 50])
def test_routes_are_the_shortest_that_exist_after_any_changes(first_seed):
    for seed in range(first_seed, first_seed + 50):
        web = Web(size := 2 + seed % 8, seed=seed)
        withdrawn = set()
        for _ in range(30):
            link = web.random.sample(range(size), 2)
            if web.random.random() < 0.05:
                withdrawn.add(link[0])
                web.tables[link[0]].declare(withdrawing=True)
            elif web.queues and web.random.random() < 0.45:
                web.cut(*web.random.choice(list(web.queues)))
            elif tuple(link) not in web.queues:
                web.join(*link)
            for _ in range(web.random.randrange(4)):
                web.step()
        web.settle()
        for start, end in combinations(range(size), 2):
            route = web.tables[start].route(end)
            lasting = web.distances(start, withdrawn).get(end)
            hops = lasting or web.distances(start).get(end)
            assert (route and len(route) - 1) == hops, f"seed {seed}"
            if route:
                assert (route[0], route[-1]) == (start, end), f"seed {seed}"
                assert all(link in web.queues for link in pairwise(route)), f"seed {seed}"
                assert web.tables[start].is_lasting(route) == bool(lasting), f"seed {seed}"


def test_either_end_can_strike_a_control_link_out():
    web = Web(3, [(0, 1), (1, 2)])
    route = web.tables[0].route(2)
    assert web.tables[0].relays(route) == [1]
    web.tables[1].detach(2)
    web.settle()
    assert web.tables[0].route(2) is None
    assert not web.tables[0].is_intact(route)


def test_word_of_an_exit_spreads_but_a_route_refutes_it():
    web = Web(3, [(0, 1), (1, 2)])
    web.tables[1].declare(exited=[2])
    web.settle()
    assert not web.tables[0].has_exited(2)
    web.cut(1, 2)
    web.settle()
    assert web.tables[0].has_exited(2)


def test_a_leaver_is_needed_until_those_who_depend_on_it_have_another_way():
    web = Web(3, [(0, 1), (0, 2)])
    leaver = web.tables[0]
    leaver.declare(withdrawing=True)
    assert not leaver.would_partition()
    web.tables[2].declare(dependent=True)
    web.settle()
    assert leaver.would_partition()
    web.join(1, 2)
    web.settle()
    assert not leaver.would_partition()


def test_a_change_crosses_each_control_link_of_a_tree_once():
    web = Web(15, [(node, (node - 1) // 2) for node in range(1, 15)])
    web.sent = 0
    web.tables[9].declare(wants=[3])
    web.settle()
    assert web.sent == 14


def test_announcements_of_the_departed_are_neither_passed_on_nor_hoarded():
    web = Web(3, [(0, 1), (1, 2)])
    web.tables[1].learn(0, [Announcement(node) for node in range(100, 5000)])
    web.settle()
    assert len(web.tables[1].announcements) < 1100
    assert len(web.tables[2].announcements) == 3
