"""mpi4py's interface over Phoenix: `from phoenix.mpi import MPI`. See docs/mpi.md."""

from phoenix.mpi.alias import refuser as _refuser
from phoenix.mpi.settings import get_config, get_include, profile, rc

__all__ = ["get_config", "get_include", "profile", "rc"]

# The release of mpi4py whose names this package has. Programs compare it.
__version__ = "4.1.0"
__getattr__ = _refuser("mpi4py", "futures", "bench", "run")
