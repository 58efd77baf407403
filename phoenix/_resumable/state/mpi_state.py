"""Saves and restores a rank's MPI: its handles, open requests, windows and waiting messages.

A snapshot is taken when no message is in flight, so all of this state is in the rank. A
communicator's context has the same id in a replay. The context is therefore refilled in place,
which also serves the handles that libraries hold. Pickles name the loading functions by their tags,
so their arguments must never change.
"""

import copy
import time
from dataclasses import astuple
from typing import Any

import numpy as np

from phoenix._codec.array_views import address_of
from phoenix._codec.user_classes import UnsendableValue
from phoenix._comm.blocking.collective import CollectiveRequest
from phoenix._comm.blocking.driver import BlockingContext, BlockingDriver
from phoenix._comm.endpoint import Context
from phoenix._comm.rendezvous import BufferSend
from phoenix._comm.request import DONE, BaseRequest, ConditionRequest, FinishedRequest, SendReceive
from phoenix._tags import stored_as
from phoenix.errors import CheckpointError
from phoenix.mpi._communicators import bsend_buffer
from phoenix.mpi._communicators.base import CommBase, CommState
from phoenix.mpi._communicators.comm import COMM_SELF, COMM_WORLD
from phoenix.mpi._communicators.graphs import DistGraph, Graph
from phoenix.mpi._communicators.message import Message, _MessageState
from phoenix.mpi._communicators.request import Request, _RequestState
from phoenix.mpi._communicators.send_receive import MatchedProbe, MpiReceive
from phoenix.mpi._communicators.topology import CartGrid
from phoenix.mpi._data.datatypes import BY_NAME
from phoenix.mpi._data.layout import Runs
from phoenix.mpi._data.typed_buffer import TypedBuffer
from phoenix.mpi._objects import handles
from phoenix.mpi._objects.constants import GRAPH, WIN_FLAVOR_DYNAMIC
from phoenix.mpi._objects.errors import MPIError
from phoenix.mpi._objects.groups import Group
from phoenix.mpi._objects.handles import Errhandler, Handle
from phoenix.mpi._startup import environment, lifecycle
from phoenix.mpi._windows.protocol import WindowState
from phoenix.mpi._windows.window import Win

_COMM_FIELDS = ("name", "attributes", "errhandler", "hints", "groups_made")
_RECEIVE_FIELDS = ("done", "size", "value", "is_cancelled")


def windows_of(driver: BlockingDriver) -> dict[int, WindowState]:
    """The rank's windows, by the id of each one's own communicator."""
    handlers = {id: each.active_handler for id, each in list(driver.endpoint.contexts.items())}
    owners = {id: getattr(handler, "__self__", None) for id, handler in handlers.items()}
    return {id: owner for id, owner in owners.items() if isinstance(owner, WindowState)}


def shared_memory_of(window: WindowState) -> list[Any]:
    """Arrays over the memory that a window shares with other ranks, which cannot be replaced."""
    return [np.frombuffer(share, np.uint8) for share in window.shares if share]


def window_obstacle(driver: BlockingDriver, known: set[int]) -> str:
    """Why the windows cannot be saved, if so. `known` has those that the loop began with."""
    windows = windows_of(driver)
    if any(window.flavor == WIN_FLAVOR_DYNAMIC for window in windows.values()):
        return "a dynamic window holds addresses, which a restore changes; use Win.Create"
    if windows.keys() - known:
        return "a window that the loop made is still open; make it before the loop, or free it"
    return ""


def save(driver: BlockingDriver) -> dict[str, Any]:
    """Return the state that no handle leads to, for the object graph."""
    contexts = driver.endpoint.all_contexts()
    return {
        "contexts": [
            (each, each.matcher.snapshot(), each.collectives.export(), list(each.matcher.posted))
            for each in contexts
        ],
        "freed": [each.id for each in contexts if each.id not in driver.endpoint.contexts],
        "rendezvous": driver.rendezvous.snapshot(),
        "windows": {id: window.snapshot() for id, window in windows_of(driver).items()},
        "predefined": [_fields(comm._state, _COMM_FIELDS) for comm in (COMM_WORLD, COMM_SELF)],
        "keyvals": dict(handles._keyvals),
        "bsend_bytes": bsend_buffer.attached_size(),
        "time": environment.Wtime(),
    }


