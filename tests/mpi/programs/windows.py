"""One-sided communication."""

import contextlib
import threading

import numpy as np
from cases import attempt
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
RIGHT, LEFT = (rank + 1) % size, (rank - 1) % size


@contextlib.contextmanager
def window(length, dtype="d", maker=MPI.Win.Allocate):
    unit = np.dtype(dtype).itemsize
    win = maker(length * unit, unit, comm=comm)
    data = np.frombuffer(win.tomemory(), dtype)
    data[:] = np.arange(length) + 100 * rank
    comm.Barrier()
    yield win, data
    win.Free()


def created(size, unit, comm):
    return MPI.Win.Create(bytearray(size), unit, comm=comm)


def case_inquiries():
    seen = []
    for maker in (created, MPI.Win.Allocate, MPI.Win.Allocate_shared):
        with window(3, maker=maker) as (win, data):
            win.name = "mine"
            seen.append((win.attrs[1:], win.attrs[0] == data.ctypes.data, win.flavor, win.model))
            seen.append((win.group.size, win.group_rank, win.name, win.Get_attr(MPI.WIN_SIZE)))
        seen.append((win == MPI.WIN_NULL, attempt(win.Fence)))
    return seen


def case_a_window_is_a_buffer():
    with window(3) as (win, data):
        np.frombuffer(win)[1] = -1
        return data.copy(), memoryview(win).nbytes, bytes(win)


def case_put_and_get_between_fences():
    seen = []
    for maker in (created, MPI.Win.Allocate, MPI.Win.Allocate_shared):
        for n in (0, 2, 300_000):
            with window(2 * n + 1, maker=maker) as (win, data):
                got = np.zeros(n)
                win.Fence(MPI.MODE_NOPRECEDE)
                win.Put(-np.arange(n) - 1.0, RIGHT, n)
                win.Get([got, MPI.DOUBLE], LEFT, target=(0, n, MPI.DOUBLE))
                win.Put(got, MPI.PROC_NULL)
                win.Fence(MPI.MODE_NOSUCCEED)
                seen += [data.copy(), got]
    return seen


def case_only_one_rank_has_memory():
    data = np.zeros(size, "i")
    win = MPI.Win.Create(data if rank == 0 else None, data.itemsize, comm=comm)
    win.Fence()
    win.Put(np.array(rank + 1, "i"), 0, [rank])
    win.Fence()
    win.Free()
    return data


def case_datatypes_at_both_ends():
    column = MPI.DOUBLE.Create_vector(3, 1, 4).Commit()
    scattered = MPI.DOUBLE.Create_indexed([1, 1, 1], [5, 0, 3]).Commit()
    with window(12) as (win, data):
        got, before = np.zeros(6), np.zeros(3)
        win.Fence()
        win.Put([np.arange(6.0), 1, scattered], RIGHT, (0, 1, column))
        win.Get([got, 1, scattered], RIGHT, (1, 1, column))
        win.Accumulate(np.ones(3), 0, (2, 1, column))
        win.Get_accumulate(np.full(3, 2.0), before, RIGHT, (3, 1, column), MPI.PROD)
        win.Fence()
        return data.copy(), got, before


def case_every_operation_accumulates():
    ops = ["SUM", "PROD", "MAX", "MIN", "BAND", "BOR", "BXOR", "LAND", "LOR", "LXOR"]
    with window(len(ops) + 1, "l") as (win, data):
        win.Fence()
        for index, op in enumerate(ops):
            win.Accumulate(np.array([rank + 3]), 0, index, op=getattr(MPI, op))
        win.Accumulate(np.array([rank]), RIGHT, len(ops), MPI.REPLACE)
        win.Fence()
        return data.copy()


def case_post_start_complete_wait():
    left, right = comm.group.Incl([LEFT]), comm.group.Incl([RIGHT])
    with window(4) as (win, data):
        for turn in range(4):
            win.Post(left)
            win.Start(right)
            win.Put(np.array([turn - 10.0 * rank]), RIGHT, turn)
            win.Complete()
            if turn % 2:
                win.Wait()
            while not (turn % 2 or win.Test()):
                pass
        win.Post(MPI.GROUP_EMPTY)
        win.Wait()
        return data.copy()


def case_an_exclusive_lock_excludes():
    with window(1) as (win, data):
        value = np.zeros(1)
        for _ in range(40):
            win.Lock(0)
            win.Get(value, 0)
            win.Flush(0)
            value += 1
            win.Put(value, 0)
            win.Unlock(0)
        comm.Barrier()
        return data.copy()


def case_shared_locks_are_held_together():
    with window(1) as (win, _):
        got = np.zeros(1)
        win.Lock(size - 1, MPI.LOCK_SHARED)
        comm.Barrier()
        win.Get(got, size - 1)
        win.Unlock(size - 1)
        return got


