"""The program that the peers of `phoenix bench` run.

It times messages and collectives over a range of sizes, in the manner of the OSU micro-benchmarks.
"""

import json
import os
import socket
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np
import trio

import phoenix
from phoenix import _limits
from phoenix._cli.commands.bench import RESULT_VARIABLE
from phoenix._cli.commands.bench_report import fit
from phoenix._comm.collectives import ALGORITHMS, cost_model
from phoenix._ranks import Comm, run_ranks

Row: TypeAlias = dict[str, Any]

_WINDOW_MESSAGES = 64
_WINDOW_BYTES = 64 * _limits.MIB
# In these collectives, a rank's buffer holds one item for every rank.
_ITEM_FOR_EACH_RANK = ("scatter", "gather", "allgather", "alltoall")


def start() -> None:
    """Run the benchmark, and write the results to the file that the command named, if any."""
    measured = phoenix.run(main, json.loads(sys.argv[1]))
    if path := os.environ.get(RESULT_VARIABLE):
        mine = Path(f"{path}.{os.getpid()}")
        mine.write_text(json.dumps(measured))
        mine.replace(path)


async def main(settings: Row) -> Row:
    """Time messages, fit the cost model to them, and then time the collectives.

    The order matters, because the `auto` algorithm chooses by the fitted model unless the user has
    given one.
    """
    places = set(await phoenix.gather(lambda vps: _process_identity()))
    peers = len(places)
    if peers < 2:
        sys.exit("phoenix bench needs two peers; give -n 2, or --min-peers 2 and lend it another")
    largest, repeat = settings["max_bytes"], settings["repeat"]
    ranks = settings["ranks"] or peers
    await phoenix.once(phoenix.log, f"timing messages on {peers} peers")
    measured = {
        "peers": peers,
        "hosts": len({host for host, _ in places}),
        "ranks": ranks,
        "messages": (await run_ranks(_between_peers, _sizes(largest, 4), repeat, size=peers))[0],
        **(await run_ranks(_within_a_peer, largest, repeat, size=4 * peers))[0],
    }
    os.environ.setdefault(cost_model.VARIABLE, str(fit(measured)))
    measured["auto_prices"] = (await phoenix.gather(lambda vps: cost_model.job_parameters()))[0]
    measured["collectives"] = []
    for name in settings["collectives"]:
        await phoenix.once(phoenix.log, f"timing {name} on {ranks} ranks")
        # Shrink the items so that a rank's items add up to at most twice the largest value.
        most = largest * 2 // max(ranks, 2) if name in _ITEM_FOR_EACH_RANK else largest
        sizes = [0] if name == "barrier" else _sizes(most, 16)
        measured["collectives"] += (await run_ranks(_sweep, name, sizes, repeat, size=ranks))[0]
    return measured


