"""What a launcher does around a script that may use the MPI face."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def hosted(*, as_mpi4py: bool) -> Iterator[None]:
    """Let the ending of the script end its rank. `as_mpi4py` makes that name mean this package."""
    if as_mpi4py:
        from phoenix.mpi import alias

        alias.install()
    try:
        yield
    except BaseException as error:
        if life := sys.modules.get("phoenix.mpi.life"):
            life.script_raised(error)
        raise
