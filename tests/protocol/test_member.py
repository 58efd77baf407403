"""A member's life, with no trio and no transport: the actions are carried out by hand."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phoenix import _codec as codec
from phoenix._protocol import checkpoint_messages as c
from phoenix._protocol import election as e
from phoenix._protocol import messages as m
from phoenix._protocol.lifecycle import (
    LIVE_STATES,
    TRANSITIONS,
    Ending,
    MemberState,
    Notice,
    Send,
    Trigger,
    Unlink,
)
from phoenix._protocol.member import Membership
from phoenix._protocol.recovery_plan import draft_plan
from phoenix._protocol.roster import Member
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet
from phoenix.errors import InternalError

S = MemberState


def member(number):
    return Member(number, ("host", number), f"host {number}", 100 + number, "launcher")


class Job:
    """Founders on ordered links. It stands in for the runtime, whose peers hold no state here."""

    def __init__(self, count, *, recover=False, min_peers=1):
        founders = [member(number) for number in range(count)]
        self.peers = [Membership(founder, min_peers) for founder in founders]
        self.links = {(a, b): [] for a in range(count) for b in range(count)}
        self.done = {number: [] for number in range(count)}  # the actions other than sends
        self.dead = set()
        for number, peer in enumerate(self.peers):
            self.apply(number, peer.found(number, founders, c.CheckpointSettings(recover)))

    @property
    def states(self):
        return [peer.state for peer in self.peers]

    def apply(self, number, actions):
        for action in actions:
            if not isinstance(action, Send):
                self.done[number].append(action)
                continue
            generation = None if action.in_election else self.peers[number].generation
            for to in action.peers:
                self.links[number, to].append((generation, codec.copy(action.message)))

    def kill(self, victim):
        """Each other peer sees the link end after whatever the victim had sent on it."""
        self.dead.add(victim)
        for other in range(len(self.peers)):
            self.links[victim, other].append((None, None))

    def steps(self):
        """What could happen next: a delivery, a candidate's decision, or a new generation."""
        for (sender, to), link in self.links.items():
            due = [i for i, (generation, _) in enumerate(link) if self._is_due(to, generation)]
            if due and to not in self.dead:
                yield partial(self._deliver, sender, to, due[0])
        for number, peer in enumerate(self.peers):
            if number in self.dead:
                continue
            if peer.state is S.ELECTING and peer.election.is_complete:
                yield partial(self._decide, number)
            elif peer.state is S.RESTORING:
                yield lambda number=number, peer=peer: self.apply(number, peer.begin_generation())

    def settle(self, choices=()):
        choices = list(choices)
        for _ in range(10_000):
            if not (steps := list(self.steps())):
                return self
            steps[choices.pop() % len(steps) if choices else -1]()
        raise AssertionError("the peers never stop talking")

    def _is_due(self, to, generation):
        """A message of a generation that has yet to begin at its receiver must wait."""
        peer = self.peers[to]
        return generation is None or generation + (peer.plan is not None) <= peer.generation

    def _deliver(self, sender, to, index):
        peer, (generation, message) = self.peers[to], self.links[sender, to].pop(index)
        if message is None:
            self.apply(to, peer.link_lost(sender, "it was killed", exited=True))
        elif generation is None:
            self.apply(to, peer.handle_election(sender, message))
        elif peer.is_live and generation == peer.generation:
            self.apply(to, peer.handle(sender, message))

    def _decide(self, number):
        peer = self.peers[number]
        plan = draft_plan([peer.election.reports[each] for each in peer.election.alive])
        self.apply(number, peer.announce_decision(plan))


def joiner(recover):
    peer = Membership(member(-1))
    peer.take_id(2)
    settings = c.CheckpointSettings(recover)
    peer.accept_invitation(m.JoinInvite(2, 1, None, settings, 0, [("host", 0)]))
    members = [member(0), member(1), member(2)]
    peer.accept_welcome(0, m.JoinAccepted(members, [], 1, Ownership.equal([0, 1]), None, 3))
    return peer


