"""Making communicators, their attributes and handlers, and threads."""

import copy
import importlib
import pickle
import threading

import mpi4py
import numpy as np
from cases import attempt
from mpi4py import MPI
from mpi4py.util import pkl5

world = MPI.COMM_WORLD
rank, size = world.rank, world.size


def members(comm):
    return (comm.rank, comm.allgather(rank), type(comm).__name__) if comm else None


def in_threads(*functions):
    results = [None] * len(functions)
    threads = [
        threading.Thread(target=lambda i=i: results.__setitem__(i, functions[i]()))
        for i in range(len(functions))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


def case_the_environment():
    levels = MPI.Query_thread(), MPI.Is_thread_main(), in_threads(MPI.Is_thread_main)
    clock = 0 < MPI.Wtick() < 1e-3 and MPI.Wtime() <= MPI.Wtime()
    state = MPI.Is_initialized(), MPI.Is_finalized(), mpi4py.rc.thread_level, mpi4py.MPI is MPI
    return levels, clock, state, MPI.Get_processor_name(), MPI.Get_version()


def case_the_predefined_communicators():
    comms = world, MPI.COMM_SELF
    facts = [(c.Get_rank(), c.Get_size(), c.name, c.is_intra, c.is_inter, c.is_topo) for c in comms]
    same = pickle.loads(pickle.dumps(world)) is world, copy.copy(world) == world
    null = bool(MPI.COMM_NULL), MPI.Comm() == MPI.COMM_NULL, MPI.Comm.Get_parent() == MPI.COMM_NULL
    return facts, same, null, world.Get_attr(MPI.TAG_UB), MPI.COMM_SELF.sendrecv(rank, 0)


def case_split_by_color_and_key():
    halves = world.Split(rank % 2, -rank)
    comms = [halves, halves.Split(key=rank), world.Split(0 if rank else MPI.UNDEFINED)]
    comms += [world.Split_type(MPI.COMM_TYPE_SHARED, -rank), world.Split_type(MPI.UNDEFINED)]
    return [members(comm) for comm in comms], comms[-1] == MPI.COMM_NULL


def case_a_status_gives_ranks_of_its_communicator():
    comm, status = world.Split(0, -rank), MPI.Status()
    return comm.sendrecv(rank, (comm.rank + 1) % size, status=status), status.source


def case_duplicates_keep_their_messages_apart():
    comms = [world, world.Dup(), world.Clone(), world.Idup()]
    comms[-1], request = comms[-1]
    request.Wait()
    requests = [comm.isend(index, (rank + 1) % size) for index, comm in enumerate(comms)]
    got = [comm.recv() for comm in reversed(comms)]
    MPI.Request.waitall(requests)
    return got


def case_create_from_groups():
    group = world.Get_group()
    odd_or_even = group.Incl(range(rank % 2, size, 2)[::-1])
    comms = [world.Create(odd_or_even), world.Create(group.Excl([0]))]
    comms += [world.Create(MPI.GROUP_EMPTY)]
    if rank % 2 == 0:
        comms += [world.Create_group(odd_or_even), world.Create_group(odd_or_even, 3)]
    return [members(comm) for comm in comms]


def case_comparisons():
    others = world, world.Dup(), world.Split(0, -rank), MPI.COMM_SELF
    return [MPI.Comm.Compare(world, other) for other in others], world == MPI.Intracomm(world)


def case_operations_outlive_a_freed_communicator():
    comm, room = world.Dup(), np.zeros(50_000)
    requests = [comm.Irecv(room), comm.Isend(np.ones(50_000), (rank + 1) % size)]
    other = world.Dup()
    persistent = [other.Recv_init(room[:1]), other.Send_init(np.ones(1), (rank + 1) % size)]
    comm.Free()
    other.Free()
    MPI.Request.Waitall(requests)
    MPI.Prequest.Startall(persistent)
    MPI.Request.Waitall(persistent)
    comm.free()
    world.free()
    return room.sum(), comm == MPI.COMM_NULL, bool(world)


def case_bad_use():
    freed = world.Dup()
    freed.Free()
    calls = [(freed.Get_rank,), (freed.Barrier,), (freed.send, 1, 0), (MPI.COMM_NULL.Dup,)]
    calls += [(MPI.Comm(world).Free,), (world.Split, -5), (world.Split_type, 77), (hash, world)]
    calls += [(pickle.dumps, world.Dup()), (world.Compare, None), (MPI.Comm, 3)]
    return [attempt(*call) for call in calls]


def case_arguments_of_the_wrong_kind():
    own = MPI.COMM_SELF.Dup()
    return [
        attempt(MPI.Comm, own, 1),
        attempt(own.Dup_with_info, None),
        attempt(own.Idup_with_info, None),
        attempt(own.Set_info, MPI.INFO_NULL),
        attempt(own.Split_type, "a"),
        attempt(MPI.COMM_NULL.Call_errhandler, MPI.ERR_ARG),
        attempt(MPI.Compute_dims, 4, -1),
        attempt(own.Bcast, MPI.IN_PLACE),
        attempt(own.Gather, np.ones(1), MPI.IN_PLACE),
        attempt(own.Scatter, MPI.IN_PLACE, np.ones(1)),
        attempt(own.Allgather, np.ones(1), MPI.IN_PLACE),
        attempt(own.Alltoall, np.ones(1), MPI.IN_PLACE),
        bool(own.Create_group(MPI.GROUP_NULL)),
    ]


def case_subclasses():
    class Ring(MPI.Intracomm):
        def __new__(cls, comm=None, stride=1):
            self = super().__new__(cls, comm)
            self.stride = stride
            return self

        def shift(self, obj):
            return self.sendrecv(obj, (self.rank + self.stride) % self.size)

    class Plain(MPI.Intracomm):
        def __init__(self, comm=None):
            self.note = "mine"

    twin = Ring(world, 2).Dup()
    return Ring(world, 2).shift(rank), type(twin).__name__, twin.shift(rank), Plain(world).size


def case_properties_follow_a_subclass():
    class FromOne(MPI.Intracomm):
        def Get_rank(self):
            return super().Get_rank() + 1

        def Set_name(self, name):
            super().Set_name(name.upper())

    comm = FromOne(world.Dup())
    comm.name = "mine"
    return comm.rank, comm.name, comm.allgather(rank)


def case_a_number_gives_back_the_right_class():
    comms = world, world.Create_cart([size]), MPI.COMM_NULL
    found = [MPI.Comm.f2py(each.py2f()) for each in comms] + [MPI.Comm.Get_parent()]
    return [type(each).__name__ for each in found], found[0].scan(1), found[1].coords


def case_the_package():
    names = {}
    exec("from mpi4py import *", names)
    typing = importlib.import_module("mpi4py.typing")
    hints = MPI.INFO_ENV["maxprocs"], MPI.INFO_ENV["soft"]
    return sorted(names), sorted(typing.__all__), hints


def case_names_and_attributes():
    events = []
    copied = MPI.Comm.Create_keyval(lambda c, k, v: v + 1, lambda c, k, v: events.append(v))
    uncopied = MPI.Comm.Create_keyval()
    comm = world.Dup()
    comm.name = "mine"
    comm.Set_attr(copied, 1)
    comm.Set_attr(uncopied, "x")
    twin = comm.Dup()
    seen = comm.Get_name(), twin.name, twin.Get_attr(copied), twin.Get_attr(uncopied)
    twin.Free()
    comm.Free()
    return seen, events


def case_error_handlers():
    codes = []
    comm = world.Dup()
    comm.Set_errhandler(MPI.Comm.Create_errhandler(lambda c, code: codes.append((c == comm, code))))
    seen = [attempt(comm.Send, b"", size), comm.allreduce(1)]
    comm.Call_errhandler(MPI.ERR_ARG)
    comm.Set_errhandler(MPI.ERRORS_ARE_FATAL)
    seen.append(comm.Dup().Get_errhandler() == MPI.ERRORS_ARE_FATAL)
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    return seen, attempt(comm.Send, b"", size), codes


def case_another_pickler():
    MPI.pickle.__init__(lambda obj: repr(obj).encode(), lambda data: f"read {bytes(data)!r}")
    try:
        return world.sendrecv([rank], (rank + 1) % size)
    finally:
        MPI.pickle.__init__()


def case_pkl5_has_the_same_calls():
    comm = pkl5.Intracomm(world)
    request = comm.isend(np.ones(100_000), (rank + 1) % size)
    return comm.recv().sum(), pkl5.Request.waitall([request]), comm.bcast(rank)


def case_a_blocked_thread_leaves_the_others_free():
    def later():
        total = world.allreduce(rank)
        world.send(total, rank, 1)
        world.send("next", (rank + 1) % size, 2)

    return in_threads(lambda: world.recv(tag=1), lambda: world.recv(tag=2), later)


def case_threads_exchange_and_reduce_at_once():
    def work(index, comm):
        total = 0
        for step in range(15):
            count = 30_000 if step % 5 == 0 else 1
            room = np.zeros(count)
            data = np.full(count, float(index + step))
            world.Sendrecv(data, (rank + 1) % size, index, room, (rank - 1) % size, index)
            comm.Allreduce(MPI.IN_PLACE, room[:1])
            total += room.sum()
        return total

    comms = [world.Dup() for _ in range(3)]
    return in_threads(*(lambda i=i: work(i, comms[i]) for i in range(3)))
