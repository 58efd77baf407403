"""Phoenix's `mpi4py.bench`: a greeting from each rank, and timings of messages and of tasks.

The commands, their options and the layout of their output are those of mpi4py, so that the figures
of the two can be set side by side. `MPI` is imported late, because `main` first sets `mpi4py.rc`.
"""

from __future__ import annotations

import array
import concurrent.futures
import statistics
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any, TypeAlias, cast

from phoenix import mpi
from phoenix.errors import InternalError

__all__ = ["futures", "helloworld", "main", "pingpong", "ringtest"]

Arguments: TypeAlias = Sequence[str] | None
# A size in bytes, and the mean and the standard deviation of its times in seconds.
Timing: TypeAlias = tuple[int, float, float]


def helloworld(comm: Any, args: Arguments = None, verbose: bool = True) -> str:
    """Print a line from each rank in turn, and return this rank's line."""
    from phoenix.mpi import MPI

    options = _parser("helloworld").parse_args(args)
    rank, size, host = comm.Get_rank(), comm.Get_size(), MPI.Get_processor_name()
    line = f"Hello, World! I am process {rank:{len(str(size - 1))}d} of {size} on {host}.\n"
    # The launcher may reorder the output of different ranks, so one rank prints all the lines.
    lines = comm.gather(line)
    if rank == 0 and verbose and not options.quiet:
        print("".join(lines), end="", flush=True)
    return line


def ringtest(comm: Any, args: Arguments = None, verbose: bool = True) -> float:
    """Pass a message round the ring of ranks, and return the seconds that all the laps took."""
    parser = _parser("ringtest")
    parser.add_argument("-n", "--size", type=_at_least(0), default=1, help="bytes in the message")
    parser.add_argument("-s", "--skip", type=_at_least(0), default=0, help="laps to warm up")
    parser.add_argument("-l", "--loop", type=_at_least(0), default=1, help="laps to time")
    options = parser.parse_args(args)
    rank, size = comm.Get_rank(), comm.Get_size()
    sent = bytearray(b"*") * options.size
    received = bytearray(options.size)

    def run_laps(count: int) -> None:
        for _ in range(count):
            if size == 1:
                comm.Sendrecv(sent, 0, 0, received, 0, 0)
            elif rank == 0:
                comm.Send(sent, 1, 0)
                comm.Recv(received, size - 1, 0)
            else:
                comm.Recv(received, rank - 1, 0)
                comm.Send(received, (rank + 1) % size, 0)

    comm.Barrier()
    run_laps(options.skip)
    elapsed = _seconds(partial(run_laps, options.loop))
    if options.skip + options.loop and received != sent:
        raise InternalError(f"the message had changed when it reached rank {rank}")
    if rank == 0 and verbose and not options.quiet:
        what = f"{size} processes, {options.size} bytes"
        print(f"time for {options.loop} loops = {elapsed:g} seconds ({what})", flush=True)
    return elapsed


def pingpong(comm: Any, args: Arguments = None, verbose: bool = True) -> list[Timing]:
    """Time messages of each size between ranks 0 and 1. A time is half of a round trip."""
    from phoenix.mpi import MPI
    from phoenix.mpi.util import pkl5

    parser = _parser("pingpong")
    _add_sweep(parser, 1 << 30, (100, 10_000), (1 << 14, 10, 1000), (1 << 20, 1, 10))
    add = parser.add_argument
    add("-a", "--array", choices=["numpy", "cupy", "numba", "none"], default="numpy")
    add("-p", "--pickle", action="store_true", help="send objects, and not buffers")
    add("--protocol", type=int, help="the version of pickle's protocol")
    add("-o", "--outband", action="store_true", help="send objects with mpi4py.util.pkl5")
    add("--threshold", type=_at_least(0), help="the smallest buffer to send beside its pickle")
    options = parser.parse_args(args)
    if options.array in ("cupy", "numba"):
        parser.error(f"--array {options.array} needs GPU buffers, which phoenix.mpi leaves out")
    if options.outband:
        comm = pkl5.Intracomm(comm)
    is_shown = comm.Get_rank() == 0 and verbose and not options.quiet
    table = _Table(options, is_shown, "MPI PingPong Test", "Bandwidth [MB/s]", decimals=2)
    settings = MPI.pickle.PROTOCOL, MPI.pickle.THRESHOLD
    try:
        if options.protocol is not None:
            MPI.pickle.PROTOCOL = options.protocol
        if options.threshold is not None:
            MPI.pickle.THRESHOLD = options.threshold
        for size, skip, loop in _sweep(options):
            allocate = partial(_allocate, options.array, size)
            trip = _round_trip(comm, allocate, options.pickle or options.outband)
            comm.Barrier()
            times = [_seconds(trip) / 2 for _ in range(skip + loop)]
            table.add(size, size / 1e6, times[skip:])
    finally:
        MPI.pickle.PROTOCOL, MPI.pickle.THRESHOLD = settings
    return table.timings


