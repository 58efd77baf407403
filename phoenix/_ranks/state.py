"""Converts a rank's attributes and open receives to a sendable form, and back.

A `Comm` or a `Request` means something only to its own rank. So attributes are encoded here, where
that rank is known, and travel as bytes. Anywhere else, the codec refuses those two types.

Attributes that are plain and share nothing are encoded one by one, so such a rank never needs
pickle. Any others are saved all together, as one object graph.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from phoenix import _codec as codec
from phoenix._codec import object_graph
from phoenix._codec.encoder import explained
from phoenix._codec.exceptions import pack_exception, unpack_exception
from phoenix._codec.user_classes import UnsendableValue, attributes
from phoenix._comm.async_driver import AsyncDriver, StartedRequest
from phoenix._comm.endpoint import Context
from phoenix._comm.groups import PackedMembers
from phoenix._comm.matching import ANY, Receive, Wildcard
from phoenix._comm.request import BaseRequest, FinishedRequest
from phoenix._ranks.comm import Comm
from phoenix._ranks.rank import Rank
from phoenix._ranks.request import Request
from phoenix._ranks.shared_state_check import find_sharing
from phoenix.errors import NotSendableError, UsageError

# Each attribute's encoded body, and its large buffers as arrays of bytes, which are not copies.
PackedAttributes: TypeAlias = dict[str, tuple[bytes, list[Any]]]
# Two keys that no attribute can have: for the graph of all attributes, and for PyTorch's modes.
GRAPH, TORCH_MODES = "<graph>", "<torch modes>"
# The key by which the graph refers to the rank itself.
OWN_RANK = "rank"

# A started receive that is still open: its context id, its communicator's world ranks or [] for the
# world, "recv", "status" or "probe", its source, and its tag. None stands for ANY.
SavedReceive: TypeAlias = tuple[str, PackedMembers, str, int | None, int | None]

_ADVICE = "or name it in `transient` and rebuild it in `arrived`"


@dataclass
class _Packing:
    """What encoding or decoding a `Comm` or a `Request` needs to know about its rank."""

    driver: AsyncDriver
    receives: dict[BaseRequest, int]  # those still open, numbered in the order started
    requests: list[Request[Any]]  # those met in packing; in unpacking, one for each receive
    comms: dict[str, Comm] = field(default_factory=dict)


_packing: ContextVar[_Packing] = ContextVar("packing")


def pack(rank: Rank, driver: AsyncDriver, receives: Sequence[BaseRequest] = ()) -> PackedAttributes:
    """Encode a rank's attributes. Raises UsageError if they could not move as they are.

    The result refers to large arrays without copying them, so this also serves as a cheap check.
    `receives` are the rank's open receives, as `open_receives` lists them.
    """
    numbers = {receive: number for number, receive in enumerate(receives)}
    return _pack(rank, _Packing(driver, numbers, []))


def holds_open_requests(rank: Rank, driver: AsyncDriver) -> bool:
    """Whether every open request of the rank is held in an attribute that is not transient."""
    packing = _Packing(driver, {}, [])
    with suppress(UsageError):
        _pack(rank, packing)
    operations = {request._operation for request in packing.requests}
    return set(driver.uncollected) <= set(packing.requests) and set(driver.unsettled) <= operations


def _pack(rank: Rank, packing: _Packing) -> PackedAttributes:
    kept = {name: value for name, value in attributes(rank).items() if name not in rank.transient}
    who = f"rank {packing.driver.rank} ({type(rank).__qualname__}) could not move"
    with _during(packing):
        try:
            packed = {name: pack_value(value) for name, value in kept.items()}
        except NotSendableError:
            packed, sharing = None, None
        else:
            sharing = find_sharing(kept, ignored=(Comm, Request))
        if packed is not None and sharing is None:
            return packed
        if codec.is_pickle_allowed():
            with suppress(NotSendableError):
                return {GRAPH: _pack_graph(kept, rank)}
        elif sharing:
            raise UsageError(
                f"{who}: {sharing}, and a move would part them. Run without --no-pickle, copy "
                f"one, {_ADVICE}"
            )
        heading = f"{who}. Make each of these sendable, {_ADVICE}:"
        raise NotSendableError("\n  ".join([heading, *_refusals(kept, rank)]))


def pack_value(value: object) -> tuple[bytes, list[Any]]:
    """Encode one entry of `PackedAttributes`, which must be a plain value."""
    body, buffers = codec.encode(value, only_plain=True)
    return body, [np.frombuffer(buffer, np.uint8) for buffer in buffers]


def unpack_value(packed: tuple[bytes, list[Any]]) -> Any:
    body, buffers = packed
    return codec.decode(body, [memoryview(buffer) for buffer in buffers])


def _pack_graph(root: object, rank: Rank) -> tuple[bytes, list[Any]]:
    """Encode `root` as an object graph. References to `rank` will lead to the restored rank."""
    try:
        graph = object_graph.ObjectGraph(root, {OWN_RANK: rank}, origin=root, is_state=True)
    except UnsendableValue as refusal:
        raise explained(refusal) from refusal.__cause__
    return pack_value(graph.saved())


def _refusals(kept: dict[str, Any], rank: Rank) -> list[str]:
    """Say what is wrong with each attribute that cannot be saved."""
    refusals = []
    for name, value in kept.items():
        try:
            _pack_graph(value, rank) if codec.is_pickle_allowed() else pack_value(value)
        except NotSendableError as error:
            refusals.append(f"self.{name}: {error}")
    return refusals or ["all of them together are too large, or are linked in too long a chain"]


def unpack(
    kind: type[Rank], packed: PackedAttributes, driver: AsyncDriver, requests: list[Request[Any]]
) -> Rank:
    rank = kind.__new__(kind)
    with _during(_Packing(driver, {}, requests)):
        values = {name: unpack_value(value) for name, value in packed.items()}
        if GRAPH in values:
            values = object_graph.load(values[GRAPH], {OWN_RANK: rank})
    for name, value in values.items():
        if name != TORCH_MODES:
            object.__setattr__(rank, name, value)
    return rank


def open_receives(driver: AsyncDriver) -> dict[BaseRequest, SavedReceive] | None:
    """Return a saved form of each of the rank's running receives and probes, in starting order.

    Returns None if any other kind of request is running, or if one has failed and the rank has not
    yet seen the error.
    """
    receives: dict[BaseRequest, SavedReceive] = {}
    if not driver.unsettled:
        return receives
    contexts = driver.endpoint.contexts.values()
    by_wakeup: dict[object, Receive] = {
        each.wakeup: each for context in contexts for each in context.matcher.posted
    }
    for request in driver.unsettled:
        posted = by_wakeup.get(request)
        if posted is None or not isinstance(request, StartedRequest):
            return None
        receives[request] = (
            *_identify(request.context),
            "status" if request.wants_status else "recv" if posted.consumes else "probe",
            None if posted.source is ANY else posted.source,
            None if posted.tag is ANY else posted.tag,
        )
    return receives


def start_again(driver: AsyncDriver, receive: SavedReceive) -> Request[Any]:
    """Start a saved receive on the rank's new driver."""
    id, members, kind, *pattern = receive
    comm = Comm(driver.open(id, members))
    source, tag = (ANY if part is None else part for part in pattern)
    if kind == "probe":
        return comm.start(comm.probe, source, tag)
    return comm.start(comm.recv, source, tag, kind == "status")


