"""Sends, receives, probes and requests."""

import array
import pickle
import time

import numpy as np
from cases import attempt
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
after, before = (rank + 1) % size, (rank - 1) % size
Request = MPI.Request
# On each side of every threshold between two ways to send.
SIZES = [0, 1, 2048, 2049, 16384, 16385, 300_001]


def shown(status):
    return status.source, status.tag, status.count, status.cancelled


def numbers(count, seed=rank):
    return np.arange(count, dtype="d") + seed


def case_buffers_of_every_size_in_every_mode():
    MPI.Attach_buffer(attached := bytearray(1 << 23))
    seen = []
    for count in SIZES:
        for name in ("Send", "Bsend", "Ssend", "Rsend", "Isend", "Ibsend", "Issend", "Irsend"):
            room, status = np.full(count + 2, -1.0), MPI.Status()
            receive = comm.Irecv(room, before, 5)
            comm.Barrier()
            request = getattr(comm, name)(numbers(count), after, 5)
            receive.Wait(status)
            if request is not None:
                request.Wait()
            assert (room == [*numbers(count, before), -1, -1]).all()
            seen.append((*shown(status), status.Get_count(MPI.DOUBLE), bool(request)))
    return seen, MPI.Detach_buffer() is attached


def case_messages_keep_their_order_whatever_their_size():
    sent = [numbers(count) for count in SIZES[::-1] * 2]
    requests = [comm.Isend(data, after, index) for index, data in enumerate(sent)]
    status, seen = MPI.Status(), []
    for _ in sent:
        room = np.zeros(max(SIZES))
        comm.Recv(room, status=status)
        seen.append((shown(status), room.sum()))
    Request.Waitall(requests)
    comm.Barrier()
    return seen


def case_tags_pick_messages_out_of_order():
    requests = [comm.isend(tag, after, tag) for tag in (1, 2, 3, 2**31 - 1)]
    got = [comm.recv(source=before, tag=tag) for tag in (2**31 - 1, 2, MPI.ANY_TAG, 3)]
    return got, Request.waitall(requests)


def case_any_source_hears_from_all():
    request, status = comm.isend(rank * 10, 0, tag=rank), MPI.Status()
    heard = [(comm.recv(status=status), *shown(status)) for _ in range(size * (rank == 0))]
    request.wait()
    comm.Barrier()
    return sorted(heard)


def case_objects_arrive_equal_and_apart():
    big = np.arange(100_000.0)
    objects = [None, b"", "x" * 200_000, {"a": big, "f": big.reshape(100, -1).T, "s": big[::2]}]
    objects += [range(3), MPI.Status, bytearray(300_000), np.array([None, 1]), MPI.INT]
    got = [comm.sendrecv(obj, after, source=before) for obj in objects]
    arrays = got.pop(3)
    assert not np.shares_memory(arrays["a"], big)
    arrays["a"] += 1
    layouts = {k: (v.shape, v.sum(), v.flags.f_contiguous) for k, v in arrays.items()}
    return layouts, [len(pickle.dumps(obj)) for obj in got[:4]], got[-1] is MPI.INT, big.sum()


def case_isend_takes_the_object_as_it_is():
    data = np.ones(2_000_000)
    request = comm.isend([data], after)
    data[:] = 0
    total = comm.recv(source=before)[0].sum()
    request.wait()
    return total


def case_objects_in_every_mode():
    MPI.Attach_buffer(bytearray(1 << 20))
    got = []
    for name in ("send", "bsend", "ssend", "isend", "ibsend", "issend"):
        for obj in (name, np.ones(40_000)):
            receive = comm.irecv(1 << 20, before)
            request = getattr(comm, name)(obj, after)
            got.append(len(receive.wait()))
            if request is not None:
                request.wait()
    MPI.Detach_buffer()
    return got