def _process_identity() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def _sizes(largest: int, factor: int) -> list[int]:
    """Return sizes in bytes that grow by `factor` from 8, and end at `largest`."""
    sizes = [8]
    while sizes[-1] * factor * 2 <= largest:
        sizes.append(sizes[-1] * factor)
    return sizes if largest < 16 else [*sizes, largest // 8 * 8]


def _repetitions(nbytes: int, repeat: int) -> int:
    """Return how many timings to take at size `nbytes`. Small sizes are noisy, so they get more."""
    return repeat * min(max(4 * _limits.MIB // max(nbytes, 1), 1), 20)


async def _between_peers(comm: Comm, sizes: list[int], repeat: int) -> list[Row]:
    """Time messages between the first and last ranks, the likeliest to be on different hosts."""
    if comm.rank not in (0, comm.size - 1):
        return []
    other = comm.size - 1 - comm.rank
    rows = []
    for nbytes in sizes:
        x = np.ones(nbytes // 8)
        latency, send = await _ping_pong(comm, other, x, _repetitions(nbytes, repeat))
        swap = await _swap(comm, other, x, _repetitions(nbytes, repeat))
        gap = await _stream(comm, other, x, repeat)
        rows.append(
            {"bytes": nbytes, "latency_s": latency, "send_s": send, "swap_s": swap, "gap_s": gap}
        )
    return rows


async def _within_a_peer(comm: Comm, largest: int, repeat: int) -> Row:
    """Time messages between two ranks on one peer, and the addition of two arrays."""
    if comm.rank > 1:
        return {}
    local = []
    for nbytes in _sizes(largest, 16):
        x = np.ones(nbytes // 8)
        latency, _ = await _ping_pong(comm, 1 - comm.rank, x, _repetitions(nbytes, repeat))
        local.append({"bytes": nbytes, "latency_s": latency})
    total, sums = x.copy(), []
    for _ in range(repeat):
        started = perf_counter()
        np.add(x, total, out=total)
        sums.append(perf_counter() - started)
    return {"local": local, "combine_s_per_byte": median(sums) / x.nbytes}


async def _ping_pong(comm: Comm, other: int, x: Any, count: int) -> tuple[float, float]:
    """Return the median one-way latency and the median time of a `send` call.

    The first round trip is a warm-up. Only rank 0's results are meaningful.
    """
    trips, sends = [], []
    for _ in range(count + 1):
        if comm.rank:
            await comm.recv(other)
        started = perf_counter()
        await comm.send(x, other)
        sends.append(perf_counter() - started)
        if not comm.rank:
            await comm.recv(other)
        trips.append(perf_counter() - started)
    return median(trips[1:]) / 2, median(sends[1:])


async def _swap(comm: Comm, other: int, x: Any, count: int) -> float:
    """Return the median time that the two ranks take to send to each other simultaneously."""
    times = []
    for _ in range(count + 1):
        started = perf_counter()
        # Time two swaps together, because a rank that is late for one swap finds the next message
        # already waiting.
        await comm.sendrecv(x, other, other)
        await comm.sendrecv(x, other, other)
        times.append(perf_counter() - started)
    return median(times[1:]) / 2


async def _stream(comm: Comm, other: int, x: Any, count: int) -> float:
    """Return the time per message when a window of messages is sent without waiting for replies."""
    window = min(max(_WINDOW_BYTES // x.nbytes, 1), _WINDOW_MESSAGES)
    times = []
    for _ in range(count):
        started = perf_counter()
        for _ in range(window):
            await (comm.recv(other) if comm.rank else comm.send(x, other))
        await (comm.send(None, other) if comm.rank else comm.recv(other))
        times.append(perf_counter() - started)
    return median(times) / window


class _LocalBarrier:
    """A barrier among the ranks of one peer, which sends no messages.

    Those ranks share a thread. Without this, a rank that finished early would start the next
    round's barrier while another rank was still being timed.
    """

    def __init__(self) -> None:
        self._waiting = trio.lowlevel.ParkingLot()
        self._opened_at = 0.0

    async def wait_for(self, ranks: int) -> float:
        """Wait until `ranks` ranks have arrived, and return the time at which the last did."""
        if len(self._waiting) + 1 < ranks:
            await self._waiting.park()
        else:
            self._opened_at = perf_counter()
            self._waiting.unpark_all()
        return self._opened_at


_local_barrier = _LocalBarrier()


async def _sweep(comm: Comm, collective: str, sizes: list[int], repeat: int) -> list[Row]:
    """Time every algorithm of one collective at each size.

    A call's time runs from the end of a barrier until the slowest peer has finished. The algorithms
    take turns, so that a burst of noise affects them all alike.
    """
    names = ["auto", *ALGORITHMS[collective].by_name]
    neighbours = (await comm.allgather(_process_identity())).count(_process_identity())
    rows = []
    for nbytes in sizes:
        call = _call(comm, collective, nbytes)
        times = np.empty((_repetitions(nbytes, repeat) + 1, len(names)))
        # Shuffle the turns, because each algorithm leaves the caches warm or cold for the next. The
        # fixed seed gives all ranks the same order.
        order = np.random.default_rng(0)
        for turn in times:
            for index in order.permutation(len(names)):
                await comm.barrier()
                started = await _local_barrier.wait_for(neighbours)
                await call(algorithm=names[index])
                turn[index] = await _local_barrier.wait_for(neighbours) - started
        medians = np.median((await comm.allreduce(times, "max"))[1:], axis=0)
        rows += [
            {"collective": collective, "algorithm": name, "bytes": nbytes, "measured_s": seconds}
            for name, seconds in zip(names, medians.tolist(), strict=True)
        ]
    return rows if comm.rank == 0 else []


def _call(comm: Comm, collective: str, nbytes: int) -> Callable[..., Awaitable[Any]]:
    """Return a function that runs the collective on values of `nbytes` bytes."""
    if collective == "barrier":
        return comm.barrier
    x = np.ones(nbytes // 8)
    if collective == "bcast" and comm.rank == 0:
        return partial(comm.bcast, x, out=x)  # the root needs no copy of its own
    has_items = collective in ("scatter", "alltoall")
    return partial(getattr(comm, collective), [x] * comm.size if has_items else x)
