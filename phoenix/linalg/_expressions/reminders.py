"""Warns of an expression that the program drops without using it.

An expression that an exception sweeps away is no mistake, but Python does not tell an object why it
is freed. So a reminder looks at what the interpreter is doing at that moment, and warns only in the
two cases that show a mistake:

- A function that was running when the expression was built discards a value or unbinds a name.
- A call that was under way then is just returning, and its variables are being cleared. Had the
  call raised, the traceback would have kept the variables until the caller had moved on.
"""

import dis
import sys
import warnings
from types import FrameType

from phoenix._runtime.current import PEER
from phoenix._runtime.failure import LIBRARIES

_WATCHED_FRAMES = 8
_DISCARDING_INSTRUCTIONS = ("POP_TOP", "STORE_", "DELETE_")
# An `except` or `with` block lets go of its exception within this many instructions of its end.
_CLEANUP_INSTRUCTIONS = 4


class Reminder:
    """Issues a RuntimeWarning with `message` when it is freed, unless it was dismissed."""

    __slots__ = ("_frames", "_message", "_site")

    def __init__(self, message: str | None) -> None:
        self._message: str | None = None
        # A peer that replays the program may jump over the steps of a loop that use the expression.
        peer = PEER.get(None)
        if message is None or peer is None or not peer.membership.is_active:
            return
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename.startswith(LIBRARIES):
            frame = frame.f_back
        if frame is None:
            return
        self._site = frame.f_code.co_filename, frame.f_lineno, frame.f_globals
        # Where each caller is. Holding the frames themselves would keep the expression alive.
        self._frames = {_identity(frame): -1}
        caller = frame.f_back
        while caller is not None and len(self._frames) < _WATCHED_FRAMES:
            self._frames[_identity(caller)] = caller.f_lasti
            caller = caller.f_back
        self._message = message

    def dismiss(self) -> None:
        self._message = None

    def __del__(self) -> None:
        if self._message is None or sys.exception() is not None:
            return
        peer, frame = PEER.get(None), sys._getframe().f_back
        if peer is None or peer.is_stopping or frame is None:
            return
        called_from = self._frames.get(_identity(frame))
        if called_from is not None and (called_from == frame.f_lasti or _is_discarding(frame)):
            filename, line, names = self._site
            registry = names.setdefault("__warningregistry__", {})
            module = names.get("__name__", "<string>")
            warnings.warn_explicit(self._message, RuntimeWarning, filename, line, module, registry)


def _identity(frame: FrameType) -> tuple[int, int]:
    return id(frame), id(frame.f_code)


def _is_discarding(frame: FrameType) -> bool:
    """Whether the program is dropping a value, and that value is not an exception it has caught."""
    if frame.f_code.co_filename.startswith(LIBRARIES):
        return False
    instructions = dis.get_instructions(frame.f_code)
    names = [each.opname for each in instructions if each.offset <= frame.f_lasti]
    recent = names[-1 - _CLEANUP_INSTRUCTIONS :]
    return recent[-1].startswith(_DISCARDING_INSTRUCTIONS) and "POP_EXCEPT" not in recent
