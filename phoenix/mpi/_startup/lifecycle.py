"""From Init to Finalize: this process as a rank.

Under a launcher the script keeps the main thread, and the peer runs on another. Without one the
rank is alone, and needs no peer.
"""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import RLock
from typing import NoReturn

from phoenix._api import run
from phoenix._transport.null import NullTransport
from phoenix.mpi._engine.engine import Engine
from phoenix.mpi._objects import groups
from phoenix.mpi._objects.errors import ERR_OTHER, MPIError
from phoenix.mpi._startup import finalize as farewell
from phoenix.mpi._startup.runtime_thread import Attendant

# Ranks often exit together after one of them has printed why, so that one is given time to.
_EXIT_PATIENCE_S = 1.0


class _Life:
    engine: Engine | None = None
    attendant: Attendant | None = None
    is_over = False
    pid = 0
    exit: SystemExit | None = None  # with a status of failure


_life = _Life()


def engine() -> Engine:
    if _life.engine is None:
        raise MPIError(ERR_OTHER, "MPI is not initialized; call MPI.Init() first")
    return _life.engine


def has_begun() -> bool:
    return _life.engine is not None


def is_over() -> bool:
    return _life.is_over


def begin(finalize: Callable[[], None]) -> Engine:
    """Wait for the job to start. `finalize` is called at exit, unless `end` has been."""
    if has_begun():
        raise MPIError(ERR_OTHER, "MPI can be initialized only once; see mpi4py.rc.initialize")
    if run._launched is None:
        transport = NullTransport()
        made = Engine(transport, RLock(), transport.poll, [(0, os.uname().nodename)], 0)
    else:
        attendant = Attendant(run._launched.launch)
        made = attendant.start()
        _life.attendant = attendant
    _life.engine, _life.pid = made, os.getpid()
    groups.world_rank = lambda: made.rank
    atexit.register(_at_exit, finalize)
    return made


def end() -> None:
    """Wait until every rank has got here, and then leave the job."""
    ours, attendant = engine(), _life.attendant
    if _life.is_over:
        raise MPIError(ERR_OTHER, "MPI can be finalized only once")
    with ours.entered():
        _life.is_over = True
    try:
        farewell.exchange(ours, attendant.warn if attendant else _warn)
    finally:
        if attendant is not None:
            attendant.finish()
        with ours.lock:
            ours.close()


def abort(status: int, cause: str) -> NoReturn:
    """End every rank, and this process without further ado."""
    who = f"rank {_life.engine.rank}" if _life.engine else "a rank"
    if _life.attendant is not None and not _life.is_over:
        _life.attendant.abort(status, f"{who} {cause}")
    else:
        _warn(f"{who} {cause}")
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status & 0xFF)


def script_raised(error: BaseException) -> None:
    attendant = _life.attendant
    if attendant is None or _life.is_over or os.getpid() != _life.pid:
        return
    if isinstance(error, SystemExit):
        _life.exit = None if error.code in (0, None) else error
        return
    if sys.excepthook is not sys.__excepthook__:  # which often calls Abort
        hook, sys.excepthook = sys.excepthook, lambda *_: None
        with suppress(Exception):
            hook(type(error), error, error.__traceback__)
    _life.is_over = True
    error.add_note(f"raised by rank {engine().rank} of {engine().size}")
    attendant.fail(error)


def _at_exit(finalize: Callable[[], None]) -> None:
    if _life.is_over or os.getpid() != _life.pid:
        return
    if _life.exit is not None and _life.attendant is not None:
        _life.attendant.fail_soon(_life.exit, _EXIT_PATIENCE_S)
    try:
        finalize()
    except MPIError as error:
        if _life.exit is None:  # the interpreter would print it, and still exit with 0
            abort(1, f"raised {error}")


def _warn(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
