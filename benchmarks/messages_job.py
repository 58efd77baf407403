"""The programs that messages.py times. All run the same trials."""

import argparse
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import isolation
import numpy as np
from harness import MIB, Batches, report

LATENCY = "8 bytes one way, us"
RATE = "8-byte messages, thousand/s"
MEDIUM, LARGE = "1 MiB array, GB/s", "16 MiB array, GB/s"
MEDIUM_STREAM = "1 MiB arrays one way, GB/s"
IDLE = "Waiting, % of a core"

PING = b"8 bytes!"
BATCHES, IDLE_S = 5, 0.5


@dataclass(frozen=True)
class Trial:
    """A batch is ping-pongs, or a stream of messages and then one reply."""

    figure: str
    array_mib: int
    repeats: int
    is_stream: bool = False

    def sized(self, options: argparse.Namespace) -> "Trial":
        return replace(self, repeats=1) if options.quick else self

    def message(self) -> bytes | np.ndarray:
        return np.ones(self.array_mib * MIB // 8) if self.array_mib else PING

    def value(self, batches: Batches) -> float:
        one_way_s = batches.median_s / (self.repeats + 1 if self.is_stream else 2 * self.repeats)
        if self.array_mib:
            return self.array_mib * MIB / one_way_s / 1e9
        return 1e-3 / one_way_s if self.is_stream else one_way_s * 1e6


PING_PONG = Trial(LATENCY, 0, 2000)
TRIALS = [
    PING_PONG,
    Trial(RATE, 0, 10_000, is_stream=True),
    Trial(MEDIUM, 1, 40),
    Trial(LARGE, 16, 4),
    Trial(MEDIUM_STREAM, 1, 80, is_stream=True),
]


def start_meter() -> Callable[[], float]:
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    return lambda: 100 * (time.process_time() - cpu_s) / (time.perf_counter() - wall_s)


async def time_phoenix(trial: Trial, first: bool) -> float:
    """As `time_rival`, but it awaits."""
    from phoenix import P_recv, P_send

    other, message, repeats = 2**64 - 1 if first else 0, trial.message(), range(trial.repeats)
    for _ in (batches := Batches(BATCHES)):
        if trial.is_stream and first:
            for _ in repeats:
                await P_send(other, message)
            await P_recv()
        elif trial.is_stream:
            for _ in repeats:
                await P_recv()
            await P_send(other, message)
        elif first:
            for _ in repeats:
                await P_send(other, message)
                await P_recv()
        else:
            for _ in repeats:
                await P_send(other, (await P_recv())[1])
    return trial.value(batches)


def time_rival(
    trial: Trial, first: bool, send: Callable[[], object], receive: Callable[[], object]
) -> float:
    repeats = range(trial.repeats)
    mine, theirs = (send, receive) if first else (receive, send)
    for _ in (batches := Batches(BATCHES)):
        if trial.is_stream:
            for _ in repeats:
                mine()
            theirs()
        else:
            for _ in repeats:
                mine()
                theirs()
    return trial.value(batches)


def on_phoenix(options: argparse.Namespace) -> None:
    import trio

    import phoenix

    async def main() -> None:
        first = 0 in phoenix.P_get_assigned_vps()
        figures = {
            trial.figure: await time_phoenix(trial.sized(options), first) for trial in TRIALS
        }
        if first:
            meter = start_meter()
            await phoenix.P_recv()
            report(figures | {IDLE: meter()})
        else:
            await trio.sleep(IDLE_S)
            await phoenix.P_send(0, None)

    phoenix.run(main)


def on_mpi(options: argparse.Namespace) -> None:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    first, other = comm.rank == 0, 1 - comm.rank
    figures = {}
    for trial in TRIALS:
        message = trial.message()
        if trial.array_mib:  # MPI's fastest way: unpickled, and into a buffer that is used again
            landing = trial.message() if first else message
            calls = partial(comm.Send, message, other), partial(comm.Recv, landing, other)
        else:
            calls = partial(comm.send, message, other), partial(comm.recv, None, other)
        figures[trial.figure] = time_rival(trial.sized(options), first, *calls)
    if first:
        meter = start_meter()
        comm.recv(None, other)
        report(figures | {IDLE: meter()})
    else:
        time.sleep(IDLE_S)
        comm.send(None, other)


def connected_pair(options: argparse.Namespace) -> tuple[bool, socket.socket]:
    """Fork. Gives whether this is the parent, and a connection to the other."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        first = os.fork() != 0
        raw = listener.accept()[0] if first else socket.create_connection(listener.getsockname())
    raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if options.cores == "own":
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[first]})
    return first, raw


def on_zmq(options: argparse.Namespace) -> None:
    import msgpack
    import zmq

    first, raw = connected_pair(options)
    with zmq.Context() as context, context.socket(zmq.PAIR) as pair:
        if first:
            raw.sendall(b"%d" % pair.bind_to_random_port("tcp://127.0.0.1"))
        else:
            pair.connect(f"tcp://127.0.0.1:{int(raw.recv(8))}")
        pack, events, readable = msgpack.Packer().pack, zmq.EVENTS, int(zmq.POLLIN)

        def receive() -> object:
            while options.polling and not pair.get(events) & readable:
                os.sched_yield()  # its I/O thread needs this core
            return msgpack.unpackb(pair.recv())

        latency = time_rival(
            PING_PONG.sized(options), first, lambda: pair.send(pack(PING)), receive
        )
    if first:
        os.wait()
        report({LATENCY: latency})


def on_ray(options: argparse.Namespace) -> None:
    isolation.enter()
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_task_events_report_interval_ms": "0"}
    import ray
    from ray.dag import InputNode

    @ray.remote(enable_task_events=False)
    class Echo:
        def echo(self, message: bytes) -> bytes:
            return message

    ray.init(
        address="local",
        num_cpus=2,
        object_store_memory=100 * MIB,
        include_dashboard=False,
        log_to_driver=False,
        logging_level="ERROR",
    )
    actor = Echo.remote()
    call = actor.echo.remote
    if options.compiled:
        with InputNode() as given:
            call = actor.echo.bind(given).experimental_compile().execute
    assert ray.get(call(PING)) == PING
    trial = Trial(LATENCY, 0, 250).sized(options)
    for _ in (batches := Batches(BATCHES)):
        for _ in range(trial.repeats):
            ray.get(call(PING))
    report({LATENCY: trial.value(batches)})
    ray.shutdown()


def main() -> None:
    programs = {"phoenix": on_phoenix, "mpi": on_mpi, "zmq": on_zmq, "ray": on_ray}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", choices=programs)
    parser.add_argument("--polling", action="store_true", help="for zmq")
    parser.add_argument("--compiled", action="store_true", help="for ray")
    parser.add_argument("--cores", choices=["own", "one"], help="bind a rival's processes")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if options.cores == "one":
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    programs[options.program](options)


if __name__ == "__main__":
    main()
