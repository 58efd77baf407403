"""The description of a checkpoint, and the messages that take, replicate and write one.

leader/checkpoints.py explains the order in which they are sent.
"""

from dataclasses import dataclass
from typing import Any

from phoenix._protocol.messages import LeaderRequest, Message, Signature, message
from phoenix._space.vpset import VpSet


@dataclass(frozen=True)
class CheckpointSettings:
    """A job's settings for checkpoints. A joiner adopts them from the leader."""

    recover: bool = False
    every_s: float = 30.0
    folder: str | None = None
    resume: bool = False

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


# From the leader to members.


@message
class Hold(Message):
    """Pause the work for a checkpoint, and answer with Paused."""

    attempt: int
    number: int  # of the checkpoint
    call: int
    is_open: bool


@message
class RepeatRound(Message):
    """Earlier Paused reports are void. Report again for this round."""

    round: int
    stalled: bool  # some work waits for a paused peer, so all work may take another step


@message
class Save(Message):
    """All members are paused and nothing is in flight. Copy your state, and answer with Saved."""

    round: int
    reports: list[tuple[int, int, bytes]]  # the call's results so far, which one peer saves


@message
class Proceed(Message):
    """The attempt has ended, with or without a checkpoint. Resume the work."""

    saved: bool
    to_disk: bool = False
    timed_out: bool = False


@message
class SendReplica(Message):
    """Send your replica of a part to the peer `to`."""

    number: int
    part: int
    to: int


@message
class Committed(Message):
    """The checkpoint is committed: every part has its replicas, so earlier ones can be freed."""

    manifest: Manifest


@message
class WriteCheckpoint(Message):
    """To the leader itself: have this checkpoint written, and answer with CheckpointWritten."""

    manifest: Manifest


@message
class OnDisk(Message):
    """These checkpoints of this job are whole on disk."""

    names: list[str]  # of the job's first and newest checkpoints on disk
    number: int | None  # of the newest, if that is news


@message
class VoteGranted(Message):
    """To a joiner: you have a vote in elections from here on. Answer with VoterAck."""


@message
class JoinComplete(Message):
    """The joiner is a voter and holds the replicas that it needs, so members may announce it."""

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
    """The leader's own timer says that it is time for a checkpoint."""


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


@message
class Saved(CheckpointRequest):
    """The answer to Save."""

    round: int
    part: Part | None  # None if the sender has sent or received since its last Paused


@message
class ReplicaStored(CheckpointRequest):
    """The sender has received a whole replica of a part."""

    number: int
    part: int


@message
class CheckpointWritten(CheckpointRequest):
    """The checkpoint is whole on disk, unless `trouble` says why not."""

    number: int
    name: str
    trouble: str | None


@message
class JoinerNoted(CheckpointRequest):
    """The sender has added this joiner to its roster, and will count it in any election."""

    joiner: int


@message
class VoterAck(CheckpointRequest):
    """The sender, a joiner, has received its vote."""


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
    """The next `blocks` frames of this stream are a replica of a part."""

    number: int
    part: int
    blocks: int


@message
class WritePart(Message):
    """Write your part into the checkpoint of this name, and answer with PartWritten."""

    name: str | None  # None if the checkpoint will not be written after all


@message
class PartWritten(Message):
    """The sender's part is on disk, unless `trouble` says why not."""

    receipt: Any
    trouble: str | None
