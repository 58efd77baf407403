"""The messages between the coordinator and the ranks of a resumable job.

An order goes to the rank's vp. The peer there carries it out, or passes it to the rank's process.
Each start of the ranks is an *epoch*, and every message between peers carries its epoch's number.
None of these classes is stored in a checkpoint.
"""

from dataclasses import field
from pickle import PickleBuffer
from typing import Any, Final, TypeAlias

from phoenix._protocol.messages import Message, message

# One snapshot of one rank. docs/design/checkpoint-format.md lists the keys.
Link: TypeAlias = dict[str, Any]
# Small facts about one rank's files that must outlive the rank, each as [time, value], by name.
FileNotes: TypeAlias = dict[str, list[Any]]

# What a rank is doing.
RUNNING: Final = "running"
BLOCKED: Final = "blocked"  # in an MPI call
PAUSED: Final = "paused"  # at the top of a loop, because it was asked to stop there
HELD: Final = "held"  # unasked, after a long loop; see `LoopStop`
FINISHED: Final = "finished"  # it has finalized MPI
EXITED: Final = "exited"  # with status 0, after that
ABSENT: Final = "absent"  # it has exited with status 0 and never finalized MPI


# Orders that every rank answers.


@message
class KillRank(Message):
    """Kill the rank's process if it has one, and answer with RankIdle.

    The chain has `links` links, and ends with snapshot `number`. The rank's peer may not know that
    yet: if the coordinator has moved, this order can overtake a CommitLink from its old peer.
    """

    number: int
    links: int


@message
class StartRank(Message):
    """Start a process for the rank. It answers with OrderDone, and does not run the script yet."""

    number: int  # of the snapshot to start from, or 0 for the beginning
    peers: list[int]  # by rank
    hosts: list[str]  # by rank, as at the job's first start
    notes: dict[int, FileNotes]


@message
class RollBackFiles(Message):
    """Take one step of putting the files back as they were at the checkpoint."""

    phase: int


@message
class SurveyRank(Message):
    """Answer with RankReport."""


@message
class PrepareToSave(Message):
    """The rank will soon be paused. Its peer gets memory ready, and answers with OrderDone."""


@message
class SaveRank(Message):
    """Take snapshot `number`, to follow the first `keep` links of the chain."""

    number: int
    keep: int


@message
class JumpToLink(Message):
    """Replace the replay's state with that of the next link."""


@message
class DescribeRank(Message):
    """For a rehearsal: answer with RankDescription, or only flush the files for one to come."""

    only_flush: bool


# Orders that have no answer.


@message
class RunScript(Message):
    """Begin the script. The peer adds outlines of the states that `RankSetup` leaves out."""

    states: list[Any] = field(default_factory=list)


@message
class PauseRank(Message):
    """Stop at the top of every iteration of a loop in which a checkpoint can be taken."""


@message
class ResumeRank(Message):
    """Undo PauseRank. A rank that is held stays so."""


@message
class ReleaseRank(Message):
    """Go on from the present stop, to the next."""


@message
class CommitLink(Message):
    """Every rank has its snapshot, which now ends the chain."""

    number: int
    keep: int
    oldest: int  # the number of the oldest snapshot that any checkpoint still ends with


# Answers.


@message
class OrderDone(Message):
    """The order has been carried out."""


@message
class RankIdle(Message):
    """The rank has no process. `is_settled` is false if it is about to move to another peer."""

    peer: int
    host: str
    is_settled: bool


@message
class SaveRefused(Message):
    """The rank cannot be saved. `warning` gives the cause and the cure."""

    warning: str


@message
class RankReport(Message):
    """What a rank is doing. Ranks are world ranks, and communicators are context ids."""

    state: str
    # Counts of frames, and of stops in loops. If two reports agree in all three, the rank has
    # neither communicated nor come to a new stop between them.
    sent: int = 0
    received: int = 0
    stops: int = 0
    polls: int = 0  # how often it has looked for a message or a file without blocking
    where: str = ""  # the loop that it has stopped in, or else the line that it is at
    is_in_loop: bool = False  # it is in a loop at whose top it would obey PauseRank
    refusal: str = ""  # a warning, if it is in a loop that cannot be saved
    # For a rank that has stopped; see `LoopStop`.
    depth: int = 0
    wants_checkpoint: bool = False
    links_needed: int = 0
    # The ranks that its unfinished sends and receives name, and whether a receive is a wildcard.
    awaited: list[int] = field(default_factory=list)
    awaits_any: bool = False
    has_unreceived: bool = False  # a message has come for which it has posted no receive
    # By communicator: the number of its first unfinished collective, and how many it has begun.
    open_collectives: dict[int, int] = field(default_factory=dict)
    collectives: dict[int, int] = field(default_factory=dict)
    stuck: str = ""  # what it waits for, if only another rank can make it go on
    shown: dict[str, Any] = field(default_factory=dict)  # for `phoenix top` and `stacks`


@message
class RankDescription(Message):
    """The answer to DescribeRank."""

    where: str
    digests: dict[str, str]  # of each variable's value
    sizes: dict[str, int]  # in bytes, of each variable
    rebuilt: list[str]  # what a restore takes from the replay
    total_bytes: int
    files: dict[str, str]  # from rank 0: a digest of each file that any rank has written


# What is sent to the coordinator unasked.


@message
class RankCrashed(Message):
    """The rank's process was killed, or lost a link to another."""

    cause: str


@message
class RankWanted(Message):
    """The leader wants to move the rank to another peer."""


@message
class RankChanged(Message):
    """The rank has stopped or finished, so a survey should not wait for its usual time."""


# Between a rank and its own peer.


@message
class RankSetup(Message):
    """The first message to a new process."""

    config: bytes  # the peer's own launch config
    rank: int
    hosts: list[str]
    run: str
    directory: str
    cost_parameters: str
    every_s: float
    checkpoint_dir: str | None
    scratch: str | None  # in a rehearsal
    has_stdin: bool
    has_a_core: bool
    notes: dict[str, Any]
    links: list[Link]


@message
class LinkSaved(Message):
    """The snapshot for SaveRank. The peer keeps it, and answers the coordinator."""

    link: Link


@message
class RegionsWanted(Message):
    """The rank is jumping to the link with this index, and has the memory for its regions."""

    link: int


@message
class LinkRegions(Message):
    """The answer to RegionsWanted. Receiving it has filled that memory."""

    regions: list[PickleBuffer]


@message
class RankFinalized(Message):
    """The rank has finalized MPI, so no other rank needs it any more."""


@message
class RankFailed(Message):
    """The program has failed, which ends the job."""

    status: int
    cause: str


@message
class ShowLine(Message):
    """A line for every launcher to show once."""

    text: str


@message
class RanksRecover(Message):
    """The ranks start again because one has crashed. Every peer counts this as a recovery."""

    epoch: int  # the one that the crash has ended
    text: str


@message
class NotesChanged(Message):
    """New notes, by rank. A peer passes those of its own ranks on to all the other peers."""

    notes: dict[int, FileNotes]
