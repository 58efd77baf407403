"""The context in which the launcher runs a user's script, in case the script uses MPI."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from phoenix.mpi._startup import mpi4py_alias


@contextmanager
def hosted(*, as_mpi4py: bool) -> Iterator[None]:
    """Wrap the run of a script, so that an exception which ends the script also ends its MPI rank.

    With `as_mpi4py`, `import mpi4py` loads `phoenix.mpi`.
    """
    if as_mpi4py:
        mpi4py_alias.install()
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
