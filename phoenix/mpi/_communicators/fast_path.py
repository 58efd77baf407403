"""Sets up the C extension's fast path for a rank, and plans the collectives that it may run.

The methods of `Comm` try `driver.fast_path` first, and go on in Python if it declines.
docs/design/native.md says when it does.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Final, Literal

import numpy as np

from phoenix import _limits, _native
from phoenix._comm.blocking.driver import BlockingContext, BlockingDriver
from phoenix._comm.blocking.schedule import Schedule, record
from phoenix._comm.collectives.allreduce import ALLREDUCE
from phoenix._comm.collectives.bcast import algorithm_called, is_segmented
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.reduce_ops import Combiner
from phoenix._comm.matching import ANY
from phoenix._comm.request import DONE
from phoenix.mpi._communicators import algorithm_choice, reductions
from phoenix.mpi._communicators.algorithm_choice import SMALL_PAYLOAD_BYTES
from phoenix.mpi._communicators.request import Request, _RequestState
from phoenix.mpi._communicators.send_receive import MpiReceive
from phoenix.mpi._data.buffer_arguments import BY_DTYPE, contiguous_bytes
from phoenix.mpi._data.layout import DatatypeState
from phoenix.mpi._data.memory import IN_PLACE
from phoenix.mpi._data.ops import MAX, MIN, PROD, SUM, BuiltinOp
from phoenix.mpi._objects.errors import MPIError

if _native.IS_COMPILED:
    from phoenix._native import _datapath

# How long the extension waits for a frame before it leaves the wait to Python. It keeps the GIL
# meanwhile, and looks at only one link.
_PATIENCE_NS: Final = 100_000
_MOST_SCHEDULES: Final = 1024
_OPS_ON_FLOATS: Final = [op._state for op in (SUM, PROD, MIN, MAX)]


@dataclass(frozen=True, kw_only=True)
class FastPathParts:
    """The Python objects that the extension works with. _native/fast_path.h has the same list."""

    lock: object  # the driver's, which is taken first
    transport_lock: object
    # Attributes of the transport, the driver and its parts, under their own names.
    links: dict[int, Any]
    events: object
    note_attention: Callable[[], None]
    peers: list[int | None]
    sent: dict[int, int]
    received: dict[int, int]
    sleepers: dict[int, Any]
    meter: object
    poll: Callable[[bool], bool]
    send_frame: Callable[..., None]
    failed: dict[int, Any]
    unraised: dict[int, Any]
    unfinished: dict[int, Any]
    plan: Callable[..., object]  # `_Planner.plan`
    patience_ns: int
    # What is the same for every rank.
    array_type: type = np.ndarray
    receive_type: type = MpiReceive
    request_type: type = Request
    state_type: type = _RequestState
    done: object = DONE
    wildcard: object = ANY
    in_place: object
    datatypes: dict[Any, Any]
    contiguous_bytes: Callable[[Any], memoryview | None]
    eager_bytes: int = _limits.EAGER_BYTES
    remembered_collectives: int = _limits.REMEMBERED_COLLECTIVES


def install(driver: BlockingDriver) -> None:
    """Give the driver a fast path, unless there is no extension or every frame must be recorded."""
    table, job = driver.transport.open_to_extension(), driver.job
    if not _native.IS_COMPILED or table is None or job.message_recorder is not None:
        return
    parts = FastPathParts(
        lock=driver.lock,
        transport_lock=table.lock,
        links=table.links,
        events=table.events,
        note_attention=table.note_attention,
        peers=driver.peers,
        sent=job.sent,
        received=job.received,
        sleepers=driver.engine.sleepers,
        meter=job.meter,
        poll=driver.engine.poll,
        send_frame=driver.send_bytes,
        failed=driver.failures.failed,
        unraised=driver.failures.unraised,
        unfinished=driver.unfinished,
        plan=_Planner().plan,
        patience_ns=_PATIENCE_NS if job.has_a_core else 0,
        in_place=IN_PLACE,
        datatypes=BY_DTYPE,
        contiguous_bytes=contiguous_bytes,
    )
    driver.fast_path = _datapath.FastPath(parts)


class _Planner:
    """Records a call's schedule when it is made for the second time, since many are made once."""

    def __init__(self) -> None:
        self._schedules: dict[tuple[Any, ...], Schedule | Literal[False] | None] = {}

    def plan(
        self, context: BlockingContext, name: str, op: Any, datatype: Any, size_or_root: int
    ) -> Schedule | Literal[False] | None:
        """Return the call's schedule, False if it never has one, or None if it has none yet.

        `op` and `datatype` are the states behind the program's handles.
        """
        if context.joint is not None or (op is not None and type(op) is not BuiltinOp):
            return False
        if len(self._schedules) > _MOST_SCHEDULES:
            self._schedules.clear()
        key = context.id, name, op, datatype, size_or_root
        if key not in self._schedules:
            self._schedules[key] = None
        elif self._schedules[key] is None:
            self._schedules[key] = _schedule_of(context, *key[1:]) or False
        return self._schedules[key]


