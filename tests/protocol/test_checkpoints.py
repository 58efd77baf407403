"""The leader takes a checkpoint, replicates it, and gives joiners their votes."""

from phoenix import _codec as codec
from phoenix._protocol import checkpoint_messages as s
from phoenix._protocol import messages as m
from phoenix._protocol.checkpoint_schedule import CheckpointSchedule
from phoenix._protocol.leader.coordinator import Coordinator
from phoenix._protocol.leader.migration import MigrationTracker
from phoenix._protocol.leader.replicas import SMALL_PART_BYTES, ReplicaPlacement
from phoenix._protocol.roster import Member
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import SPACE, VpSet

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


def in_gather(peers, terms=RECOVER):
    leader = Coordinator.for_founders([member(number) for number in range(peers)], 1, terms)
    for number in range(peers):
        leader.handle(number, m.MemberReady(member(number)))
    all_say(leader, m.CallEntered(0, GATHER))
    return leader


def rest(leader, at_rest=True, balance=0, activity=0):
    return s.Paused(leader.checkpoints.round, at_rest, balance, activity)


def cut(leader):
    all_say(leader, rest(leader))
    return all_say(
        leader, s.Saved(leader.checkpoints.round, s.Part(VpSet.empty(), SMALL_PART_BYTES))
    )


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


def test_a_leaver_that_holds_no_vps_still_waits_for_its_copies_to_be_replaced():
    leader = with_a_checkpoint(2)
    for joiner in (2, 3):
        admit(leader, joiner)
        leader.handle(joiner, s.VoterAck())
    leader.checkpoints.committed.holders[0] = {0, 3}
    effects = leader.handle(3, m.LeaveRequest())
    assert m.LeaveGranted not in kinds(effects)
    leader.moves.orders.clear()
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


def test_a_hold_that_times_out_is_tried_later_and_for_longer():
    pacing = CheckpointSchedule(every_s=0.1, now=0)
    assert [pacing.is_overdue(now, attempt=1) for now in (0, 0.9, 1)] == [False, False, True]
    pacing.ended(1, s.Proceed(saved=False, timed_out=True), hurry=False)
    assert [pacing.is_due(now) for now in (2.9, 3)] == [False, True]
    assert [pacing.is_overdue(now, attempt=2) for now in (3, 4.9, 5)] == [False, False, True]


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
