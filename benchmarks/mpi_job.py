"""The mpi4py program that is timed on every contender, on two ranks: [--quick] FIGURE..."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from harness import MIB, Batches, report

Step = Callable[[], object]

SIZES = {"8 bytes": 8, "64 KiB": 64 << 10, "1 MiB": MIB, "16 MiB": 16 * MIB}
REPEATS = {"8 bytes": 1000, "64 KiB": 200, "1 MiB": 30, "16 MiB": 3}
SEND = {size: f"`Send`, {size}, us" for size in SIZES}
ALLREDUCE = {size: f"`Allreduce`, {size}, us" for size in SIZES}
HALO, BARRIER, BCAST = "Halo exchange, 2 KiB, us", "`Barrier`, us", "`bcast` of an object, us"
SEND_STREAM, BCAST_STREAM = "A stream of `Send`, us", "A stream of `Bcast`, us"
STREAM_MESSAGES = 20_000  # more than a ring holds
OBJECT_ARRAY = "`send` of an array as an object, 16 MiB, us"
BUSY_SEND = "`Isend` while Python computes, 16 MiB, us"
LONGEST_COMPUTATION_S = 0.5


@dataclass(frozen=True)
class Trial:
    prepare: Callable[[], Step]  # makes the buffers, and returns what is repeated
    repeats: int  # in a batch
    transfers: int = 1  # in a step; a ping-pong or a large exchange has two


def trials(mpi: Any) -> dict[str, Trial]:
    comm = mpi.COMM_WORLD
    is_first, other = comm.rank == 0, 1 - comm.rank

    def ping_pong(send: Callable, receive: Callable, data: object, room: object) -> Step:
        def serve() -> None:
            send(data, other)
            receive(room, other)

        def answer() -> None:
            receive(room, other)
            send(data, other)

        return serve if is_first else answer

    def send(size: int) -> Step:
        data = np.ones(size // 8)
        return ping_pong(comm.Send, comm.Recv, data, data)

    def send_object() -> Step:
        return ping_pong(comm.send, comm.recv, np.ones(2 * MIB), None)

    def allreduce(size: int) -> Step:
        data, total = np.ones(size // 8), np.ones(size // 8)
        return lambda: comm.Allreduce(data, total)

    def halo() -> Step:
        edge, ghost = np.ones(256), np.ones(256)
        return lambda: mpi.Request.Waitall([comm.Irecv(ghost, other), comm.Isend(edge, other)])

    def bcast() -> Step:
        settings = {"a": 1} if is_first else None
        return lambda: comm.bcast(settings)

    def send_stream() -> Step:
        return partial(comm.Send if is_first else comm.Recv, np.ones(1), other)

    def busy_send() -> Step:
        """Both ranks send at once, and compute with no MPI call until their array has landed."""
        data, room = np.ones(2 * MIB), np.ones(2 * MIB)

        def step() -> None:
            room[-1] = 0
            requests = [comm.Irecv(room, other), comm.Isend(data, other)]
            deadline = time.perf_counter() + LONGEST_COMPUTATION_S
            while not room[-1] and time.perf_counter() < deadline:
                sum(number & 3 for number in range(1000))
            mpi.Request.Waitall(requests)

        return step

    found = {}
    for name, size in SIZES.items():
        found[SEND[name]] = Trial(partial(send, size), REPEATS[name], 2)
        found[ALLREDUCE[name]] = Trial(partial(allreduce, size), REPEATS[name])
    return found | {
        HALO: Trial(halo, 1000),
        BARRIER: Trial(lambda: comm.Barrier, 1000),
        BCAST: Trial(bcast, 1000),
        SEND_STREAM: Trial(send_stream, STREAM_MESSAGES),
        BCAST_STREAM: Trial(lambda: partial(comm.Bcast, np.ones(1)), STREAM_MESSAGES),
        OBJECT_ARRAY: Trial(send_object, 1, 2),
        BUSY_SEND: Trial(busy_send, 2, 2),
    }


def main(wanted: list[str], quick: bool) -> None:
    from mpi4py import MPI

    figures, by_figure = {}, trials(MPI)
    for figure in wanted:
        trial = by_figure[figure]
        step, repeats = trial.prepare(), 1 if quick else trial.repeats
        for _ in (batches := Batches(1 if quick else 5)):
            for _ in range(repeats):
                step()
            MPI.COMM_WORLD.Barrier()  # or a root's time would leave out what it has only queued
        figures[figure] = batches.median_s / repeats / trial.transfers * 1e6
    if MPI.COMM_WORLD.rank == 0:
        report(figures)


if __name__ == "__main__":
    main([each for each in sys.argv[1:] if each != "--quick"], "--quick" in sys.argv)
