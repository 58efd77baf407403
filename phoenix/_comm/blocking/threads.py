"""Inspects the program's threads, to decide whether a rank is stuck and to say where."""

import os
import signal
import sys
import threading
from collections.abc import Collection
from types import FrameType

from phoenix._runtime.failure import LIBRARIES

_OUR_NAMES = ("phoenix", "Trio thread", "leave")


def of_the_program() -> list[threading.Thread]:
    """The live threads, except those that Phoenix or trio started."""
    return [each for each in threading.enumerate() if not each.name.startswith(_OUR_NAMES)]


def are_all_blocked(waiters: Collection[int]) -> bool:
    """Whether only another rank can make the program go on.

    `waiters` are the threads that wait for a message. Every other thread must be joining a thread
    without a timeout, and no alarm may be set.
    """
    has_timeout = (
        callable(signal.getsignal(signal.SIGALRM)) and signal.getitimer(signal.ITIMER_REAL)[0]
    )
    if not waiters or has_timeout:
        return False
    frames = sys._current_frames()
    return all(
        thread.ident in waiters or _waits_for_a_thread(frames.get(thread.ident or 0))
        for thread in of_the_program()
    )


def _waits_for_a_thread(frame: FrameType | None) -> bool:
    """Whether a thread's innermost frame is in `Thread.join`, or in the joins made at exit."""
    if frame is not None and frame.f_code.co_name == "_wait_for_tstate_lock":
        frame = frame.f_back
    if frame is None or frame.f_code.co_filename != threading.__file__:
        return False
    if frame.f_code.co_name == "_shutdown":
        main = threading.main_thread()
        return any(not each.daemon and each is not main for each in of_the_program())
    names = frame.f_locals
    # A thread that has ended is about to be joined.
    is_awaited = frame.f_code.co_name == "join" and names["self"] in of_the_program()
    return is_awaited and names["timeout"] is None


def current_call(thread: int, api_folder: str) -> tuple[str, str]:
    """The name of the API function that `thread` is in, and the program's line that called it."""
    frame = sys._current_frames().get(thread)
    operation = "MPI"
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        code = frame.f_code
        if code.co_filename.startswith(api_folder) and not code.co_name.startswith("_"):
            operation = code.co_name
        frame = frame.f_back
    if frame is None:
        return operation, ""
    return operation, f" ({os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno})"
