"""`mpi4py.util.pkl5`. The ordinary classes already send arrays out of band, at any size."""

from phoenix.mpi.comm import Comm, Intracomm
from phoenix.mpi.constants import ANY_SOURCE, ANY_TAG, PROC_NULL, ROOT
from phoenix.mpi.message import Message
from phoenix.mpi.pickling import Pickle, pickle
from phoenix.mpi.request import Request
from phoenix.mpi.status import Status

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
