"""Mistakes that Open MPI hangs on or lets pass. Each case checks itself, on three ranks."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from cases import attempt
from mpi4py import MPI

world = MPI.COMM_WORLD
rank = world.rank
NOT_SAME, RANGE, SYNC = (f"raised MPI_ERR_{name}" for name in ("NOT_SAME", "RMA_RANGE", "RMA_SYNC"))


def disagree(usual, odd):
    """A rank that only sends may finish, but some rank raises and none hangs."""
    for stray in range(world.size):
        outcomes = world.allgather(attempt(odd if rank == stray else usual, world.Dup()))
        assert NOT_SAME in outcomes, outcomes
        assert not any(isinstance(each, str) and each != NOT_SAME for each in outcomes), outcomes


def case_different_collectives():
    disagree(lambda comm: comm.Barrier(), lambda comm: comm.Allreduce(MPI.IN_PLACE, np.ones(1)))
    disagree(lambda comm: comm.allgather(1), lambda comm: comm.Allgather(np.ones(1), np.ones(3)))


def case_different_counts_types_and_operations():
    def reducing(data, op=MPI.SUM):
        return lambda comm: comm.Allreduce(MPI.IN_PLACE, data, op)

    disagree(reducing(np.ones(2)), reducing(np.ones(3)))
    disagree(reducing(np.ones(2)), reducing(np.ones(900_000)))
    disagree(reducing(np.ones(2)), reducing(np.ones(2, "i8")))
    disagree(reducing(np.ones(2)), reducing(np.ones(2), MPI.MAX))


def case_each_takes_another_for_the_root():
    outcome = attempt(world.Dup().Bcast, np.ones(1), (rank + 1) % world.size)
    assert outcome == NOT_SAME, outcome


def case_different_grids_and_windows():
    disagree(lambda comm: comm.Create_cart([3]), lambda comm: comm.Create_cart([3, 1]))
    disagree(lambda c: MPI.Win.Allocate(8, comm=c), lambda c: MPI.Win.Create_dynamic(comm=c))


def case_a_large_broadcast_bears_any_room():
    count = 300_000
    for root in range(3):
        data = np.arange(count, dtype=float)
        short, long = (root + 1) % 3, (root + 2) % 3
        room = {root: data, short: np.zeros(count - 1), long: np.zeros(count + 1)}[rank]
        outcome = attempt(world.Bcast, room, root)
        assert outcome == ("raised MPI_ERR_TRUNCATE" if rank == short else None), outcome
        assert rank != long or np.array_equal(room, [*data, 0])


def case_too_little_room_fails_only_that_rank():
    outcome = attempt(world.Bcast, np.ones(1 if rank == 1 else 2))
    assert outcome == ("raised MPI_ERR_TRUNCATE" if rank == 1 else None), outcome
    request = world.Iallgather(np.ones(2), np.ones(3 if rank == 1 else 6))
    assert attempt(request.Wait) == ("raised MPI_ERR_TRUNCATE" if rank == 1 else True)


def case_an_operation_that_raises_fails_every_rank():
    outcome = attempt(world.Dup().allreduce, 1, lambda x, y: 1 / 0)
    assert outcome in ("raised ZeroDivisionError", "raised MPI_ERR_OTHER"), outcome


def case_a_count_past_the_end_of_the_buffer():
    a, column = np.ones(3), MPI.DOUBLE.Create_vector(3, 1, 2).Commit()
    for spec in ([a, 4, MPI.DOUBLE], [a, 1, column], [MPI.BOTTOM, 1, MPI.INT]):
        assert attempt(MPI.COMM_SELF.Bcast, spec) == "raised MPI_ERR_BUFFER"
    too_many = [a, 4, MPI.DOUBLE]
    assert attempt(world.Allreduce, MPI.IN_PLACE, too_many) == "raised MPI_ERR_BUFFER"


def case_access_outside_an_epoch():
    win, one = MPI.Win.Allocate(8, comm=world), np.ones(1)
    calls = [(win.Put, one, 0), (win.Rget, one, 0), (win.Fetch_and_op, one, one, 0), (win.Flush, 0)]
    assert [attempt(*call) for call in calls] == [SYNC] * 4
    win.Fence()
    win.Fence(MPI.MODE_NOSUCCEED)
    assert attempt(win.Put, one, 0) == SYNC
    win.Lock(1, MPI.LOCK_SHARED)
    assert attempt(win.Get, one, 0) == SYNC
    win.Unlock(1)
    assert attempt(win.Get, one, 1) == SYNC
    win.Free()


def case_access_outside_a_window_changes_nothing():
    data, two = np.zeros(4), np.ones(2)
    win = MPI.Win.Create(data[:2] if rank else None, 8, comm=world)
    apart = MPI.DOUBLE.Create_vector(2, 1, 2).Commit()
    win.Fence()
    calls = [(win.Put, two, 1, 1), (win.Get, two, 0), (win.Accumulate, two, 1, (0, 1, apart))]
    calls += [(win.Compare_and_swap, two[:1], two[:1], two[1:], 1, 2)]
    assert [attempt(*call) for call in calls] == [RANGE] * 4
    win.Fence()
    win.Free()
    assert not data.any()


def case_access_to_memory_that_is_not_attached():
    win, data = MPI.Win.Create_dynamic(comm=world), np.zeros(2)
    win.Attach(data)
    address = world.bcast(MPI.Get_address(data))
    win.Lock_all()
    assert attempt(win.Put, np.ones(2), 0, address + 8) == RANGE
    win.Get(np.ones(2), 0, address)
    win.Flush(0)
    world.Barrier()
    win.Detach(data)
    world.Barrier()
    win.Put(np.ones(2), 0, address)
    assert attempt(win.Unlock_all) == RANGE
    win.Free()
    assert not data.any()


def case_shared_memory_is_in_no_file_system():
    win = MPI.Win.Allocate_shared(4096, comm=world)
    maps = Path("/proc/self/maps").read_text().splitlines()
    start = f"{win.Shared_query(0)[0].address:x}-"
    assert "memfd:" in next(line for line in maps if line.startswith(start))
    win.Free()
    assert "phoenix-window" not in Path("/proc/self/maps").read_text()
    links = [attempt(os.readlink, path) for path in Path("/proc/self/fd").iterdir()]
    assert not any("phoenix-window" in link for link in links)


def case_an_error_handler_of_a_window_is_called():
    win, seen = MPI.Win.Allocate(8, comm=world), []
    win.Set_errhandler(MPI.Win.Create_errhandler(lambda _, code: seen.append(code)))
    attempt(win.Unlock, 0)
    win.Call_errhandler(MPI.ERR_OTHER)
    win.Free()
    assert seen == [MPI.ERR_RMA_SYNC, MPI.ERR_OTHER]


def case_collectives_go_on_while_the_program_computes():
    total = np.zeros(300_000)
    request = world.Iallreduce(np.ones(len(total)), total)
    while not total.all():
        pass
    request.Wait()


def one_and_two():
    """An intercommunicator between rank 0 and the other two."""
    return world.Split(rank > 0).Create_intercomm(0, world, int(rank == 0))


def somebody_raises(call):
    """Call it on a new intercommunicator. A stray message raises in the collective that follows."""
    inter = one_and_two()
    first = attempt(call, inter)
    world.Barrier()
    outcomes = world.allgather([first, attempt(inter.Barrier)])
    assert any(NOT_SAME in each for each in outcomes), outcomes


def case_two_groups_disagree():
    data, root = np.ones(2), 0 if rank else MPI.ROOT
    somebody_raises(lambda c: c.Barrier() if rank else c.allgather(1))
    somebody_raises(lambda c: c.Allreduce(data, data.copy(), MPI.SUM if rank else MPI.MAX))
    somebody_raises(lambda c: c.Reduce(data, data.copy(), MPI.SUM if rank else MPI.MAX, root))
    somebody_raises(lambda c: c.Reduce(data[:rank], data[:1].copy(), root=root))
    somebody_raises(lambda c: c.bcast(rank, MPI.ROOT if rank else 0))
    somebody_raises(lambda c: c.Merge(rank == 2))
    counts = [[2], [1, 1], [2, 0]][rank]
    somebody_raises(lambda c: c.Reduce_scatter(data, np.ones([2, 1, 0][rank]), counts))


def complaints(comm, call):
    """Return the texts of all ranks' errors from a collective that leaves a stray message."""
    texts = []

    def note(call):
        try:
            call()
        except MPI.Exception as error:
            assert error.Get_error_class() == MPI.ERR_NOT_SAME, error
            texts.append(str(error))

    note(call)
    # A link keeps its order, so every stray message has arrived after these exchanges.
    for step in (1, 2):
        world.sendrecv(None, (rank + step) % 3, source=(rank - step) % 3)
    note(comm.Barrier)
    everybodys = [text for theirs in world.allgather(texts) for text in theirs]
    assert everybodys and not any("early" in text for text in everybodys), everybodys
    return everybodys