def restore(driver: BlockingDriver, saved: dict[str, Any]) -> None:
    """Replace the replay's messages and requests with those of `save`, once they are loaded."""
    with driver.lock:
        windows = windows_of(driver)
        for id, state in saved["windows"].items():
            window = windows[id]
            for share, loaded in zip(shared_memory_of(window), state["shares"], strict=True):
                if address_of(share) != address_of(loaded):
                    raise CheckpointError("a shared window has another size than it had")
            window.restore(state)
        driver.abandon_operations()
        driver.endpoint.keep_only([context for context, *_ in saved["contexts"]])
        for context, matcher, log, posted in saved["contexts"]:
            driver.endpoint.refill(context, matcher, log)
            context.matcher.posted = posted
            if context.id in saved["freed"]:
                driver.endpoint.free(context)
        driver.rendezvous.restore(saved["rendezvous"])
    for comm, fields in zip((COMM_WORLD, COMM_SELF), saved["predefined"], strict=True):
        vars(comm._state).update(fields)
        if lifecycle.has_begun():
            comm.Set_errhandler(fields["errhandler"])
    handles._keyvals.update(saved["keyvals"])
    bsend_buffer.restore_attached(saved["bsend_bytes"])
    environment.set_time(saved["time"], at=time.perf_counter())


def reduce(value: Any) -> Any:
    """Say how to pickle one of MPI's objects, or return None for anything else."""
    if isinstance(value, Handle):
        return _reduce_handle(value)
    if isinstance(value, BaseRequest):
        return _reduce_operation(value)
    match value:
        case Context() if value.joint is not None:
            return _inter_context, (value.id, tuple(value.members), value.joint)
        case Context():
            return _context, (
                value.id,
                tuple(value.members),
                bool(value.members) and value.is_world,
            )
        case CommState(topology=Graph() | DistGraph() as graph):
            arguments = value.context, graph.kind, astuple(graph)
            return _graph_comm_state, arguments, _fields(value, _COMM_FIELDS)
        case CommState():
            grid = value.topology and tuple(value.topology)
            return _comm_state, (value.context, grid), _fields(value, _COMM_FIELDS)
        case _RequestState():
            return _request_state, (value.made_by,), {"operation": value.operation}
        case _MessageState():
            return _message_state, (value.probe,)
        case TypedBuffer() if value.view is None:
            runs = value._runs.starts, value._runs.lengths, value._runs.loops
            return _buffer_with_gaps, (value._memory, value._origin, runs, value.nbytes)
        case TypedBuffer():
            return memoryview, (value.view,)
    return None


def _fields(value: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names}


def _reduce_handle(handle: Handle) -> Any:
    cls, state = type(handle), handle._state
    # Phoenix's own attributes of a handle are private, and a handler's wrappers are callable.
    own = {
        name: each
        for name, each in vars(handle).items()
        if name not in ("_state", "_context", "_errhandler")
        and not callable(getattr(cls, name, None))
    }
    if constant := handle._constant():
        is_original = handles.predefined(constant) is handle
        return _predefined, (constant, None if is_original else cls), own or None
    if isinstance(handle, CommBase | Request | Message):
        return _handle, (cls, state), own or None
    if isinstance(handle, Win):
        return _window, (cls, state.context.id, handle._errhandler), own or None
    if isinstance(handle, Group):
        return _group, (cls, state.members), own or None
    if isinstance(handle, Errhandler):
        return _errhandler, (state.function,)
    return None  # a datatype, an operation or an Info pickles itself


def _reduce_operation(operation: BaseRequest) -> Any:
    match operation:
        case MpiReceive():
            arguments = operation.context, operation.source, operation.tag, operation.buffer
            is_probe = isinstance(operation, MatchedProbe)
            return (
                _receive,
                (*arguments, operation.room, is_probe),
                _fields(operation, _RECEIVE_FIELDS),
            )
        case BufferSend() if operation.data is not None:
            return _send, (operation.context, operation.dest, operation.tag, operation.data)
        case BufferSend():
            return _finished, (None, None)
        case SendReceive():
            return _send_receive, (operation.send, operation.receive)
        case FinishedRequest() | CollectiveRequest() | ConditionRequest():
            try:
                return _finished, (copy.copy(operation).result(), None)
            except MPIError as error:
                return _finished, (None, error)
    raise UnsendableValue(operation, "complete the request before the iteration ends")


