"""Frames: the units that a transport carries and that mailboxes hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, TypeAlias, TypeVar

from phoenix._codec.buffer_pool import copy_of
from phoenix._space.vpset import VpSet

# The kinds of `Frame`. They are plain integers, since an enum would show in the latency.
PROTOCOL: Final = 0  # a message between two runtimes, from `_protocol`
USER: Final = 1  # a message of `P_send` or `P_broadcast`, or a batch of `P_send_many`
CALL: Final = 2  # a message that is private to one job-wide call
ELECTION: Final = 3  # a message of a recovery's election, which belongs to no generation
STATE: Final = 4  # a block of the state of vps that are moving
MOVED_USER: Final = 5  # a USER frame that was waiting for a vp that is moving
MOVED_CALL: Final = 6  # a CALL frame that was waiting for a vp that is moving
REPLICA: Final = 7  # a block of a checkpoint, for the receiver to keep

# As the `dest` of a CALL frame: the call's senior peer, whichever vps that peer holds.
TO_SENIOR: Final = -1
# As the `dest` of a USER frame: the frame is a batch, and its first buffer holds the vp of each of
# its messages. `batch_frame.py` has the rest.
TO_EACH: Final = -2
VP_BYTES: Final = 8


@dataclass(slots=True)
class Frame:
    """An encoded value, with what the runtime needs to know to deliver it."""

    kind: int
    phase: int  # how many job-wide calls the sender had finished; 0 unless sent by a program
    dest: int | VpSet  # the vp, or a broadcast's vps; 0 unless sent by a program
    body: bytes
    buffers: Sequence[memoryview] = ()  # large arrays, which stay outside the body uncopied
    generation: int = 0  # of the sender, so that frames from before a recovery can be dropped


@dataclass(slots=True)
class DirectFrame:
    """A message between the communicators of two processes. It has no vp and is never forwarded."""

    purpose: int  # what the receiving communicator should do with it
    context: int  # the number of the communicator
    tag: int  # the program's tag, for a point-to-point message
    body: bytes
    buffers: Sequence[memoryview] = ()
    key: int = 0  # if not 0, the last buffer is for the receive buffer posted under this key


AnyFrame: TypeAlias = Frame | DirectFrame
SomeFrame = TypeVar("SomeFrame", bound=AnyFrame)

# Each lane of a link keeps its order. A CONTROL frame also arrives before every frame sent after
# it on any lane, and overtakes what is queued on the others. DATA and BULK take turns.
Lane: TypeAlias = int
CONTROL: Final = 0
DATA: Final = 1
BULK: Final = 2


def detached(frame: SomeFrame) -> SomeFrame:
    """A copy of `frame` that shares no buffer with it, so that the sender may change its arrays."""
    if not frame.buffers:
        return frame
    copies = [copy_of(buffer) for buffer in frame.buffers]
    if isinstance(frame, Frame):
        head = frame.kind, frame.phase, frame.dest
        return type(frame)(*head, frame.body, copies, frame.generation)
    assert isinstance(frame, DirectFrame)
    return type(frame)(frame.purpose, frame.context, frame.tag, frame.body, copies, frame.key)


def size_bytes(frame: AnyFrame) -> int:
    return len(frame.body) + sum(map(len, frame.buffers))


def message_count(frame: AnyFrame) -> int:
    """How many of the program's messages `frame` stands for, which is 1 unless it is a batch."""
    if isinstance(frame, Frame) and frame.dest == TO_EACH and frame.buffers:
        return len(frame.buffers[0]) // VP_BYTES
    return 1


def readdressed(frame: Frame, dest: VpSet) -> Frame:
    """Return a frame like `frame` but addressed to `dest`. The two share their buffers."""
    return Frame(frame.kind, frame.phase, dest, frame.body, frame.buffers, frame.generation)


def divided(frame: Frame, vps: VpSet) -> tuple[Frame | None, Frame | None]:
    """Split a frame by destination into a frame for `vps` and a frame for all other vps.

    Either is None if it would have no destination. The two share no memory. `frame` must not be a
    batch.
    """
    dest = frame.dest
    if isinstance(dest, int):
        return (frame, None) if dest in vps else (None, frame)
    inside = dest & vps
    if not inside:
        return None, frame
    if inside == dest:
        return frame, None
    return readdressed(frame, inside), detached(readdressed(frame, dest - inside))