def case_both_groups_claim_the_root():
    inter, root = one_and_two(), MPI.PROC_NULL if rank == 2 else MPI.ROOT
    for text in complaints(inter, lambda: inter.Bcast(np.ones(2), root)):
        assert "Bcast() on an intercommunicator" in text, text
        assert "world rank 0" in text and "world rank 1" in text, text
        assert "only the root passes MPI.ROOT" in text, text


def case_an_edge_that_only_its_sender_lists():
    backwards = world.Split(0, -rank)
    graph = backwards.Create_dist_graph_adjacent([], [1] if rank == 2 else [])
    for text in complaints(graph, lambda: graph.neighbor_allgather(1)):
        assert "world rank 2 sent a message that world rank 1 did not expect" in text, text
        assert "both ends must list every edge" in text, text


def case_a_blocking_collective_matches_a_nonblocking_one():
    data = np.full(2, rank + 1.0)
    world.Ibcast(data).Wait() if rank else world.Bcast(data)
    assert data.tolist() == [1, 1]


def case_too_much_for_a_rank_of_the_other_group():
    outcome = attempt(one_and_two().Bcast, np.ones(1 if rank == 2 else 2), 0 if rank else MPI.ROOT)
    assert outcome == ("raised MPI_ERR_TRUNCATE" if rank == 2 else None)


