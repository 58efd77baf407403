"""The algorithms of collectives between the two groups of an intercommunicator.

They run on the intercommunicator's joint context, whose ranks are one group followed by the other.
A `root` is as the program gave it: ROOT, PROC_NULL, or a rank of the remote group.

A rank that gives PROC_NULL knows nothing of the root, the count or the operation, so those cannot
be in the collective's signature. Messages that are passed along a tree carry them as `details`
instead, which each receiver compares with its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.reduce_ops import Combiner, Vector
from phoenix._comm.collectives.trees_and_hypercubes import Tree, binomial_tree
from phoenix.errors import MismatchError
from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._objects.constants import PROC_NULL, ROOT
from phoenix.mpi._objects.conversions import as_int
from phoenix.mpi._objects.errors import ERR_ROOT, MPIError


class Groups(NamedTuple):
    """The ranks that the two groups have in the joint context, and this rank's own in its group."""

    local: range
    remote: range
    rank: int

    def checked_root(self, value: Any) -> int:
        root = as_int(value)
        if root not in (ROOT, PROC_NULL) and not 0 <= root < len(self.remote):
            raise MPIError(
                ERR_ROOT,
                "the root of an intercommunicator's collective is MPI.ROOT, MPI.PROC_NULL or a "
                f"rank of the remote group, which has 0 to {len(self.remote) - 1}, and not {root}",
            )
        return root

    def describe(self, root: int) -> str:
        """Name the root in the same words on the root and in the other group."""
        return f"root={self.rank if root == ROOT else root}"

    def tree(self) -> Tree:
        """Return this rank's place in a tree over its group, which combines in mpi4py's order."""
        size = len(self.local)
        parent, children, _ = binomial_tree(self.rank, 1 << (size - 1).bit_length(), 0)
        present = tuple(self.local[child] for child in children if child < size)
        return Tree(None if parent is None else self.local[parent], present)


def groups_of(comm: CommBase) -> Groups:
    context = comm._context
    assert context.joint is not None
    start, size = context.joint.rank - context.rank, context.joint.size
    local = range(start, start + size - context.size)
    return Groups(local, range(start) if start else range(local.stop, size), context.rank)


async def _receive_checked(channel: Channel, source: int, details: str) -> Any:
    theirs, value = await channel.recv(source)
    if theirs != details:
        raise MismatchError(
            f"ranks disagree on the arguments of {channel.signature} on an intercommunicator: "
            f"one gave {details}, but another gave {theirs}"
        )
    return value


async def _pass_down(channel: Channel, groups: Groups, source: int, details: str) -> Any:
    """Broadcast in this group what its first rank gets from `source`."""
    parent, children, _ = groups.tree()
    value = await _receive_checked(channel, source if parent is None else parent, details)
    for child in children:
        await channel.send(child, (details, value))
    return value


async def _combine_group(
    channel: Channel, groups: Groups, vector: Vector, op: Combiner, details: str
) -> Vector:
    """Reduce this group's vectors. Its first rank returns the result, and the others None."""
    parent, children, _ = groups.tree()
    for child in reversed(children):
        vector = op.combine(vector, await _receive_checked(channel, child, details), True)
    if parent is None:
        return vector
    await channel.send(parent, (details, vector))
    return None


async def bcast(channel: Channel, groups: Groups, item: Any, root: int) -> Any:
    if root == ROOT:
        await channel.send(groups.remote[0], (groups.describe(root), item))
    elif root != PROC_NULL:
        return await _pass_down(channel, groups, groups.remote[root], groups.describe(root))
    return None


async def gather(channel: Channel, groups: Groups, item: Any, root: int) -> Any:
    if root == ROOT:
        return [await channel.recv(source) for source in groups.remote]
    if root != PROC_NULL:
        await channel.send_in_place(groups.remote[root], item)
    return None


async def scatter(channel: Channel, groups: Groups, items: Sequence[Any], root: int) -> Any:
    if root == ROOT:
        for dest, item in zip(groups.remote, items, strict=True):
            await channel.send_in_place(dest, item)
    elif root != PROC_NULL:
        return await channel.recv(groups.remote[root])
    return None


async def alltoall(channel: Channel, groups: Groups, items: Sequence[Any]) -> list[Any]:
    """Each rank starts at a different remote rank, so that not all send to the same one at once."""
    for step in range(len(items)):
        dest = (groups.rank + step) % len(items)
        await channel.send_in_place(groups.remote[dest], items[dest])
    return [await channel.recv(source) for source in groups.remote]


async def reduce(
    channel: Channel, groups: Groups, vector: Vector, op: Combiner, root: int, details: str
) -> Vector:
    """Give the root the reduction of the other group. A rank that gives PROC_NULL has no part."""
    details = f"{details}, {groups.describe(root)}"
    if root == ROOT:
        return await _receive_checked(channel, groups.remote[0], details)
    total = await _combine_group(channel, groups, vector, op, details)
    if groups.rank == 0:
        await channel.send(groups.remote[root], (details, total))
    return None


async def allreduce(channel: Channel, groups: Groups, vector: Vector, op: Combiner) -> Vector:
    """Give every rank the reduction of the other group."""
    total = await _combine_group(channel, groups, vector, op, "")
    if groups.rank == 0:
        await channel.send(groups.remote[0], ("", total))
    return await _pass_down(channel, groups, groups.remote[0], "")


async def reduce_for_first_rank(
    channel: Channel, groups: Groups, vector: Vector, op: Combiner, details: str
) -> Vector:
    """Give each group's first rank the other's reduction. `details` may differ between groups."""
    total = await _combine_group(channel, groups, vector, op, details)
    if groups.rank != 0:
        return None
    await channel.send(groups.remote[0], total)
    return await channel.recv(groups.remote[0])


async def idle(channel: Channel) -> None:
    """Do nothing, as a rank that gave PROC_NULL does. It must still count the collective."""