def case_a_counter_gives_each_ticket_once():
    with window(1, "l") as (win, _):
        tickets = np.zeros((30, 1), "l")
        win.Lock_all()
        for ticket in tickets:
            win.Fetch_and_op(np.ones(1, "l"), ticket, 0)
            win.Flush(0)
        win.Unlock_all()
        return sorted(comm.allreduce(tickets.ravel().tolist()))


def case_threads_share_an_epoch():
    def add(win):
        for _ in range(30):
            win.Accumulate(np.ones(1), 0)
            win.Flush(0)

    with window(1) as (win, data):
        win.Lock_all(MPI.MODE_NOCHECK)
        threads = [threading.Thread(target=add, args=[win]) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        win.Unlock_all()
        comm.Barrier()
        return data.copy()


def case_one_rank_wins_a_compare_and_swap():
    with window(1, "i") as (win, _):
        old = np.full(1, -1, "i")
        win.Lock(0, MPI.LOCK_SHARED)
        win.Compare_and_swap(np.array([rank + 1], "i"), np.zeros(1, "i"), old, 0)
        win.Unlock(0)
        return comm.allreduce(int(old[0] == 0))


def case_requests():
    with window(4) as (win, data):
        got, before, read = np.zeros((3, 1))
        win.Lock_all()
        requests = [
            win.Rput(np.array([-1.0]), RIGHT, 0),
            win.Rget(got, RIGHT, 1),
            win.Raccumulate(np.ones(1), RIGHT, 2),
            win.Rget_accumulate(np.ones(1), before, RIGHT, 3),
            win.Rput(got, MPI.PROC_NULL),
        ]
        MPI.Request.Waitall(requests)
        early = got.copy(), before.copy()
        win.Get_accumulate([None, MPI.DOUBLE], read, RIGHT, (3, 1, MPI.DOUBLE), MPI.NO_OP)
        win.Flush_local_all()
        early += (read.copy(),)
        win.Unlock_all()
        comm.Barrier()
        return early, data.copy()


def case_a_passive_target_answers_without_calling_mpi():
    with window(size) as (win, data):
        if rank == 0:
            while (data[1:] >= 0).any():
                pass
        else:
            win.Lock(0)
            win.Put(np.array([-1.0]), 0, rank)
            win.Unlock(0)
        return data.copy()


def case_shared_memory_is_one_piece():
    win = MPI.Win.Allocate_shared(8 * rank, 8, comm=comm)
    np.frombuffer(win.tomemory())[:] = rank
    comm.Barrier()
    parts = [win.Shared_query(each) for each in range(size)]
    first = win.Shared_query(MPI.PROC_NULL)[0]
    whole = MPI.buffer.fromaddress(first.address, 4 * size * (size - 1))
    seen = [(np.ndarray(len(part) // unit, "d", part).copy(), unit) for part, unit in parts]
    seen.append(np.frombuffer(whole).copy())
    win.Free()
    return seen


def case_a_dynamic_window():
    win, seen = MPI.Win.Create_dynamic(comm=comm), []
    for length in (3, 5):
        data, got = np.arange(length) + 10.0 * rank, np.zeros(1)
        win.Attach(data)
        address = comm.allgather(MPI.Get_address(data))[RIGHT]
        win.Lock(RIGHT)
        win.Get(got, RIGHT, address)
        win.Put(np.ones(2), RIGHT, (MPI.Aint_add(address, 8), 2, MPI.DOUBLE))
        win.Unlock(RIGHT)
        comm.Barrier()
        win.Detach(data)
        seen += [data, got]
    seen.append((win.attrs, win.flavor))
    win.Free()
    return seen


def case_bad_use():
    with window(4) as (win, _):
        two = np.zeros(2)
        calls = [(win.Unlock, 0), (win.Unlock_all,), (win.Complete,), (win.Wait,), (win.Test,)]
        calls += [(win.Lock, size), (win.Lock, 0, 7), (win.Fence, 999), (win.Attach, two)]
        seen = [attempt(*call) for call in calls]
        win.Lock_all()
        calls = [(win.Put, two, size), (win.Put, two, 0, -1), (win.Put, two, 0, (0, 1, MPI.DOUBLE))]
        calls += [
            (win.Accumulate, two, 0, 0, op) for op in (MPI.NO_OP, MPI.BOR, MPI.Op.Create(max))
        ]
        calls += [(win.Fetch_and_op, two, two, 0), (win.Lock, 0), (win.Put, two, 0, "a")]
        seen += [attempt(*call) for call in calls]
        win.Unlock_all()
    makers = [(MPI.Win.Allocate, -1), (MPI.Win.Allocate, 8, 0), (MPI.Win.Create, b"constant")]
    return seen, [attempt(*call, comm=comm) for call in makers]
