"""Which frames the dispatcher hands on, keeps for later and drops, on a transport with no links."""

from contextlib import nullcontext
from threading import RLock

import pytest

from phoenix._protocol import checkpoint_messages as c
from phoenix._protocol import messages as m
from phoenix._protocol.lifecycle import Notice
from phoenix._protocol.member import Membership
from phoenix._protocol.roster import Member
from phoenix._runtime.dispatcher import Dispatcher, message_frame
from phoenix._space.ownership import Ownership
from phoenix._transport.frame import REPLICA, STATE, USER, Frame
from phoenix._transport.null import NullTransport

MEMBERS = [Member(number, ("host", number), "host", 1, "") for number in range(2)]


class Silent(NullTransport):
    def send(self, peer, lane, frame):
        pass


class Joiner:
    """Peer 1, which has been invited to a job that recovers, in that job's generation 2."""

    def __init__(self):
        self.transport, self.membership = Silent(), Membership(MEMBERS[1])
        self.membership.take_id(1)
        self.membership.accept_invitation(
            m.JoinInvite(1, 1, None, c.CheckpointSettings(True), 2, [])
        )
        self.actions, self.heard = [], []
        self.dispatcher = Dispatcher(self.transport, self.membership, RLock(), self.carry_out, int)
        for kind in (USER, STATE, REPLICA):
            self.dispatcher.on(kind, lambda _, frame: self.heard.append((frame.kind, frame.body)))

    def carry_out(self, action):
        self.actions.append(action)

    def receive(self, frame, generation=2):
        frame.generation = generation
        self.transport.events.append((0, frame))
        self.dispatcher.pump()

    def admit(self):
        with self.dispatcher.lock:
            welcome = m.JoinAccepted(MEMBERS, [], 1, None, None, 2)
            self.dispatcher.apply(self.membership.accept_welcome(0, welcome))
        return self

    def start(self):
        self.receive(message_frame(m.JobStarted(Ownership.equal([0, 1]))))
        return self


def test_early_blocks_of_a_move_stay_out_of_a_replica_that_began_after_them():
    peer = Joiner().admit()
    peer.receive(Frame(STATE, 0, 0, b"piece"))
    peer.receive(Frame(REPLICA, 0, 0, b"block"))
    assert peer.heard == [(REPLICA, b"block")]
    assert peer.start().heard == [(REPLICA, b"block"), (STATE, b"piece")]


def test_a_replica_that_overtakes_the_welcome_waits_until_there_is_a_leader_to_tell():
    peer = Joiner()
    peer.dispatcher.on(c.ReplicaHeader, lambda *_: peer.heard.append(peer.membership.roster.leader))
    peer.receive(message_frame(c.ReplicaHeader(1, 0, 1)))
    peer.receive(Frame(REPLICA, 0, 0, b"block"))
    assert peer.heard == []
    assert peer.admit().heard == [0, (REPLICA, b"block")]


def test_only_frames_of_the_present_generation_are_handled():
    peer = Joiner().admit().start()
    for generation in (1, 3, 2):
        peer.receive(Frame(USER, 0, 0, b"%d" % generation), generation)
    assert peer.heard == [(USER, b"2")]


def test_a_handler_never_runs_inside_another():
    peer = Joiner().admit()

    def on_greeting(*_):
        peer.dispatcher.tell(1, m.FlushMarker())
        peer.heard.append("first")

    peer.dispatcher.on(m.OpenLink, on_greeting)
    peer.dispatcher.on(m.FlushMarker, lambda *_: peer.heard.append("second"))
    peer.receive(message_frame(m.OpenLink()))
    assert peer.heard == ["first", "second"]


def test_a_handlers_error_ends_the_peer():
    peer = Joiner().admit().start()
    peer.dispatcher.on(USER, lambda *_: 1 / 0)
    peer.receive(Frame(USER, 0, 0, b""))
    assert isinstance(peer.membership.ending.error, ZeroDivisionError)


@pytest.mark.parametrize("error", [BrokenPipeError, KeyboardInterrupt])
def test_main_is_stopped_even_if_an_earlier_action_raises(error):
    class BrokenObserver(Joiner):
        def carry_out(self, action):
            if action is Notice.LAST_CONTACT:
                raise error
            super().carry_out(action)

    peer = BrokenObserver().admit()
    with pytest.raises(error) if error is KeyboardInterrupt else nullcontext():
        peer.dispatcher.fail(KeyError("first"))
    assert peer.actions[-1] is Notice.ENDED
    assert isinstance(peer.membership.ending.error, KeyError)


def test_a_call_without_the_peers_lock_is_caught():
    with pytest.raises(AssertionError, match=r"Dispatcher\.request was called without its lock"):
        Joiner().admit().dispatcher.request(m.LeaveRequest())
