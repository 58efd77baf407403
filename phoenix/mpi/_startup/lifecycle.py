"""The life of this process as an MPI rank, from Init to Finalize or Abort.

Under a launcher the script keeps the main thread, and the peer runs on another. Without a launcher
the rank is alone, and needs no peer. A rank of a resumable job is a child of its peer, and has a
`RankRuntime` of its own.
"""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, Protocol

from phoenix._api import run
from phoenix._comm.blocking.api import ApiBinding
from phoenix._comm.blocking.driver import AnyFastPath, BlockingDriver, JobBinding, NoFastPath
from phoenix._comm.blocking.progress import ProgressEngine
from phoenix._locks import new_lock
from phoenix._started_by import warn_if_under_mpiexec
from phoenix._transport.null import NullTransport
from phoenix.mpi._objects import groups
from phoenix.mpi._objects.errors import ERR_NOT_SAME, ERR_OTHER, MPIError
from phoenix.mpi._startup.finalize import check_with_all_ranks
from phoenix.mpi._startup.launcher_variables import Place
from phoenix.mpi._startup.runtime_thread import RuntimeThread

# Ranks often exit together after one of them has printed why, so that rank is given time to print.
_EXIT_PATIENCE_S = 1.0


def _split_error(error: BaseException) -> tuple[int, str] | None:
    return (error.Get_error_class(), error.detail) if isinstance(error, MPIError) else None


API = ApiBinding(
    folder=os.path.dirname(os.path.dirname(__file__)),
    make_error=MPIError,
    split_error=_split_error,
    mismatch_code=ERR_NOT_SAME,
    other_code=ERR_OTHER,
)


class RankRuntime(Protocol):
    """What connects a rank with its job. `RuntimeThread` describes the methods."""

    def start(self) -> BlockingDriver: ...

    def prepare_to_finish(self) -> None: ...

    def finish(self) -> None: ...

    def fail(self, error: BaseException) -> None: ...

    def fail_soon(self, error: BaseException, patience_s: float) -> None: ...

    def abort(self, status: int, cause: str) -> None: ...

    def warn(self, text: str) -> None: ...


class _ProcessState:
    driver: BlockingDriver | None = None  # from Init on
    joined: BlockingDriver | None = None  # the same driver, which `find_place` may need sooner
    runtime_thread: RankRuntime | None = None
    attached: RankRuntime | None = None  # for Init to use, in a resumable job
    is_over = False
    pid = 0  # of the rank, which a forked child must not end
    exit: SystemExit | None = None  # set if the script has exited with a status of failure
    abort_status = 0  # from `mpi4py.run.set_abort_status`


_process = _ProcessState()
_joining = threading.RLock()


def attach(runtime: RankRuntime) -> None:
    """Have Init use `runtime`, because this process is a rank but not a peer."""
    _process.attached = runtime


def engine() -> ProgressEngine:
    """The progress engine of this process's rank. Raises before Init."""
    if _process.driver is None:
        raise _not_initialized()
    return _process.driver.engine


def fast_path() -> AnyFastPath:
    """The fast path of this process's rank. Before Init, it declines every call."""
    return NoFastPath() if _process.driver is None else _process.driver.fast_path


def has_begun() -> bool:
    return _process.driver is not None


def is_over() -> bool:
    return _process.is_over


def begin(finalize: Callable[[], None]) -> BlockingDriver:
    """Wait for the job to start. `finalize` is called at exit, unless `end` has been."""
    if has_begun():
        raise MPIError(ERR_OTHER, "MPI can be initialized only once; see mpi4py.rc.initialize")
    driver = _process.driver = _join()
    groups.world_rank = lambda: driver.rank
    atexit.register(_at_exit, finalize)
    return driver


def find_place() -> Place | None:
    """Wait for the job to start, and return this rank's place in it. MPI is not initialized.

    Returns None if the program has called `phoenix.run`, and so is not a rank.
    """
    with _joining:
        if _process.joined is None:
            if run._launched is not None and run._launched.is_used:
                return None
            atexit.register(_leave_without_init)
        driver = _join()
    host = driver.hosts[driver.rank]
    local_rank = driver.hosts[: driver.rank].count(host)
    return Place(driver.rank, driver.size, local_rank, driver.hosts.count(host))


