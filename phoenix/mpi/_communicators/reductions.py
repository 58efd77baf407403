"""MPI's buffer collectives that combine data: Reduce, Allreduce, Scan and Reduce_scatter.

They are prepared and run in two stages, as `movement` describes. A `_Reducer` converts between the
program's buffers and the vectors that the shared algorithms in `phoenix._comm.collectives` combine.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any
from zlib import crc32

import numpy as np

from phoenix._comm.collectives.allreduce import ALLREDUCE
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.reduce import REDUCE
from phoenix._comm.collectives.reduce_ops import Combiner, Vector, operation
from phoenix._comm.collectives.reduce_scatter import REDUCE_SCATTER
from phoenix._comm.collectives.scan import EXSCAN, SCAN
from phoenix._comm.collectives.selection import AlgorithmTable
from phoenix.mpi._communicators.algorithm_choice import SMALL_PAYLOAD_BYTES, best
from phoenix.mpi._communicators.data_movement import (
    PreparedCollective,
    allgather_values,
    non_root_buffer,
)
from phoenix.mpi._data.buffer_arguments import is_in_place, parse_buffer
from phoenix.mpi._data.datatypes import Datatype, integers
from phoenix.mpi._data.layout import DatatypeState
from phoenix.mpi._data.ops import SUM, Array, BuiltinOp, Op, UserOp, check_matching
from phoenix.mpi._data.typed_buffer import TypedBuffer
from phoenix.mpi._objects.errors import ERR_BUFFER, ERR_COUNT, ERR_ROOT, MPIError
from phoenix.mpi._objects.handles import checked_state

if TYPE_CHECKING:
    from phoenix.mpi._communicators.base import CommBase


_DOUBLE = struct.Struct("d")
_FLOAT_OP_NAMES: dict[Any, str] = {
    np.add: "sum",
    np.multiply: "prod",
    np.minimum: "min",
    np.maximum: "max",
}


class _Reducer:
    """Applies one operation to one datatype. Each subclass sends the data in a different form."""

    operation: Combiner
    description: str  # the datatype and operation, for the collective's signature

    def vector(self, data: memoryview) -> Vector:
        """Return a buffer's packed bytes as a vector that `operation` can combine."""
        raise NotImplementedError

    def result_buffer(self, part: TypedBuffer | None) -> Array | None:
        """Return the receive buffer as an array, if assembling the result there saves a copy."""
        return None

    def store(self, vector: Vector, part: TypedBuffer, out: Array | None) -> None:
        """Write the result to the receive buffer. `out` is what `result_buffer` returned."""
        raise NotImplementedError


class _UserOpReducer(_Reducer):
    """Reduces with a function from Op.Create, which is always given the whole buffer.

    MPI allows the buffer to be cut up, but Open MPI passes small buffers whole and programs often
    rely on that.
    """

    def __init__(self, op: UserOp, state: DatatypeState) -> None:
        datatype = Datatype._from_state(state)
        self.operation = Combiner(lambda left, right: op.combine(left, right.copy(), datatype))
        self.description = f"of {state.size} bytes, op from Op.Create"

    def vector(self, data: memoryview) -> Vector:
        return [np.frombuffer(data, np.uint8)]

    def store(self, vector: Vector, part: TypedBuffer, out: Array | None) -> None:
        part.write(vector[0])


@dataclass(frozen=True)
class _InPlaceCombiner(Combiner):
    """A combiner whose function writes its result into a third argument."""

    def _on_arrays(self, left: Array, right: Array, into: Array) -> None:
        self.function(left, right, into)  # type: ignore[call-arg]


class _ArrayReducer(_Reducer):
    """Reduces a buffer as a NumPy array, which the algorithms may cut into slices."""

    def __init__(self, op: BuiltinOp, dtype: np.dtype[Any], description: str) -> None:
        self.operation = _InPlaceCombiner(op.combine)  # type: ignore[arg-type]
        self._dtype, self.description = dtype, description

    def vector(self, data: memoryview) -> Vector:
        return np.frombuffer(data, self._dtype)

    def result_buffer(self, part: TypedBuffer | None) -> Array | None:
        return None if part is None or part.view is None else np.frombuffer(part.view, self._dtype)

    def store(self, vector: Vector, part: TypedBuffer, out: Array | None) -> None:
        if out is not None:
            out[:] = vector  # NumPy skips this if it was assembled there
        else:
            part.write(vector.view(np.uint8))