def _round_trip(comm: Any, allocate: Callable[[], Any], as_objects: bool) -> Callable[[], object]:
    """Return this rank's part in one round trip. A lone rank sends to itself."""
    rank = comm.Get_rank()
    if rank > 1:
        return lambda: None
    other, message = (1 - rank) % comm.Get_size(), allocate()
    if as_objects:
        send, receive = partial(comm.send, message, other, 0), partial(comm.recv, None, other, 0)
        exchange = partial(comm.sendrecv, message, other, 0, None, other, 0)
    else:
        room = allocate()
        send, receive = partial(comm.Send, message, other, 0), partial(comm.Recv, room, other, 0)
        exchange = partial(comm.Sendrecv, message, other, 0, room, other, 0)
    if other == rank:
        return lambda: (exchange(), exchange())
    first, second = (send, receive) if rank == 0 else (receive, send)
    return lambda: (first(), second())


def futures(comm: Any, args: Arguments = None, verbose: bool = True) -> list[Timing]:
    """Time batches of tasks that return their argument, on an executor that rank 0 makes."""
    parser = _parser("futures")
    _add_sweep(parser, 1 << 20, (1, 10), (1 << 16, 1, 5), (1 << 18, 1, 3))
    add = parser.add_argument
    add("-e", "--executor", choices=["mpi", "process", "thread", "interpreter"], default="mpi")
    add("-w", "--num-workers", dest="workers", type=_at_least(1), help="workers in the pool")
    add("-t", "--num-tasks", dest="tasks", type=_at_least(1), default=50, help="for each worker")
    add("-a", "--allocator", choices=["numpy", "array", "bytes"], default="numpy")
    add("-c", "--chunksize", type=_at_least(1), default=1, help="tasks in each message")
    add("-b", "--backoff", type=float, default=0.0, help="passed to MPIPoolExecutor")
    add("-o", "--outband", action="store_true", help="pass use_pkl5 to MPIPoolExecutor")
    options = parser.parse_args(args)
    if options.executor == "interpreter" and sys.version_info < (3, 14):
        parser.error("--executor interpreter needs Python 3.14 or later")
    if comm.Get_rank() != 0:
        return []
    # This returns its argument. Unlike a function of this module, which may be `__main__`, it can
    # be unpickled by any worker.
    identity = partial(cast, object)
    executor, workers = _start_executor(options)
    with executor:
        title = f"{type(executor).__name__} - {workers} workers, {options.tasks} tasks/worker"
        table = _Table(options, verbose and not options.quiet, title, "Tasks/s", decimals=0)

        def run_batch(batch: list[Any]) -> None:
            for _ in executor.map(identity, batch, chunksize=options.chunksize):
                pass

        for size, skip, loop in _sweep(options):
            batch = [_allocate(options.allocator, size) for _ in range(workers * options.tasks)]
            times = [_seconds(partial(run_batch, batch)) for _ in range(skip + loop)]
            table.add(size, len(batch), times[skip:])
    return table.timings


def _start_executor(options: Namespace) -> tuple[concurrent.futures.Executor, int]:
    """Return the executor that the options ask for, and its number of workers."""
    if options.executor == "mpi":
        pool = import_module("phoenix.mpi.futures").MPIPoolExecutor(
            options.workers, backoff=options.backoff, use_pkl5=options.outband
        )
        return pool, pool.num_workers
    pool = getattr(concurrent.futures, f"{options.executor.title()}PoolExecutor")(options.workers)
    return pool, pool._max_workers