def _identify(context: Context[AsyncDriver, str]) -> tuple[str, PackedMembers]:
    """The arguments with which `AsyncDriver.open` makes this communicator again."""
    groups = context.driver.demultiplexer.groups
    return context.id, [] if context.is_world else groups[context.id].saved


@contextmanager
def _during(packing: _Packing) -> Iterator[None]:
    token = _packing.set(packing)
    try:
        yield
    finally:
        _packing.reset(token)


def _check_packing(what: str) -> None:
    if _packing.get(None) is None:
        raise NotSendableError(f"a {what} belongs to its rank, and travels only in its attributes")


def _encode_comm(comm: Comm) -> tuple[str, PackedMembers]:
    _check_packing("Comm")
    return _identify(comm._core.context)


def _decode_comm(encoded: tuple[str, PackedMembers]) -> Comm:
    name, members = encoded
    driver, comms = _packing.get().driver, _packing.get().comms
    if name not in comms:
        comms[name] = Comm(driver.open(name, members))
    return comms[name]


def _encode_request(request: Request[Any]) -> Any:
    """Encode a finished request as (result, error), and an open receive as its index.

    The index is into the list of open receives, which is saved beside the attributes.
    """
    _check_packing("Request")
    packing = _packing.get()
    packing.requests.append(request)
    if request._operation in packing.receives:
        return packing.receives[request._operation]
    result, error = request._operation.value, request._operation.error
    return result, None if error is None else pack_exception(error, "the rank's earlier peer")


def _decode_request(outcome: tuple[Any, Any] | int) -> Request[Any]:
    if isinstance(outcome, int):
        return _packing.get().requests[outcome]
    result, error = outcome
    finished = FinishedRequest(result, None if error is None else unpack_exception(error))
    return Request(finished, _packing.get().driver)


codec.register_type(Comm, _encode_comm, _decode_comm)
codec.register_type(Request, _encode_request, _decode_request)
codec.register_type(Wildcard, lambda _: None, lambda _: ANY)