class _BytesReducer(_Reducer):
    """Reduces a small buffer as `bytes`, which are quicker to send than an array.

    The algorithms treat the bytes as they do a bare number, and never cut them up.
    """

    def __init__(self, op: BuiltinOp, dtype: np.dtype[Any], description: str) -> None:
        def combine(left: bytes, right: bytes) -> bytes:
            total = np.frombuffer(bytearray(right), dtype)
            op.combine(np.frombuffer(left, dtype), total, total)
            return total.tobytes()

        self.operation, self.description = Combiner(combine), description

    def vector(self, data: memoryview) -> Vector:
        return bytes(data)

    def store(self, vector: Vector, part: TypedBuffer, out: Array | None) -> None:
        part.write(vector[0] if type(vector) is list else vector)


class _FloatReducer(_Reducer):
    """Reduces one double as a Python float, without calling NumPy.

    Iterative programs do such a reduction at every step.
    """

    def __init__(self, name: str, description: str) -> None:
        self.operation, self.description = operation(name), description

    def vector(self, data: memoryview) -> Vector:
        return _DOUBLE.unpack(data)[0]

    def store(self, vector: Vector, part: TypedBuffer, out: Array | None) -> None:
        part.write(_DOUBLE.pack(vector[0] if type(vector) is list else vector))


def reducer_for(op: Op, part: TypedBuffer, *, is_split: bool = False) -> _Reducer:
    """Return the quickest reducer for this operation and buffer.

    `is_split` says that the caller will cut the buffer into several vectors.
    """
    state, datatype = checked_state(op, Op, "op"), part.datatype._state
    if part.nbytes < part.count * datatype.size:
        raise MPIError(ERR_BUFFER, f"the buffer is too small for {part.count} of {part.datatype!r}")
    if type(state) is UserOp:
        return _UserOpReducer(state, datatype)
    return builtin_reducer(state, datatype, None if is_split else part.nbytes)


@lru_cache(maxsize=1024)
def builtin_reducer(op: BuiltinOp, datatype: DatatypeState, nbytes: int | None) -> _Reducer:
    dtype = op.dtype_for(datatype)
    description = f"of {datatype.name if dtype.names else dtype}, op={op.name}"
    if nbytes is None or nbytes >= SMALL_PAYLOAD_BYTES:
        return _ArrayReducer(op, dtype, description)
    if nbytes == _DOUBLE.size and dtype == np.float64 and op.ufunc in _FLOAT_OP_NAMES:
        return _FloatReducer(_FLOAT_OP_NAMES[op.ufunc], description)
    return _BytesReducer(op, dtype, description)


def _parse_buffers(sendbuf: Any, recvbuf: Any) -> tuple[TypedBuffer, TypedBuffer]:
    """Return the send and receive buffers, which are the same one for IN_PLACE."""
    recv = parse_buffer(recvbuf, True)
    if is_in_place(sendbuf):
        return recv, recv
    send = parse_buffer(sendbuf)
    check_matching(send, recv)
    return send, recv


def reduce(
    self: CommBase, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0
) -> PreparedCollective:
    root = self._rank(root, ERR_ROOT)
    is_root = root == self._context.rank
    send, recv = (
        _parse_buffers(sendbuf, recvbuf) if is_root else (non_root_buffer(sendbuf, False), None)
    )
    reducer = reducer_for(op, recv or send)

    async def run(channel: Channel) -> None:
        with channel:
            channel.sign(f"Reduce({send.count} {reducer.description}, root={root})")
            total, out = reducer.vector(send.read()), reducer.result_buffer(recv)
            if channel.size > 1:
                is_array = type(total) is np.ndarray
                algorithm = best(REDUCE, channel.size, channel.network, send.nbytes, is_array)
                total = await algorithm(channel, total, reducer.operation, root, out)
        if recv is not None:
            reducer.store(total, recv, out)

    return run


def allreduce_signature(count: int, reducer: _Reducer) -> str:
    return f"Allreduce({count} {reducer.description})"


