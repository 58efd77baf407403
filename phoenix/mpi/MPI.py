"""The module `mpi4py.MPI`. Importing it initializes MPI, unless `rc.initialize` is False."""

# ruff: noqa: F403
from phoenix.mpi._communicators import hooks
from phoenix.mpi._communicators.bsend_buffer import *
from phoenix.mpi._communicators.comm import *
from phoenix.mpi._communicators.grequest import *
from phoenix.mpi._communicators.message import *
from phoenix.mpi._communicators.request import *
from phoenix.mpi._communicators.topology import *
from phoenix.mpi._data.datatypes import *
from phoenix.mpi._data.memory import *
from phoenix.mpi._data.ops import *
from phoenix.mpi._data.pickling import *
from phoenix.mpi._data.predefined import *
from phoenix.mpi._objects.constants import *
from phoenix.mpi._objects.errors import *
from phoenix.mpi._objects.groups import *
from phoenix.mpi._objects.handles import *
from phoenix.mpi._objects.info import *
from phoenix.mpi._objects.status import *
from phoenix.mpi._objects.unsupported import *
from phoenix.mpi._startup import environment
from phoenix.mpi._startup.environment import *
from phoenix.mpi._windows.window import *

hooks.cover()
environment.initialize_as_told()