def sent(actions):
    return [(each.peers, type(each.message)) for each in actions if isinstance(each, Send)]


def test_every_state_can_be_reached_and_can_end_and_only_an_end_is_final():
    reached = {S.JOINING}
    while more := {new for old in reached for new in TRANSITIONS[old].values()} - reached:
        reached |= more
    assert reached == set(S) == TRANSITIONS.keys()
    assert all(TRANSITIONS[state][Trigger.END] is S.ENDED for state in set(S) - {S.ENDED})
    assert not TRANSITIONS[S.ENDED]


def test_only_an_agreed_plan_leads_from_a_halt_back_to_a_live_state():
    revived = {old for old in set(S) - LIVE_STATES if LIVE_STATES & {*TRANSITIONS[old].values()}}
    assert revived == {S.RESTORING}


def test_a_transition_that_the_table_lacks_is_an_internal_error():
    peer = Job(2).settle().peers[1]
    with pytest.raises(InternalError, match="RUNNING cannot START"):
        peer.handle(0, m.JobStarted(Ownership.equal([0])))


def test_founders_run_once_all_have_reported_and_enough_have_come():
    assert Job(3).states == [S.WAITING] * 3
    assert Job(3).settle().states == [S.RUNNING] * 3
    assert Job(3, min_peers=4).settle().states == [S.WAITING] * 3


@pytest.mark.parametrize("leaver", [0, 2], ids=["leader", "other"])
def test_a_leaver_is_dismissed_and_ends_when_its_frames_have_arrived(leaver):
    job = Job(3, min_peers=4).settle()
    peer = job.peers[leaver]
    job.apply(leaver, peer.leave())
    assert peer.leave() == []
    assert job.settle().states[leaver] is S.DISMISSED
    job.apply(leaver, [Send((peer.roster.leader,), m.LeaverFinished([]))])
    job.settle()
    assert (peer.state, peer.ending) == (S.ENDED, Ending("left"))
    stayers = [each for each in job.peers if each is not peer]
    assert all(list(each.roster.members) == [s.me for s in stayers] for each in stayers)
    assert [each.coordinator is not None for each in job.peers] == [
        each is stayers[0] for each in job.peers
    ]


@pytest.mark.parametrize("victim", [0, 2], ids=["leader", "other"])
def test_without_recover_a_loss_ends_every_member_with_its_cause(victim):
    job = Job(3).settle()
    job.kill(victim)
    for peer in job.settle().peers:
        if peer.me != victim:
            assert (peer.ending.outcome, peer.ending.status) == ("failed", 1)
            assert peer.ending.cause == f"{member(victim)} was lost: it was killed"


def test_a_loss_that_the_leader_ignores_for_a_whole_tick_ends_the_job():
    peer = Job(3).settle().peers[1]
    assert sent(peer.link_lost(2, "gone", exited=False)) == [((0,), m.MemberLost)]
    assert peer.tick() == []
    assert sent(peer.tick()) == [((0,), m.Abort)]
    assert peer.state is S.ENDED


def test_the_first_ending_counts_and_stops_main_once():
    job = Job(2).settle()
    job.apply(1, job.peers[1].fail(Ending("failed", 3, "mine", own=True)))
    job.apply(1, job.peers[1].end(Ending("left")))
    job.settle()
    assert [(peer.ending.status, peer.ending.cause) for peer in job.peers] == [(3, "mine")] * 2
    assert [job.done[number].count(Notice.ENDED) for number in (0, 1)] == [1, 1]


def test_a_joiners_error_is_a_refusal_that_nobody_else_hears_of():
    peer = Membership(member(-1))
    assert peer.fail(Ending("failed", 1, "mine", own=True)) == [Notice.ENDED]
    assert peer.ending.outcome == "refused"


