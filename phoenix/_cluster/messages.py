"""What a cluster's client and its peers tell each other. Each link keeps its messages in order.

Work is sent for one *epoch*: a generation of the job, and a number of finished runs. A peer drops
work for any other epoch. The client then hears of the new one, and sends the work again.
"""

import pickle
from typing import Any, NamedTuple, TypeAlias

from phoenix._cluster.payloads import Payload
from phoenix._protocol.roster import Member
from phoenix._transport.frame import DirectFrame

Epoch: TypeAlias = tuple[int, int]
# A task's number, the number of the set-up that it needs, and its pickled function and arguments.
SentTask: TypeAlias = tuple[int, int, tuple[Payload, Payload]]
# A task's number, whether it returned, its result or its packed error, and its time in seconds.
TaskOutcome: TypeAlias = tuple[int, bool, Payload, float]


def to_frame(message: object) -> DirectFrame:
    """Encode a message. The large arrays of its payloads stay beside the body, uncopied."""
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, 5, buffer_callback=buffers.append)
    return DirectFrame(0, 0, 0, body, [buffer.raw() for buffer in buffers])


def from_frame(frame: DirectFrame) -> Any:
    return pickle.loads(frame.body, buffers=frame.buffers)


# From the client to a peer.


class Attach(NamedTuple):
    """Makes this link the client's. The peer answers with its state, and does so on a repeat."""

    wants_output: bool


class AddSetup(NamedTuple):
    """A function that a peer must call once, before its first task that names this set-up."""

    number: int
    function: Payload | None  # None if no task will need it again


class RunTasks(NamedTuple):
    """A batch of tasks for the peer's queue."""

    epoch: Epoch
    tasks: list[SentTask]


class InterruptTasks(NamedTuple):
    """Drop these tasks, even if they are running. Nothing more is reported of them."""

    numbers: set[int]


class RunProgram(NamedTuple):
    """Have all peers run a program or, if that is None, end the job. This counts as a batch."""

    epoch: Epoch
    program: bytes | None


class ResultReceived(NamedTuple):
    """The client has the result of the run that began in this epoch, so the run may end."""

    epoch: Epoch


class RollBack(NamedTuple):
    """End this generation, and go back to the state after the last finished run."""

    generation: int


class Dismiss(NamedTuple):
    """Have a member leave the job."""

    peer: int


# From a peer to the client.


class PeerState(NamedTuple):
    """All that the client needs to know of a peer. It is sent again whenever it changes."""

    generation: int
    serial: int  # the version of the roster
    members: list[Member]  # without those that are still joining
    runs: int | None  # how many have finished, if the peer is now taking work
    running: int | None  # the task that it is running, which may have begun before a recovery
    launcher: int | None  # None if the client did not start this peer


class TasksEnded(NamedTuple):
    outcomes: list[TaskOutcome]


class TaskIsLong(NamedTuple):
    """This task is running, and has done so for long enough that no more should be queued."""

    number: int


class GeneratorUsed(NamedTuple):
    """This task has drawn from a copy of a random generator, whose state had this digest."""

    number: int
    state: bytes


class TasksTaken(NamedTuple):
    """These tasks have come to the sender's queue from another peer's."""

    numbers: list[int]


class TasksRefused(NamedTuple):
    """The sender has taken these tasks out of its queue, and will not run them."""

    numbers: list[int]


class PeerLeaves(NamedTuple):
    """The sender is leaving. It has accepted this many batches, and drops any that follow."""

    batches: int


class RunReturned(NamedTuple):
    epoch: Epoch
    result: Payload


class RunRaised(NamedTuple):
    generation: int
    error: bytes


class PeerOutput(NamedTuple):
    fd: int
    data: bytes


class PeerEvent(NamedTuple):
    """A log line, a warning or a progress bar, which a launcher would otherwise show."""

    event: dict[str, Any]
