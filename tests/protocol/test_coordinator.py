"""What the leader sends in answer to given sequences of requests."""

import pytest

from phoenix import _codec as codec
from phoenix._protocol import messages as m
from phoenix._protocol.leader.coordinator import Coordinator
from phoenix._protocol.leader.speeds import SpeedEstimator
from phoenix._protocol.roster import Member
from phoenix._space.vpset import VpSet
from tests.support.counting import calls_made

ONCE = m.Signature("once", b"f", "f", total=1)
LOOP = m.Signature(m.MESSAGES, b"", "")
SOME = VpSet.range(0, 100)


def member(number):
    return Member(number, ("host", number), "host", number, "launcher")


def started(peers):
    leader = Coordinator.for_founders([member(number) for number in range(peers)], min_peers=1)
    for number in range(peers):
        leader.handle(number, m.MemberReady(member(number)))
    return leader


def kinds(effects):
    return [type(message) for _, message in effects]


def all_say(leader, request):
    return [
        effect for peer in list(leader.roster.members) for effect in leader.handle(peer, request)
    ]


def idle(balance=0):
    return m.IdleReport(0, balance, resting=True, waits=None, unread=0)


def test_the_start_waits_for_every_founder_and_for_min_peers():
    leader = Coordinator.for_founders([member(0), member(1)], min_peers=3)
    assert leader.handle(0, m.MemberReady(member(0))) == []
    assert kinds(leader.handle(1, m.MemberReady(member(1)))) == [m.AllMembersReady]
    assert kinds(leader.admit(member(2), None)) == [m.MemberJoined, m.JoinAccepted, m.JobStarted]


def test_a_vp_does_not_move_again_until_every_sender_has_switched():
    leader = started(3)
    [(_, give)] = leader.handle(1, m.ClaimRequest(1, SOME))
    [(_, moved)] = leader.handle(1, m.MoveArrived(give.order, SOME))
    assert kinds(leader.handle(2, m.ClaimRequest(1, SOME))) == [
        m.ClaimGranted
    ]  # peer 1's, of nothing
    assert leader.handle(0, m.RouteSwitched(moved.change)) == []
    assert leader.handle(2, m.RouteSwitched(moved.change)) == []
    [(source, second)] = leader.handle(1, m.RouteSwitched(moved.change))
    assert (source, second.vps, second.destination) == ((1,), SOME, 2)


def orders_in(effects):
    return [order for _, order in effects if isinstance(order, m.MoveOrder)]


def arrive(leader, orders):
    return [
        effect
        for order in orders
        for effect in leader.handle(order.destination, m.MoveArrived(order.order, order.vps))
    ]


def test_moves_that_arrive_during_a_switch_are_one_change_of_the_map():
    leader = started(8)
    orders = orders_in(leader.handle(7, m.LeaveRequest()))
    [(_, first)] = arrive(leader, orders)
    [(_, rest)] = all_say(leader, m.RouteSwitched(first.change))
    assert (len(first.moves), len(rest.moves)) == (1, len(orders) - 1) == (1, 6)
    assert all_say(leader, m.RouteSwitched(rest.change)) == [((7,), m.LeaveGranted())]


def test_every_move_is_announced_before_a_call_opens():
    leader = started(4)
    arrive(leader, orders_in(leader.handle(3, m.LeaveRequest())))
    assert kinds(all_say(leader, m.CallEntered(0, ONCE))) == [m.MoveCommitted, m.CallOpened]


def test_an_acknowledgement_costs_the_same_however_large_the_job():
    def calls_for_one(peers):
        leader = started(peers)
        for leaver in range(1, peers, 10):
            effects = leader.handle(leaver, m.LeaveRequest())
        [(_, committed)] = arrive(leader, orders_in(effects + leader.tick()))
        leader.handle(0, m.RouteSwitched(committed.change))
        return calls_made(leader.handle, 2, m.RouteSwitched(committed.change))

    assert calls_for_one(300) == calls_for_one(30)


def test_in_a_large_job_leaves_that_come_together_share_one_plan():
    leader = started(40)
    assert orders_in(leader.handle(1, m.LeaveRequest()))
    later = [effect for peer in range(2, 20) for effect in leader.handle(peer, m.LeaveRequest())]
    assert not orders_in(later)
    effects = leader.tick()
    assert {peers[0] for peers, _ in effects} >= set(range(2, 20))
    assert all(order.destination not in range(1, 20) for order in orders_in(effects))


def test_a_leader_that_takes_over_from_many_leavers_passes_over_them_all():
    leader = started(6)
    for peer in range(4):
        leader.handle(peer, m.LeaveRequest())
    [(_, succession)] = all_say(leader, m.NewLeaderAck())
    successors = [it for _, it in succession.coordinator.take_over() if type(it) is m.NewLeader]
    assert successors == [m.NewLeader(4)]