def main(args: Arguments = None) -> None:
    """Act on the command line of `python -m mpi4py.bench`."""
    commands = {each.__name__: each for each in (helloworld, ringtest, pingpong, futures)}
    parser = ArgumentParser(prog="python -m mpi4py.bench")
    add = parser.add_argument
    add("--threads", action="store_true", default=None, help="ask Init for thread support")
    add("--no-threads", action="store_false", dest="threads", help="do not ask for it")
    add("--thread-level", choices=["single", "funneled", "serialized", "multiple"])
    add("command", choices=list(commands))
    add("args", nargs="...", help="the command's own options, which COMMAND --help lists")
    options = parser.parse_args(args)
    for name in ("threads", "thread_level"):
        if (value := getattr(options, name)) is not None:
            setattr(mpi.rc, name, value)
    from phoenix.mpi import MPI

    commands[options.command](MPI.COMM_WORLD, options.args)


def _parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(prog=f"python -m mpi4py.bench {command}")
    parser.add_argument("-q", "--quiet", action="store_true", help="print nothing")
    return parser


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"must be at least {least}, and not {text}")
        return int(text)

    return integer


def _add_sweep(
    parser: ArgumentParser,
    max_size: int,
    small: tuple[int, int],
    large: tuple[int, int, int],
    huge: tuple[int, int, int],
) -> None:
    """Declare the options of a sweep over sizes.

    `small` has the default numbers of untimed and timed runs. `large` and `huge` have a size, and
    then those two numbers for the sizes above it.
    """
    add, count, positive = parser.add_argument, _at_least(0), _at_least(1)
    add("-m", "--min-size", type=count, default=1, help="the smallest size, in bytes")
    add("-n", "--max-size", type=count, default=max_size, help="the largest size, in bytes")
    add("-s", "--skip", type=count, default=small[0], help="runs to warm up, at each size")
    add("-l", "--loop", type=positive, default=small[1], help="runs to time, at each size")
    for name, (size, skip, loop) in ("large", large), ("huge", huge):
        add(f"--{name}-size", type=count, default=size, help=f"sizes above this are {name}")
        add(f"--skip-{name}", type=count, default=skip, help=f"a limit on --skip for {name} sizes")
        add(f"--loop-{name}", type=positive, default=loop, help="the same for --loop")
    add("--no-header", action="store_false", dest="header", help="leave out the headings")
    add("--no-stats", action="store_false", dest="stats", help="leave out the times")


def _sweep(options: Namespace) -> Iterator[tuple[int, int, int]]:
    """Yield each power of two in the range of sizes, with its numbers of untimed and timed runs."""
    skip, loop = options.skip, options.loop
    for size in (1 << power for power in range(options.max_size.bit_length())):
        if size > options.large_size:
            skip, loop = min(skip, options.skip_large), min(loop, options.loop_large)
        if size > options.huge_size:
            skip, loop = min(skip, options.skip_huge), min(loop, options.loop_huge)
        if size >= options.min_size:
            yield size, skip, loop


def _allocate(kind: str, size: int) -> Any:
    if kind == "numpy":
        import numpy as np

        return np.ones(size, np.uint8)
    if kind == "array":
        return array.array("B", bytes(size))
    return bytes(size) if kind == "bytes" else bytearray(size)


def _seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


class _Table:
    """Collects the timings of a sweep, and prints each as it comes."""

    def __init__(
        self, options: Namespace, is_shown: bool, title: str, rate: str, decimals: int
    ) -> None:
        self.timings: list[Timing] = []
        self._is_shown, self._has_stats = is_shown, options.stats
        self._rate_format = f"{len(rate) + 1}.{decimals}f"
        if options.header:
            self._show(f"# {title}\n# Size [B]  {rate}", "Time Mean [s] ± StdDev [s]  Samples")

    def add(self, size: int, amount: float, times: list[float]) -> None:
        """Add a row, whose rate is `amount` divided by the mean time."""
        mean, deviation = statistics.fmean(times), statistics.pstdev(times)
        self.timings.append((size, mean, deviation))
        if self._is_shown:
            stats = f"{mean:.7e} ± {deviation:.4e} {len(times):8d}"
            self._show(f"{size:10d} {amount / mean:{self._rate_format}}", stats)

    def _show(self, text: str, stats: str) -> None:
        if self._is_shown:
            print(f"{text} | {stats}" if self._has_stats else text, flush=True)


if __name__ == "__main__":
    main()
