"""The control messages that peers send each other, as opposed to the program's own messages.

A *member* is a peer that belongs to the job. One member, the *leader*, puts all changes in one
order. A *joiner* is a peer that wants to become a member, and a *leaver* is a member that is on its
way out. A *vp* (virtual node) is an address to which the program sends messages, and each vp is
held by one member at a time. The main exchanges are:

    start         MemberReady, AllMembersReady, JobStarted
    call          CallEntered, CallOpened, CallResults, CallClosed
    move          MoveOrder, MoveBegin, MoveEnd, MoveArrived, MoveCommitted,
                  Fence, FenceCleared, RouteSwitched
    join          JoinRequest, IdAssigned, JoinRequest, JoinInvite,
                  CatchUpRequest, CatchUpResults, ..., MemberJoined, JoinAccepted
    leave         LeaveRequest, MemberLeaving, (moves), LeaveGranted,
                  FlushMarker, LeaverFinished, FlushAck, MemberLeft
    new leader    NewLeader, NewLeaderAck, LeadershipTransfer
    quiescence    IdleReport, IdleProbe, IdleProbeReply

The messages for checkpoints, elections, heartbeats and the tree of announcements are defined in the
files for those subjects.
"""

from dataclasses import dataclass, field
from typing import Any, Final, TypeAlias, TypeVar, dataclass_transform

from phoenix._address import Address
from phoenix._protocol.roster import Member, Program
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet


class Message:
    """The base class of all control messages. Two messages are equal if their fields are."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


M = TypeVar("M", bound=type[Message])


@dataclass_transform()
def message(kind: M) -> M:
    """Make a message class a dataclass that has only a generated `__init__`.

    Every peer defines all these classes when it starts, and this costs a quarter of what a full
    `dataclass` does. `Message` supplies `__eq__` and `__repr__`.
    """
    kind.__doc__ = kind.__doc__ or kind.__name__  # or `dataclass` would spend time making one
    dataclass(repr=False, eq=False)(kind)
    return kind


# What a state machine asks the runtime to do: send the message to each of these peers.
Effect: TypeAlias = tuple[tuple[int, ...], Message]

# The names of the two job-wide calls that are never opened: a `messages()` loop, and the wait after
# `main` returns. They end at quiescence, when every peer is idle and no message is in flight.
MESSAGES: Final = "messages"
RETURN: Final = "return from main"
# The name of the call in which a resumable mpi4py job runs. Its `total` is the number of ranks.
RANK_PROCESSES: Final = "mpi4py ranks"
# The name of the call in which a cluster saves what a run has left behind.
SAVE_RUN: Final = "cluster checkpoint"


@dataclass
class Signature:
    """Identifies a job-wide call, so that the leader can check that all peers make the same one."""

    name: str
    digest: bytes  # a fingerprint of the arguments
    arguments: str  # the arguments as text, separated by commas
    total: int = 0  # the call is complete when the weights of its results add up to this
    only_shows: bool = False  # the first argument only prints the others, so those may differ

    def matches(self, other: "Signature") -> bool:
        if (self.name, self.total) != (other.name, other.total):
            return False
        may_differ = self.only_shows or other.only_shows  # a checkpoint does not store this
        return self.digest == other.digest or (may_differ and self._function == other._function)

    @property
    def _function(self) -> str:
        """The first argument as text, without any address, since those differ between processes."""
        return self.arguments.partition(",")[0].partition(" at 0x")[0]

    def __str__(self) -> str:
        return self.name if self.name == RETURN else f"{self.name}({self.arguments})"


@dataclass
class Outcome:
    """How a job-wide call ended. Every peer appends it to its result log for joiners to replay.

    The values and the error stay encoded until the program needs them.
    """

    signature: Signature
    values: list[bytes]
    error: bytes | None = None
    cut_short: bool = False  # some peer left its messages() loop early


@dataclass
class LoopSnapshot:
    """The state of a `phoenix.steps` loop at the top of an iteration, to which a replay may jump.

    Checkpoints store the fields in this order.
    """

    loop: int  # how many such loops `main` had begun before this one
    first_call: int  # how many job-wide calls had finished when the loop began
    call: int  # and how many at this iteration, which is more
    iteration: int  # counted from 0
    item_digest: bytes  # of what the iterable gave for this iteration
    loops_begun: int  # with the inner loops of the earlier iterations
    first_live_phase: int  # as in `Mailbox`
    notes: list[str]  # as in `StepLoops`
    state: bytes

    @property
    def position(self) -> tuple[int, int]:
        """Orders snapshots as `main` takes them. Between two calls, an inner loop's is first."""
        return self.call, -self.loop