def case_objects_and_buffers_meet():
    status, sizes = MPI.Status(), []
    for obj in ({"a": 1}, "y" * 500_000):
        request = comm.isend(obj, after)
        comm.Probe(before, status=status)
        comm.Recv(room := bytearray(status.Get_count()), before)
        request.wait()
        request = comm.Isend(room, after)
        assert comm.recv(source=before) == obj
        request.Wait()
        sizes.append(len(room))
    return sizes


def case_a_probe_gives_the_room_for_an_object_with_large_arrays():
    status, frozen = MPI.Status(), numbers(50_000)
    frozen.flags.writeable = False
    request = comm.isend([numbers(40_000), frozen, "tail"], after)
    message = comm.Mprobe(before, status=status)
    message.Recv(room := bytearray(status.count), status)
    request.wait()
    arrived = pickle.loads(room)
    return arrived, [each.flags.writeable for each in arrived[:2]], status.count == len(room)


def case_a_synchronous_send_waits_for_its_receive():
    requests = [comm.Issend(b"", after), comm.issend(1, after)]
    comm.Barrier()
    early = [request.Test() for request in requests]
    comm.Barrier()
    comm.Recv([None, 0, MPI.BYTE], before)
    return early, comm.recv(source=before), Request.Waitall(requests)


def case_sendrecv_and_replace():
    seen, status = [], MPI.Status()
    for count in SIZES:
        data, room = numbers(count), np.zeros(count)
        comm.Sendrecv(data, after, 3, room, before, 3, status)
        comm.Sendrecv_replace(data, dest=before, source=after)
        seen.append((room.sum(), data.sum(), shown(status)))
    return seen


def case_a_line_of_ranks_ends_in_proc_null():
    up = rank + 1 if rank + 1 < size else MPI.PROC_NULL
    down = rank - 1 if rank else MPI.PROC_NULL
    room, status = np.full(1, -1.0), MPI.Status()
    comm.Sendrecv(numbers(1), up, recvbuf=room, source=down, status=status)
    return room[0], shown(status), comm.sendrecv(rank, up, source=down)


def case_proc_null_needs_no_buffer():
    null, status = MPI.PROC_NULL, MPI.Status()
    comm.Send(None, null)
    comm.Recv(None, null, 4, status)
    comm.Sendrecv(None, null, 0, None, null)
    message = comm.Mprobe(null)
    was_no_proc = message == MPI.MESSAGE_NO_PROC
    message.Recv(None)
    persistent = comm.Recv_init(None, null)
    persistent.Start()
    done = comm.Isend(None, null).Test(), persistent.Test(), comm.Iprobe(null)
    return shown(status), was_no_proc, bool(message), done, comm.irecv(source=null).wait()


def case_strided_types_large_and_small():
    sums = []
    for rows in (3, 40_000):
        column = MPI.DOUBLE.Create_vector(rows, 1, 3).Commit()
        data, room = numbers(3 * rows), np.zeros(3 * rows)
        comm.Sendrecv([data[1:], 1, column], after, recvbuf=[room, 1, column], source=before)
        column.Free()
        sums.append(room.reshape(-1, 3).sum(axis=0).tolist())
    return sums


def case_other_kinds_of_buffer():
    room = array.array("i", [0] * 4)
    comm.Sendrecv([array.array("i", range(rank, 9)), 3, "i"], np.int64(after), np.int32(2), room)
    seen = room.tolist()
    for spec in (bytes(8), bytearray(8), [bytearray(8), MPI.INT], [np.ones(4), 2, MPI.DOUBLE]):
        status = MPI.Status()
        comm.Sendrecv(spec, after, 2, [memoryview(bytearray(64)), 8, MPI.DOUBLE], status=status)
        seen.append(status.count)
    comm.Barrier()
    return seen


def case_persistent_requests_send_the_present_contents():
    seen = []
    for count in (1, 50_000):
        for name in ("Send_init", "Ssend_init"):
            data, room = np.zeros(count), np.zeros(count)
            requests = [comm.Recv_init(room, before), getattr(comm, name)(data, after)]
            seen.append((Request.Waitany(requests), Request.Waitsome(requests), requests[0].Test()))
            for step in range(3):
                data[:] = step + rank
                MPI.Prequest.Startall(requests)
                Request.Waitall(requests)
                seen.append((room.sum(), bool(requests[0])))
            for request in requests:
                request.Free()
            seen.append(requests[0] == MPI.REQUEST_NULL)
    return seen