def _join() -> BlockingDriver:
    """Return the rank's driver. The first call waits for the job to start."""
    with _joining:
        if _process.joined is not None:
            return _process.joined
        if _process.attached is not None:
            driver, _process.runtime_thread = _process.attached.start(), _process.attached
        elif run._launched is None or run._launched.launch.is_cluster:
            warn_if_under_mpiexec()
            transport, members = NullTransport(), [(0, os.uname().nodename)]
            driver = BlockingDriver(
                transport, new_lock(), transport.poll, members, 0, API, JobBinding()
            )
        else:
            runtime_thread = RuntimeThread(run._launched.launch, API)
            driver = runtime_thread.start()
            _process.runtime_thread = runtime_thread
        _process.joined, _process.pid = driver, os.getpid()
        return driver


def _leave_without_init() -> None:
    """At exit, leave a job that the program joined only by asking for its place."""
    if not has_begun() and _process.joined is not None:
        _process.driver = _process.joined
        _at_exit(end)


def end() -> None:
    """Wait until every rank has got here, and then leave the job."""
    driver, runtime_thread = _process.driver, _process.runtime_thread
    if driver is None:
        raise _not_initialized()
    if _process.is_over:
        raise MPIError(ERR_OTHER, "MPI can be finalized only once")
    with driver.engine.entered():
        _process.is_over = True
    if runtime_thread is not None:
        runtime_thread.prepare_to_finish()
    try:
        check_with_all_ranks(driver, runtime_thread.warn if runtime_thread else _warn)
    finally:
        if runtime_thread is not None:
            runtime_thread.finish()
        with driver.lock:
            driver.close()


def abort(status: int, cause: str) -> NoReturn:
    """End every rank, and then this process, without running any clean-up."""
    who = f"rank {_process.joined.rank}" if _process.joined else "a rank"
    if _process.runtime_thread is not None and not _process.is_over:
        _process.runtime_thread.abort(status, f"{who} {cause}")
    else:
        _warn(f"{who} {cause}")
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status & 0xFF)


def abort_at_exit(status: int) -> None:
    """Have the process abort when it exits, unless `status` is 0 or it has finalized by then."""
    _process.abort_status = status


def script_raised(error: BaseException) -> None:
    """Fail the job for an exception that has ended the script. An exit is left to `_at_exit`."""
    runtime_thread, driver = _process.runtime_thread, _process.joined
    if runtime_thread is None or driver is None or _process.is_over or os.getpid() != _process.pid:
        return
    if isinstance(error, SystemExit):
        _process.exit = None if error.code in (0, None) else error
        return
    if sys.excepthook is not sys.__excepthook__:  # a program's hook often calls Abort
        hook, sys.excepthook = sys.excepthook, lambda *_: None
        with suppress(Exception):
            hook(type(error), error, error.__traceback__)
    if _process.abort_status not in (0, 1) and not isinstance(error, KeyboardInterrupt):
        traceback.print_exception(error)
        _abort_as_asked()
    _process.is_over = True
    if isinstance(error, KeyboardInterrupt) and run._launched and run._launched.is_interrupted:
        error = SystemExit(128 + signal.SIGINT)  # which gives the other ranks time to clean up
    error.add_note(f"raised by rank {driver.rank} of {driver.size}")
    runtime_thread.fail(error)


def _at_exit(finalize: Callable[[], None]) -> None:
    if _process.is_over or os.getpid() != _process.pid:
        return
    if _process.abort_status:
        _abort_as_asked()
    if _process.exit is not None and _process.runtime_thread is not None:
        _process.runtime_thread.fail_soon(_process.exit, _EXIT_PATIENCE_S)
    try:
        finalize()
    except KeyboardInterrupt:
        if not (run._launched and run._launched.is_interrupted):  # or else the launcher says so
            raise
    except MPIError as error:
        if _process.exit is None:  # the interpreter would print it, and still exit with 0
            abort(1, f"raised {error}")


def _abort_as_asked() -> NoReturn:
    abort(_process.abort_status, f"exited after set_abort_status({_process.abort_status})")


def _not_initialized() -> MPIError:
    return MPIError(ERR_OTHER, "MPI is not initialized; call MPI.Init() first")


def _warn(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