# An outcome with the number of its call, or a snapshot with that of the call after it.
LogEntry: TypeAlias = tuple[int, Outcome | LoopSnapshot]


@dataclass
class Move:
    """Some vps whose state has gone from one peer to another."""

    vps: VpSet
    source: int
    destination: int


# The log. The leader sends these to every member, and all members see them in the same order.


@message
class AllMembersReady(Message):
    """The leader announces that every founder has sent MemberReady.

    The founders are the peers with which the job starts, or restarts after a crash. `founders`
    lists the leader and those whose details differ from what the launcher predicted. Each receiver
    updates its roster with them.
    """

    founders: list[Member]


@message
class JobStarted(Message):
    """The leader starts the job, once all founders are ready and there are enough members.

    Each receiver takes its share of the vps from `ownership` and lets `main` run.
    """

    ownership: Ownership


@message
class MemberJoined(Message):
    """The leader has admitted a joiner. Each existing member adds the joiner to its roster."""

    member: Member


@message
class MemberLeaving(Message):
    """The leader announces that `peer` has asked to leave. Each member marks it as leaving.

    The peer remains a member until MemberLeft.
    """

    peer: int


@message
class MemberLeft(Message):
    """The leader announces that `peer` holds nothing and that all it sent has arrived.

    The leaver exits. Every other member removes the leaver from its roster and closes their link.
    """

    peer: int


@message
class MoveCommitted(Message):
    """The leader announces one change of the ownership map, made of moves whose state has arrived.

    Each member updates its own map, and sends a Fence along the old route of each move whose source
    it has ever sent to. When all those have cleared, it answers RouteSwitched. `change` is the
    number by which those messages refer to this one.
    """

    change: int
    moves: list[Move]


@message
class CallOpened(Message):
    """The leader announces that all members have entered the call and no vps are in transit.

    Each member starts its part of the work. `senior` is the peer that leads at this moment, and
    does the work that only one peer should do, such as running the function of `once`.
    """

    senior: int


@message
class CallClosed(Message):
    """The leader announces the outcome of the job-wide call in progress.

    Each member appends the outcome to its result log and returns it to the program. If the call was
    the return from `main`, the job is finished.
    """

    outcome: Outcome


@message
class NewLeader(Message):
    """A leader that wants to leave names `peer` as its successor.

    Each member answers NewLeaderAck, and sends all later requests to the successor.
    """

    peer: int


# From the leader to individual members.


@message
class MoveOrder(Message):
    """The leader orders the holder of `vps` to send them to `destination`.

    The holder, called the source, does so at its next safe point. If some of the vps are busy, it
    sends them later as a separate transfer under the same `order` number.
    """

    order: int
    vps: VpSet
    destination: int
    adopt: bool  # if false, the destination holds the vps but does not own them without a claim


@message
class CancelMoveOrder(Message):
    """The leader withdraws a MoveOrder, because the plan has changed or a call must open or close.

    The source answers MoveDeclined for the vps that it has not yet sent, if there are any.
    """

    order: int
    at_once: bool  # if false, the source first sends what it can at its next safe point


@message
class ClaimGranted(Message):
    """The leader answers a ClaimRequest, once the claimed vps have all moved to the claimant.

    The claimant owns `vps` from its next safe point. They are fewer than it asked for if another
    peer has claimed some since, or if the claimant is leaving.
    """

    claim: int
    vps: VpSet


@message
class LeaveGranted(Message):
    """The leader tells a leaver that it holds no vps and that no message is on its way to it.

    The leaver stops `main` at its next safe point, flushes its links and sends LeaverFinished.
    """