def test_a_call_waits_for_a_joiner_until_the_first_tick_after_all_have_entered():
    leader = started(2)
    leader.wait_for_joiner()
    assert leader.tick() + all_say(leader, m.CallEntered(0, ONCE)) == []
    assert kinds(leader.tick()) == [m.CallOpened]


def test_a_call_opens_only_when_no_vp_is_between_peers():
    leader = started(2)
    [(_, give)] = leader.handle(1, m.MoveRequest(SOME, 1))
    assert all_say(leader, m.CallEntered(0, ONCE)) == [
        ((0,), m.CancelMoveOrder(give.order, at_once=False))
    ]
    assert kinds(leader.handle(0, m.MoveDeclined(give.order, SOME))) == [m.CallOpened, m.MoveOrder]
    assert kinds(leader.handle(0, m.CallResults(0, [(0, 1, b"")]))) == [m.CancelMoveOrder]


def test_no_joiner_is_admitted_between_a_calls_decision_and_its_close():
    leader = started(2)
    all_say(leader, m.CallEntered(0, ONCE))
    assert kinds(leader.admit(member(2), None)) == [m.JoinDeferred]
    leader.handle(1, m.MoveRequest(SOME, 1))
    leader.handle(0, m.CallResults(0, [(0, 1, b"")]))
    assert leader.admit(member(2), ONCE) is None


def test_a_successor_gets_the_requests_that_crossed_the_change_of_leader():
    leader = started(3)
    assert kinds(leader.handle(0, m.LeaveRequest())) == [m.MemberLeaving, m.NewLeader]
    assert leader.handle(1, m.LeaveRequest()) == []
    [(to, succession)] = all_say(leader, m.NewLeaderAck())
    successor = codec.copy(succession).coordinator
    assert to == (1,)
    assert ((0, 1, 2), m.NewLeader(2)) in successor.take_over()


def test_a_leaver_has_left_only_when_all_that_it_sent_has_arrived():
    leader = started(2)
    [_, (_, give)] = leader.handle(1, m.LeaveRequest())
    [(_, moved)] = leader.handle(0, m.MoveArrived(give.order, give.vps))
    assert leader.handle(1, m.RouteSwitched(moved.change)) == []
    assert leader.handle(0, m.RouteSwitched(moved.change)) == [((1,), m.LeaveGranted())]
    assert leader.handle(1, m.LeaverFinished([0])) == []
    assert leader.handle(0, m.FlushAck(1)) == [((0, 1), m.MemberLeft(1))]
    assert leader.handle(0, m.MemberLost(1, "connection refused")) == []


def test_idle_peers_are_not_quiet_while_a_frame_is_in_flight():
    leader = started(2)
    all_say(leader, m.CallEntered(0, LOOP))
    assert leader.handle(0, idle(balance=1)) + leader.handle(1, idle()) == []
    [(_, probe)] = leader.handle(1, idle(balance=-1))
    assert kinds(all_say(leader, m.IdleProbeReply(probe.round, unchanged=True))) == [m.CallClosed]


def test_a_peer_that_woke_since_its_report_voids_the_probe():
    leader = started(2)
    all_say(leader, m.CallEntered(0, LOOP))
    [(_, probe)] = all_say(leader, idle())
    assert leader.handle(0, m.IdleProbeReply(probe.round, unchanged=False)) == []
    assert leader.handle(1, m.IdleProbeReply(probe.round, unchanged=True)) == []
    assert kinds(leader.handle(0, idle())) == [m.IdleProbe]


def weight_changes(speeds, rates):
    hints = {0: 1.0, 1: 1.0}
    for rate in rates:
        speeds.add_sample(0, m.SpeedSample(0, 1.0, 1.0))
        speeds.add_sample(1, m.SpeedSample(0, rate, 1.0))
        yield speeds.compare(hints)


def test_noise_does_not_change_the_weights():
    assert not any(weight_changes(SpeedEstimator(), [0.5, 1.0, 2.0, 0.5, 0.85, 0.85, 1.15, 1.15]))


def test_a_steadily_slow_peer_is_weighted_once_and_can_recover():
    speeds = SpeedEstimator()
    assert sum(weight_changes(speeds, [0.5] * 10)) == 1
    assert speeds.measured[1] / speeds.measured[0] == pytest.approx(0.5)
    assert not any(weight_changes(speeds, [1.0, 1.0, 1.0, 0.5]))
    assert sum(weight_changes(speeds, [1.0] * 10)) == 1
    assert speeds.measured[1] == pytest.approx(speeds.measured[0])
