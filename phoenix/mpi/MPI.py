"""Phoenix's `mpi4py.MPI`. Importing it initializes MPI, unless `rc.initialize` is False."""

from phoenix.mpi._communicators import profiling_hooks as _hooks
from phoenix.mpi._namespace import *  # noqa: F403
from phoenix.mpi._namespace import (  # type: ignore[attr-defined]  # noqa: F401
    _addressof,
    _handleof,
    _sizeof,
    _typedict,
)
from phoenix.mpi._startup import environment as _environment

_hooks.cover()
_environment.initialize_on_import()
