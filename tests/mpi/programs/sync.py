"""The counters, locks and conditions of `mpi4py.util.sync`."""

import numpy as np
from cases import attempt
from mpi4py import MPI
from mpi4py.util import sync

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
ROUNDS = 10


def everybodys(values):
    return sorted(value for each in world.allgather(values) for value in each)


def freed(thing):
    thing.free()
    thing.free()
    return thing


def most_inside_at_once(guard):
    """Have every rank pass through `guard` repeatedly, and count how many are inside together."""
    inside, most = sync.Counter(comm=world), 0
    for _ in range(ROUNDS):
        with guard:
            most = max(most, inside.next(1) + 1)
            inside.next(-1)
    most = world.allreduce(most, MPI.MAX)
    inside.free()
    return most


def case_ranks_take_turns_in_order():
    counter = sync.Counter(comm=world)
    with sync.Sequential(world, tag=3):
        mine = next(counter)
    world.Barrier()
    counter.free()
    assert mine == rank
    return mine


def case_a_counter_gives_each_value_once():
    counter = sync.Counter(5, 3, comm=world, root=size - 1)
    values = everybodys([next(counter) for _ in range(ROUNDS)])
    counter.free()
    assert values == list(range(5, 5 + 3 * ROUNDS * size, 3))
    return values


def case_counters_of_other_types():
    real, byte = sync.Counter(1.5, 0.25, typecode="d"), sync.Counter(250, 3, typecode="B")
    seen = [next(real), real.next(-1), real.next(0), next(real), *(next(byte) for _ in range(3))]
    seen += [attempt(byte.next, 1.5), attempt(byte.next, 256), iter(byte) is byte]
    seen += [attempt(freed(real).next), attempt(next, freed(byte))]
    return seen


def case_a_mutex_excludes():
    mutex = sync.Mutex(comm=world)
    assert most_inside_at_once(mutex) == 1
    mutex.free()


def case_a_held_mutex_is_refused_without_blocking():
    mutex, seen = sync.Mutex(comm=world), []
    for holder in range(size):
        if rank == holder:
            seen.append(mutex.acquire(blocking=False))
        world.Barrier()
        if rank != holder:
            seen.append(mutex.acquire(blocking=False))
        seen.append(mutex.locked())
        world.Barrier()
        if rank == holder:
            mutex.release()
        world.Barrier()
    mutex.free()
    return seen


def case_a_recursive_mutex():
    mutex = sync.Mutex(recursive=True, comm=world)
    with mutex as same:
        seen = [same is mutex, mutex.acquire(False), mutex.count(), mutex.release(), mutex.locked()]
    seen += [mutex.count(), mutex.locked()]
    world.Barrier()
    mutex.free()
    return seen


def case_misuse_of_a_mutex():
    mutex = sync.Mutex()
    seen = [attempt(mutex.release), mutex.acquire(), attempt(mutex.acquire)]
    freed(mutex)
    return seen + [attempt(f) for f in (mutex.acquire, mutex.release, mutex.locked, mutex.count)]


def case_a_condition_passes_the_turn_downwards():
    condition, turn = sync.Condition(comm=world), sync.Counter(size - 1, comm=world)
    with condition, condition:
        result = condition.wait_for(lambda: turn.next(0) == rank and "mine")
        mine = turn.next(-1)
        condition.notify_all()
    seen = result, mine, condition.locked()
    world.Barrier()
    condition.free()
    turn.free()
    return seen


def case_notify_wakes_the_ranks_that_came_first():
    mutex = sync.Mutex(comm=world)
    condition, seen = sync.Condition(mutex), []
    # A rank passes the word on while it holds the mutex, so it is waiting before the next has it.
    if size > 1 and rank != size - 1:
        world.recv(source=rank + 1)
    with condition:
        if rank:
            world.send(None, rank - 1)
            seen.append(condition.wait())
        else:
            seen += [condition.notify(0), condition.notify()]
    if rank:
        world.send(rank, 0, tag=1)
    elif size > 1:
        seen.append(world.recv(tag=1))
        with condition:
            seen += [condition.notify(size), condition.notify_all()]
        seen.append(sorted(world.recv(tag=1) for _ in range(size - 2)))
    world.Barrier()
    condition.free()
    with mutex:
        seen.append(mutex.locked())
    world.Barrier()
    mutex.free()
    return seen


def case_misuse_of_a_condition():
    condition = sync.Condition(recursive=False)
    calls = condition.wait, condition.notify, condition.notify_all, condition.release
    seen = [*map(attempt, calls), condition.acquire(), attempt(condition.acquire)]
    freed(condition)
    return seen + [attempt(call) for call in (*calls, condition.acquire, condition.locked)]


def case_a_semaphore_limits():
    for value in (1, 2):
        semaphore = sync.Semaphore(value, comm=world)
        assert most_inside_at_once(semaphore) <= value
        semaphore.free()


def case_a_semaphore_counts_what_was_produced():
    semaphore = sync.Semaphore(0, bounded=False, comm=world)
    if rank == 0:
        for _ in range(ROUNDS):
            semaphore.release(size)
    taken = [semaphore.acquire() for _ in range(ROUNDS)]
    world.Barrier()
    taken.append(semaphore.acquire(blocking=False))
    world.Barrier()
    semaphore.free()
    return taken


def case_misuse_of_a_semaphore():
    semaphore = sync.Semaphore(np.int64(2))
    seen = [attempt(semaphore.release), *(semaphore.acquire(False) for _ in range(3))]
    seen += [attempt(semaphore.release, n) for n in (0, 3, 2)]
    freed(semaphore)
    return [*seen, attempt(semaphore.acquire), attempt(sync.Semaphore, -1)]
