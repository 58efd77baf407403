"""MPI's buffer collectives that move data without combining it, from Barrier to Alltoallw.

Each works in two stages. A function such as `bcast` checks the arguments and returns a
`PreparedCollective`, which is a coroutine function. Running that on a fresh channel reads the
buffers, communicates and stores the result. It can run many times, so the blocking, non-blocking
and persistent methods all share it.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from phoenix._comm.collectives.allgather import ALLGATHER
from phoenix._comm.collectives.alltoall import run_alltoall
from phoenix._comm.collectives.channel import POSTED_BYTES, Channel
from phoenix._comm.collectives.gather import run_gather
from phoenix._comm.collectives.scatter import run_scatter
from phoenix.mpi._communicators.algorithm_choice import (
    SMALL_PAYLOAD_BYTES,
    best,
    broadcast,
    broadcast_large,
    for_barrier,
    receive_broadcast,
)
from phoenix.mpi._communicators.large_blocks import allgather_blocks, expect_block, has_landed
from phoenix.mpi._data.buffer_arguments import (
    is_in_place,
    parse_blocks,
    parse_buffer,
    parse_v_blocks,
    parse_w_blocks,
)
from phoenix.mpi._data.memory import IN_PLACE
from phoenix.mpi._data.typed_buffer import TypedBuffer
from phoenix.mpi._objects.errors import ERR_ARG, ERR_ROOT, ERR_TRUNCATE, MPIError

if TYPE_CHECKING:
    from phoenix.mpi._communicators.base import CommBase

# An error that concerns only this rank is returned, because raising it would fail the other ranks.
PreparedCollective: TypeAlias = Callable[[Channel], Coroutine[Any, Any, MPIError | None]]
# Takes a buffer argument, a number of blocks and whether they must be writable.
BlockParser: TypeAlias = Callable[[Any, int, bool], list[TypedBuffer]]


def payload_of(part: TypedBuffer) -> Any:
    """Return a buffer's packed contents in the form that is quickest to send."""
    data = part.read()
    return bytes(data) if len(data) <= SMALL_PAYLOAD_BYTES else np.frombuffer(data, np.uint8)


def store_payloads(
    channel: Channel,
    parts: Sequence[TypedBuffer | None],
    items: Sequence[Any],
    sources: Sequence[int],
    rank: int | None = None,
) -> MPIError | None:
    """Write each received item into its buffer, skipping buffers that are None.

    An item that is too large for its buffer is dropped. Returns the truncation error for the first
    such item, or None. `rank` is this rank's number for that error, if it is not the channel's.
    """
    error = None
    for part, item, source in zip(parts, items, sources, strict=True):
        if part is None:
            continue
        if len(item) <= part.nbytes:
            if not has_landed(item, part):
                part.write(item)
        elif error is None:
            error = MPIError(
                ERR_TRUNCATE,
                f"in {channel.signature}, rank {source} sent {len(item)} bytes, and rank "
                f"{channel.rank if rank is None else rank} has room for {part.nbytes}",
            )
    return error


def _run_allgather(channel: Channel, item: Any) -> Awaitable[Any]:
    return best(ALLGATHER, channel.size, channel.network, 0, False)(channel, item)


def run_collective(
    comm: CommBase, signature: str, run: Callable[..., Awaitable[Any]], *args: Any
) -> Any:
    """Run `run(channel, *args)` as the communicator's next collective, and wait for its result."""

    async def operate(channel: Channel) -> Any:
        with channel:
            channel.sign(signature)
            return await run(channel, *args)

    return comm._run(operate)


def allgather_values(comm: CommBase, signature: str, value: Any) -> list[Any]:
    """Allgather one sendable value, and return the values of all ranks.

    Calls such as Create_cart use this to exchange arguments, or to check by `signature` that all
    ranks made the same call.
    """
    values: list[Any] = run_collective(comm, signature, _run_allgather, value)
    return values


def non_root_buffer(spec: Any, writable: bool) -> TypedBuffer:
    """Parse the buffer of a rank other than the root, which may not pass IN_PLACE."""
    if spec is not None and is_in_place(spec):
        raise MPIError(ERR_ARG, f"only the root may give {IN_PLACE} here")
    return parse_buffer(spec, writable)


def not_in_place(spec: Any, error_class: int = ERR_ARG) -> Any:
    """Return a buffer argument for which IN_PLACE has no meaning, and would pass as empty."""
    if spec is not None and is_in_place(spec):
        raise MPIError(error_class, f"this buffer cannot be {IN_PLACE}")
    return spec


def barrier(self: CommBase) -> PreparedCollective:
    async def run(channel: Channel) -> None:
        with channel:
            channel.sign("Barrier()")
            await for_barrier(channel.size, channel.network)(channel)

    return run


