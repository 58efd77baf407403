"""What a launcher does around a script that may use the MPI face."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from phoenix.mpi._startup import alias


@contextmanager
def hosted(*, as_mpi4py: bool) -> Iterator[None]:
    """Let the ending of the script end its rank. `as_mpi4py` makes that name mean this package."""
    if as_mpi4py:
        alias.install()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}

    def stop_leaving() -> None:
        """A forked child is no peer, and `multiprocessing` relies on its dying of SIGTERM."""
        for number, handler in handlers.items():
            if callable(handler) and signal.getsignal(number) == handler:
                signal.signal(number, signal.SIG_DFL)

    os.register_at_fork(after_in_child=stop_leaving)
    try:
        yield
    except BaseException as error:
        if life := sys.modules.get("phoenix.mpi._startup.lifecycle"):
            life.script_raised(error)
        raise
