"""Intercommunicators, on two ranks or more. Cases run on several ways of dividing the world."""

import numpy as np
from cases import attempt
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
LARGE = 140_000  # doubles, enough to go straight into the receive buffer


def joined(is_second, key):
    """Join the two groups, whose leaders are their last ranks."""
    local = world.Split(is_second, key)
    places = world.allgather((is_second, local.rank == local.size - 1))
    return local.Create_intercomm(local.size - 1, world, places.index((not is_second, True)), 7)


INTERS = [joined(rank > 0, rank), joined(rank % 2 == 0, -rank)]


def groups(comm):
    if not comm:
        return type(comm).__name__, None
    remote = comm.remote_group.Translate_ranks(None, world.group) if comm.is_inter else None
    return type(comm).__name__, comm.rank, comm.group.Translate_ranks(None, world.group), remote


def has_rank_0(inter):
    return 0 in groups(inter)[2]


def roots():
    """Each intercommunicator, with what this rank must give for each choice of the root."""
    for inter in INTERS:
        remote = groups(inter)[3]
        for root in range(size):
            other = remote.index(root) if root in remote else MPI.PROC_NULL
            # In Open MPI, a rank that has given PROC_NULL to Ibcast is out of step from then on.
            yield inter.Dup(), MPI.ROOT if root == rank else other


def in_every_form(inter, name, *args):
    """Call the collective `name` in each form, and return what its writable buffer then held."""
    out, seen = args[name != "Bcast"], []
    out = out[0] if type(out) is list else out
    before = None if out is None else out.copy()

    def note():
        if out is not None:
            seen.append(out.copy())
            out[:] = before

    for _ in range(3):  # the fast path takes only a call that has been made before
        getattr(inter, name)(*args)
        note()
    getattr(inter, f"I{name.lower()}")(*args).Wait()
    note()
    request = getattr(inter, f"{name}_init")(*args)
    for _ in range(2):
        request.Start()
        request.Wait()
        note()
    request.Free()
    return seen


def numbers(count):
    return np.arange(float(count)) + 1000 * rank


def case_inquiries():
    return [
        (groups(each), each.size, each.remote_size, each.is_inter, each.is_intra, each.topology)
        for each in INTERS
    ]


def case_sends_in_every_mode_reach_the_remote_group():
    MPI.Attach_buffer(bytearray(2**24))
    seen = []
    for inter in INTERS:
        others = range(inter.remote_size)
        for count in (0, 3, 20_000):
            for mode in ("Send", "Bsend", "Ssend", "Rsend"):
                out, data = np.zeros((3, len(others), count)), numbers(count)
                requests = [inter.Irecv(out[i, r], r, i) for i in range(3) for r in others]
                inter.Barrier()
                for dest in others:
                    getattr(inter, mode)(data, dest, 0)
                    requests.append(getattr(inter, f"I{mode.lower()}")(data, dest, 1))
                    requests.append(getattr(inter, f"{mode}_init")(data, dest, 2))
                    requests[-1].Start()
                MPI.Request.Waitall(requests)
                seen.append(out)
    MPI.Detach_buffer()
    return seen


def case_repeated_exchanges_with_one_partner():
    seen = []
    for inter in INTERS:
        partner = inter.rank if inter.rank < inter.remote_size else MPI.PROC_NULL
        for step in range(20):
            out = np.zeros((4, 2))
            inter.Sendrecv(numbers(2) + step, partner, 1, out[0], partner, 1)
            inter.Send(numbers(2), partner)
            inter.Recv(out[1], partner)
            out[2] = rank
            inter.Sendrecv_replace(out[2], partner, source=partner)
            request = inter.Recv_init(out[3], partner, 2)
            request.Start()
            inter.Send(numbers(1), partner, 2)
            request.Wait()
            inter.send((rank, step), partner)
            seen.append(
                (out, inter.recv(None, partner), inter.sendrecv(rank, partner, 0, None, partner))
            )
    return seen


def case_a_status_names_a_remote_rank():
    seen = []
    for inter in INTERS:
        others, status, found = range(inter.remote_size), MPI.Status(), []
        sends = [inter.isend(rank, dest, tag) for tag in range(3) for dest in others]
        for _ in others:
            found.append((inter.recv(tag=0, status=status), status.source))
            inter.Probe(tag=1, status=status)
            found.append((inter.irecv(None, status.source, 1).wait(), status.source))
            found.append((inter.mprobe(tag=2, status=status).recv(), status.source))
        MPI.Request.waitall(sends)
        seen.append((sorted(found), inter.Iprobe()))
    return seen


