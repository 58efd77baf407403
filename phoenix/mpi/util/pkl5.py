"""`mpi4py.util.pkl5`. The ordinary classes already send arrays out of band, at any size."""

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
