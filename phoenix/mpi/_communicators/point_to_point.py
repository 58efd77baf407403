"""The point-to-point methods of `Comm`. Those with capitals take buffers, and the rest objects."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

from phoenix._codec.buffer_pool import copy_of
from phoenix._comm.request import DONE, BaseRequest, SendReceive
from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._communicators.message import Message
from phoenix.mpi._communicators.request import Prequest, Request, wait_for
from phoenix.mpi._communicators.send_receive import (
    BUFFERED,
    STANDARD,
    SYNCHRONOUS,
    bytes_to_send,
    destination,
    pattern,
    probe,
    receive,
    receive_buffer,
    receive_object,
    send_bytes,
    send_object,
)
from phoenix.mpi._data.buffer_arguments import parse_buffer
from phoenix.mpi._data.pickling import unpack
from phoenix.mpi._objects.constants import ANY_SOURCE, ANY_TAG
from phoenix.mpi._objects.status import Status, checked_status


class PointToPoint(CommBase):
    """The sends, receives and probes of `Comm`. A ready send is treated as a standard one."""

    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        context = self._context
        if context.driver.fast_path.send(context, buf, dest, tag):
            return
        if to := destination(context, dest, tag):
            send = context.driver.send(context, bytes_to_send(buf), to[0], to[1], False)
            if send is not DONE:
                wait_for(send)

    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> None:
        context = self._context
        if status is not None:
            checked_status(status)  # before a message is taken
        elif context.driver.fast_path.receive(context, buf, source, tag):
            return
        wanted = pattern(context, source, tag)
        posted = DONE if wanted is None else receive(context, wanted, receive_buffer(buf), True)
        wait_for(posted, status)

    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        context = self._context
        request: Request | None = context.driver.fast_path.start_receive(context, buf, source, tag)
        return Request._of(self._receive(buf, source, tag)) if request is None else request

    def Recv_init(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        if (wanted := pattern(self._context, source, tag)) is None:
            request = Prequest._beginning(lambda: DONE)
        else:
            begin = partial(receive, self._context, wanted, receive_buffer(buf))
            request = Prequest._beginning(begin)
        return request._made_by(self, "Recv_init", buf, source, tag)

    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        context = self._context
        request: Request | None = context.driver.fast_path.start_send(context, buf, dest, tag)
        return Request._of(self._send(buf, dest, tag, STANDARD)) if request is None else request

    def Send_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._send_init(buf, dest, tag, STANDARD)

    def Bsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        wait_for(self._send(buf, dest, tag, BUFFERED))

    def Ibsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(self._send(buf, dest, tag, BUFFERED))

    def Bsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._send_init(buf, dest, tag, BUFFERED)

    def Ssend(self, buf: Any, dest: int, tag: int = 0) -> None:
        wait_for(self._send(buf, dest, tag, SYNCHRONOUS))

    def Issend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(self._send(buf, dest, tag, SYNCHRONOUS))

    def Ssend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._send_init(buf, dest, tag, SYNCHRONOUS)

    def Rsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        wait_for(self._send(buf, dest, tag, STANDARD))

    def Irsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(self._send(buf, dest, tag, STANDARD))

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
        context = self._context
        if status is not None:
            checked_status(status)
        halves_done = status is None and context.driver.fast_path.exchange(
            context, sendbuf, dest, sendtag, recvbuf, source, recvtag
        )
        if not halves_done:
            both = self._exchange(sendbuf, dest, sendtag, recvbuf, source, recvtag, False)
            wait_for(both, status)
        elif halves_done == 1:
            wait_for(self._receive(recvbuf, source, recvtag))

    def Isendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        return Request._of(self._exchange(sendbuf, dest, sendtag, recvbuf, source, recvtag, False))

    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        if status is not None:
            checked_status(status)
        wait_for(self._exchange(buf, dest, sendtag, buf, source, recvtag, True), status)

    def Isendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        return Request._of(self._exchange(buf, dest, sendtag, buf, source, recvtag, True))

    def Probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Literal[True]:
        probe(self._context, source, tag, status, True)
        return True

    def Iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return probe(self._context, source, tag, status, False)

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
        wait_for(send_object(self._context, obj, dest, tag, STANDARD, False))

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(send_object(self._context, obj, dest, tag, STANDARD, True))

    def bsend(self, obj: Any, dest: int, tag: int = 0) -> None:
        wait_for(send_object(self._context, obj, dest, tag, BUFFERED, False))

    def ibsend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(send_object(self._context, obj, dest, tag, BUFFERED, True))

    def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        wait_for(send_object(self._context, obj, dest, tag, SYNCHRONOUS, False))

    def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(send_object(self._context, obj, dest, tag, SYNCHRONOUS, True))

    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        context = self._context
        if status is not None:
            checked_status(status)
        elif buf is None:
            data = context.driver.fast_path.receive_bytes(context, source, tag)
            if data is not None:
                return unpack(data) if data else None
        return wait_for(receive_object(context, buf, source, tag), status)

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return Request._of(receive_object(self._context, buf, source, tag))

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
        context = self._context
        pattern(context, source, recvtag)  # checked first, so that an error sends nothing
        if status is not None:
            checked_status(status)
        send = send_object(context, sendobj, dest, sendtag, STANDARD, False)
        return wait_for(
            SendReceive(send, receive_object(context, recvbuf, source, recvtag)), status
        )

    def _send(self, buf: Any, dest: int, tag: int, mode: int) -> BaseRequest:
        to = destination(self._context, dest, tag)
        return DONE if to is None else send_bytes(self._context, bytes_to_send(buf), to, mode)

    def _send_init(self, buf: Any, dest: int, tag: int, mode: int) -> Prequest:
        context = self._context
        if (to := destination(context, dest, tag)) is None:
            request = Prequest._beginning(lambda: DONE)
        else:
            source = parse_buffer(buf)
            request = Prequest._beginning(lambda: send_bytes(context, source.read(), to, mode))
        method = {STANDARD: "Send_init", BUFFERED: "Bsend_init", SYNCHRONOUS: "Ssend_init"}[mode]
        return request._made_by(self, method, buf, dest, tag)

    def _receive(self, buf: Any, source: int, tag: int) -> BaseRequest:
        context = self._context
        wanted = pattern(context, source, tag)
        return DONE if wanted is None else receive(context, wanted, receive_buffer(buf))

    def _exchange(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int,
        recvbuf: Any,
        source: int,
        recvtag: int,
        copy: bool,
    ) -> BaseRequest:
        """Begin a send and a receive. `copy` is for a receive that overwrites the send buffer."""
        context = self._context
        to, wanted = destination(context, dest, sendtag), pattern(context, source, recvtag)
        buffer = None if wanted is None else receive_buffer(recvbuf)
        send = DONE
        if to is not None and not context.driver.fast_path.send(context, sendbuf, dest, sendtag):
            data = bytes_to_send(sendbuf)
            send = send_bytes(context, copy_of(data) if copy else data, to, STANDARD)
        return SendReceive(
            send, DONE if wanted is None or buffer is None else receive(context, wanted, buffer)
        )