# Loading.


def _driver() -> BlockingDriver:
    context: BlockingContext | None = COMM_WORLD._state.context
    if context is None:
        raise CheckpointError("MPI was first initialized inside the loop; do that before it")
    return context.driver


@stored_as("phoenix.resumable.mpi:context")
def _context(id: int, members: tuple[int, ...], is_world: bool) -> BlockingContext:
    return _driver().bind(id, members, is_world) if members else _driver().endpoint.context(id)


@stored_as("phoenix.resumable.mpi:inter_context")
def _inter_context(id: int, remote: tuple[int, ...], joint: BlockingContext) -> BlockingContext:
    return _driver().bind_inter(id, remote, joint)


@stored_as("phoenix.resumable.mpi:graph_comm_state")
def _graph_comm_state(context: BlockingContext, kind: int, fields: tuple[Any, ...]) -> CommState:
    state = CommState()
    state.context, state.topology = context, (Graph if kind == GRAPH else DistGraph)(*fields)
    return state


@stored_as("phoenix.resumable.mpi:comm_state")
def _comm_state(context: BlockingContext, grid: tuple[Any, ...] | None) -> CommState:
    state = CommState()
    state.context, state.topology = context, grid and CartGrid(*grid)
    return state


@stored_as("phoenix.resumable.mpi:request_state")
def _request_state(made_by: tuple[Any, ...] | None) -> Any:
    if made_by is None:
        return _RequestState()
    comm, method, arguments, keywords = made_by
    return getattr(comm, method)(*arguments, **keywords)._state


@stored_as("phoenix.resumable.mpi:message_state")
def _message_state(probe: MatchedProbe | None) -> Any:
    return _MessageState(probe)


@stored_as("phoenix.resumable.mpi:predefined")
def _predefined(constant: str, cls: type[Handle] | None) -> Handle:
    original = handles.predefined(constant)
    return original if cls is None else _handle(cls, original._state)


@stored_as("phoenix.resumable.mpi:handle")
def _handle(cls: type[Handle], state: Any) -> Handle:
    handle = cls._from_state(state)
    if isinstance(handle, CommBase) and state is not None:
        handle._set_errhandler(state.errhandler)
    return handle


@stored_as("phoenix.resumable.mpi:window")
def _window(cls: type[Win], id: int, errhandler: Errhandler) -> Win:
    if (state := windows_of(_driver()).get(id)) is None:
        raise CheckpointError("the replay has not made one of the windows that the loop began with")
    window = cls._from_state(state)
    window.Set_errhandler(errhandler)
    return window


@stored_as("phoenix.resumable.mpi:group")
def _group(cls: type[Group], members: tuple[int, ...]) -> Group:
    return cls._of(members)


@stored_as("phoenix.resumable.mpi:errhandler")
def _errhandler(function: Any) -> Errhandler:
    return Errhandler._calling(function)


@stored_as("phoenix.resumable.mpi:buffer_with_gaps")
def _buffer_with_gaps(memory: memoryview, origin: int, runs: Any, nbytes: int) -> TypedBuffer:
    buffer = TypedBuffer(None, nbytes, nbytes, BY_NAME["BYTE"])
    buffer._memory, buffer._origin, buffer._runs = memory, origin, Runs(*runs)
    return buffer


@stored_as("phoenix.resumable.mpi:receive")
def _receive(
    context: BlockingContext, source: Any, tag: Any, buffer: Any, room: int, is_probe: bool
) -> MpiReceive:
    if is_probe:
        return MatchedProbe(context, source, tag)
    return MpiReceive(context, source, tag, buffer, room)


@stored_as("phoenix.resumable.mpi:send")
def _send(context: BlockingContext, dest: int, tag: int, data: memoryview) -> BufferSend:
    return BufferSend(context, dest, tag, data)


@stored_as("phoenix.resumable.mpi:send_receive")
def _send_receive(send: BaseRequest, receive: BaseRequest) -> SendReceive:
    return SendReceive(send, receive)


@stored_as("phoenix.resumable.mpi:finished")
def _finished(value: Any, error: BaseException | None) -> BaseRequest:
    return DONE if value is None and error is None else FinishedRequest(value, error)
