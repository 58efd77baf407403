"""MPI's environmental management: Init, Finalize, timers and version inquiries."""

import os
import threading
import time

from phoenix._comm.blocking.driver import WORLD
from phoenix.mpi._communicators import fast_path
from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._communicators.comm import COMM_SELF, COMM_WORLD
from phoenix.mpi._objects.constants import SUBVERSION, THREAD_MULTIPLE, THREAD_SINGLE, VERSION
from phoenix.mpi._objects.conversions import as_int
from phoenix.mpi._objects.errors import ERR_ARG, MPIError
from phoenix.mpi._objects.handles import ERRORS_ABORT, ERRORS_ARE_FATAL, ERRORS_RETURN
from phoenix.mpi._objects.info import INFO_ENV
from phoenix.mpi._startup import lifecycle
from phoenix.mpi._startup.rc import option, read_environment

__all__ = [
    "Finalize",
    "Get_library_version",
    "Get_processor_name",
    "Get_version",
    "Init",
    "Init_thread",
    "Is_finalized",
    "Is_initialized",
    "Is_thread_main",
    "Pcontrol",
    "Query_thread",
    "Wtick",
    "Wtime",
    "get_vendor",
]

_LEVELS = {"single": 0, "funneled": 1, "serialized": 2, "multiple": 3}
_HANDLERS = {
    "exception": ERRORS_RETURN,
    "default": None,
    "fatal": ERRORS_ARE_FATAL,
    "abort": ERRORS_ABORT,
}


class _ThreadSupport:
    """The thread level that Init_thread granted, and the thread that called it."""

    level = THREAD_SINGLE
    main: threading.Thread | None = None


def Init() -> None:
    Init_thread(THREAD_SINGLE)


def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    """Initialize MPI, and return the thread level provided.

    That is always the level required. Calls are safe from any thread, whatever the level.
    """
    if (level := as_int(required)) not in _LEVELS.values():
        raise MPIError(ERR_ARG, f"{required} is not a thread level")
    driver = lifecycle.begin(Finalize)
    fast_path.install(driver)
    _ThreadSupport.level, _ThreadSupport.main = level, threading.current_thread()
    COMM_WORLD._state.context = driver.open(WORLD, range(driver.size))
    COMM_SELF._state.context = driver.open("self", [driver.rank])
    INFO_ENV["maxprocs"] = INFO_ENV["soft"] = str(driver.size)
    INFO_ENV["thread_level"] = f"MPI_THREAD_{list(_LEVELS)[level].upper()}"
    CommBase._folds_from_left = option("fast_reduce") in (False, "no")
    errhandler = _HANDLERS[option("errors")]
    CommBase._first_errhandler = errhandler
    for comm in (COMM_WORLD, COMM_SELF):
        comm.Set_errhandler(errhandler or ERRORS_ARE_FATAL)
    return level


def Finalize() -> None:
    if lifecycle.has_begun() and not lifecycle.is_over():
        COMM_SELF._delete_attributes()  # libraries clean up in these callbacks
    lifecycle.end()


def initialize_on_import() -> None:
    """Initialize MPI as the options in `mpi4py.rc` ask, which may be not at all."""
    read_environment()
    if option("initialize") not in (False, "no"):
        level = _LEVELS[option("thread_level")]
        Init_thread(THREAD_SINGLE if option("threads") in (False, "no") else level)


def Is_initialized() -> bool:
    return lifecycle.has_begun()


def Is_finalized() -> bool:
    return lifecycle.is_over()


def Query_thread() -> int:
    return _ThreadSupport.level


def Is_thread_main() -> bool:
    return threading.current_thread() is _ThreadSupport.main


def Get_processor_name() -> str:
    return os.uname().nodename


def Wtime() -> float:
    return time.perf_counter() - _EPOCH


def set_time(reading: float, at: float) -> None:
    """Have `Wtime` go on from a saved `reading`, as of the time `at` of `perf_counter`."""
    global _EPOCH
    _EPOCH = at - reading


def Wtick() -> float:
    return time.get_clock_info("perf_counter").resolution


def Get_version() -> tuple[int, int]:
    return VERSION, SUBVERSION


def Get_library_version() -> str:
    return f"Phoenix {_release()}"


def get_vendor() -> tuple[str, tuple[int, ...]]:
    return "Phoenix", tuple(int(part) for part in _release().split(".")[:3] if part.isdigit())


def Pcontrol(level: int) -> None:
    """Do nothing. MPI provides this call only for profilers to intercept."""
    as_int(level)


def _release() -> str:
    from importlib import metadata  # which is slow to import, and seldom needed

    try:
        return metadata.version("phoenix-runtime")
    except metadata.PackageNotFoundError:  # run from a checkout
        return "0.0.0"


_EPOCH = time.perf_counter()