def _schedule_of(
    context: BlockingContext, name: str, op: BuiltinOp | None, datatype: Any, size_or_root: int
) -> Schedule | None:
    """Return None for a call that is wrong, or that only Python can do."""
    if name == "Barrier":
        barrier = algorithm_choice.for_barrier(context.size, context.network)
        return record(context, "Barrier()", lambda channel, *_: barrier(channel), None)
    if name in ("Bcast", "bcast") and 0 <= size_or_root < context.size:
        return _broadcast(context, name, size_or_root)
    if name == "Allreduce" and op is not None:
        return _allreduce(context, op, datatype, size_or_root)
    if name == "allreduce" and op is not None and op in _OPS_ON_FLOATS:
        run = algorithm_choice.for_objects(context.size, context.network, is_pure=True)
        return _reduction(context, f"allreduce(op={op.name})", run, [0.0], op, "float64")
    return None


def _broadcast(context: BlockingContext, name: str, root: int) -> Schedule | None:
    algorithm = algorithm_choice.for_small_broadcast(context.size, context.network)
    if is_segmented(algorithm):
        return None

    def run(channel: Channel, value: Any, _: Combiner) -> Awaitable[Any]:
        channel.plan = algorithm, None
        return algorithm_called(algorithm)(channel, value, root)

    return record(context, f"{name}(root={root})", run, b"", most_bytes=SMALL_PAYLOAD_BYTES)


def _allreduce(
    context: BlockingContext, op: BuiltinOp, datatype: DatatypeState, nbytes: int
) -> Schedule | None:
    if not 0 < nbytes < algorithm_choice.POSTED_ALLREDUCE_BYTES:
        return None
    try:
        dtype, reducer = op.dtype_for(datatype), reductions.builtin_reducer(op, datatype, nbytes)
    except MPIError:
        return None
    sample = reducer.vector(memoryview(bytes(nbytes)))
    is_array = type(sample) is np.ndarray
    run = algorithm_choice.best(ALLREDUCE, context.size, context.network, nbytes, is_array)
    if run is ALLREDUCE.by_name["rabenseifner"].run:  # it cuts the value up
        return None
    signature = reductions.allreduce_signature(nbytes // datatype.size, reducer)
    return _reduction(context, signature, run, sample, op, dtype.name)


def _reduction(
    context: BlockingContext,
    signature: str,
    run: Callable[..., Awaitable[Any]],
    sample: Any,
    op: BuiltinOp,
    dtype: str,
) -> Schedule | None:
    number = _datapath.find_reduction(f"{op.ufunc.__name__} {dtype}")
    if number is None:
        return None
    return record(context, signature, lambda *arguments: run(*arguments, None), sample, number)
