"""Phoenix's `mpi4py.util.pkl5`, which only re-exports the ordinary classes.

In mpi4py this module adds out-of-band pickling and very large messages. The ordinary classes here
do both already.
"""

from phoenix.mpi._communicators.comm import Comm, Intracomm
from phoenix.mpi._communicators.message import Message
from phoenix.mpi._communicators.request import Request
from phoenix.mpi._data.pickling import Pickle, pickle
from phoenix.mpi._objects.constants import ANY_SOURCE, ANY_TAG, PROC_NULL, ROOT
from phoenix.mpi._objects.status import Status

__all__ = [
    "ANY_SOURCE",
    "ANY_TAG",
    "PROC_NULL",
    "ROOT",
    "Comm",
    "Intracomm",
    "Message",
    "Pickle",
    "Request",
    "Status",
    "pickle",
]