def case_probes_leave_the_message_and_matched_probes_take_it():
    status, seen = MPI.Status(), []
    for count in (3, 50_000):
        seen.append((comm.Iprobe(tag=8), comm.Improbe(tag=8), comm.iprobe(tag=8)))
        comm.Barrier()
        requests = [comm.Isend(numbers(count), after, 8), comm.isend("second", after, 8)]
        while not comm.Iprobe(before, 8, status):
            pass
        seen.append(shown(status))
        first, second = comm.Mprobe(status=status), comm.mprobe(before)
        seen += [shown(status), second.recv(), bool(second)]
        first.Irecv(room := np.zeros(count)).Wait(status)
        seen += [room.sum(), shown(status), first == MPI.MESSAGE_NULL]
        Request.Waitall(requests)
        comm.Barrier()
    return seen


def case_wait_and_test_families():
    status, statuses = MPI.Status(), []
    requests = [comm.irecv(source=before, tag=tag) for tag in range(4)]
    seen = [Request.testany(requests), Request.testsome(requests), Request.testall(requests)]
    seen += [Request.Testany(requests), Request.Testsome(requests), requests[0].test()]
    comm.Barrier()
    comm.send("two", after, 2)
    seen += [Request.waitany(requests, status), shown(status)]
    comm.Barrier()
    comm.send("one", after, 1)
    seen += [Request.waitsome(requests, statuses), list(map(shown, statuses))]
    comm.Barrier()
    comm.send("three", after, 3)
    while not requests[3].Get_status(status):
        pass
    seen += [shown(status), bool(requests[3]), Request.Testall(requests)]
    comm.Barrier()
    comm.send("zero", after, 0)
    seen += [Request.waitall(requests, statuses), list(map(shown, statuses))]
    seen += [Request.Waitany(requests), Request.Testany(requests), Request.Waitsome(requests)]
    return seen, Request.waitall([]), Request.testall([]), MPI.REQUEST_NULL.wait()


def case_a_cancelled_receive_takes_nothing():
    status = MPI.Status()
    request = comm.Irecv(np.zeros(1), before, 6)
    request.Cancel()
    request.Wait(status)
    comm.Barrier()
    late = comm.irecv(source=before, tag=6)
    comm.ssend("kept", after, 6)
    comm.Barrier()
    late.cancel()
    return status.Is_cancelled(), late.wait(status), status.Is_cancelled()


def case_a_freed_send_is_still_delivered():
    data, room = numbers(50_000), np.zeros(50_000)
    comm.Isend(data, after).Free()
    comm.Recv(room, before)
    comm.Barrier()
    return room.sum()


def case_generalized_requests():
    calls = []
    request = MPI.Grequest.Start(lambda status: status.Set_tag(7), lambda: calls.append("free"))
    early, status = request.Test(), MPI.Status()
    request.Complete()
    request.Wait(status)
    return early, status.tag, calls


def case_a_generalized_request_calls_its_functions():
    seen = []
    for steps in ("Complete Wait", "Complete Get_status Test", "Complete Free", "Free Complete"):
        calls = []
        request = MPI.Grequest.Start(
            lambda status, log: log.append("query"), lambda log: log.append("free"), args=[calls]
        )
        for step in steps.split():
            getattr(request, step)()
            calls.append((step, bool(request)))
        seen.append(calls)
    return seen


def case_a_generalized_requests_function_raises():
    def fail(*_):
        raise KeyError

    def fail_in_mpi(*_):
        raise MPI.Exception(MPI.ERR_INTERN)

    seen = []
    for function, status in [(fail, None), (fail, MPI.Status()), (fail_in_mpi, None)]:
        request = MPI.Grequest.Start(function, None, function)
        seen.append(attempt(request.Cancel))
        request.Complete()
        seen += [attempt(request.Wait, status), bool(request)]
    return seen


