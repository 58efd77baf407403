"""The methods that `phoenix.add_hook` wraps: those that communicate, or wait for others."""

import re
from contextlib import suppress
from types import FunctionType
from typing import Any

from phoenix._api import hooks
from phoenix.mpi._communicators.comm import Comm, Intracomm
from phoenix.mpi._communicators.message import Message
from phoenix.mpi._communicators.request import Prequest, Request
from phoenix.mpi._communicators.topology import Cartcomm, Topocomm
from phoenix.mpi._data.buffers import span
from phoenix.mpi._data.memory import IN_PLACE, bytes_of
from phoenix.mpi._data.pickling import pack
from phoenix.mpi._objects import error_handlers as interpose
from phoenix.mpi._startup import lifecycle as life
from phoenix.mpi._windows.window import Win

# Names are matched in lower case, with their non-blocking and persistent forms.
_WITH_DATA = re.compile(
    r"i?(neighbor_)?([bsr]?send|recv|sendrecv(_replace)?|bcast|(all)?gatherv?|scatterv?|"
    r"alltoall[vw]?|(all)?reduce|reduce_scatter(_block)?|(ex)?scan)(_init)?|"
    r"r?(put|get|(get_)?accumulate)|fetch_and_op|compare_and_swap"
)
_WITHOUT_DATA = re.compile(
    r"i?(barrier(_init)?|m?probe|dup(_with_info)?)|(wait|test|start)(any|all|some)?|cancel|"
    r"clone|split(_type)?|sub|create(_group|_cart|_dynamic)?|allocate(_shared)?|"
    r"fence|post|complete|(un)?lock(_all)?|flush(_local)?(_all)?|sync"
)
_DATA_NAMES = ("buf", "sendbuf", "origin", "obj", "sendobj", "recvbuf")


def _given(call: hooks.Operation) -> list[Any]:
    named = [call.kwargs[name] for name in _DATA_NAMES if name in call.kwargs]
    return [*call.args[:1], *named]


def _buffer_bytes(call: hooks.Operation) -> int:
    """Of the buffer that is sent, or without one of the buffer that receives."""
    for spec in (*_given(call), *call.args[1:2]):
        if spec is not None and spec is not IN_PLACE:
            with suppress(Exception):  # the call itself says what is wrong with it
                return span(spec).nbytes
            with suppress(Exception):  # a form with counts and displacements
                return len(bytes_of(spec[0]))
    return 0


def _pickle_bytes(call: hooks.Operation) -> int:
    is_receive = call.name.endswith((".recv", ".irecv", "wait", "waitall"))
    values = [*([] if is_receive else _given(call)), call.result]
    obj = next((value for value in values if value is not None), None)
    if obj is not None and not isinstance(obj, Request):
        with suppress(Exception):
            packed = pack(obj)
            return len(packed) if isinstance(packed, bytes) else sum(map(len, packed))
    return 0


def _world_rank(_: object) -> int | None:
    return life.engine().rank if life.has_begun() else None


def _kind(shown_as: str, name: str) -> hooks.Kind | None:
    weigh = None
    if _WITH_DATA.fullmatch(name.lower()) or name in ("wait", "waitall"):
        weigh = _pickle_bytes if name.islower() else _buffer_bytes
    elif not _WITHOUT_DATA.fullmatch(name.lower()):
        return None
    return hooks.Kind(f"MPI.{shown_as}.{name}", weigh, _world_rank)


def cover() -> None:
    done: set[type] = {object}
    for public in (Comm, Intracomm, Topocomm, Cartcomm, Request, Prequest, Message, Win):
        shown_as = "Comm" if issubclass(public, Comm) else public.__name__
        for cls in set(public.__mro__) - done:
            done.add(cls)
            hooks.cover(
                cls,
                [
                    (name, kind)
                    for name, method in vars(cls).items()
                    if isinstance(method, FunctionType | classmethod)
                    and (kind := _kind(shown_as, name))
                ],
            )
    hooks.PASSAGES.add(interpose._guarded.__code__)
