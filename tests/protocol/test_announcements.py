"""The leader's messages reach every member in order, whichever way the tree takes them."""

from collections import Counter, defaultdict, deque
from random import Random

import pytest

from phoenix._protocol import messages as m
from phoenix._protocol.announcements import FAN_OUT, AnnouncementQueue, Announcer, TreeMessage


class Network:
    """Links that each keep their order, and deliver in a seeded one."""

    def __init__(self, seed=0):
        self.random, self.leader = Random(seed), Announcer()
        self.links, self.queues = defaultdict(deque), defaultdict(AnnouncementQueue)
        self.handled, self.sent = defaultdict(list), Counter()

    def announce(self, peers, message):
        self.send(0, self.leader.route(0, [(tuple(peers), message)]))

    def send(self, sender, effects):
        for peers, message in effects:
            for peer in peers:
                self.links[sender, peer].append(message)
                self.sent[sender] += peer != sender

    def deliver(self, count=10**9):
        while count and (busy := [link for link, waiting in self.links.items() if waiting]):
            link, count = self.random.choice(busy), count - 1
            inbox = deque([self.links[link].popleft()])
            while inbox:
                if isinstance(message := inbox.popleft(), TreeMessage):
                    onward, messages = self.queues[link[1]].receive(message)
                    self.send(link[1], onward)
                    inbox.extend(messages)
                else:
                    self.handled[link[1]].append(message)


@pytest.mark.parametrize("seed", range(10))
def test_each_member_handles_its_messages_once_and_in_order(seed):
    network, expected = Network(seed), defaultdict(list)
    for number in range(30):
        peers = network.random.sample(range(40), network.random.choice([1, 3, 20, 40]))
        network.announce(sorted(peers), m.IdleProbe(number))
        for peer in peers:
            expected[peer].append(m.IdleProbe(number))
        network.deliver(network.random.randrange(30))
    network.deliver()
    assert network.handled == expected


def test_no_peer_sends_more_than_a_few_copies():
    network = Network()
    network.announce(range(200), m.IdleProbe(0))
    network.deliver()
    network.sent.clear()
    network.announce(range(200), m.IdleProbe(1))
    network.deliver()
    assert (max(network.sent.values()), network.sent.total()) == (FAN_OUT, 199)


def test_a_small_job_has_no_tree():
    effects = [(tuple(range(FAN_OUT + 1)), m.IdleProbe(0))]
    assert Announcer().route(0, effects) == effects


def test_a_leave_opens_few_new_links():
    network = Network()
    network.announce(range(200), m.IdleProbe(0))
    network.deliver()
    before = len(network.links)
    network.announce(sorted(set(range(200)) - {3}), m.IdleProbe(1))
    network.deliver()
    assert len(network.links) - before <= 2 * FAN_OUT


def test_a_dismissed_leaver_hears_from_the_leader_and_passes_nothing_on():
    network = Network()
    network.announce([1], m.LeaveGranted())
    network.announce(range(40), m.MemberLeft(1))
    network.deliver()
    assert [link for link in network.links if 1 in link] == [(0, 1)]
    assert network.handled[1] == [m.LeaveGranted(), m.MemberLeft(1)]


@pytest.mark.parametrize(
    "last", [m.Abort("error", 1, ""), m.CallClosed(m.Outcome(m.Signature(m.RETURN, b"", ""), []))]
)
def test_the_end_of_the_job_depends_on_no_other_member(last):
    leader, everyone = Announcer(), tuple(range(40))
    leader.route(0, [(everyone, m.IdleProbe(0))])
    assert leader.route(0, [(everyone, last)]) == [(everyone, last)]