@message
class JoinerEvicted(Message):
    """The leader tells a recent joiner that it waits for a message which will never come.

    This happens when the joiner is blocked in `P_recv` and the rest of the job has gone on to a
    job-wide call. The joiner leaves, so that the job does not deadlock. It reports `cause` as an
    error, unless `job_is_over`.
    """

    cause: str
    job_is_over: bool


@message
class IdleProbe(Message):
    """The leader asks every member whether it has stayed idle since its last IdleReport.

    Each member answers IdleProbeReply. See leader/quiescence.py.
    """

    round: int


@message
class PublishedEvent(Message):
    """The leader passes a log line or other event to one member of each launcher.

    The receiver gives the event to its launcher, which shows it to the user.
    """

    event: dict[str, Any]


@message
class LeadershipTransfer(Message):
    """A retiring leader sends its whole state to its successor, after every NewLeaderAck.

    The successor starts to lead, and first handles the requests that came during the change.
    """

    coordinator: Any


# From a member to the leader.


class LeaderRequest(Message):
    """The base class of the messages that a member sends to the leader's `Coordinator`."""


@message
class MemberReady(LeaderRequest):
    """A founder tells the leader that it is running, and gives its real host and pid.

    After a crash, each survivor sends this once it has replayed `main` up to the checkpoint. The
    leader sends AllMembersReady when it has heard from everyone.
    """

    member: Member


@message
class LeaveRequest(LeaderRequest):
    """A member asks to leave. The leader announces MemberLeaving and moves its vps elsewhere."""


@message
class LeaverFinished(LeaderRequest):
    """A leaver tells the leader that it has stopped `main` and will send nothing more.

    The leader announces MemberLeft once it also has a FlushAck from each of `receivers`.
    """

    receivers: list[int]  # the peers to which the leaver has sent a FlushMarker


@message
class FlushAck(LeaderRequest):
    """A member tells the leader that the FlushMarker from `leaver` has arrived.

    So has everything that the leaver sent to this member. See leader/departures.py.
    """

    leaver: int


@message
class NewLeaderAck(LeaderRequest):
    """A member acknowledges NewLeader. This is its last request to the retiring leader.

    When all members have acknowledged, the retiring leader sends LeadershipTransfer.
    """


@message
class MemberLost(LeaderRequest):
    """A member tells the leader that it has lost contact with `peer`.

    The leader ignores this if the peer has already left. Otherwise the job recovers from a
    checkpoint if recovery is on, and aborts if not.
    """

    peer: int
    cause: str
    exited: bool = False  # the process is known to have ended, and is not merely silent


@message
class ClaimRequest(LeaderRequest):
    """A member asks to own exactly `vps`, because its program called `P_set_assigned_vps`.

    The leader turns automatic balancing off for good, orders the necessary moves, and then answers
    ClaimGranted. `claim` numbers the sender's claims, so that it can ignore the grant of an old
    one.
    """

    claim: int
    vps: VpSet


@message
class CannotRunRank(LeaderRequest):
    """A member of a resumable job asks the leader to put `rank` on another peer, and says why."""

    rank: int
    cause: str


@message
class MoveRequest(LeaderRequest):
    """A member asks the leader to move `vps` to `destination`, as balancing would.

    Only the simulation sends this, to test moves at unexpected moments.
    """

    vps: VpSet
    destination: int


@message
class MoveArrived(LeaderRequest):
    """The destination of a move tells the leader that all the state of `vps` has arrived.

    The leader updates the ownership map, and includes the move in its next MoveCommitted.
    """

    order: int
    vps: VpSet


@message
class MoveDeclined(LeaderRequest):
    """The source of a move tells the leader that it keeps `vps`, which it was ordered to send.

    This usually answers CancelMoveOrder. The leader may order the same move again later.
    """

    order: int
    vps: VpSet


@message
class RouteSwitched(LeaderRequest):
    """A member tells the leader that none of its messages is left on the old routes of `change`."""

    change: int


@message
class CallEntered(LeaderRequest):
    """A member tells the leader that its program has reached job-wide call number `call`.

    The leader aborts the job if the signature differs from another member's. It sends CallOpened
    once all members have entered.
    """

    call: int
    signature: Signature


