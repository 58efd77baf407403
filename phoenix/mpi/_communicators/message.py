"""`Message`: one that a matched probe has taken, and that no other receive can now get."""

from __future__ import annotations

from typing import Any, Self

from phoenix.mpi._communicators import matching
from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._communicators.request import Request, await_
from phoenix.mpi._engine.activity import DONE, Activity
from phoenix.mpi._engine.inbox import UNLIMITED, Match, Receive
from phoenix.mpi._objects.constants import ANY_SOURCE, ANY_TAG
from phoenix.mpi._objects.errors import ERR_REQUEST
from phoenix.mpi._objects.handles import Handle, predefine
from phoenix.mpi._objects.status import Status

__all__ = ["MESSAGE_NO_PROC", "MESSAGE_NULL", "Message"]

_NO_PROC = Activity()


class Message(Handle):
    _ERROR, _NULL = ERR_REQUEST, "MESSAGE_NULL"

    @classmethod
    def _match(
        cls, comm: CommBase, source: int, tag: int, status: Status | None, block: bool
    ) -> Self | None:
        link = comm._link
        match = _NO_PROC
        if (wanted := matching.pattern(link, source, tag)) is not None:
            if not block:
                link.engine.progress()
            with link.engine.entered():
                if not block and link.inbox.find(*wanted, False) is None:
                    return None
                match = Match(link, *wanted)
                link.inbox.expect(match)
        await_(match, status)
        return cls._around(match)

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
        await_(self._receive(buf, False), status)

    def Irecv(self, buf: Any) -> Request:
        return Request._around(self._receive(buf, False))

    def recv(self, status: Status | None = None) -> Any:
        return await_(self._receive(None, True), status)

    def irecv(self) -> Request:
        return Request._around(self._receive(None, True))

    def _receive(self, buf: Any, is_object: bool) -> Activity:
        match = self._live()
        if match is _NO_PROC:
            self._state = _NO_PROC if self is MESSAGE_NO_PROC else None
            return DONE
        sink = None if is_object else matching.sink_of(buf)
        room = UNLIMITED if sink is None else sink.nbytes
        receive = Receive(match.context, match.source, match.tag, sink, room)
        with match.context.engine.entered():
            self._state = None
            receive.take(match.source, match.tag, match.value)
        return receive


MESSAGE_NULL = predefine(Message(), "MESSAGE_NULL")
MESSAGE_NO_PROC = predefine(Message._around(_NO_PROC), "MESSAGE_NO_PROC")
