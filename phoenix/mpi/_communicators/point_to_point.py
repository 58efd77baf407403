"""A communicator's point-to-point methods. Upper case takes buffers, and lower case objects."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

from phoenix._codec.memory import copy_of
from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._communicators.matching import (
    BUFFERED,
    STANDARD,
    SYNCHRONOUS,
    data_of,
    destination,
    pattern,
    probe,
    receive,
    receive_object,
    send_bytes,
    send_object,
    sink_of,
)
from phoenix.mpi._communicators.message import Message
from phoenix.mpi._communicators.request import Prequest, Request, await_
from phoenix.mpi._data.buffers import span
from phoenix.mpi._engine.activity import DONE, Activity, Exchange
from phoenix.mpi._objects.constants import ANY_SOURCE, ANY_TAG
from phoenix.mpi._objects.status import Status


class PointToPoint(CommBase):
    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        link = self._link
        if to := destination(link, dest, tag):
            send = link.send(data_of(buf), to[0], to[1], False)
            if send is not DONE:
                await_(send)

    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> None:
        link = self._link
        wanted = pattern(link, source, tag)
        await_(DONE if wanted is None else receive(link, wanted, sink_of(buf)), status)

    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return Request._around(self._receive(buf, source, tag))

    def Recv_init(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        if (wanted := pattern(self._link, source, tag)) is None:
            return Prequest._beginning(lambda: DONE)
        return Prequest._beginning(partial(receive, self._link, wanted, sink_of(buf)))

    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return Request._around(self._send(buf, dest, tag, STANDARD))

    def Send_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._send_init(buf, dest, tag, STANDARD)

    def Bsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        await_(self._send(buf, dest, tag, BUFFERED))

    def Ibsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return Request._around(self._send(buf, dest, tag, BUFFERED))

    def Bsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._send_init(buf, dest, tag, BUFFERED)

    def Ssend(self, buf: Any, dest: int, tag: int = 0) -> None:
        await_(self._send(buf, dest, tag, SYNCHRONOUS))

    def Issend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return Request._around(self._send(buf, dest, tag, SYNCHRONOUS))

    def Ssend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._send_init(buf, dest, tag, SYNCHRONOUS)

    def Rsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        await_(self._send(buf, dest, tag, STANDARD))

    def Irsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return Request._around(self._send(buf, dest, tag, STANDARD))

    def Rsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._send_init(buf, dest, tag, STANDARD)

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        await_(self._exchange(sendbuf, dest, sendtag, recvbuf, source, recvtag, False), status)

    def Isendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        return Request._around(
            self._exchange(sendbuf, dest, sendtag, recvbuf, source, recvtag, False)
        )

    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        await_(self._exchange(buf, dest, sendtag, buf, source, recvtag, True), status)

    def Isendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        return Request._around(self._exchange(buf, dest, sendtag, buf, source, recvtag, True))

    def Probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Literal[True]:
        probe(self._link, source, tag, status, True)
        return True

    def Iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return probe(self._link, source, tag, status, False)

    def Mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message:
        return Message.Probe(self, source, tag, status)

    def Improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message | None:
        return Message.Iprobe(self, source, tag, status)

    probe, iprobe, mprobe, improbe = Probe, Iprobe, Mprobe, Improbe

    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        await_(send_object(self._link, obj, dest, tag, STANDARD, False))

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return Request._around(send_object(self._link, obj, dest, tag, STANDARD, True))

    def bsend(self, obj: Any, dest: int, tag: int = 0) -> None:
        await_(send_object(self._link, obj, dest, tag, BUFFERED, False))

    def ibsend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return Request._around(send_object(self._link, obj, dest, tag, BUFFERED, True))

    def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        await_(send_object(self._link, obj, dest, tag, SYNCHRONOUS, False))

    def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return Request._around(send_object(self._link, obj, dest, tag, SYNCHRONOUS, True))

    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        return await_(receive_object(self._link, buf, source, tag), status)

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return Request._around(receive_object(self._link, buf, source, tag))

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
        link = self._link
        pattern(link, source, recvtag)  # so that nothing is sent if it is wrong
        send = send_object(link, sendobj, dest, sendtag, STANDARD, False)
        return await_(Exchange(send, receive_object(link, recvbuf, source, recvtag)), status)

    def _send(self, buf: Any, dest: int, tag: int, mode: int) -> Activity:
        to = destination(self._link, dest, tag)
        return DONE if to is None else send_bytes(self._link, data_of(buf), to, mode)

    def _send_init(self, buf: Any, dest: int, tag: int, mode: int) -> Prequest:
        link = self._link
        if (to := destination(link, dest, tag)) is None:
            return Prequest._beginning(lambda: DONE)
        source = span(buf)
        return Prequest._beginning(lambda: send_bytes(link, source.read(), to, mode))

    def _receive(self, buf: Any, source: int, tag: int) -> Activity:
        link = self._link
        wanted = pattern(link, source, tag)
        return DONE if wanted is None else receive(link, wanted, sink_of(buf))

    def _exchange(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int,
        recvbuf: Any,
        source: int,
        recvtag: int,
        copy: bool,
    ) -> Activity:
        link = self._link
        to, wanted = destination(link, dest, sendtag), pattern(link, source, recvtag)
        sink = None if wanted is None else sink_of(recvbuf)
        send = DONE
        if to is not None:
            data = data_of(sendbuf)
            send = send_bytes(link, copy_of(data) if copy else data, to, STANDARD)
        return Exchange(
            send, DONE if wanted is None or sink is None else receive(link, wanted, sink)
        )
