"""Phoenix's `mpi4py.util.pkl5`.

In mpi4py this module adds out-of-band pickling and very large messages. The ordinary classes here
do both already, so these differ from them in one way: a buffer that is given to a receive does not
limit the size of the object.
"""

from typing import Any

from phoenix.mpi import _namespace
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
    "Intercomm",
    "Intracomm",
    "Message",
    "Pickle",
    "Request",
    "Status",
    "pickle",
]


class Comm(_namespace.Comm):
    """A communicator whose receives take an object of any size, whatever buffer they are given."""

    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        return super().recv(None, source, tag, status)

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return super().irecv(None, source, tag)

    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        return super().sendrecv(sendobj, dest, sendtag, None, source, recvtag, status)


class Intracomm(Comm, _namespace.Intracomm):
    """An intracommunicator with the receives of this module's `Comm`."""


class Intercomm(Comm, _namespace.Intercomm):
    """An intercommunicator with the receives of this module's `Comm`."""
