"""Gathers the names of `phoenix.mpi.MPI`. Unlike that module, importing this does not start MPI."""

# ruff: noqa: F403
from collections import ChainMap as _ChainMap

from phoenix.mpi import _stable_names
from phoenix.mpi._communicators.bsend_buffer import *
from phoenix.mpi._communicators.comm import *
from phoenix.mpi._communicators.grequest import *
from phoenix.mpi._communicators.message import *
from phoenix.mpi._communicators.request import *
from phoenix.mpi._communicators.topology import *
from phoenix.mpi._data import datatypes as _datatypes
from phoenix.mpi._data.datatypes import *
from phoenix.mpi._data.memory import *
from phoenix.mpi._data.ops import *
from phoenix.mpi._data.pickling import *
from phoenix.mpi._io.file import *
from phoenix.mpi._objects import errors as _errors
from phoenix.mpi._objects import handles as _handles
from phoenix.mpi._objects.addresses import *
from phoenix.mpi._objects.constants import *
from phoenix.mpi._objects.errors import *
from phoenix.mpi._objects.groups import *
from phoenix.mpi._objects.handles import *
from phoenix.mpi._objects.info import *
from phoenix.mpi._objects.status import *
from phoenix.mpi._objects.unsupported import *
from phoenix.mpi._startup import rc as _settings
from phoenix.mpi._startup.environment import *
from phoenix.mpi._windows.window import *

# Pickles also refer to some names that `MPI` does not export.
_stable_names.assign(_ChainMap(globals(), *map(vars, (_datatypes, _errors, _handles, _settings))))
