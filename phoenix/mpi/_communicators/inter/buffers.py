"""The collectives on buffers, between the two groups of an intercommunicator.

Each is prepared and run in two stages, like its namesake in `data_movement` or `reductions`. There
is a block for each rank of the remote group, and a rank parses only the buffers that its role uses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from phoenix._comm.collectives.channel import Channel
from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._communicators.data_movement import (
    BlockParser,
    PreparedCollective,
    not_in_place,
    payload_of,
    store_payloads,
)
from phoenix.mpi._communicators.inter import algorithms
from phoenix.mpi._communicators.inter.algorithms import Groups, groups_of
from phoenix.mpi._communicators.large_blocks import allgather_blocks, expect_block
from phoenix.mpi._communicators.reductions import (
    allreduce_signature,
    checked_counts,
    describe_counts,
    reducer_for,
)
from phoenix.mpi._data.buffer_arguments import (
    parse_blocks,
    parse_buffer,
    parse_v_blocks,
    parse_w_blocks,
)
from phoenix.mpi._data.ops import SUM, Op, check_matching
from phoenix.mpi._data.typed_buffer import TypedBuffer
from phoenix.mpi._objects.constants import PROC_NULL, ROOT
from phoenix.mpi._objects.errors import ERR_BUFFER, MPIError
from phoenix.mpi._objects.handles import checked_state


def _store(
    channel: Channel,
    groups: Groups,
    parts: Sequence[TypedBuffer],
    items: Sequence[Any],
    first_source: int = 0,
) -> MPIError | None:
    sources = range(first_source, first_source + len(parts))
    return store_payloads(channel, parts, items, sources, groups.rank)


def bcast(self: CommBase, buf: Any, root: int = 0) -> PreparedCollective:
    groups = groups_of(self)
    root = groups.checked_root(root)
    part = None if root == PROC_NULL else parse_buffer(not_in_place(buf), root != ROOT)

    async def run(channel: Channel) -> MPIError | None:
        with channel:
            channel.sign("Bcast()")
            item = payload_of(part) if part and root == ROOT else None
            item = await algorithms.bcast(channel, groups, item, root)
        return _store(channel, groups, [part], [item], root) if part and root != ROOT else None

    return run


def _gather(name: str, parse: BlockParser) -> Callable[..., PreparedCollective]:
    def prepare(self: CommBase, sendbuf: Any, recvbuf: Any, root: int = 0) -> PreparedCollective:
        groups = groups_of(self)
        root = groups.checked_root(root)
        parts = parse(not_in_place(recvbuf), len(groups.remote), True) if root == ROOT else []
        mine = parse_buffer(not_in_place(sendbuf)) if root >= 0 else None

        async def run(channel: Channel) -> MPIError | None:
            with channel:
                channel.sign(f"{name}()")
                for source, part in zip(groups.remote, parts, strict=False):
                    expect_block(channel, source, part)
                item = mine and payload_of(mine)
                items = await algorithms.gather(channel, groups, item, root)
            return _store(channel, groups, parts, items) if parts else None

        return run

    return prepare


def _scatter(name: str, parse: BlockParser) -> Callable[..., PreparedCollective]:
    def prepare(self: CommBase, sendbuf: Any, recvbuf: Any, root: int = 0) -> PreparedCollective:
        groups = groups_of(self)
        root = groups.checked_root(root)
        parts = parse(not_in_place(sendbuf), len(groups.remote), False) if root == ROOT else []
        mine = parse_buffer(not_in_place(recvbuf), True) if root >= 0 else None

        async def run(channel: Channel) -> MPIError | None:
            with channel:
                channel.sign(f"{name}()")
                if mine:
                    expect_block(channel, groups.remote[root], mine)
                items = list(map(payload_of, parts))
                item = await algorithms.scatter(channel, groups, items, root)
            return _store(channel, groups, [mine], [item], root) if mine else None

        return run

    return prepare


def _allgather(name: str, parse: BlockParser) -> Callable[..., PreparedCollective]:
    """Build Allgather or Allgatherv: an allgather among all, which drops this group's blocks."""

    def prepare(self: CommBase, sendbuf: Any, recvbuf: Any) -> PreparedCollective:
        groups = groups_of(self)
        parts = parse(not_in_place(recvbuf), len(groups.remote), True)
        mine = parse_buffer(not_in_place(sendbuf))
        by_rank = dict(zip(groups.remote, parts, strict=True))

        async def run(channel: Channel) -> MPIError | None:
            with channel:
                channel.sign(f"{name}()")
                places = [by_rank.get(rank) for rank in range(channel.size)]
                items = await allgather_blocks(channel, payload_of(mine), places)
            return _store(channel, groups, parts, [items[rank] for rank in groups.remote])

        return run

    return prepare


