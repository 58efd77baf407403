"""The context in which the launcher runs a user's script, in case the script uses MPI."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from phoenix.mpi._startup import launcher_variables, mpi4py_alias

# The command that follows `-m mpi4py` or `-m mpi4py.futures`, and the launcher's way to run it.
_held: dict[tuple[str, ...], Callable[[], None]] = {}


def hold(command: list[str], run: Callable[[], None]) -> None:
    """Have `mpi4py.run` call `run` for `command`, in place of reading the program from disk."""
    _held[tuple(command)] = run


def run_if_held(command: list[str]) -> bool:
    """Run `command` if it is the one that the launcher holds, and return whether it was."""
    if run := _held.pop(tuple(command), None):
        run()
    return run is not None


def _find_place() -> launcher_variables.Place | None:
    from phoenix.mpi._startup import lifecycle  # which a program without MPI need not load

    return lifecycle.find_place()


@contextmanager
def hosted(*, as_mpi4py: bool, is_rank: bool = True) -> Iterator[None]:
    """Wrap the run of a script, so that an exception which ends the script also ends its MPI rank.

    With `as_mpi4py`, `import mpi4py` loads `phoenix.mpi`, and `os.environ` answers for the
    variables that mpiexec would have set. A look-up of those makes the process a rank, so without
    `is_rank` they get no answer.
    """
    if as_mpi4py:
        mpi4py_alias.install()
    if as_mpi4py and is_rank:
        launcher_variables.install(_find_place)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}

    def restore_default_signals() -> None:
        """Remove the peer's signal handlers in a forked child.

        The child is not a peer, and `multiprocessing` relies on SIGTERM killing it.
        """
        for number, handler in handlers.items():
            if callable(handler) and signal.getsignal(number) == handler:
                signal.signal(number, signal.SIG_DFL)

    os.register_at_fork(after_in_child=restore_default_signals)
    try:
        yield
    except BaseException as error:
        if lifecycle := sys.modules.get("phoenix.mpi._startup.lifecycle"):
            lifecycle.script_raised(error)
        raise
