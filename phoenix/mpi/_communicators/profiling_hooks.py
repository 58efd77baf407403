"""Makes MPI's methods visible to `phoenix.add_hook`, which profilers and tracers use.

Only the methods that communicate or wait for other ranks are registered. This module picks them by
name, and tells the hooks how to count each call's bytes.
"""

import re
from contextlib import suppress
from types import FunctionType
from typing import Any

from phoenix._api import hooks
from phoenix.mpi._communicators.comm import Cartcomm, Comm, Intercomm, Intracomm, Topocomm
from phoenix.mpi._communicators.message import Message
from phoenix.mpi._communicators.request import Prequest, Request
from phoenix.mpi._data.buffer_arguments import parse_buffer
from phoenix.mpi._data.memory import IN_PLACE, bytes_of
from phoenix.mpi._data.pickling import pack
from phoenix.mpi._objects import error_handlers
from phoenix.mpi._startup import lifecycle
from phoenix.mpi._windows.window import Win

# These match a method's name in lower case, including its non-blocking and persistent forms.
_WITH_DATA = re.compile(
    r"i?(neighbor_)?([bsr]?send|recv|sendrecv(_replace)?|bcast|(all)?gatherv?|scatterv?|"
    r"alltoall[vw]?|(all)?reduce|reduce_scatter(_block)?|(ex)?scan)(_init)?|"
    r"r?(put|get|(get_)?accumulate)|fetch_and_op|compare_and_swap"
)
_WITHOUT_DATA = re.compile(
    r"i?(barrier(_init)?|m?probe|dup(_with_info)?)|(wait|test|start)(any|all|some)?|cancel|"
    r"clone|split(_type)?|sub|merge|allocate(_shared)?|"
    r"create(_group|_cart|_graph|_dist_graph(_adjacent)?|_intercomm|_dynamic)?|"
    r"fence|post|complete|(un)?lock(_all)?|flush(_local)?(_all)?|sync"
)
_DATA_NAMES = ("buf", "sendbuf", "origin", "obj", "sendobj", "recvbuf")


def _data_arguments(call: hooks.Operation) -> list[Any]:
    """Return the arguments that may hold the call's data: the first, and any given by keyword."""
    named = [call.kwargs[name] for name in _DATA_NAMES if name in call.kwargs]
    return [*call.args[:1], *named]


def _buffer_bytes(call: hooks.Operation) -> int:
    """Return the size of the send buffer, or of the receive buffer if the call sends none."""
    for spec in (*_data_arguments(call), *call.args[1:2]):
        if spec is not None and spec is not IN_PLACE:
            with suppress(Exception):  # the call itself says what is wrong with it
                return parse_buffer(spec).nbytes
            with suppress(Exception):  # a form with counts and displacements
                return len(bytes_of(spec[0]))
    return 0


def _pickle_bytes(call: hooks.Operation) -> int:
    """Return the pickled size of the object that the call sent, or else of the one it received."""
    is_receive = call.name.endswith((".recv", ".irecv", "wait", "waitall"))
    values = [*([] if is_receive else _data_arguments(call)), call.result]
    obj = next((value for value in values if value is not None), None)
    if obj is not None and not isinstance(obj, Request):
        with suppress(Exception):
            packed = pack(obj)
            return len(packed) if isinstance(packed, bytes) else sum(map(len, packed))
    return 0


def _world_rank(_: object) -> int | None:
    return lifecycle.engine().rank if lifecycle.has_begun() else None


def _hook_kind(shown_as: str, name: str) -> hooks.OperationKind | None:
    """Describe the method `name` for the hooks, or return None if they should not see it."""
    count_bytes = None
    if _WITH_DATA.fullmatch(name.lower()) or name in ("wait", "waitall"):
        count_bytes = _pickle_bytes if name.islower() else _buffer_bytes
    elif not _WITHOUT_DATA.fullmatch(name.lower()):
        return None
    return hooks.OperationKind(f"MPI.{shown_as}.{name}", count_bytes, _world_rank)


def cover() -> None:
    """Register the communicating methods of all public classes and their bases."""
    done: set[type] = {object}
    for public in (Comm, Intracomm, Intercomm, Topocomm, Cartcomm, Request, Prequest, Message, Win):
        shown_as = "Comm" if issubclass(public, Comm) else public.__name__
        for cls in set(public.__mro__) - done:
            done.add(cls)
            hooks.hook_methods(
                cls,
                [
                    (name, kind)
                    for name, method in vars(cls).items()
                    if isinstance(method, FunctionType | classmethod)
                    and (kind := _hook_kind(shown_as, name))
                ],
            )
    hooks.FORWARDING_CODE.add(error_handlers._guarded.__code__)