def case_rooted_collectives_on_buffers():
    seen = []
    for inter, root in roots():
        others, is_root, is_other = inter.remote_size, root == MPI.ROOT, root >= 0
        for count in (1, 3, 1000):
            data = numbers(count)
            shared = None if root == MPI.PROC_NULL else data.copy()
            whole, mine = numbers(count * others) if is_root else None, data if is_other else None
            total = np.zeros(count) if is_root else None
            seen += [
                in_every_form(inter, "Bcast", shared, root),
                in_every_form(inter, "Gather", mine, whole, root),
                in_every_form(inter, "Scatter", whole, mine, root),
                in_every_form(inter, "Reduce", mine, total, MPI.SUM, root),
            ]
        counts = list(range(1, others + 1))
        spread = [numbers(20 * others), counts, [20 * i for i in range(others)][::-1], MPI.DOUBLE]
        whole, mine = spread if is_root else None, numbers(inter.rank + 1) if is_other else None
        seen.append(in_every_form(inter, "Gatherv", mine, whole, root))
        seen.append(in_every_form(inter, "Scatterv", whole, mine, root))
    return seen


def case_collectives_among_all_on_buffers():
    seen = []
    for inter in INTERS:
        others, own = inter.remote_size, inter.rank + 1
        count = 2 if has_rank_0(inter) else 5  # the two groups may send different amounts
        out, counts = np.zeros((7 - count) * others), list(range(1, others + 1))
        uneven = [np.zeros(sum(counts)), counts]
        places = [8 * sum(counts[:i]) for i in range(others)]
        typed = [numbers(own), [own] * others, [0] * others, [MPI.DOUBLE] * others]
        seen += [
            in_every_form(inter, "Allgather", numbers(count), out),
            in_every_form(inter, "Alltoall", numbers(count * others), out),
            in_every_form(inter, "Allgatherv", numbers(own), uneven),
            in_every_form(inter, "Alltoallv", [numbers(own * others), [own] * others], uneven),
            in_every_form(inter, "Alltoallw", typed, [*uneven, places, [MPI.DOUBLE] * others]),
        ]
        request = inter.Barrier_init()
        request.Start()
        MPI.Request.Waitall([request, inter.Ibarrier()])
    return seen


def case_reductions_give_the_other_groups_result():
    seen = []
    for inter in INTERS:
        for op in (MPI.SUM, MPI.MAX):
            for count in (1, 3, 1000):
                seen.append(in_every_form(inter, "Allreduce", numbers(count), np.zeros(count), op))
        data = numbers(2 * inter.size * inter.remote_size)
        out = np.zeros(2 * inter.remote_size)
        seen.append(in_every_form(inter, "Reduce_scatter_block", data, out))
        counts = [1] * (inter.size - 1) + [len(data) - inter.size + 1]
        out = np.zeros(counts[inter.rank])
        seen.append(in_every_form(inter, "Reduce_scatter", data, out, counts))
    return seen


def case_an_operation_of_the_programs_is_applied_in_rank_order():
    def keep_left(left, right, datatype):
        np.frombuffer(right)[:] = np.frombuffer(left)

    op, seen = MPI.Op.Create(keep_left, commute=False), []
    for inter, root in roots():
        out = np.zeros((2, 2))
        inter.Reduce(numbers(2), out[0], op, root)
        inter.Allreduce(numbers(2), out[1], op)
        seen.append(out)
    return seen


def case_large_blocks():
    seen = []
    for inter in INTERS:
        first = MPI.ROOT if inter.rank == 0 else MPI.PROC_NULL
        root, others = first if has_rank_0(inter) else 0, inter.remote_size
        one, each = np.zeros((4, LARGE)), np.zeros((3, others * LARGE))
        one[0] = numbers(LARGE)
        inter.Bcast(one[0], root)
        inter.Scatter(numbers(others * LARGE), one[1], root)
        inter.Reduce(numbers(LARGE), one[2], MPI.SUM, root)
        inter.Allreduce(numbers(LARGE), one[3])
        inter.Gather(numbers(LARGE), each[0], root)
        inter.Allgather(numbers(LARGE), each[1])
        inter.Alltoall(numbers(others * LARGE), each[2])
        seen += [*one, *each, inter.bcast(numbers(LARGE), root), inter.allreduce(numbers(LARGE))]
    return seen


def case_types_with_gaps():
    column, seen = MPI.DOUBLE.Create_vector(3, 1, 2).Commit(), []
    for inter, root in roots():
        out = numbers(6)
        inter.Bcast([out, 1, column], root)
        seen.append(out)
    return seen


def case_collectives_on_objects():
    def pair(left, right):
        return left, right

    return [
        (
            [inter.bcast(("from", rank), root) for _ in range(3)],
            inter.gather({rank}, root),
            inter.scatter([(rank, i) for i in range(inter.remote_size)], root),
            inter.reduce(rank, pair, root),
            inter.allgather(str(rank)),
            inter.alltoall([(rank, i) for i in range(inter.remote_size)]),
            inter.allreduce(rank, pair),
            [inter.allreduce(rank + 0.5) for _ in range(3)],
            inter.barrier(),
        )
        for inter, root in roots()
    ]


def case_objects_with_large_arrays():
    return [inter.alltoall([numbers(LARGE)] * inter.remote_size) for inter in INTERS]


