"""Who goes on after a loss, and from which checkpoint."""

from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoenix._protocol import election as e
from phoenix._protocol import messages as m
from phoenix._protocol.checkpoint_messages import Manifest, Part
from phoenix._protocol.recovery_plan import Inventory, draft_plan
from phoenix._protocol.roster import Member
from phoenix._space.vpset import VpSet

EXITED, SILENT = e.Loss("exited", exited=True), e.Loss("silent", exited=False)


def member(number):
    return Member(number, ("host", number), "host", number, "launcher")


def inventory(number, generation=0, **known):
    return Inventory(member(number), generation, next_id=9, started=True, **known)


def election(me, size):
    return e.Election(inventory(me), map(member, range(size)))


def manifest(number, parts=3):
    shares = {peer: Part(vps, 1) for peer, vps in enumerate(VpSet.all().split(parts))}
    return Manifest(number, 0, m.Signature("f", b"", ""), False, False, shares)


def winners(size, views, random=None):
    """The sides that go on, if each peer in `views` starts from the losses that it sees."""
    peers = {me: election(me, size) for me in views}
    wires = {(a, b): deque() for a in peers for b in peers}

    def send(sender, effects):
        for receivers, message in effects:
            for receiver in receivers:
                wires.get((sender, receiver), deque()).append(message)

    for me, losses in views.items():
        send(me, peers[me].begin(losses))
    sides = {}
    while True:
        for me, peer in peers.items():
            if peer.is_complete and peer.has_majority:
                sides.setdefault(me, peer.alive)
        busy = [wire for wire, queue in wires.items() if queue]
        if not busy:
            return sorted(sides.values())
        sender, receiver = random.choice(busy) if random else busy[0]
        message = wires[sender, receiver].popleft()
        if receiver not in sides:
            send(receiver, peers[receiver].handle(sender, message))


def split(*sides, exited=()):
    everyone = {*exited, *(peer for side in sides for peer in side)}
    views = {
        me: {peer: EXITED if peer in exited else SILENT for peer in everyone - set(side)}
        for side in sides
        for me in side
    }
    return winners(len(everyone), views)


@pytest.mark.parametrize(
    ("sides", "exited", "expected"),
    [
        ([(0, 1), (2, 3)], (), [(0, 1)]),
        ([(0, 3), (1, 2)], (), [(0, 3)]),
        ([(0,), (1, 2, 3)], (), [(1, 2, 3)]),
        ([(0,), (1,), (2,)], (), []),
        ([(1,), (2,)], (0,), [(1,)]),
        ([(3,)], (0, 1, 2), [(3,)]),
    ],
)
def test_a_majority_of_those_not_known_to_have_exited_goes_on(sides, exited, expected):
    assert split(*sides, exited=exited) == expected


@given(st.data(), st.integers(2, 6), st.randoms())
def test_two_sides_never_go_on_whoever_accuses_whom(data, size, random):
    accused = st.sets(st.integers(0, size - 1), max_size=size // 2 + 1)
    views = {me: dict.fromkeys(data.draw(accused) - {me}, SILENT) for me in range(size)}
    sides = winners(size, views, random)
    # A second candidate can win only by adopting the loss of the first, among the same voters.
    for one in sides:
        assert all(set(one) & set(other) for other in sides)


def test_a_follower_alarms_the_next_candidate_when_it_loses_one():
    follower = election(3, 4)
    assert follower.begin({2: EXITED}) == [((0,), e.LossReport(0, {2: EXITED}))]
    assert follower.lose(0, EXITED) == [((1,), e.LossReport(0, {2: EXITED, 0: EXITED}))]


def test_news_voids_the_reports_of_a_ballot():
    candidate = election(0, 4)
    candidate.begin({3: EXITED})
    candidate.handle(1, e.ViewChangeVote(1, {3: EXITED}, inventory(1)))
    assert candidate.lose(2, SILENT) == [((1,), e.StartViewChange(2, {3: EXITED, 2: SILENT}))]
    assert not candidate.is_complete
    candidate.handle(1, e.ViewChangeVote(2, {3: EXITED, 2: SILENT}, inventory(1)))
    assert candidate.is_complete


def test_a_peer_that_was_given_up_is_told_so_and_not_believed():
    follower = election(2, 3)
    follower.begin({1: SILENT})
    assert follower.handle(1, e.StartViewChange(1, {0: SILENT})) == [((1,), e.VoteRefused())]
    assert follower.alive == (0, 2)


def test_a_split_that_heals_as_links_time_out_does_not_cost_the_candidate_its_own_side():
    candidate = election(0, 4)
    candidate.begin({1: SILENT})
    candidate.handle(3, e.LossReport(0, {1: SILENT}))
    assert candidate.handle(2, e.LossReport(0, {3: SILENT}))[0] == ((2,), e.VoteRefused())
    assert (candidate.alive, candidate.has_majority) == ((0, 3), True)


def test_a_follower_is_believed_when_it_loses_a_peer_in_mid_election():
    candidate = election(0, 5)
    candidate.begin({1: SILENT})
    candidate.handle(3, e.LossReport(0, {1: SILENT}))
    candidate.handle(2, e.LossReport(0, {1: SILENT, 3: SILENT}))
    assert candidate.alive == (0, 2, 4)


def test_each_part_is_installed_where_a_copy_lies():
    kept = manifest(5)
    plan = draft_plan(
        [
            inventory(1, manifest=kept, copies=[(5, 1)]),
            inventory(2, manifest=kept, copies=[(5, 2), (5, 0), (5, 1), (6, 2)]),
        ]
    )
    plan.assign_parts()
    assert (plan.lost_parts(), plan.destinations) == (None, {0: 2, 1: 1, 2: 2})


def test_a_checkpoint_that_only_one_survivor_knows_to_be_whole_is_used():
    behind = inventory(1, manifest=manifest(4, 2), copies=[(4, 1), (5, 1)])
    plan = draft_plan([behind, inventory(2, manifest=manifest(5, 2), copies=[(5, 0)])])
    assert (plan.manifest.number, plan.lost_parts()) == (5, None)


def test_a_checkpoint_that_a_later_generation_gave_up_is_not_used():
    plan = draft_plan(
        [inventory(1, manifest=manifest(4, 1), copies=[(4, 0)]), inventory(2, generation=1)]
    )
    assert (plan.generation, plan.manifest) == (2, None)


def test_a_missing_part_is_named():
    plan = draft_plan([inventory(2, manifest=manifest(5), copies=[(5, 2), (5, 1)])])
    assert plan.lost_parts() == (
        "every copy of what peer 0 saved in checkpoint 5 (the state of 33% of the vps) is lost"
    )


def test_a_vote_from_before_a_split_does_not_make_its_accuser_the_other_side():
    candidate = election(0, 6)
    candidate.begin({5: EXITED})
    candidate.handle(3, e.ViewChangeVote(1, {5: EXITED}, inventory(3)))
    candidate.lose(4, SILENT)
    candidate.handle(1, e.LossReport(0, {5: EXITED, 3: SILENT}))
    assert candidate.alive == (0, 1, 2)
    assert candidate.has_majority
