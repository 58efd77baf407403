"""The module `mpi4py.MPI`. Importing it initializes MPI, unless `rc.initialize` is False."""

# ruff: noqa: F403
from phoenix.mpi import environment as _environment
from phoenix.mpi import hooks as _hooks
from phoenix.mpi.absent import *
from phoenix.mpi.attachment import *
from phoenix.mpi.buffers import *
from phoenix.mpi.comm import *
from phoenix.mpi.constants import *
from phoenix.mpi.datatypes import *
from phoenix.mpi.environment import *
from phoenix.mpi.errors import *
from phoenix.mpi.groups import *
from phoenix.mpi.handles import *
from phoenix.mpi.info import *
from phoenix.mpi.message import *
from phoenix.mpi.ops import *
from phoenix.mpi.pickling import *
from phoenix.mpi.predefined import *
from phoenix.mpi.request import *
from phoenix.mpi.status import *
from phoenix.mpi.topology import *
from phoenix.mpi.window import *

_hooks.cover()
_environment.initialize_as_told()