def case_a_plain_handle_is_still_an_intercommunicator():
    seen = []
    for inter in map(MPI.Comm, INTERS):
        out = in_every_form(inter, "Allreduce", numbers(1), np.zeros(1))
        seen.append((inter.size, inter.allgather(rank), out, type(inter.Split()).__name__))
    return seen


def case_duplicates_keep_their_messages_apart():
    seen = []
    for inter in INTERS:
        twin, (third, request) = inter.Dup(), inter.Idup()
        request.Wait()
        comms = inter, twin, third
        sends = [comm.isend(i, 0) for i, comm in enumerate(comms) if inter.rank == 0]
        got = [comm.recv() for comm in reversed(comms) if inter.rank == 0]
        MPI.Request.waitall(sends)
        seen.append((got, groups(twin), third.allgather(rank), twin.Free(), bool(twin)))
        third.Disconnect()
    return seen


def case_split_and_create():
    parts = []
    for inter in INTERS:
        parts += [
            inter.Split(inter.rank % 2, -inter.rank),
            inter.Split(MPI.UNDEFINED if rank == 1 else 3),
            inter.Split_type(MPI.COMM_TYPE_SHARED),
            inter.Create(inter.group.Incl([inter.size - 1])),
            inter.Create(inter.group),
            inter.Create(MPI.GROUP_EMPTY if has_rank_0(inter) else inter.group),
        ]
    return [(groups(part), part.allgather(rank) if part else None) for part in parts]


def case_merge():
    merged = [
        inter.Merge(high)
        for inter in INTERS
        for high in (False, True, has_rank_0(inter), not has_rank_0(inter))
    ]
    return [(groups(each), each.allgather(rank), each.scan(1)) for each in merged]


def case_comparisons():
    first, local = INTERS[0], world.Split(rank > 0)
    others = first, first.Dup(), joined(rank > 0, -rank), INTERS[1], world, local
    return [first.Compare(other) for other in others], local.Compare(first)


def case_one_rank_joins_each_of_the_others():
    partners = [0] if rank else list(range(1, size))
    inters = [MPI.COMM_SELF.Create_intercomm(0, world, other) for other in partners * 2]
    return [inter.sendrecv((rank, i), 0) for i, inter in enumerate(inters)]


def case_only_the_leader_needs_a_peer_communicator():
    local, leaders = world.Split(rank > 0), world.Split(0 if rank < 2 else MPI.UNDEFINED)
    return groups(local.Create_intercomm(0, leaders, 1 - rank if leaders else 99))


def case_subclasses_numbers_and_attributes():
    class Mine(MPI.Intercomm):
        def __init__(self, comm=None):
            self.calls = 0

        def bcast(self, obj, root=0):
            return "mine", super().bcast(obj, root)

    mine, key = Mine(INTERS[0]), MPI.Comm.Create_keyval(True)
    mine.Set_attr(key, "kept")
    twin = mine.Dup()
    return (
        [type(each).__name__ for each in (twin, mine.Split(), MPI.Comm.fromint(mine.toint()))],
        (twin.Get_attr(key), mine == INTERS[0], twin.bcast(rank, 0 if rank else MPI.ROOT)),
    )


def case_an_error_handler_hears_of_failures():
    inter, heard = INTERS[0].Dup(), []
    inter.Set_errhandler(MPI.Comm.Create_errhandler(lambda comm, code: heard.append(code)))
    attempt(inter.Send, numbers(1), inter.remote_size)
    return heard


def case_bad_use():
    inter, data = INTERS[0], numbers(INTERS[0].remote_size)
    return [
        attempt(MPI.Intercomm, world),
        attempt(MPI.Intracomm, inter),
        attempt(MPI.Topocomm, inter),
        attempt(MPI.Intercomm().Get_remote_size),
        attempt(MPI.Intercomm().Merge),
        attempt(MPI.Win.Allocate, 8, comm=inter),
        attempt(inter.Send, data, inter.remote_size),
        attempt(inter.Recv, data, inter.remote_size),
        attempt(inter.Bcast, data, inter.remote_size),
        attempt(inter.bcast, 1, -1),
        attempt(inter.Allreduce, MPI.IN_PLACE, data),
        attempt(inter.Allreduce, None, data),
        attempt(inter.Allgather, MPI.IN_PLACE, data),
        attempt(inter.Alltoall, MPI.IN_PLACE, data),
        attempt(inter.alltoall, [1] * 9),
        attempt(inter.Reduce, None, None, MPI.OP_NULL, MPI.PROC_NULL),
        attempt(inter.Reduce_scatter, data, data),
        attempt(world.Bcast, data, MPI.ROOT),
        attempt(world.Create_intercomm, size, world, 0),
        attempt(world.Create_intercomm, 0, inter, 0),
        attempt(MPI.COMM_SELF.Create_intercomm, 0, world, size),
        hasattr(inter, "Scan"),
    ]
