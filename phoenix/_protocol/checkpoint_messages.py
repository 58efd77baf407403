"""What a checkpoint is, and what peers say to each other to take and keep one."""

from dataclasses import dataclass
from typing import Any

from phoenix._protocol.messages import Message, Request, Signature, message
from phoenix._space.vpset import VpSet


@dataclass(frozen=True)
class CheckpointSettings:
    """A job's settings for checkpoints. A joiner adopts them."""

    recover: bool = False
    every_s: float = 30.0
    folder: str | None = None
    resume: bool = False

    @property
    def saves(self) -> bool:
        return self.recover or self.folder is not None


@dataclass
class Part:
    """What one peer saved."""

    vps: VpSet
    size_bytes: int


@dataclass
class Manifest:
    number: int
    call: int  # every member had entered it; the record has that many outcomes
    signature: Signature
    is_open: bool
    manual: bool  # balancing was off
    parts: dict[int, Part]  # by the peer that saved each; they tile the space


# From the lead.


@message
class Hold(Message):
    attempt: int
    number: int
    call: int
    is_open: bool


@message
class Again(Message):
    """Earlier reports of rest are void."""

    round: int
    stalled: bool


@message
class Save(Message):
    round: int
    reports: list[tuple[int, int, bytes]]  # the call's so far, for one peer's part


@message
class Proceed(Message):
    saved: bool
    to_disk: bool = False
    timed_out: bool = False


@message
class Copy(Message):
    number: int
    part: int
    to: int


@message
class Kept(Message):
    """Every part has its spare copies, so earlier checkpoints can go."""

    manifest: Manifest


@message
class File(Message):
    """Have the checkpoint written to disk."""

    manifest: Manifest


@message
class OnDisk(Message):
    names: list[str]  # of the job's first checkpoint there and its newest
    number: int | None  # of the newest, if that is news


@message
class Agreed(Message):
    """Every member knows of this joiner, so it has a vote in a recovery."""


@message
class JoinComplete(Message):
    """The joiner is a voter and holds the replicas that it needs, so members may announce it."""

    joiner: int


@message
class Stopping(Message):
    """No peer would remain. Leavers work on, as far as a checkpoint."""


@message
class Resume(Message):
    """Enough peers have come, so look for the checkpoint to start from."""


# To the lead.


class SavingRequest(Request):
    pass


@message
class Due(SavingRequest):
    pass


@message
class Rest(SavingRequest):
    """The sender is held, and nothing runs there."""

    round: int
    at_rest: bool
    balance: int  # frames sent, less frames received
    stir: int  # rises whenever the sender does anything


@message
class Unable(SavingRequest):
    attempt: int
    why: str = ""  # for a warning
    timed_out: bool = False


@message
class Saved(SavingRequest):
    round: int
    part: Part | None  # None: the sender has moved on since its report


@message
class Copied(SavingRequest):
    number: int
    part: int


@message
class Filed(SavingRequest):
    number: int
    name: str
    trouble: str | None


@message
class Noted(SavingRequest):
    joiner: int


@message
class VoterAck(SavingRequest):
    """The sender, a joiner, has received its vote."""


@message
class CommitAck(SavingRequest):
    """The sender knows that this checkpoint is committed."""

    number: int


@message
class Warned(SavingRequest):
    """The sender is about to leave."""


@message
class Stuck(SavingRequest):
    """The sender will never reach the last checkpoint."""

    why: str


# Between any two members.


@message
class Replica(Message):
    """The next `blocks` frames of this stream are a copy of a part."""

    number: int
    part: int
    blocks: int


@message
class Write(Message):
    name: str | None  # None: there will be no such file


@message
class Written(Message):
    receipt: Any
    trouble: str | None
