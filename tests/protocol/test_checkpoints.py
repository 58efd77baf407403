"""The leader takes a checkpoint, replicates it, and gives joiners their votes."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoenix import _codec as codec
from phoenix._protocol import checkpoint_messages as s
from phoenix._protocol import messages as m
from phoenix._protocol.checkpoint_schedule import BYTES_PER_S, CheckpointSchedule
from phoenix._protocol.leader.coordinator import Coordinator
from phoenix._protocol.leader.migration import MigrationTracker
from phoenix._protocol.leader.replicas import SMALL_PART_BYTES, ReplicaPlacement
from phoenix._protocol.roster import Member
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import SPACE, VpSet
from tests.support.counting import calls_made

GATHER = m.Signature("gather", b"f", "f", total=SPACE)
RECOVER = s.CheckpointSettings(recover=True)


def member(number, host="host"):
    return Member(number, (host, number), host, number, "launcher")


def kinds(effects):
    return [type(message) for _, message in effects]


def only(kind, effects):
    return [(peers, message) for peers, message in effects if isinstance(message, kind)]


def all_say(leader, request):
    return [
        effect for peer in list(leader.roster.members) for effect in leader.handle(peer, request)
    ]


def in_gather(peers, terms=RECOVER, call=GATHER):
    leader = Coordinator.for_founders([member(number) for number in range(peers)], 1, terms)
    for number in range(peers):
        leader.handle(number, m.MemberReady(member(number)))
    all_say(leader, m.CallEntered(0, call))
    return leader


def rest(leader, at_rest=True, balance=0, activity=0):
    return s.Paused(leader.checkpoints.round, at_rest, balance, activity)


def save(leader):
    all_say(leader, rest(leader))
    return all_say(
        leader, s.Saved(leader.checkpoints.round, s.Part(VpSet.empty(), SMALL_PART_BYTES))
    )


def cut(leader):
    """As `save`, and the leader then handles what it has sent itself."""
    effects = save(leader)
    return effects + [
        effect for _, own in only(s.PlaceReplicas, effects) for effect in leader.handle(0, own)
    ]


def deliver_copies(leader, effects):
    return [
        effect
        for _, copy in only(s.SendReplica, effects)
        for effect in leader.handle(copy.to, s.ReplicaStored(copy.number, copy.part))
    ]


def with_a_checkpoint(peers):
    leader = in_gather(peers)
    leader.handle(0, s.CheckpointDue())
    deliver_copies(leader, cut(leader))
    all_say(leader, s.CommitAck(1))
    return leader


def admit(leader, number, host="host"):
    """Admit a joiner, and return what the leader says once every member has noted it."""
    leader.admit(member(number, host), GATHER)
    return all_say(leader, s.JoinerNoted(number))


def test_peers_save_only_when_all_rest_and_nothing_is_in_flight():
    leader = in_gather(2)
    leader.handle(1, m.CallResults(0, [(7, 5, b"x"), (9, 2, b"y")]))
    assert kinds(leader.handle(0, s.CheckpointDue())) == [s.Hold]
    assert leader.handle(0, rest(leader, balance=1)) == []
    assert leader.handle(1, rest(leader)) == []
    assert leader.handle(1, rest(leader, balance=-1)) == [
        ((1,), s.Save(1, [])),
        ((0,), s.Save(1, [(7, 7, b"x"), (9, 0, b"y")])),
    ]


def test_a_peer_that_moved_on_voids_what_the_others_saved():
    leader = in_gather(2)
    leader.handle(0, s.CheckpointDue())
    all_say(leader, rest(leader))
    assert leader.handle(0, s.Saved(1, None)) == [((0, 1), s.RepeatRound(2, stalled=False))]
    assert leader.handle(1, s.Saved(1, s.Part(VpSet.all(), 1))) == []
    assert s.Proceed in kinds(cut(leader))


def test_a_hold_that_gets_nowhere_is_given_up_until_the_next_call():
    leader = in_gather(1, s.CheckpointSettings(folder="folder"))
    leader.handle(0, s.CheckpointDue())
    said = [leader.handle(0, rest(leader, at_rest=False))[0][1] for _ in range(4)]
    assert said == [
        s.RepeatRound(2, False),
        s.RepeatRound(3, True),
        s.RepeatRound(4, True),
        s.Proceed(saved=False),
    ]
    assert kinds(leader.handle(0, m.CallResults(0, [(0, SPACE, b"")]))) == [m.CallClosed]
    assert kinds(leader.handle(0, m.CallEntered(1, GATHER))) == [s.Hold]


def test_a_hold_ends_before_its_call_does_and_gives_way_to_a_join_or_a_leave():
    for event in (
        lambda leader: leader.handle(1, m.CallResults(0, [(0, SPACE, b"")])),
        lambda leader: leader.handle(1, m.LeaveRequest()),
        lambda leader: leader.admit(member(2), GATHER),
    ):
        leader = in_gather(2)
        leader.handle(0, s.CheckpointDue())
        said = [kind for kind in kinds(event(leader)) if kind is not m.MemberLeaving]
        assert said[0] is s.Proceed


def test_the_last_checkpoint_is_kept_until_every_copy_of_the_next_has_landed():
    leader = in_gather(3)
    leader.handle(0, s.CheckpointDue())
    *others, last = only(s.SendReplica, cut(leader))
    assert deliver_copies(leader, others) == []
    assert leader.handle(0, s.CheckpointDue()) == []
    assert kinds(deliver_copies(leader, [last])) == [s.Committed, s.Hold]


def test_replicas_are_placed_only_once_the_work_goes_on():
    leader = with_a_checkpoint(3)
    leader.handle(0, s.CheckpointDue())
    assert kinds(save(leader)) == [s.Proceed, s.PlaceReplicas]
    assert leader.handle(1, s.ReplicaStored(1, 0)) + leader.handle(0, s.CheckpointDue()) == []
    assert kinds(leader.handle(0, s.PlaceReplicas())) == [s.SendReplica] * 3


def test_a_part_goes_to_the_peer_that_has_it_from_the_checkpoint_before():
    leader = with_a_checkpoint(5)
    leader.handle(0, s.CheckpointDue())
    copies = [copy for _, copy in only(s.SendReplica, cut(leader))]
    assert [copy.shared_parts for copy in copies] == [[part] for part in range(5)]


def test_a_lone_peer_takes_a_checkpoint_as_soon_as_a_second_has_joined():
    leader = in_gather(1)
    admit(leader, 1)
    leader.moves.orders.clear()
    assert s.Hold in kinds(leader.handle(1, s.VoterAck()))
    leader.checkpoints.allowed_growth_bytes = 0
    assert [order.allowed_growth_bytes for _, order in all_say(leader, rest(leader))] == [None] * 2


def test_a_checkpoint_that_is_put_off_for_its_size_is_not_tried_in_the_next_call():
    leader = in_gather(2)
    leader.handle(0, s.CheckpointDue(allowed_growth_bytes=10))
    assert [order.allowed_growth_bytes for _, order in all_say(leader, rest(leader))] == [10, 10]
    [(_, proceed)] = leader.handle(1, s.CannotCheckpoint(1, cost_s=2.0))
    assert proceed == s.Proceed(saved=False, cost_s=2.0)
    leader.handle(0, m.CallResults(0, [(0, SPACE, b"")]))
    assert kinds(all_say(leader, m.CallEntered(1, GATHER))) == [m.CallOpened]


def test_a_leaver_that_holds_no_vps_still_waits_for_its_copies_to_be_replaced():
    leader = with_a_checkpoint(2)
    for joiner in (2, 3):
        admit(leader, joiner)
        leader.handle(joiner, s.VoterAck())
    leader.checkpoints.committed.holders[0] = {0, 3}
    effects = leader.handle(3, m.LeaveRequest())
    assert m.LeaveGranted not in kinds(effects)
    leader.moves = MigrationTracker(Ownership.equal([0, 1, 2]))
    assert ((3,), m.LeaveGranted()) in deliver_copies(leader, effects)


def test_a_joiner_has_no_vote_until_every_member_knows_of_it():
    leader = in_gather(2)
    leader.admit(member(2), GATHER)
    assert leader.handle(0, s.JoinerNoted(2)) == []
    assert leader.handle(1, s.JoinerNoted(2)) == [((2,), s.VoteGranted())]


def alone_with_a_checkpoint():
    leader = in_gather(1, s.CheckpointSettings(recover=True, folder="folder"))
    leader.handle(0, s.CheckpointDue())
    assert s.Committed in kinds(cut(leader))
    return leader


def test_a_second_peer_gets_its_vote_only_when_it_holds_the_checkpoint():
    leader = alone_with_a_checkpoint()
    effects = admit(leader, 1)
    assert effects == [((0,), s.SendReplica(1, 0, 1))]
    assert deliver_copies(leader, effects) == [((1,), s.VoteGranted())]
    assert leader.handle(1, s.VoterAck()) == [((0, 1), s.JoinComplete(1))]


def test_the_first_peer_of_a_second_host_gets_its_vote_only_when_it_holds_every_part():
    leader = with_a_checkpoint(2)
    first, second = admit(leader, 2, "other")
    assert deliver_copies(leader, [first]) == []
    assert deliver_copies(leader, [second]) == [((2,), s.VoteGranted())]


def test_a_joiner_that_the_job_does_not_depend_on_waits_for_no_replica():
    assert admit(with_a_checkpoint(2), 2) == [((2,), s.VoteGranted())]


def test_a_second_peer_waits_for_no_replica_if_there_is_no_checkpoint():
    assert admit(in_gather(1), 1) == [((1,), s.VoteGranted())]


def test_a_joiner_is_sent_the_checkpoint_that_is_about_to_be_committed():
    leader = with_a_checkpoint(2)
    leader.handle(0, s.CheckpointDue())
    effects = cut(leader)
    assert admit(leader, 2, "other") == []
    copies = [copy for _, copy in only(s.SendReplica, deliver_copies(leader, effects))]
    assert copies == [s.SendReplica(2, 0, 2), s.SendReplica(2, 1, 2)]


def test_joiners_get_their_votes_one_at_a_time_and_no_checkpoint_begins_meanwhile():
    leader = in_gather(1)
    assert admit(leader, 1) + admit(leader, 2) == [((1,), s.VoteGranted())]
    assert leader.handle(0, s.CheckpointDue()) == []
    assert kinds(leader.handle(1, s.VoterAck())) == [s.JoinComplete, s.VoteGranted]
    leader.moves.orders.clear()
    assert s.Hold in kinds(leader.handle(2, s.VoterAck()))


def test_a_leaver_stays_until_those_that_stay_know_which_checkpoint_is_committed():
    leader = with_a_checkpoint(3)
    leader.handle(0, s.CheckpointDue())
    effects = cut(leader) + leader.handle(2, m.LeaveRequest())
    leader.moves = MigrationTracker(Ownership.equal([0, 1]))
    assert kinds(deliver_copies(leader, effects)) == [s.Committed]
    assert leader.handle(0, s.CommitAck(2)) + leader.handle(1, s.CommitAck(1)) == []
    assert leader.handle(1, s.CommitAck(2)) == [((2,), m.LeaveGranted())]


def test_a_successor_finishes_the_copies_that_its_predecessor_ordered():
    leader = in_gather(3)
    leader.handle(0, s.CheckpointDue())
    effects = cut(leader) + leader.handle(0, m.LeaveRequest())
    [(_, succession)] = all_say(leader, m.NewLeaderAck())
    leader = codec.copy(succession.coordinator)
    leader.take_over()
    assert s.Committed in kinds(deliver_copies(leader, effects))


def test_when_all_are_warned_nothing_moves_and_the_job_stops_once_the_files_are_whole():
    leader = in_gather(2, s.CheckpointSettings(folder="folder"))
    assert kinds(all_say(leader, s.AboutToLeave())) == [s.Stopping, s.Hold]
    assert all_say(leader, m.LeaveRequest()) == []
    assert kinds(cut(leader)) == [s.WriteCheckpoint]
    [(_, abort)] = only(m.Abort, leader.handle(0, s.CheckpointWritten(1, "folder/one", None)))
    assert (abort.status, "was written to folder/one" in abort.cause) == (75, True)


def test_rank_processes_do_not_stop_at_a_checkpoint_that_began_before_the_warning():
    ranks = m.Signature(m.RANK_PROCESSES, b"f", "f", total=2)
    leader = in_gather(2, s.CheckpointSettings(folder="folder"), ranks)
    assert kinds(leader.handle(0, s.CheckpointDue())) == [s.Hold]
    assert kinds(all_say(leader, s.AboutToLeave())) == [s.Stopping]
    assert kinds(cut(leader)) == [s.Proceed, s.WriteCheckpoint]
    assert kinds(leader.handle(0, s.CheckpointWritten(1, "one", None))) == [s.OnDisk, s.Hold]
    assert kinds(cut(leader)) == [s.WriteCheckpoint]
    [(_, abort)] = only(m.Abort, leader.handle(0, s.CheckpointWritten(2, "two", None)))
    assert (abort.status, "was written to two" in abort.cause) == (75, True)


def placement(parts, size_bytes):
    shares = dict.fromkeys(range(parts), s.Part(VpSet.empty(), size_bytes))
    return ReplicaPlacement(
        s.Manifest(1, 0, GATHER, True, False, shares), {part: {part} for part in shares}
    )


def test_replicas_go_to_another_host_and_are_spread_evenly():
    members = [member(number, "ab"[number // 2]) for number in range(4)]
    copies = {copy.part: copy.to for _, copy in placement(4, SMALL_PART_BYTES).replicate(members)}
    assert sorted(copies.values()) == [0, 1, 2, 3]
    assert all(members[part].host != members[to].host for part, to in copies.items())


def test_a_second_host_gets_copies_as_soon_as_it_has_a_member():
    kept = placement(2, SMALL_PART_BYTES)
    assert len(kept.replicate([member(0), member(1)])) == 2
    assert [copy.to for _, copy in kept.replicate([member(0), member(1), member(2, "b")])] == [2, 2]


def test_a_small_part_gets_three_replicas():
    assert len(placement(4, 1).replicate([member(number) for number in range(4)])) == 8


@given(st.lists(st.sampled_from("abcd"), min_size=2, max_size=24), st.booleans())
def test_every_part_has_its_replicas_on_two_hosts(hosts, is_small):
    kept = placement(len(hosts), 1 if is_small else SMALL_PART_BYTES)
    for _, copy in kept.replicate(list(map(member, range(len(hosts)), hosts))):
        assert copy.to not in kept.holders[copy.part]
        kept.copied(copy.part, copy.to)
    for holders in kept.holders.values():
        assert len(holders) == min(3 if is_small else 2, len(hosts))
        assert len({hosts[peer] for peer in holders}) >= min(2, len(set(hosts)))


@pytest.mark.parametrize("hosts", [1, 2, 1000])
def test_placing_replicas_takes_linear_time_and_loads_all_peers_alike(hosts):
    def calls_to_place(peers):
        kept, members = placement(peers, 1), [member(n, str(n % hosts)) for n in range(peers)]
        calls = calls_made(kept.replicate, members)
        loads = Counter(peer for _, peer in kept.in_flight).values()
        assert max(loads) - min(loads) <= 2
        return calls

    assert calls_to_place(400) < 13 * calls_to_place(40)


def test_a_peer_that_is_short_of_memory_is_spared_replicas():
    members = [member(number, str(number)) for number in range(4)]
    members[2] = replace(members[2], memory_bytes=4 * SMALL_PART_BYTES)
    assert 2 not in [copy.to for _, copy in placement(4, SMALL_PART_BYTES).replicate(members)]


def next_due(pacing):
    return pytest.approx(pacing.due_at)


def test_under_auto_checkpoints_take_three_percent_of_the_time_and_a_second_at_least():
    pacing = CheckpointSchedule(every_s=None, now=0)
    assert next_due(pacing) == 1
    pacing.ended(1, s.Proceed(saved=True, cost_s=0.003), hurry=False)
    pacing.note_background_work(1.004)
    assert next_due(pacing) == 2
    pacing.ended(2, s.Proceed(saved=True, cost_s=0.3), hurry=False)
    assert next_due(pacing) == 12
    pacing.note_background_work(2.6)
    assert next_due(pacing) == 22


def test_under_auto_a_larger_state_waits_until_its_expected_cost_is_three_percent():
    pacing = CheckpointSchedule(every_s=None, now=10)
    assert pacing.allowed_growth_bytes(11) < BYTES_PER_S * 3 // 2
    pacing.ended(11, s.Proceed(saved=False, cost_s=1.5), hurry=False)
    assert next_due(pacing) == 61
    assert pacing.allowed_growth_bytes(61) > BYTES_PER_S * 3 // 2


def test_a_given_interval_does_not_depend_on_the_cost():
    pacing = CheckpointSchedule(every_s=5, now=0)
    pacing.ended(5, s.Proceed(saved=True, cost_s=1), hurry=False)
    pacing.note_background_work(8)
    assert (next_due(pacing), pacing.allowed_growth_bytes(10)) == (10, None)


def test_a_hold_that_times_out_is_tried_later_and_for_longer():
    pacing = CheckpointSchedule(every_s=0.1, now=0)
    assert [pacing.is_overdue(now, attempt=1) for now in (0, 0.9, 1)] == [False, False, True]
    pacing.ended(1, s.Proceed(saved=False, timed_out=True), hurry=False)
    assert [pacing.is_due(now) for now in (2.9, 3)] == [False, True]
    assert [pacing.is_overdue(now, attempt=2) for now in (3, 4.9, 5)] == [False, False, True]


def test_under_auto_a_job_without_a_checkpoint_soon_tries_again():
    pacing = CheckpointSchedule(every_s=None, now=0)
    pacing.is_overdue(1, attempt=1)
    pacing.ended(2, s.Proceed(saved=False, timed_out=True), hurry=False)
    assert pacing.due_at == 4
    pacing.ended(4, s.Proceed(saved=True), hurry=False)
    pacing.is_overdue(5, attempt=3)
    pacing.ended(8, s.Proceed(saved=False, timed_out=True), hurry=False)
    assert pacing.due_at == pytest.approx(108)


def test_under_auto_a_slow_disk_does_not_stop_the_checkpoints_in_memory():
    leader = in_gather(2, replace(RECOVER, folder="saved"))
    due = s.CheckpointDue(allowed_growth_bytes=1)
    leader.handle(0, due)
    deliver_copies(leader, cut(leader))
    assert leader.checkpoints.writing
    assert s.Hold in kinds(leader.handle(0, due))


def test_a_hold_of_many_ranks_may_take_longer():
    pacing = CheckpointSchedule(every_s=None, now=0)
    overdue = [pacing.is_overdue(now, attempt=1, units=10_000) for now in (0, 4.9, 5)]
    assert overdue == [False, False, True]


def test_a_report_of_rest_that_crosses_the_order_to_save_voids_it():
    """Its sender will compare its counts with that report, which the leader had not added up."""
    leader = in_gather(2)
    leader.handle(0, s.CheckpointDue())
    assert s.Save in kinds(all_say(leader, rest(leader)))
    assert leader.handle(1, rest(leader, balance=1)) == [((0, 1), s.RepeatRound(2, stalled=False))]
    assert all_say(leader, s.Saved(1, s.Part(VpSet.empty(), 1))) == []
    assert s.Proceed in kinds(cut(leader))


def test_a_dismissed_leaver_is_never_asked_for_a_copy():
    """It would exit in mid-stream, and the job would wait for that copy for ever."""
    leader = with_a_checkpoint(4)
    effects = leader.handle(3, m.LeaveRequest())
    leader.moves = MigrationTracker(Ownership.equal([0, 1, 2]))
    assert ((3,), m.LeaveGranted()) in deliver_copies(leader, effects)
    second = max(leader.checkpoints.committed.holders[3] - {3})
    sources = {
        copy.part: peers
        for peers, copy in only(s.SendReplica, leader.handle(second, m.LeaveRequest()))
    }
    assert 3 in sources
    assert (3,) not in sources.values()


def test_counts_that_cancel_by_chance_are_no_stall():
    leader = in_gather(2)
    leader.handle(0, s.CheckpointDue())
    for activity, is_stalled in ((1, False), (2, False), (2, True)):
        [(_, again)] = all_say(leader, rest(leader, at_rest=False, activity=activity))
        assert again.stalled == is_stalled
