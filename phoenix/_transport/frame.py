"""The unit that links carry and mailboxes hold."""

from collections.abc import Sequence
from typing import Final, TypeAlias

from phoenix._codec.memory import copy_of
from phoenix._space.vpset import VpSet

# Kinds. Plain integers and tuples, since an enum or a class would show in the latency.
PROTOCOL: Final = 0  # between runtimes; phase and dest are 0
USER: Final = 1  # P_send and P_broadcast
CALL: Final = 2  # private to the job-wide call numbered `phase`; dest -1 is its senior peer
DIRECT: Final = 3  # between the ranks of the MPI face, whose own header is in phase and dest
HANDED: Final = 4  # alone, a piece of moving state; added to USER or CALL, a message that moves

# (kind, phase, dest, body, buffers). `phase` counts the job-wide calls that the sender had
# finished. A broadcast's `dest` is a VpSet. `body` and `buffers` are an encoded value.
Frame: TypeAlias = tuple[int, int, int | VpSet, bytes, Sequence[memoryview]]

# Each lane of a link keeps its order. A CONTROL frame also arrives before every frame sent after
# it on any lane, and overtakes what is queued on the others. DATA and BULK take turns.
Lane: TypeAlias = int
CONTROL: Final = 0
DATA: Final = 1
BULK: Final = 2


def detached(frame: Frame) -> Frame:
    """The same frame, sharing no memory with the original."""
    kind, phase, dest, body, buffers = frame
    if not buffers:
        return frame
    return kind, phase, dest, body, [copy_of(buffer) for buffer in buffers]


def size_bytes(frame: Frame) -> int:
    return len(frame[3]) + sum(map(len, frame[4]))


def divided(frame: Frame, vps: VpSet) -> tuple[Frame | None, Frame | None]:
    """The frame's part for `vps`, and its part for other vps. The two share no memory."""
    kind, phase, dest, body, buffers = frame
    if isinstance(dest, int):
        return (frame, None) if dest in vps else (None, frame)
    inside = dest & vps
    if not inside:
        return None, frame
    if inside == dest:
        return frame, None
    rest = (kind, phase, dest - inside, body, buffers)
    return (kind, phase, inside, body, buffers), detached(rest)
