"""`Message`: a message that a matched probe has taken, so that no other receive can get it."""

from __future__ import annotations

from typing import Any, Self

from phoenix._comm.request import DONE, BaseRequest
from phoenix.mpi._communicators import send_receive
from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._communicators.request import Request, wait_for
from phoenix.mpi._communicators.send_receive import UNLIMITED, MatchedProbe, MpiReceive
from phoenix.mpi._objects.constants import ANY_SOURCE, ANY_TAG
from phoenix.mpi._objects.errors import ERR_REQUEST
from phoenix.mpi._objects.handles import Handle, State, predefine
from phoenix.mpi._objects.status import Status, checked_status

__all__ = ["MESSAGE_NO_PROC", "MESSAGE_NULL", "Message"]


class _MessageState(State):
    def __init__(self, probe: MatchedProbe | None) -> None:
        self.probe = probe  # None for the message from PROC_NULL


_NO_PROC = _MessageState(None)


class Message(Handle):
    """What `Mprobe` returns. Receiving the message makes the handle null."""

    _ERROR, _NULL = ERR_REQUEST, "MESSAGE_NULL"

    @classmethod
    def _match(
        cls, comm: CommBase, source: int, tag: int, status: Status | None, block: bool
    ) -> Self | None:
        if not isinstance(comm, CommBase):
            raise TypeError(f"comm must be an MPI.Comm, not {type(comm).__name__}")
        if status is not None:
            checked_status(status)  # before a message is taken
        context = comm._context
        if (wanted := send_receive.pattern(context, source, tag)) is None:
            wait_for(DONE, status)
            return cls._from_state(_NO_PROC)
        engine = context.driver.engine
        if not block:
            engine.progress()
        with engine.entered():
            if not block and context.matcher.find(*wanted, False) is None:
                return None
            probe = MatchedProbe(context, *wanted)
            context.matcher.post(probe)
        wait_for(probe, status)
        return cls._from_state(_MessageState(probe))

    @classmethod
    def Probe(
        cls,
        comm: CommBase,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Self:
        message = cls._match(comm, source, tag, status, True)
        assert message is not None
        return message

    @classmethod
    def Iprobe(
        cls,
        comm: CommBase,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Self | None:
        return cls._match(comm, source, tag, status, False)

    probe, iprobe = Probe, Iprobe

    def Recv(self, buf: Any, status: Status | None = None) -> None:
        wait_for(self._receive(buf, False, status), status)

    def Irecv(self, buf: Any) -> Request:
        return Request._of(self._receive(buf, False))

    def recv(self, status: Status | None = None) -> Any:
        return wait_for(self._receive(None, True, status), status)

    def irecv(self) -> Request:
        return Request._of(self._receive(None, True))

    def free(self) -> None:
        """A message that has been matched must be received, so this leaves it alone."""
        if self._state is _NO_PROC:
            super().free()

    def _receive(self, buf: Any, is_object: bool, status: Status | None = None) -> BaseRequest:
        if status is not None:
            checked_status(status)
        probe = self._live_state().probe
        if probe is None:
            self._state = _NO_PROC if self is MESSAGE_NO_PROC else None
            return DONE
        buffer = None if is_object else send_receive.receive_buffer(buf)
        room = UNLIMITED if buffer is None else buffer.nbytes
        receive = MpiReceive(probe.context, probe.source, probe.tag, buffer, room)
        with probe.context.driver.engine.entered():
            self._state = None
            receive.match(probe.source, probe.tag, probe.value)
        return receive


MESSAGE_NULL = predefine(Message(), "MESSAGE_NULL")
MESSAGE_NO_PROC = predefine(Message._from_state(_NO_PROC), "MESSAGE_NO_PROC")
