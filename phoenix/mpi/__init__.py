"""mpi4py's interface over Phoenix: `from phoenix.mpi import MPI`. See docs/reference/mpi.md."""

from phoenix.mpi._startup.alias import refuser as _refuser
from phoenix.mpi._startup.settings import get_config as get_config
from phoenix.mpi._startup.settings import get_include as get_include
from phoenix.mpi._startup.settings import profile as profile
from phoenix.mpi._startup.settings import rc as rc

# As in mpi4py, a star import leaves the rest out: `rc` would hide Matplotlib's.
__all__ = ["MPI"]

# The release of mpi4py whose names this package has. Programs compare it.
__version__ = "4.1.0"
__getattr__ = _refuser("mpi4py", "futures", "bench", "run")