@message
class CallResults(LeaderRequest):
    """A member sends the leader some results of the open call.

    The leader closes the call when the weights of all results add up to the signature's total.
    """

    call: int
    reports: list[tuple[int, int, bytes]]  # key, weight, encoded value


@message
class CallFailed(LeaderRequest):
    """A member tells the leader that its part of the open call raised `error`.

    The leader closes the call with the first error that it gets, and every peer raises that error.
    """

    call: int
    error: bytes


@message
class CallCutShort(LeaderRequest):
    """A member tells the leader that its program has left a `messages()` loop early.

    The leader then ends the loop on all peers, without waiting for quiescence.
    """

    call: int


@message
class SpeedSample(LeaderRequest):
    """A member tells the leader that `amount` of work in the open call took `seconds`.

    The leader rebalances the vps if some peer is steadily slower. See leader/speeds.py.
    """

    call: int
    amount: float
    seconds: float


@message
class IdleReport(LeaderRequest):
    """A member tells the leader that it has been idle for a moment.

    The leader uses these reports to end `messages()` and the job, and to detect deadlock. See
    leader/quiescence.py.
    """

    call: int  # how many calls had closed; the leader ignores a report from an earlier call
    balance: int  # the frames that the sender has sent, minus those that it has received
    resting: bool  # the sender is waiting for messages() or the job to end
    waits: list[str] | None  # what its tasks wait for, if only a message can wake them
    unread: int  # messages in its mailbox
    has_received: bool = True  # its program has received at least one message with P_recv


@message
class IdleProbeReply(LeaderRequest):
    """A member answers an IdleProbe, and says whether it has done nothing since its IdleReport.

    If the member has done anything, the leader discards that report and waits for a new one.
    """

    round: int
    unchanged: bool


@message
class PublishEvent(LeaderRequest):
    """A member asks the leader to pass a log line or other event to the job's other launchers.

    The sender has already given the event to its own launcher. The leader sends PublishedEvent.
    """

    event: dict[str, Any]


# Between any two members.


@message
class MoveBegin(Message):
    """The source of a move tells the destination that the state of `vps` follows.

    The source has given these vps up, and from here on the destination keeps the messages that
    arrive for them. `order` and `adopt` are copied from the MoveOrder.
    """

    order: int
    vps: VpSet
    place: int  # how far in `main` the state had got; see held_vps.py
    adopt: bool


@message
class MoveEnd(Message):
    """The source of a move tells the destination that it has sent all the state of a MoveBegin.

    The destination sends MoveArrived to the leader, and installs the state at a safe point.
    """


@message
class Fence(Message):
    """A marker that follows the last messages of `sender` along the old route of a move.

    The sender sends it to the move's source, on the same FIFO lane as the program's messages, and
    the source forwards it to `destination`. The destination then has all of the sender's earlier
    messages, and answers FenceCleared. See router.py.
    """

    change: int
    sender: int
    destination: int


@message
class FenceCleared(Message):
    """Tells `sender` that its Fence has arrived. It goes back by way of the move's source."""

    change: int
    sender: int


@message
class FlushMarker(Message):
    """A marker that a leaver sends, after its last message, to every peer that it has sent to.

    It travels on the same FIFO lane as the program's messages. The receiver sends FlushAck to the
    leader.
    """


@message
class StateDigests(Message):
    """A member gives the leader digests of the state of a `phoenix.steps` loop, to compare."""

    loop: int
    iteration: int
    where: str  # the loop's file and line
    digests: dict[str, bytes]  # by the state's key or attribute


@message
class OpenLink(Message):
    """A member sends this only to open a link, so that each end notices if the other dies.

    The receiver does nothing with it.
    """


@message
class LeaveCommand(Message):
    """The `phoenix leave` command asks any member to make `peer` leave.

    That member answers the client and forwards this message to `peer`, which starts to leave.
    """

    peer: int


@message
class Abort(Message):
    """Ends the whole job. A peer that fails sends it, as do the leader and the `phoenix` command.

    Each receiver stops with exit status `status` and reports `cause`. It also passes the message to
    the leader, which passes it to every member.
    """

    reason: str  # error, deadlock, mismatch or stopped
    status: int
    cause: str


# Between a member and a joiner, or a client such as `phoenix status`.