def bcast(self: CommBase, buf: Any, root: int = 0) -> PreparedCollective:
    root = self._rank(root, ERR_ROOT)
    is_root = root == self._context.rank
    part = parse_buffer(not_in_place(buf), not is_root)

    async def run(channel: Channel) -> MPIError | None:
        with channel:
            channel.sign(f"Bcast(root={root})")
            item = None
            if not is_root:
                item = await receive_broadcast(channel, root, part.view)
            elif part.nbytes < POSTED_BYTES:
                await broadcast(channel, payload_of(part), root)
            else:
                await broadcast_large(channel, part.read())
        return None if item is None else store_payloads(channel, [part], [item], [root])

    return run


def _gather(name: str, parse: BlockParser) -> Callable[..., PreparedCollective]:
    """Build Gather or Gatherv. They differ only in how `parse` cuts the buffer into blocks."""

    def prepare(self: CommBase, sendbuf: Any, recvbuf: Any, root: int = 0) -> PreparedCollective:
        root, context = self._rank(root, ERR_ROOT), self._context
        parts: list[TypedBuffer | None] = []
        mine = None
        if context.rank != root:
            mine = non_root_buffer(sendbuf, False)
        else:
            parts += parse(not_in_place(recvbuf), context.size, True)
            if is_in_place(sendbuf):
                parts[root] = None
            else:
                mine = parse_buffer(sendbuf)

        async def run(channel: Channel) -> MPIError | None:
            with channel:
                channel.sign(f"{name}(root={root})")
                item = mine and payload_of(mine)
                for source, part in enumerate(parts):
                    expect_block(channel, source, part, [item])
                items = await run_gather(channel, item, root)
            return _store_own_first(channel, parts, items) if parts else None

        return run

    return prepare


def _scatter(name: str, parse: BlockParser) -> Callable[..., PreparedCollective]:
    def prepare(self: CommBase, sendbuf: Any, recvbuf: Any, root: int = 0) -> PreparedCollective:
        root, context = self._rank(root, ERR_ROOT), self._context
        if context.rank == root:
            parts = parse(not_in_place(sendbuf), context.size, False)
            mine = None if is_in_place(recvbuf) else parse_buffer(recvbuf, True)
        else:
            parts, mine = [], non_root_buffer(recvbuf, True)

        async def run(channel: Channel) -> MPIError | None:
            with channel:
                channel.sign(f"{name}(root={root})")
                expect_block(channel, root, mine)
                item = await run_scatter(channel, list(map(payload_of, parts)), root)
            return store_payloads(channel, [mine], [item], [root])

        return run

    return prepare


def _allgather(name: str, parse: BlockParser) -> Callable[..., PreparedCollective]:
    def prepare(self: CommBase, sendbuf: Any, recvbuf: Any) -> PreparedCollective:
        context = self._context
        given = parse(not_in_place(recvbuf), context.size, True)
        parts: list[TypedBuffer | None] = [*given]
        if is_in_place(sendbuf):
            mine, parts[context.rank] = given[context.rank], None
        else:
            mine = parse_buffer(sendbuf)

        async def run(channel: Channel) -> MPIError | None:
            with channel:
                channel.sign(f"{name}()")
                items = await allgather_blocks(channel, payload_of(mine), parts)
            return _store_own_first(channel, parts, items)

        return run

    return prepare


def _alltoall(name: str, parse: BlockParser) -> Callable[..., PreparedCollective]:
    def prepare(self: CommBase, sendbuf: Any, recvbuf: Any) -> PreparedCollective:
        size = self._context.size
        parts = parse(not_in_place(recvbuf), size, True)
        outgoing = parts if is_in_place(sendbuf) else parse(sendbuf, size, False)

        async def run(channel: Channel) -> MPIError | None:
            with channel:
                channel.sign(f"{name}()")
                items = list(map(payload_of, outgoing))
                for source, part in enumerate(parts):
                    expect_block(channel, source, part, items)
                items = await run_alltoall(channel, items)
            return _store_own_first(channel, parts, items)

        return run

    return prepare


def _store_own_first(
    channel: Channel, parts: Sequence[TypedBuffer | None], items: Sequence[Any]
) -> MPIError | None:
    """Store one item from each rank, starting with this rank's own.

    That item is still a view of the send buffer, which may overlap any part of the receive buffer.
    """
    order = [*range(channel.rank, channel.size), *range(channel.rank)]
    return store_payloads(
        channel, [parts[rank] for rank in order], [items[rank] for rank in order], order
    )


gather, gatherv = _gather("Gather", parse_blocks), _gather("Gatherv", parse_v_blocks)
scatter, scatterv = _scatter("Scatter", parse_blocks), _scatter("Scatterv", parse_v_blocks)
allgather, allgatherv = (
    _allgather("Allgather", parse_blocks),
    _allgather("Allgatherv", parse_v_blocks),
)
alltoall, alltoallv = _alltoall("Alltoall", parse_blocks), _alltoall("Alltoallv", parse_v_blocks)
alltoallw = _alltoall("Alltoallw", parse_w_blocks)