@settings(max_examples=150)
@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=3, unique=True),
    st.lists(st.integers(0, 30), min_size=3, max_size=3),
    st.lists(st.integers(0, 99), max_size=200),
)
def test_survivors_of_kills_at_any_moment_run_one_generation_together(victims, gaps, choices):
    job = Job(5, recover=True)
    for victim, gap in zip(victims, gaps, strict=False):
        for _ in range(gap):
            if (steps := list(job.steps())) and choices:
                steps[choices.pop() % len(steps)]()
        job.kill(victim)
    survivors = [peer for peer in job.settle(choices).peers if peer.me not in victims]
    ids = [peer.me for peer in survivors]
    assert all(peer.state is S.RUNNING and list(peer.roster.members) == ids for peer in survivors)
    assert len({peer.generation for peer in survivors}) == 1 <= survivors[0].generation
    assert [peer.coordinator is not None for peer in survivors] == [each == ids[0] for each in ids]
    for peer in survivors:
        cut = {each.peer for each in job.done[peer.me] if isinstance(each, Unlink) and each.is_dead}
        assert cut <= set(victims)


def test_a_leave_during_an_election_is_asked_for_in_the_next_generation():
    job = Job(3, recover=True, min_peers=4).settle()
    job.apply(1, job.peers[1].link_lost(2, "gone", exited=True))
    job.kill(2)
    assert (job.peers[1].state, job.peers[1].leave()) == (S.ELECTING, [])
    assert job.settle().states[:2] == [S.WAITING, S.DISMISSED]


def test_a_member_that_was_given_up_is_told_so_and_ends():
    job = Job(3, recover=True).settle()
    job.apply(0, job.peers[0].suspect(2, "it is silent"))
    assert job.settle().states == [S.RUNNING, S.RUNNING, S.ENDED]
    assert job.peers[2].ending.outcome == "expelled"


def test_a_joiner_without_a_vote_joins_again_instead_of_voting():
    peer = joiner(recover=True)
    peer.leave()
    assert peer.handle_election(1, e.StartViewChange(1, {})) == [Notice.HALTED]
    assert (peer.state, peer.ending) == (S.REJOINING, None)
    fresh = peer.rejoined()
    assert (fresh.state, fresh.me, fresh.is_leaving) == (S.JOINING, -1, True)
    assert fresh.known_addresses == [("host", 0), ("host", 1), ("host", 2)]


def test_a_joiner_with_a_vote_takes_part_in_the_election():
    peer = joiner(recover=True)
    peer.handle(0, c.VoteGranted())
    assert sent(peer.link_lost(0, "gone", exited=True)) == [((1,), e.LossReport)]
    assert peer.state is S.ELECTING


def test_a_finished_peer_answers_an_alarm_with_the_finish_so_that_nothing_is_rerun():
    job = Job(3, recover=True).settle()
    for peer in job.peers[1:]:
        peer.note_return()
    job.peers[1].finish()
    job.kill(0)
    assert [peer.ending for peer in job.settle().peers[1:]] == [Ending("finished")] * 2


def test_a_command_that_stops_the_job_is_passed_on_by_a_joiner_that_is_joining_again():
    peer, abort = joiner(recover=True), m.Abort("error", 130, "stopped")
    peer.halt()
    assert sent(peer.abort(Ending.of_abort(abort), abort, is_first=True)) == [((0, 1), m.Abort)]


def test_a_replay_that_is_halted_still_counts_as_one_until_its_main_is_gone():
    job = Job(2, recover=True).settle()
    peer = job.peers[0]
    peer.link_lost(1, "gone", exited=True)
    plan = draft_plan(list(peer.election.reports.values()))
    whole = {0: c.Part(VpSet.all(), 0)}
    plan.manifest = c.Manifest(1, 0, m.Signature("once", b"", ""), False, False, whole)
    plan.holders = {0: {0}}
    plan.assign_parts()
    peer.announce_decision(plan)
    assert (peer.state, peer.is_superseded) == (S.RESTORING, True)
    peer.begin_generation()
    assert (peer.state, peer.is_superseded, peer.is_replaying) == (S.REPLAYING, False, True)
    peer.halt()
    assert (peer.state, peer.is_replaying) == (S.ELECTING, True)