def allreduce(self: CommBase, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> PreparedCollective:
    send, recv = _parse_buffers(sendbuf, recvbuf)
    reducer = reducer_for(op, recv)

    async def run(channel: Channel) -> None:
        with channel:
            channel.sign(allreduce_signature(send.count, reducer))
            total, out = reducer.vector(send.read()), reducer.result_buffer(recv)
            if channel.size > 1:
                is_array = type(total) is np.ndarray
                algorithm = best(ALLREDUCE, channel.size, channel.network, send.nbytes, is_array)
                total = await algorithm(channel, total, reducer.operation, out)
        reducer.store(total, recv, out)

    return run


def _prefix(name: str, algorithms: AlgorithmTable) -> Callable[..., PreparedCollective]:
    """Build Scan or Exscan."""

    def prepare(self: CommBase, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> PreparedCollective:
        send, recv = _parse_buffers(sendbuf, recvbuf)
        reducer = reducer_for(op, recv)

        async def run(channel: Channel) -> None:
            with channel:
                channel.sign(f"{name}({send.count} {reducer.description})")
                vector = reducer.vector(send.read())
                algorithm = best(algorithms, channel.size, channel.network, send.nbytes, False)
                total = await algorithm(channel, vector, reducer.operation)
            if total is not None:
                reducer.store(total, recv, reducer.result_buffer(recv))

        return run

    return prepare


scan, exscan = _prefix("Scan", SCAN), _prefix("Exscan", EXSCAN)


def reduce_scatter_block(
    self: CommBase, sendbuf: Any, recvbuf: Any, op: Op = SUM
) -> PreparedCollective:
    size = self._context.size
    if is_in_place(sendbuf):
        send = recv = parse_buffer(recvbuf, True, size)
    else:
        send, recv = parse_buffer(sendbuf, False, size), parse_buffer(recvbuf, True)
        check_matching(send, recv, recv.count * size)
    return _prepare_reduce_scatter(
        "Reduce_scatter_block", send, recv, [send.count // size] * size, op
    )


def reduce_scatter(
    self: CommBase, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = SUM
) -> PreparedCollective:
    context, recv = self._context, parse_buffer(recvbuf, True)
    send = recv if is_in_place(sendbuf) else parse_buffer(sendbuf)
    if recvcounts is None and send is not recv:
        recvcounts = allgather_values(self, "Reduce_scatter()", recv.count)
    counts = checked_counts(recvcounts, context.size, context.rank, send, recv)
    return _prepare_reduce_scatter("Reduce_scatter", send, recv, counts, op)


def checked_counts(
    recvcounts: Any, size: int, rank: int, send: TypedBuffer, recv: TypedBuffer
) -> list[int]:
    """Return the counts of a Reduce_scatter, which must agree with its buffers."""
    counts = integers(recvcounts, size)
    if min(counts) < 0:
        raise MPIError(ERR_COUNT, f"a count cannot be {min(counts)}")
    check_matching(send, recv, sum(counts))
    if send is not recv and recv.count != counts[rank]:
        raise ValueError(
            f"mismatch in receive count {recv.count} and counts[{rank}] {counts[rank]}"
        )
    return counts


def describe_counts(counts: Sequence[int]) -> str:
    return str(counts) if len(counts) <= 8 else f"counts with checksum {crc32(b'%a' % counts)}"


def _prepare_reduce_scatter(
    name: str, send: TypedBuffer, recv: TypedBuffer, counts: Sequence[int], op: Op
) -> PreparedCollective:
    """Prepare a reduce-scatter that gives `counts[i]` items to rank i."""
    reducer = reducer_for(op, recv, is_split=True)
    offsets = list(accumulate((count * recv.datatype._state.size for count in counts), initial=0))
    listed = describe_counts(counts)

    async def run(channel: Channel) -> None:
        with channel:
            channel.sign(f"{name}({listed} {reducer.description})")
            data = send.read()
            blocks = [
                reducer.vector(data[offsets[i] : offsets[i + 1]]) for i in range(channel.size)
            ]
            algorithm = best(REDUCE_SCATTER, channel.size, channel.network, len(data), True)
            total = await algorithm(channel, blocks, reducer.operation)
        reducer.store(total, recv, None)

    return run