def case_a_leaders_mistake_reaches_its_whole_group():
    assert attempt(world.Create_intercomm, 0, world, 1) == "raised MPI_ERR_ARG"
    assert attempt(world.Create_intercomm, 0, world, 3) == "raised MPI_ERR_ARG"
    assert attempt(world.Create_intercomm, 0, MPI.Intracomm(), 1) == "raised MPI_ERR_COMM"
    assert attempt(world.Create_intercomm, 0, world, 1, -1) == "raised MPI_ERR_TAG"


def case_groups_that_overlap_are_not_joined():
    """Rank 2 is in both groups, and leads neither. It makes one call in a thread."""
    first, second = (world.Split(MPI.UNDEFINED if rank == out else 0) for out in (1, 0))
    with ThreadPoolExecutor(2) as pool:
        calls = [
            pool.submit(attempt, local.Create_intercomm, 0, world, other)
            for local, other in [(first, 1), (second, 0)]
            if local
        ]
    assert {call.result() for call in calls} == {"raised MPI_ERR_ARG"}


def case_leaders_do_not_disturb_a_wildcard_receive():
    request = world.irecv()
    one_and_two()
    world.send("mine", rank)
    assert request.wait() == "mine"


def case_create_reorders_both_groups():
    """Open MPI tells only one of the groups about the new order."""
    inter = one_and_two()
    turned = inter.Create(inter.group.Incl(range(inter.size)[::-1]))
    assert turned.allgather(rank) == ([0] if rank else [2, 1])
    assert turned.remote_group.Translate_ranks() == ([0] if rank else [2, 1])


def case_graphs_that_make_no_sense():
    for index, edges in [([1, 2], [1, 2]), ([2, 1], [1, 0]), ([1, 3], [1, 0]), ([1], [-1])]:
        assert attempt(world.Create_graph, index, edges) == "raised MPI_ERR_ARG"
    disagree(lambda c: c.Create_graph([1, 2], [1, 0]), lambda c: c.Create_graph([1, 2], [0, 1]))
    one_way = world.Create_graph([1, 2, 3], [1, 2, 0])
    assert attempt(one_way.neighbor_allgather, 1) == "raised MPI_ERR_TOPOLOGY"
    half_loop = world.Create_dist_graph_adjacent([], [rank])
    assert attempt(half_loop.neighbor_allgather, 1) == "raised MPI_ERR_TOPOLOGY"
    assert attempt(world.Create_dist_graph_adjacent, [0], [0], [1]) == "raised MPI_ERR_ARG"
    assert attempt(world.Create_dist_graph, [0], [1], [1], [5] if rank else None) == NOT_SAME


def case_an_edge_to_proc_null_carries_nothing():
    graph = world.Create_dist_graph_adjacent([MPI.PROC_NULL, rank], [rank, MPI.PROC_NULL])
    assert graph.neighbor_alltoall("ab") == [None, "a"]


def case_what_is_left_out_is_named():
    for name, call in [
        ("Spawn", lambda: world.Spawn(sys.executable)),
        ("sessions", lambda: MPI.Intercomm.Create_from_groups(world.group, 0, world.group, 0)),
        ("partitioned communication", lambda: world.Psend_init(np.ones(1), 1, 0)),
        ("fault tolerance", world.Revoke),
    ]:
        try:
            call()
        except MPI.Exception as error:
            assert name in str(error) and "docs/reference/mpi.md" in str(error), error
        else:
            raise AssertionError(name)
