"""One mpi4py program on Phoenix and on Open MPI, both over TCP.

    python benchmarks/mpi.py [--rounds N] [--no-tls] [--only TEXT]

Each figure is a time, and the median of batches.
"""

import argparse
import statistics
import time

import harness
import numpy as np

MIB = 1 << 20
BATCHES = 9


def trials(comm):
    """(figure, one repeat, repeats a batch, the figure's units in a second of one repeat)"""
    other = 1 - comm.rank

    def ping_pong(send, receive):
        def serve():
            send()
            receive()

        def answer():
            receive()
            send()

        return answer if comm.rank else serve

    def of_buffers(size):
        data, room = np.ones(size // 8), np.ones(size // 8)
        return ping_pong(lambda: comm.Send(data, other), lambda: comm.Recv(room, other))

    def of_objects(obj):
        return ping_pong(lambda: comm.send(obj, other), lambda: comm.recv(source=other))

    def allreduce(size):
        data, total = np.ones(size // 8), np.ones(size // 8)
        return lambda: comm.Allreduce(data, total)

    yield "Send/Recv, 8 bytes, us", of_buffers(8), 1000, 0.5e6
    yield "Send/Recv, 1 MiB, us", of_buffers(MIB), 30, 0.5e6
    yield "Send/Recv, 16 MiB, ms", of_buffers(16 * MIB), 3, 0.5e3
    yield "Allreduce, 8 bytes, us", allreduce(8), 300, 1e6
    yield "Allreduce, 16 MiB, ms", allreduce(16 * MIB), 3, 1e3
    yield "send/recv, a float, us", of_objects(0.5), 1000, 0.5e6
    yield "send/recv, 16 MiB array, ms", of_objects(np.ones(2 * MIB)), 1, 0.5e3


def contend(only):
    from mpi4py import MPI

    figures = {}
    for figure, repeat, repeats, units in trials(MPI.COMM_WORLD):
        if only not in figure:
            continue
        stamps = [time.perf_counter()]
        for _ in range(BATCHES + 1):
            for _ in range(repeats):
                repeat()
            stamps.append(time.perf_counter())
        figures[figure] = statistics.median(np.diff(stamps[1:])) / repeats * units
    if MPI.COMM_WORLD.rank == 0:
        harness.report(figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-tls", action="store_true", help="give Phoenix that flag")
    parser.add_argument("--only", default="", help="the figures whose names hold this text")
    parser.add_argument("--contend", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contend:
        return contend(options.only)
    program = __file__, "--contend", f"--only={options.only}"
    contenders = {
        "Phoenix": harness.phoenix_command(2, "--mpi4py", *["--no-tls"] * options.no_tls, *program),
        "Open MPI": harness.mpi_command(2, *program),
    }
    samples = harness.alternate(contenders, options.rounds)
    print(harness.hardware(), harness.comparison(samples, "Phoenix", "Open MPI"), sep="\n\n")


if __name__ == "__main__":
    main()