@message
class JoinRequest(Message):
    """A joiner asks any member to let it into the job.

    The answer is JoinRefused if the joiner runs another program, and JoinRedirect if the receiver
    is not the leader. The leader answers IdAssigned if the joiner has no valid id, and otherwise
    dials the joiner back and sends JoinInvite.
    """

    member: Member  # its id is the one from IdAssigned, or -1 if it has none yet
    program: Program
    attempt: int  # echoed in JoinInvite, so that the joiner can ignore a stale invitation
    generation: int = 0  # the generation in which the id was assigned


@message
class IdAssigned(Message):
    """The leader gives a joiner its id, which is valid until the job next recovers from a crash.

    The joiner repeats its JoinRequest under that id, so that the job can reach it even behind a
    NAT.
    """

    peer: int
    generation: int


@message
class JoinInvite(Message):
    """The leader sends a joiner the job's settings, over a link that the leader has dialled.

    Its arrival proves that the job can reach the joiner. The joiner adopts the settings and starts
    to send CatchUpRequest.
    """

    peer: int
    attempt: int
    terms: Any  # the job's settings for tracing and profiling
    saving: Any  # the job's CheckpointSettings
    generation: int
    addresses: list[Address]  # of all members, for the joiner to try if the leader crashes


@message
class CatchUpRequest(Message):
    """A joiner asks the leader for more of the result log, or to be admitted if it has it all.

    The answer is CatchUpResults while the joiner is behind. After that it is JoinAccepted,
    JoinDeferred, JoinTooLate or JoinRefused.
    """

    known_calls: int  # the length of the joiner's own log
    ready: bool  # the joiner wants to be admitted if there are no more outcomes
    signature: Signature | None  # the call that the joiner has entered, if any
    known_position: tuple[int, int] = (0, 0)  # of the newest snapshot that the joiner has
    patience_s: float = 0.0  # the answer should wait this long for a newer snapshot


@message
class CatchUpResults(Message):
    """The leader sends a joiner the next entries of the result log.

    The joiner replays `main`, and each job-wide call returns its logged outcome without doing the
    work again.
    """

    entries: list[LogEntry]
    is_all: bool  # the leader's log ends with them


@message
class CallsFinished(Message):
    """The leader tells a joiner now and then how far the job is, to show if it is catching up."""

    calls: int


@message
class JoinDeferred(Message):
    """The leader tells a joiner that a call is open, and that the joiner must enter it first.

    The joiner runs `main` up to that call, and then sends another CatchUpRequest.
    """


@message
class JoinAccepted(Message):
    """The leader admits a joiner, and sends it the current roster and ownership map.

    The joiner becomes a member, and receives the leader's log from this point on.
    """

    members: list[Member]
    leaving: list[int]
    serial: int  # the version of the roster
    ownership: Ownership | None  # None if the job has not started
    senior: int | None  # as in CallOpened, if a call is open
    next_id: int  # lower ids are never assigned again
    checkpoint_round: int = 0  # the leader's current round, which is the joiner's first epoch
    # By number, the call in which each checkpoint in memory was taken.
    checkpoint_calls: dict[int, int] = field(default_factory=dict)


@message
class JoinRedirect(Message):
    """A member that does not lead, or is retiring as leader, tells a joiner where to apply.

    The joiner sends its JoinRequest to each of `addresses` in turn.
    """

    addresses: list[Address]  # the leader's address comes first
    peers: list[int]  # the id of the peer at each address


@message
class JoinRefused(Message):
    """A member turns a joiner away for good. The joiner raises a JoinError that gives `cause`."""

    cause: str


@message
class JoinTooLate(Message):
    """The leader tells a joiner whose `main` has already returned that it has nothing to join.

    The joiner exits as one that came too late, without an error.
    """


@message
class ClientQuery(Message):
    """A client, such as `phoenix status`, asks any member about the job, and gets a ClientReply."""

    topic: str  # status, program, health, load or stacks


@message
class ClientReply(Message):
    """A member answers a client's ClientQuery, LeaveCommand or Abort.

    `value` is the information that a query asked for. For a command it is None, except that a
    LeaveCommand which names no member gets the list of the members' ids.
    """

    value: Any
