"""Joins two groups in an intercommunicator, and merges them again."""

from __future__ import annotations

from typing import Any, TypeVar
from zlib import crc32

from phoenix._comm.collectives.channel import Channel
from phoenix.mpi._communicators.algorithm_choice import broadcast
from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._communicators.data_movement import allgather_values, run_collective
from phoenix.mpi._communicators.inter.algorithms import groups_of
from phoenix.mpi._communicators.send_receive import LARGEST_TAG, receive
from phoenix.mpi._objects.conversions import as_int
from phoenix.mpi._objects.errors import ERR_ARG, ERR_NOT_SAME, ERR_TAG, MPIError

C = TypeVar("C", bound=CommBase)


def connect(
    comm: CommBase,
    local_leader: Any,
    peer_comm: CommBase,
    remote_leader: Any,
    tag: Any,
    cls: type[C],
) -> C:
    """Do `Create_intercomm`: the two leaders swap their groups, and each tells its own."""
    leader, context = comm._rank(local_leader, ERR_ARG), comm._context
    remote_leader, tag = as_int(remote_leader), as_int(tag)
    signature = f"Create_intercomm(local_leader={leader})"

    async def meet(channel: Channel) -> int:
        await broadcast(channel, b"", leader)  # if ranks name different leaders, this finds it
        return channel.number

    # The name includes a member because every rank's COMM_SELF has the same id.
    mine = f"{context.members[0]}:{context.id:x}/{run_collective(comm, signature, meet)}"
    theirs: Any = None
    if context.rank == leader:
        try:
            theirs = _swap_with_leader(comm, mine, peer_comm, remote_leader, tag)
        except MPIError as error:  # only the leader's arguments count, but all must hear of it
            theirs = error.Get_error_class(), error.detail
    name, members = run_collective(comm, signature, broadcast, theirs, leader)
    if type(name) is int:
        raise MPIError(name, members)
    if shared := set(members).intersection(context.members):
        raise MPIError(ERR_ARG, f"world rank {min(shared)} is in both groups")
    return comm._open(cls, "+".join(sorted([mine, name])), context.members, members)


def _swap_with_leader(
    comm: CommBase, name: str, peer_comm: CommBase, remote_leader: int, tag: int
) -> tuple[str, list[int]]:
    """Send the remote leader the call's name and the group's world ranks, and return its own.

    Leaders talk on a context of their own, so that no receive of the program's can match.
    """
    driver, members = comm._context.driver, comm._context.members
    other = peer_comm._context.members[peer_comm._rank(remote_leader, ERR_ARG)]
    if tag < 0:
        raise MPIError(ERR_TAG, f"a tag is 0 or more, not {tag}")
    if other in members:
        raise MPIError(ERR_ARG, f"the remote leader, world rank {other}, is in the local group")
    leaders = driver.open("leaders", range(driver.size))
    own_tag = crc32(f"{peer_comm._context.id:x}/{tag}".encode()) & LARGEST_TAG
    message = " ".join(map(str, [name, *members])).encode()
    room = memoryview(bytearray(64 + 11 * driver.size))
    answer = receive(leaders, (other, own_tag), room)
    try:
        driver.send(leaders, memoryview(message), other, own_tag, True)
        why = f"for world rank {other} to lead a Create_intercomm with this peer_comm and tag {tag}"
        driver.engine.wait(answer.is_done, lambda: why)
    except BaseException:  # a signal handler has raised
        with driver.lock:
            answer.cancel()
        raise
    their_name, *their_members = str(room[: answer.size], "ascii").split()
    return their_name, list(map(int, their_members))


def merge(comm: CommBase, high: bool, cls: type[C]) -> C:
    """Do `Merge`. If both groups give the same `high`, they stay in the joint context's order."""
    groups, joint = groups_of(comm), comm._context.joint
    assert joint is not None
    highs = allgather_values(comm, "Merge()", high)
    if any(len({highs[rank] for rank in group}) > 1 for group in (groups.local, groups.remote)):
        raise MPIError(ERR_NOT_SAME, "all ranks of a group must give Merge the same `high`")
    order = sorted(range(joint.size), key=highs.__getitem__)
    label = str(comm._take_number("Merge()"))
    return comm._child(cls, label, [joint.members[rank] for rank in order])
