"""The programs that collectives.py times, on two ranks: phoenix|mpi BATCHES FIGURE..."""

import sys
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np
from harness import MIB, Batches, Figures, report

FLOAT, ONE_ELEMENT = "allreduce, one float, us", "allreduce, an array of one float, us"
OBJECT = "mpi4py's lower-case allreduce"
LARGE = {name: f"{name}, 16 MiB, ms" for name in ("allreduce", "bcast", "allgather", "alltoall")}
INTO_OUT = {name: f"{name}, 16 MiB, with `out=`, ms" for name in LARGE}
SMALL_CALLS = 200  # in a batch; a large call is a batch by itself


def arrays() -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """16 MiB of input, and room for the result of each collective."""
    x, same, double = np.ones((2, MIB)), np.zeros((2, MIB)), np.zeros((2, 2, MIB))
    return x, {"allreduce": same, "bcast": x, "allgather": double, "alltoall": same}


async def on_phoenix(comm, batches: int, wanted: list[str]) -> Figures:
    x, room = arrays()
    calls = {LARGE[name]: partial(getattr(comm, name), x) for name in LARGE}
    calls |= {INTO_OUT[name]: partial(getattr(comm, name), x, out=room[name]) for name in LARGE}
    if comm.rank == 0:  # the root keeps its array, as it does under MPI
        calls[LARGE["bcast"]] = calls[INTO_OUT["bcast"]]
    small = {FLOAT: 1.0, ONE_ELEMENT: np.ones(1)}
    figures = {}
    for figure in wanted:
        if figure in small:
            value = small[figure]
            for _ in (timed := Batches(batches)):
                for _ in range(SMALL_CALLS):
                    await comm.allreduce(value)
            figures[figure] = timed.median_s / SMALL_CALLS * 1e6
        else:
            times = np.empty(batches)
            for index in range(batches):
                await comm.barrier()
                started = perf_counter()
                await calls[figure]()
                times[index] = perf_counter() - started
            figures[figure] = median(await comm.allreduce(times, "max")) * 1e3
    return figures


async def phoenix_main(batches: int, wanted: list[str]) -> None:
    ours = [figure for figure in wanted if figure != OBJECT]
    figures, _ = await phoenix.run_ranks(on_phoenix, batches, ours, size=2)
    await phoenix.once(lambda: report(figures))


def on_mpi(batches: int, wanted: list[str]) -> None:
    """But for OBJECT, calls take buffers that were made beforehand: mpi4py's fastest way."""
    from mpi4py import MPI

    def small_us(call: Callable, *arguments: object) -> float:
        for _ in (timed := Batches(batches)):
            for _ in range(SMALL_CALLS):
                call(*arguments)
        return timed.median_s / SMALL_CALLS * 1e6

    def large_ms(name: str) -> float:
        call = getattr(comm, name.capitalize())
        arguments, times = (x,) if name == "bcast" else (x, room[name]), np.empty(batches)
        for index in range(batches):
            comm.Barrier()
            started = perf_counter()
            call(*arguments)
            times[index] = perf_counter() - started
        comm.Allreduce(MPI.IN_PLACE, times, MPI.MAX)
        return median(times) * 1e3

    comm, (x, room) = MPI.COMM_WORLD, arrays()
    of_buffers = partial(small_us, comm.Allreduce, np.ones(1), np.zeros(1))
    timers = {
        FLOAT: of_buffers,
        ONE_ELEMENT: of_buffers,
        OBJECT: partial(small_us, comm.allreduce, 1.0),
    }
    for name in LARGE:
        timers[LARGE[name]] = timers[INTO_OUT[name]] = partial(large_ms, name)
    figures = {figure: timers[figure]() for figure in wanted}
    if comm.rank == 0:
        report(figures)


if __name__ == "__main__":
    side, count, *names = sys.argv[1:]
    if side == "mpi":
        on_mpi(int(count), names)
    else:
        import phoenix

        phoenix.run(phoenix_main, int(count), names)
