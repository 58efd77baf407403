"""The API of mpi4py, running on Phoenix: `from phoenix.mpi import MPI`.

docs/reference/mpi.md lists what is supported.
"""

from phoenix.mpi import _stable_names
from phoenix.mpi._startup.rc import get_config as get_config
from phoenix.mpi._startup.rc import get_include as get_include
from phoenix.mpi._startup.rc import profile as profile
from phoenix.mpi._startup.rc import rc as rc

# As in mpi4py, a star import leaves the rest out: `rc` would hide Matplotlib's.
__all__ = ["MPI"]

# Programs check mpi4py's version, so this is the release of mpi4py whose API the package has.
__version__ = "4.1.0"

_stable_names.register()