def _alltoall(name: str, parse: BlockParser) -> Callable[..., PreparedCollective]:
    def prepare(self: CommBase, sendbuf: Any, recvbuf: Any) -> PreparedCollective:
        groups = groups_of(self)
        parts = parse(not_in_place(recvbuf), len(groups.remote), True)
        outgoing = parse(not_in_place(sendbuf), len(groups.remote), False)

        async def run(channel: Channel) -> MPIError | None:
            with channel:
                channel.sign(f"{name}()")
                items = list(map(payload_of, outgoing))
                for source, part in zip(groups.remote, parts, strict=True):
                    expect_block(channel, source, part, items)
                items = await algorithms.alltoall(channel, groups, items)
            return _store(channel, groups, parts, items)

        return run

    return prepare


gather, gatherv = _gather("Gather", parse_blocks), _gather("Gatherv", parse_v_blocks)
scatter, scatterv = _scatter("Scatter", parse_blocks), _scatter("Scatterv", parse_v_blocks)
allgather = _allgather("Allgather", parse_blocks)
allgatherv = _allgather("Allgatherv", parse_v_blocks)
alltoall, alltoallv = _alltoall("Alltoall", parse_blocks), _alltoall("Alltoallv", parse_v_blocks)
alltoallw = _alltoall("Alltoallw", parse_w_blocks)


async def _reduce_nothing(channel: Channel) -> None:
    with channel:
        channel.sign("Reduce()")


def reduce(
    self: CommBase, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0
) -> PreparedCollective:
    groups = groups_of(self)
    root = groups.checked_root(root)
    if root == PROC_NULL:
        checked_state(op, Op, "op")
        return _reduce_nothing
    part = parse_buffer(not_in_place(recvbuf if root == ROOT else sendbuf), root == ROOT)
    reducer = reducer_for(op, part)
    details = f"{part.count} {reducer.description}"

    async def run(channel: Channel) -> None:
        with channel:
            channel.sign("Reduce()")
            vector = None if root == ROOT else reducer.vector(part.read())
            total = await algorithms.reduce(
                channel, groups, vector, reducer.operation, root, details
            )
        if root == ROOT:
            reducer.store(total, part, None)

    return run


def _parse_both(sendbuf: Any, recvbuf: Any, blocks: int = 1) -> tuple[TypedBuffer, TypedBuffer]:
    send = parse_buffer(not_in_place(sendbuf, ERR_BUFFER), False, blocks)
    return send, parse_buffer(not_in_place(recvbuf, ERR_BUFFER), True)


def allreduce(self: CommBase, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> PreparedCollective:
    groups, (send, recv) = groups_of(self), _parse_both(sendbuf, recvbuf)
    check_matching(send, recv)
    reducer = reducer_for(op, recv)

    async def run(channel: Channel) -> None:
        with channel:
            channel.sign(allreduce_signature(send.count, reducer))
            vector = reducer.vector(send.read())
            total = await algorithms.allreduce(channel, groups, vector, reducer.operation)
        reducer.store(total, recv, None)

    return run


def reduce_scatter_block(
    self: CommBase, sendbuf: Any, recvbuf: Any, op: Op = SUM
) -> PreparedCollective:
    groups = groups_of(self)
    size = len(groups.local)
    send, recv = _parse_both(sendbuf, recvbuf, size)
    check_matching(send, recv, recv.count * size)
    return _reduce_scatter("Reduce_scatter_block", groups, send, recv, [recv.count] * size, op)


def reduce_scatter(
    self: CommBase, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = SUM
) -> PreparedCollective:
    groups, (send, recv) = groups_of(self), _parse_both(sendbuf, recvbuf)
    if recvcounts is None:
        raise TypeError("Reduce_scatter needs recvcounts on an intercommunicator")
    counts = checked_counts(recvcounts, len(groups.local), groups.rank, send, recv)
    return _reduce_scatter("Reduce_scatter", groups, send, recv, counts, op)


def _reduce_scatter(
    name: str, groups: Groups, send: TypedBuffer, recv: TypedBuffer, counts: list[int], op: Op
) -> PreparedCollective:
    """Prepare to give `counts[i]` items of the other group's reduction to this group's rank i."""
    reducer = reducer_for(op, recv, is_split=True)
    offsets = list(accumulate((count * recv.datatype._state.size for count in counts), initial=0))

    async def run(channel: Channel) -> None:
        with channel:
            channel.sign(f"{name}({send.count} {reducer.description})")
            total = await algorithms.reduce_for_first_rank(
                channel,
                groups,
                reducer.vector(send.read()),
                reducer.operation,
                describe_counts(counts),
            )
            if groups.rank == 0:
                data = (total[0] if type(total) is list else total).view(np.uint8)
                block, *others = (data[start:stop] for start, stop in pairwise(offsets))
                for dest, theirs in zip(groups.local[1:], others, strict=True):
                    await channel.send(dest, theirs)
            else:
                block = await channel.recv(groups.local[0])
        recv.write(block)

    return run
