"""Ranks that disagree get an error naming both sides, whatever order their messages take."""

import contextlib
import itertools

import numpy as np
import pytest

from phoenix import _limits
from phoenix._comm.collectives.channel import CollectiveLog, audit
from phoenix.errors import DeadlockError, MismatchError
from tests.support.collectives import Group, run

X = np.ones(4)
CALLS = {
    "barrier(": lambda comm: comm.barrier(),
    "bcast(root=0": lambda comm: comm.bcast(X, 0),
    "bcast(root=1": lambda comm: comm.bcast(X, 1),
    "scatter(root=1": lambda comm: comm.scatter([X] * comm.size, 1),
    "gather(root=0": lambda comm: comm.gather(X, 0),
    "gather(root=1": lambda comm: comm.gather(X, 1),
    "allgather(algorithm=ring": lambda comm: comm.allgather(X, "ring"),
    "allgather(algorithm=bruck": lambda comm: comm.allgather(X, "bruck"),
    "alltoall(": lambda comm: comm.alltoall([X] * comm.size),
    "(4,), root=0": lambda comm: comm.reduce(X),
    "allreduce(float64 array of shape (4,), op=sum": lambda comm: comm.allreduce(X),
    "op=max": lambda comm: comm.allreduce(X, "max"),
    "op=hypot": lambda comm: comm.allreduce(X, np.hypot),
    "shape (1,)": lambda comm: comm.allreduce(X[:1]),
    "shape (2, 2)": lambda comm: comm.allreduce(X.reshape(2, 2)),
    "shape (200000,)": lambda comm: comm.allreduce(np.zeros(200_000)),
    "int64": lambda comm: comm.allreduce(X.astype(np.int64)),
    "a number": lambda comm: comm.allreduce(1.0),
    "reduce_scatter(": lambda comm: comm.reduce_scatter(X),
    "exscan(": lambda comm: comm.exscan(X),
}


@pytest.mark.parametrize(("size", "odd_one"), [(2, 1), (5, 0), (5, 4)])
def test_every_pair_of_different_calls_is_caught(size, odd_one):
    for seed, pair in enumerate(itertools.permutations(CALLS, 2)):
        with pytest.raises((MismatchError, DeadlockError)) as caught:
            run(size, lambda comm, pair=pair: CALLS[pair[comm.rank == odd_one]](comm), seed=seed)
        for part in (*pair, f"rank {odd_one} "):
            assert part in str(caught.value)


def test_two_roots_are_caught_although_neither_waits():
    for seed in range(10):
        with pytest.raises(MismatchError, match=r"rank 0 called bcast\(root=0.*rank 1 .*root=1"):
            run(2, lambda comm: comm.bcast("mine", comm.rank), seed=seed)


def test_ranks_that_each_wait_for_the_other_show_their_calls():
    with pytest.raises(DeadlockError, match=r"rank 1 waits for the root in .* bcast\(root=0"):
        run(2, lambda comm: comm.bcast(None, 1 - comm.rank))


def test_a_collective_that_one_rank_never_calls():
    async def program(comm):
        if comm.rank == 0:
            await comm.bcast(1)

    with pytest.raises(MismatchError, match=r"rank 0 called 1, ending with bcast.*rank 1 called 0"):
        run(2, program)


@pytest.mark.parametrize("size", [3, 12])
def test_blocks_that_differ_in_one_place(size):
    def blocks(comm):
        return [np.ones(1 + (comm.rank == 0 and dest == 2)) for dest in range(size)]

    with pytest.raises(MismatchError, match="rank 0 called reduce_scatter"):
        run(size, lambda comm: comm.reduce_scatter(blocks(comm)))


def test_a_message_for_a_collective_that_was_abandoned():
    first, second = Group(2).members
    abandoned = first.bcast(None, 1)
    abandoned.send(None)
    abandoned.close()
    with contextlib.suppress(StopIteration):
        second.bcast("late", 1).send(None)
    with pytest.raises(MismatchError, match=r"rank 0 left bcast\(root=1.* early"):
        first.log.deliver(first.group.in_flight[0][1])


def test_a_disagreement_is_still_caught_once_its_signature_is_forgotten():
    members = Group(2).members
    for member in members:
        with contextlib.suppress(StopIteration):
            member.bcast(0, member.rank).send(None)
        for _ in range(_limits.REMEMBERED_COLLECTIVES):
            with contextlib.closing(member.barrier()) as call:
                call.send(None)
        assert len(member.log.recent) == _limits.REMEMBERED_COLLECTIVES
    moved = [CollectiveLog.restore(member.log.export()) for member in members]
    with pytest.raises(MismatchError, match="ranks disagree on their collectives"):
        audit({rank: log.summary() for rank, log in enumerate(moved)})
