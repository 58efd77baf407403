"""The collectives that reduce buffers, as plans (see `_movement`)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any
from zlib import crc32

import numpy as np

from phoenix._comm.collectives.algorithms import Algorithms
from phoenix._comm.collectives.allreduce import ALLREDUCE
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.reduce import REDUCE
from phoenix._comm.collectives.reduce_scatter import REDUCE_SCATTER
from phoenix._comm.collectives.scan import EXSCAN, SCAN
from phoenix.mpi._communicators.algorithms import best
from phoenix.mpi._communicators.movement import Plan, agree, away_from_root
from phoenix.mpi._data.buffers import Span, is_in_place, span
from phoenix.mpi._data.datatypes import integers
from phoenix.mpi._data.ops import SUM, Op, check_alike
from phoenix.mpi._data.reducers import reducer_for
from phoenix.mpi._objects.errors import ERR_COUNT, ERR_ROOT, MPIError

if TYPE_CHECKING:
    from phoenix.mpi._communicators.base import CommBase


def _both(sendbuf: Any, recvbuf: Any) -> tuple[Span, Span]:
    kept = span(recvbuf, True)
    if is_in_place(sendbuf):
        return kept, kept
    given = span(sendbuf)
    check_alike(given, kept)
    return given, kept


def reduce(self: CommBase, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> Plan:
    root = self._rank(root, ERR_ROOT)
    is_root = root == self._link.rank
    given, kept = _both(sendbuf, recvbuf) if is_root else (away_from_root(sendbuf, False), None)
    reducer = reducer_for(op, kept or given)

    async def run(channel: Channel) -> None:
        with channel:
            channel.sign(f"Reduce({given.count} {reducer.text}, root={root})")
            total, room = reducer.vector(given.read()), reducer.room(kept)
            if channel.size > 1:
                is_array = type(total) is np.ndarray
                algorithm = best(REDUCE, channel.size, channel.network, given.nbytes, is_array)
                total = await algorithm(channel, total, reducer.operation, root, room)
        if kept is not None:
            reducer.store(total, kept, room)

    return run


def allreduce(self: CommBase, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Plan:
    given, kept = _both(sendbuf, recvbuf)
    reducer = reducer_for(op, kept)

    async def run(channel: Channel) -> None:
        with channel:
            channel.sign(f"Allreduce({given.count} {reducer.text})")
            total, room = reducer.vector(given.read()), reducer.room(kept)
            if channel.size > 1:
                is_array = type(total) is np.ndarray
                algorithm = best(ALLREDUCE, channel.size, channel.network, given.nbytes, is_array)
                total = await algorithm(channel, total, reducer.operation, room)
        reducer.store(total, kept, room)

    return run


def _prefix(name: str, algorithms: Algorithms) -> Callable[..., Plan]:
    def plan(self: CommBase, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Plan:
        given, kept = _both(sendbuf, recvbuf)
        reducer = reducer_for(op, kept)

        async def run(channel: Channel) -> None:
            with channel:
                channel.sign(f"{name}({given.count} {reducer.text})")
                vector = reducer.vector(given.read())
                algorithm = best(algorithms, channel.size, channel.network, given.nbytes, False)
                total = await algorithm(channel, vector, reducer.operation)
            if total is not None:
                reducer.store(total, kept, reducer.room(kept))

        return run

    return plan


scan, exscan = _prefix("Scan", SCAN), _prefix("Exscan", EXSCAN)


def reduce_scatter_block(self: CommBase, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Plan:
    size = self._link.size
    if is_in_place(sendbuf):
        given = kept = span(recvbuf, True, size)
    else:
        given, kept = span(sendbuf, False, size), span(recvbuf, True)
        check_alike(given, kept, kept.count * size)
    return _in_blocks("Reduce_scatter_block", given, kept, [given.count // size] * size, op)


def reduce_scatter(
    self: CommBase, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = SUM
) -> Plan:
    link, kept = self._link, span(recvbuf, True)
    given = kept if is_in_place(sendbuf) else span(sendbuf)
    if recvcounts is None and given is not kept:
        recvcounts = agree(self, "Reduce_scatter()", kept.count)
    counts = integers(recvcounts, link.size)
    if min(counts) < 0:
        raise MPIError(ERR_COUNT, f"a count cannot be {min(counts)}")
    check_alike(given, kept, sum(counts))
    if given is not kept and kept.count != counts[link.rank]:
        raise ValueError(
            f"mismatch in receive count {kept.count} and counts[{link.rank}] {counts[link.rank]}"
        )
    return _in_blocks("Reduce_scatter", given, kept, counts, op)


def _in_blocks(name: str, given: Span, kept: Span, counts: Sequence[int], op: Op) -> Plan:
    reducer = reducer_for(op, kept, is_cut=True)
    edges = list(accumulate((count * kept.datatype._state.size for count in counts), initial=0))
    listed = str(counts) if len(counts) <= 8 else f"counts with checksum {crc32(b'%a' % counts)}"

    async def run(channel: Channel) -> None:
        with channel:
            channel.sign(f"{name}({listed} {reducer.text})")
            data = given.read()
            blocks = [reducer.vector(data[edges[i] : edges[i + 1]]) for i in range(channel.size)]
            algorithm = best(REDUCE_SCATTER, channel.size, channel.network, len(data), True)
            total = await algorithm(channel, blocks, reducer.operation)
        reducer.store(total, kept, None)

    return run