def case_a_bad_status_takes_no_message():
    own, out = MPI.COMM_SELF.Dup(), np.zeros(99, np.uint8)
    sending = own.isend("kept", 0)
    seen = [
        attempt(own.recv, status=1),
        attempt(own.Recv, out, status=1),
        attempt(own.mprobe, status=1),
        attempt(own.sendrecv, 1, 0, status=1),
        attempt(own.Sendrecv, out, 0, 0, out.copy(), status=1),
        attempt(own.Sendrecv_replace, out, 0, status=1),
    ]
    message = own.mprobe()
    seen += [attempt(message.recv, 1), attempt(message.Recv, out, 1), message.free()]
    return seen, message.recv(), sending.wait(), own.iprobe()


def case_an_object_that_cannot_be_unpickled_ends_every_request():
    own = MPI.COMM_SELF.Dup()
    requests = [own.irecv(), own.irecv(), own.Isend(b"junk", 0), own.isend(1, 0)]
    return attempt(MPI.Request.waitall, requests), [bool(each) for each in requests]


def case_requests_and_messages_check_their_arguments():
    plain, null = MPI.COMM_SELF.Irecv(None, MPI.PROC_NULL), MPI.Request()
    return [
        attempt(MPI.Prequest, plain),
        attempt(MPI.Grequest, plain),
        bool(MPI.Prequest(request=null)),
        attempt(MPI.Request.Waitall, [null], ()),
        attempt(MPI.Request.Waitall, [null], [None]),
        attempt(MPI.Message.Probe, None),
        attempt(MPI.Message.iprobe, 1),
    ]


def case_truncation_fills_the_buffer_and_raises():
    seen = []
    for count in (4, 50_000):
        request, room = comm.Isend(numbers(count), after), np.zeros(count + 1)
        seen.append(attempt(comm.Recv, room[: count // 2], before))
        request.Wait()
        seen.append(room[: count // 2].sum())
    requests, statuses = [comm.Isend(numbers(4), after), comm.Irecv(np.zeros(2), before)], []
    requests[0].Wait()
    seen += [attempt(Request.Waitall, requests, statuses), [each.error for each in statuses]]
    comm.send("x" * 100, after)
    return seen, attempt(comm.irecv(bytearray(10), before).wait)


def case_bad_arguments():
    data = numbers(1)
    started = comm.Recv_init(data, 0, 77)
    started.Start()
    calls = [(comm.Send, data, dest) for dest in (size, -1, -7, None, "0")]
    calls += [(comm.Isend, data, 0, tag) for tag in (-1, 2**31)]
    calls += [(comm.send, 1, size), (comm.Recv, data, size), (comm.Irecv, data, 0, -5)]
    calls += [(comm.Iprobe, size), (comm.Recv, b"read only", 0), (comm.Send, [1, 2, 3], 0)]
    calls += [(comm.Dup().Bsend, np.zeros(100_000), after), (comm.send, lambda: 0, MPI.PROC_NULL)]
    calls += [(Request().Cancel,), (Request().Free,), (started.Start,), (Request.Waitall, [None])]
    seen = [attempt(*call) for call in calls]
    started.Cancel()
    started.Wait()
    return seen


def case_statuses_are_values():
    status = MPI.Status()
    status.source, status.tag = 3, 4
    status.Set_elements(MPI.INT, 5)
    twin = pickle.loads(pickle.dumps(status))
    counts = [twin.Get_count(kind) for kind in (MPI.BYTE, MPI.INT, MPI.DOUBLE)]
    return twin == status == MPI.Status(status), twin != MPI.Status(), shown(twin), counts


def case_a_late_receiver_gets_a_flood_in_order():
    requests = [comm.isend(number, after) for number in range(500)]
    time.sleep(0.01 * rank)
    in_order = [comm.recv(source=before) for _ in range(500)] == list(range(500))
    return in_order, Request.Waitall(requests)
