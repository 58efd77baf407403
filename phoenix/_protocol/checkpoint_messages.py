"""The description of a checkpoint, and the messages that take, replicate and write one.

leader/checkpoints.py explains the order in which they are sent.
"""

from dataclasses import dataclass, field
from typing import Any

from phoenix._protocol.messages import LeaderRequest, Message, Signature, message
from phoenix._space.vpset import VpSet


@dataclass(frozen=True)
class CheckpointSettings:
    """A job's settings for checkpoints. A joiner adopts them from the leader."""

    recover: bool = False
    every_s: float | None = None  # None is `--checkpoint-every auto`
    folder: str | None = None
    resume: bool = False
    allow_changed: bool = False
    resume_own_only: bool = False
    run: str = ""  # the id of the job, which its checkpoints and its lease on the folder carry
    # For the files of `phoenix.open`:
    directory: str = ""  # the founders' working directory
    first_run: str = ""  # the run that started from the beginning, and that later runs resume
    restores: tuple[tuple[int, int], ...] = ()  # (generation, round) of each recovery or resume
    # A cluster takes checkpoints only in the call SAVE_RUN, so a recovery undoes a whole run.
    between_runs: bool = False
    inherited_calls: int = 0  # how many job-wide calls the first release made, before a resume

    @property
    def saves(self) -> bool:
        """Whether the job takes checkpoints at all."""
        return self.recover or self.folder is not None


@dataclass
class Part:
    """The description of the state that one peer saved in a checkpoint."""

    vps: VpSet
    size_bytes: int


@dataclass
class Manifest:
    """The description of a checkpoint: where in `main` it was taken, and what parts it has."""

    number: int
    call: int  # the call that every member had entered; the result log has this many entries
    signature: Signature
    is_open: bool  # the call had opened, so the parts hold its progress
    manual: bool  # the program had claimed vps, so balancing was off
    parts: dict[int, Part]  # by the peer that saved each; together they cover every vp once
    round: int = 0  # in which the parts were saved; higher than that of any earlier checkpoint


# From the leader to members.


@message
class Hold(Message):
    """The leader tells each member to pause for a checkpoint, and to answer with Paused."""

    attempt: int
    number: int  # of the checkpoint
    call: int
    is_open: bool


@message
class RepeatRound(Message):
    """The leader has discarded the members' Paused reports, and asks each for a new one."""

    round: int
    stalled: bool  # some work waits for a paused peer, so all work may take another step


@message
class Save(Message):
    """All members are paused and nothing is in flight. Copy your state, and answer with Saved."""

    round: int
    reports: list[tuple[int, int, bytes]]  # the call's results so far, which one peer saves
    # A member whose state has grown by more than this since it last saved puts the checkpoint off.
    allowed_growth_bytes: int | None = None


@message
class Proceed(Message):
    """The leader tells the paused members to resume, whether or not a checkpoint was saved."""

    saved: bool
    to_disk: bool = False
    timed_out: bool = False
    # If `saved`, the longest that any member's work was paused. Otherwise, what a checkpoint that
    # was put off for its size is expected to cost.
    cost_s: float = 0.0


@message
class SendReplica(Message):
    """The leader tells a member to copy one part of checkpoint `number` to the peer `to`."""

    number: int
    part: int
    to: int
    # The parts of the committed checkpoint that both peers hold. Their pieces need not be sent.
    shared_parts: list[int] = field(default_factory=list)


@message
class Committed(Message):
    """The checkpoint is committed: every part has its replicas, so earlier ones can be freed."""

    manifest: Manifest


@message
class Discarded(Message):
    """Checkpoint `number` could not get its replicas, so members free it and keep the last one."""

    number: int


@message
class WriteCheckpoint(Message):
    """To the leader itself: have this checkpoint written, and answer with CheckpointWritten."""

    manifest: Manifest


@message
class OnDisk(Message):
    """The leader tells members which of the job's checkpoints are complete on disk."""

    names: list[str]  # of the job's first and newest checkpoints on disk
    number: int | None  # of the newest, if that is news
    round: int = 0  # of that checkpoint


@message
class VoteGranted(Message):
    """The leader tells a joiner that it now counts in elections. The joiner answers VoterAck."""


