"""What Phoenix promises and MPI does not: programs here would hang or crash on Open MPI."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
from cases import attempt
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
after, before = (rank + 1) % size, (rank - 1) % size
LARGE = 1 << 20  # doubles


def wait_outside_mpi(condition):
    while not condition():
        time.sleep(0.005)


def case_all_send_large_buffers_before_receiving():
    for step in range(3):
        world.Send(np.full(LARGE, float(rank + step)), after, step)
    room, got = np.zeros(LARGE), []
    for step in (2, 0, 1):
        world.Recv(room, before, step)
        got.append(bool((room == before + step).all()))
    return all(got)


def case_a_large_send_passes_a_barrier():
    if rank == 0:
        world.Send(np.ones(LARGE), after)
    world.Barrier()
    room = np.ones(LARGE)
    if before == 0:
        world.Recv(room := np.zeros(LARGE), 0)
    return bool(room.all())


def case_sends_past_the_memory_limit_wait_on_disk():
    spill_store = world._context.driver.endpoint.spill_store
    room_bytes, spill_store.room_bytes = spill_store.room_bytes, 0
    world.Barrier()
    world.send(np.full(LARGE, 1.0), after, 1)
    world.Send(np.full(LARGE, 2.0), after, 2)
    world.Barrier()
    was_on_disk, status = bool(spill_store._files), MPI.Status()
    world.Probe(before, 1, status)
    world.Recv(room := np.zeros(LARGE), before, 2)
    total = room.sum() + world.recv(source=before, tag=1).sum()
    spill_store.room_bytes += room_bytes
    return bool(was_on_disk and total == 3 * LARGE and status.count > 8 * LARGE)


def case_requests_complete_without_calls():
    room, total = np.zeros(LARGE), np.zeros(LARGE)
    requests = [world.Irecv(room, before), world.Isend(np.ones(LARGE), after)]
    requests.append(world.Iallreduce(np.ones(LARGE), total))
    wait_outside_mpi(lambda: room[-1] == 1 and total[0] == total[-1] == size)
    return MPI.Request.Waitall(requests)


def case_a_large_broadcast_lands_in_its_buffer():
    from phoenix._codec import buffer_pool
    from phoenix._comm.collectives.bcast import BCAST

    data, landed = np.arange(4.0 * LARGE), []
    take = buffer_pool._pool.take
    for tree in ("flat", "binomial", "binary", "chain"):
        room, taken = data if rank == 1 else np.zeros(4 * LARGE), []
        buffer_pool._pool.take = lambda capacity, taken=taken: (
            taken.append(capacity) or take(capacity)
        )
        with mock.patch.object(BCAST, "choose", return_value=BCAST.by_name[tree]):
            world.Bcast(room, 1)
        del buffer_pool._pool.take
        landed.append(np.array_equal(room, data) and max([0, *taken]) < room.nbytes // 2)
    return all(landed)


def case_a_large_message_lands_in_its_buffer():
    from phoenix._codec import buffer_pool

    data, room = np.ones(4 * LARGE), np.zeros(4 * LARGE)
    taken, take = [], buffer_pool._pool.take
    request = world.Irecv(room, before)
    world.Barrier()
    buffer_pool._pool.take = lambda capacity: taken.append(capacity) or take(capacity)
    tracemalloc.start()
    world.Send(data, after)
    request.Wait()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    del buffer_pool._pool.take
    return bool(room.all()) and max([peak, *taken]) < room.nbytes // 2


def case_an_object_needs_no_size_for_irecv():
    request = world.irecv(source=before)
    world.send(list(range(50_000)), after)
    return len(request.wait()) == 50_000


def mismatch(call):
    """Whether some rank heard of it, by the end of the next collectives, and the world goes on."""
    comm = world.Dup()
    outcomes = [attempt(call, comm)]
    world.Barrier()
    outcomes += [attempt(comm.Barrier), attempt(comm.Barrier)]
    return world.allreduce("raised MPI_ERR_NOT_SAME" in outcomes) > 0 and comm.allreduce(1) == size


def case_different_collectives():
    return mismatch(lambda comm: comm.Barrier() if rank else comm.allreduce(1))


def case_every_rank_takes_itself_for_the_root():
    return mismatch(lambda comm: comm.Bcast(np.zeros(1), root=rank))


def case_every_rank_takes_itself_for_the_root_of_a_large_buffer():
    return mismatch(lambda comm: comm.Bcast(np.zeros(4 * LARGE), root=rank))


def case_every_rank_takes_another_for_the_root():
    return mismatch(lambda comm: comm.Bcast(np.zeros(1), root=after))


def case_split_against_another_collective():
    return mismatch(lambda comm: comm.allgather(1) if rank else comm.Split())


def case_threads_make_communicators_at_once():
    def work(comm):
        return [comm.Split(0, -rank).Dup().allreduce(1) for _ in range(5)] == [size] * 5

    with ThreadPoolExecutor(3) as pool:
        return all(pool.map(work, [world.Dup() for _ in range(3)]))


def case_a_slow_thread_is_no_deadlock():
    timer = threading.Timer(1.0, world.send, ["late", after])
    timer.daemon = True
    timer.start()
    return world.recv(source=before) == "late"


def case_children_see_the_installed_mpi4py():
    source = "import importlib.util as u; s = u.find_spec('mpi4py'); print(s and s.origin)"
    origin = subprocess.check_output([sys.executable, "-c", source], text=True)
    libraries = Path(f"/proc/{os.getpid()}/maps").read_text()
    return f"phoenix{os.sep}mpi" not in origin and "libmpi" not in libraries


def case_a_forked_child_can_be_terminated():
    context = multiprocessing.get_context("fork")
    started = context.Event()
    child = context.Process(target=lambda: (started.set(), time.sleep(300)), daemon=True)
    child.start()
    started.wait()
    child.terminate()
    child.join()
    return child.exitcode == -signal.SIGTERM and world.allreduce(1) == size


def case_an_alarm_interrupts_a_receive_which_then_takes_nothing():
    def ring(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, ring)
    signal.alarm(1)
    outcome = attempt(world.recv, source=before)
    world.Barrier()
    return outcome == "raised TimeoutError" and world.sendrecv(1, after, source=before) == 1
