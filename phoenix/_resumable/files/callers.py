"""Decides which calls are watched: those of the program and its libraries, on the user's files."""

import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Final

# Added to the temporary names that libraries ask for. Libraries hand such files to compilers and
# other native code, so they must be real even in a replay.
LIBRARY_MARK: Final = "_phxlib"

_HERE: Final = os.path.dirname(__file__) + "/"
_RESUMABLE: Final = os.path.dirname(_HERE[:-1]) + "/"
_PHOENIX: Final = os.path.dirname(_RESUMABLE[:-1]) + "/"
_STDLIB: Final = os.path.dirname(threading.__file__) + "/"
# These run commands and make files for their own ends, so they count as libraries.
_STANDARD_LIBRARIES: Final = ("ctypes/", "multiprocessing/", "platform.py", "uuid.py")
_GENERATOR_FLAG: Final = 0x20


class _WatchState(threading.local):
    is_off = False
    was_off_before_collection = False


watch: Final = _WatchState()


@contextmanager
def unwatched(is_off: bool = True) -> Iterator[None]:
    """Let this thread's calls go straight to the real functions. Also works as a decorator."""
    before, watch.is_off = watch.is_off, is_off
    try:
        yield
    finally:
        watch.is_off = before


def watch_finalizers(phase: str, _: object) -> None:
    """A callback for `gc`, which may run the program's finalizers in the middle of a wrapper."""
    if phase == "start":
        watch.was_off_before_collection, watch.is_off = watch.is_off, False
    else:
        watch.is_off = watch.was_off_before_collection


@cache
def _only_passes_on(filename: str) -> bool:
    is_standard = filename.startswith(_STDLIB) and "-packages/" not in filename
    if filename.removeprefix(_STDLIB).startswith(_STANDARD_LIBRARIES):
        return False
    return is_standard or filename.startswith((_HERE, "<frozen "))


def caller() -> FrameType | None:
    """Return the nearest frame outside the standard library and this package."""
    frame: FrameType | None = sys._getframe()
    while frame and _only_passes_on(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def is_called_by_phoenix() -> bool:
    """Whether the call is for Phoenix's own files."""
    frame: FrameType | None = sys._getframe()
    is_in_generator = False
    while frame and _only_passes_on((code := frame.f_code).co_filename):
        if code.co_name == "__del__" or code.co_qualname == "finalize.__call__":
            return False
        is_in_generator = is_in_generator or bool(code.co_flags & _GENERATOR_FLAG)
        frame = frame.f_back
    name = frame.f_code.co_filename if frame else ""
    if is_in_generator and name.startswith(_RESUMABLE):
        return False  # a marked loop is advancing the program's iterator, such as `os.walk`
    return name.startswith(_PHOENIX)


def ignored_paths(home: str) -> re.Pattern[str]:
    """Match the paths of the system and of libraries' caches, unless the job runs among them."""
    folders = ["/proc", "/sys", "/etc", "/bin", "/lib", "/lib64", _STDLIB]
    folders += ["/usr/bin", "/usr/lib", "/usr/lib64", "/usr/share"]
    caches = (".cache", ".config/matplotlib", ".matplotlib", ".triton", ".nv", ".cupy")
    folders += [os.path.expanduser(f"~/{name}") for name in caches]
    folders += filter(None, map(os.getenv, ("XDG_CACHE_HOME", "MPLCONFIGDIR", "NUMBA_CACHE_DIR")))
    prefixes = [os.path.abspath(folder) + "/" for folder in folders]
    patterns = [re.escape(prefix) for prefix in prefixes]
    patterns += ["/dev/(?!shm/)", ".*/(__pycache__|site-packages|dist-packages)/"]
    temporary = re.escape(tempfile.gettempdir())
    patterns.append(f"({temporary}|/dev/shm)/(pymp-|torchinductor_|[^/]*{LIBRARY_MARK})")
    return re.compile("|".join(each for each in patterns if not re.match(each, home + "/")))