@message
class JoinComplete(Message):
    """The leader tells members that `joiner` counts in elections and has its replicas.

    Only now do they announce the joiner to the user.
    """

    joiner: int


@message
class Stopping(Message):
    """Every peer is leaving. Keep working until the job's last checkpoint is taken."""


@message
class Resume(Message):
    """To the leader itself: enough peers have come, so look for a checkpoint to resume from."""


# From a member to the leader.


class CheckpointRequest(LeaderRequest):
    """A request that the leader passes on to its checkpoint state machine."""


@message
class CheckpointDue(CheckpointRequest):
    """The leader's own timer says that it is time for a checkpoint, or a `Work` asks for one."""

    allowed_growth_bytes: int | None = None  # as in Save; the timer gives it under `auto`
    cost_s: float = 0.0  # for which the work has already paused, to prepare this checkpoint


@message
class PlaceReplicas(CheckpointRequest):
    """From the leader to itself: choose who keeps the replicas, now that the pause is over."""


@message
class Paused(CheckpointRequest):
    """The sender is paused for a checkpoint, and none of its work is running."""

    round: int
    at_rest: bool  # False if the sender's work is blocked at a point where it cannot be saved
    balance: int  # frames sent, less frames received
    activity: int  # rises whenever the sender does anything


@message
class CannotCheckpoint(CheckpointRequest):
    """The sender cannot pause or save in this attempt."""

    attempt: int
    why: str = ""  # for a warning
    timed_out: bool = False
    part: Part | None = None  # what the sender would have saved, if it got as far as to know
    cost_s: float = 0.0  # if not 0, the state has grown too much, and saving it would cost this


@message
class Saved(CheckpointRequest):
    """A member answers Save, with a description of the state that it has copied."""

    round: int
    part: Part | None  # None if the sender has sent or received since its last Paused
    paused_s: float = 0.0  # for how long the sender's work has been paused


@message
class ReplicaStored(CheckpointRequest):
    """A member tells the leader that it has received a whole copy of one part of a checkpoint."""

    number: int
    part: int


@message
class ReplicaFailed(CheckpointRequest):
    """A member tells the leader that a replica did not reach it, as one end had no memory."""

    number: int
    part: int


@message
class CheckpointWritten(CheckpointRequest):
    """The checkpoint is whole on disk, unless `trouble` says why not."""

    number: int
    name: str
    trouble: str | None
    round: int = 0


@message
class JoinerNoted(CheckpointRequest):
    """The sender has added this joiner to its roster, and will count it in any election."""

    joiner: int


@message
class VoterAck(CheckpointRequest):
    """A joiner tells the leader that it has received VoteGranted."""


@message
class CommitAck(CheckpointRequest):
    """The sender knows that this checkpoint is committed."""

    number: int


@message
class AboutToLeave(CheckpointRequest):
    """The sender has been signalled to leave, and waits briefly to see whether all have."""


@message
class CannotReachCheckpoint(CheckpointRequest):
    """The sender will never reach a point at which the last checkpoint can be taken."""

    why: str


# Between any two members.


@message
class ReplicaHeader(Message):
    """The next frames of this stream are the bytes of a replica of a part.

    A *piece* is the body or a buffer of a block. `pieces` has, for each block, the sizes of its
    pieces. A piece that the receiver has already is not sent, and has `~index` in place of its
    size. That is its index among all the pieces of the `shared_parts` of checkpoint `base`.
    """

    number: int
    part: int
    pieces: list[list[int]]
    base: int = 0
    shared_parts: list[int] = field(default_factory=list)


@message
class ReplicaCutShort(Message):
    """The sender has no memory to send the rest of the replica that it has begun."""


@message
class WritePart(Message):
    """The leader tells a member to write its state to disk, in the checkpoint `name`.

    The member answers with PartWritten.
    """

    name: str | None  # None if the checkpoint will not be written after all


@message
class PartWritten(Message):
    """A member answers WritePart: its state is on disk, unless `trouble` says why not."""

    receipt: Any
    trouble: str | None


@message
class FilesWritten(Message):
    """A member tells another of files of `phoenix.open`, which a recovery must cut back."""

    names: list[str]
