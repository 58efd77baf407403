"""A rank's attributes to and from a sendable form.

Communicators and requests mean something only to their own rank. So attributes are encoded here,
where that rank is known, and travel as bytes; anywhere else, the two types are refused.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias, cast

import numpy as np

from phoenix import _codec as codec
from phoenix._codec.classes import attributes
from phoenix._codec.exceptions import pack_exception, unpack_exception
from phoenix._comm.matching import ANY, Wildcard
from phoenix._ranks.comm import Comm
from phoenix._ranks.link import WORLD, Link, Seat
from phoenix._ranks.rank import Rank
from phoenix._ranks.request import Operation, Request
from phoenix._ranks.sharing import find_sharing
from phoenix.errors import NotSendableError, UsageError

# Each attribute's encoded body, and arrays of bytes that borrow its large buffers.
Packed: TypeAlias = dict[str, tuple[bytes, list[Any]]]

_ADVICE = "or name it in `transient` and rebuild it in `arrived`"


@dataclass
class _Move:
    """The rank that is being packed or unpacked."""

    seat: Seat
    receives: Sequence[Operation]  # still open, in the order started
    requests: list[Request[Any]]  # those met in packing; in unpacking, one for each receive
    comms: dict[str, Comm] = field(default_factory=dict)


_moving: ContextVar[_Move] = ContextVar("moving")


def pack(rank: Rank, seat: Seat, receives: Sequence[Operation] = ()) -> Packed:
    """Raises if a move would change the state. It borrows large arrays, so is a cheap check."""
    return _pack(rank, _Move(seat, receives, []))


def holds_open_requests(rank: Rank, seat: Seat) -> bool:
    """Whether every open request is in an attribute that is saved."""
    move = _Move(seat, (), [])
    with suppress(UsageError):
        _pack(rank, move)
    operations = {request._operation for request in move.requests}
    requests = seat.requests
    return set(requests.uncollected) <= set(move.requests) and set(requests.unsettled) <= operations


def _pack(rank: Rank, move: _Move) -> Packed:
    seat = move.seat
    who = f"rank {seat.endpoint.rank} ({type(rank).__qualname__}) could not move"
    kept = {name: value for name, value in attributes(rank).items() if name not in rank.transient}
    packed: Packed = {}
    refusals = []
    with _during(move):
        for name, value in kept.items():
            try:
                body, buffers = codec.encode(value)
            except NotSendableError as error:
                refusals.append(f"self.{name}: {error}")
            else:
                packed[name] = body, [np.frombuffer(buffer, np.uint8) for buffer in buffers]
    if refusals:
        raise NotSendableError(
            "\n  ".join([f"{who}. Make each of these sendable, {_ADVICE}:", *refusals])
        )
    sharing = find_sharing(kept, ignored=(Comm, Request))
    if sharing:
        raise UsageError(f"{who}: {sharing}, and a move would part them. Copy one, {_ADVICE}")
    return packed


def unpack(kind: type[Rank], packed: Packed, seat: Seat, requests: list[Request[Any]]) -> Rank:
    rank = kind.__new__(kind)
    with _during(_Move(seat, (), requests)):
        for name, (body, buffers) in packed.items():
            value = codec.decode(body, [memoryview(buffer) for buffer in buffers])
            object.__setattr__(rank, name, value)
    return rank


@contextmanager
def _during(move: _Move) -> Iterator[None]:
    token = _moving.set(move)
    try:
        yield
    finally:
        _moving.reset(token)


def _check_moving(what: str) -> None:
    if _moving.get(None) is None:
        raise NotSendableError(f"a {what} belongs to its rank, and travels only in its attributes")


def _encode_comm(comm: Comm) -> tuple[str, list[int]]:
    _check_moving("Comm")
    link = comm._link
    return link.name, [] if link.name == WORLD else list(link.members)


def _decode_comm(encoded: tuple[str, list[int]]) -> Comm:
    name, members = encoded
    seat, comms = _moving.get().seat, _moving.get().comms
    if name not in comms:
        comms[name] = Comm(seat.world() if name == WORLD else Link(seat, name, members))
    return comms[name]


def _encode_request(request: Request[Any]) -> Any:
    """Its outcome; or, in a checkpoint, its place among the rank's open receives."""
    _check_moving("Request")
    move = _moving.get()
    move.requests.append(request)
    if request._operation in move.receives:
        return move.receives.index(request._operation)
    result, error = request._operation.result, request._operation.error
    return result, None if error is None else pack_exception(error, "the rank's earlier peer")


def _decode_request(outcome: tuple[Any, Any] | int) -> Request[Any]:
    if isinstance(outcome, int):
        return _moving.get().requests[outcome]
    result, error = outcome
    requests = _moving.get().seat.requests
    operation = Operation(requests, result)
    if error is not None:
        operation.error = cast(Exception, unpack_exception(error))
    return Request(operation, requests)


codec.register_type(Comm, _encode_comm, _decode_comm)
codec.register_type(Request, _encode_request, _decode_request)
codec.register_type(Wildcard, lambda _: None, lambda _: ANY)
