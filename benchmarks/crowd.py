"""64 real peers start, broadcast and finish: their times, memory and sockets."""

import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import harness
import psutil
from page import Block, Check, Row

PROGRAM = harness.FOLDER / "crowd_job.py"
PEERS = 64
START, FINISH = "Start, until the last peer is in `main`, s", "Finish, until the launcher exits, s"
WHOLE = "Start, broadcast and finish, s"
PSS, RSS = "PSS of a peer, median, MiB", "RSS of a peer, median, MiB"
ALL_PSS = "PSS of all processes, MiB"
SOCKETS = "TCP sockets of all peers"
TILED = "tiled"
BARE = "import trio; print(flush=True); input()"


def memory(processes: list[psutil.Process], *others: psutil.Process) -> harness.Figures:
    infos = [process.memory_full_info() for process in (*processes, *others)]
    return {
        PSS: statistics.median(info.pss for info in infos[: len(processes)]) / harness.MIB,
        RSS: statistics.median(info.rss for info in infos[: len(processes)]) / harness.MIB,
        ALL_PSS: sum(info.pss for info in infos) / harness.MIB,
        "RSS of all processes, MiB": sum(info.rss for info in infos) / harness.MIB,
    }


def handles(peers: list[psutil.Process]) -> harness.Figures:
    owners = [each.pid for each in psutil.net_connections("tcp")]
    sockets = [owners.count(peer.pid) for peer in peers]
    return {
        "TCP sockets of a peer, median": statistics.median(sockets),
        "TCP sockets of the leader": max(sockets),
        SOCKETS: sum(sockets),
        "Threads of a peer, median": statistics.median(peer.num_threads() for peer in peers),
    }


def job(peers: int) -> harness.Figures:
    launched_at = time.time()
    with harness.running(harness.phoenix_command(peers, PROGRAM), stdin=subprocess.PIPE) as process:
        times = harness.last_report(process.stdout.readline())
        launcher = psutil.Process(process.pid)
        children = launcher.children()
        if not times["peers"] == len(children) == peers:
            raise harness.NotRun(f"{times['peers']} of {len(children)} processes took part")
        paused_at = time.time()
        footprint = memory(children, launcher) | handles(children)
        resumed_at = time.time()
        process.communicate("\n", timeout=60)
        finish_s = time.time() - resumed_at
    if process.returncode:
        raise harness.NotRun(f"it failed, with status {process.returncode}")
    return {
        WHOLE: paused_at - launched_at + finish_s,
        TILED: times[TILED],
        START: times["started at"] - launched_at,
        "First broadcast, which opens links, ms": 1e3 * times["first broadcast"],
        "Second broadcast, ms": 1e3 * times["second broadcast"],
        FINISH: finish_s,
    } | footprint


def bare_processes(count: int) -> harness.Figures:
    """What any program on trio costs."""
    command, launched_at = harness.python_command("-c", BARE), time.time()
    with ExitStack() as stack:
        processes = [
            stack.enter_context(harness.running(command, stdin=subprocess.PIPE))
            for _ in range(count)
        ]
        for process in processes:
            process.stdout.readline()
        figures = {START: time.time() - launched_at}
        figures |= memory([psutil.Process(process.pid) for process in processes])
        resumed_at = time.time()
        for process in processes:
            print(file=process.stdin, flush=True)
        for process in processes:
            process.wait(60)
        return figures | {FINISH: time.time() - resumed_at}


def measure(quick: bool) -> Iterator[Block]:
    peers = 4 if quick else PEERS
    contenders = {"Phoenix": partial(job, peers), "bare": partial(bare_processes, peers)}
    results = harness.alternate(contenders, 1 if quick else 3)
    whole, tilings = results.pop(WHOLE)["Phoenix"], results.pop(TILED)["Phoenix"]
    tiled = Check("the deliveries tile the space", passed=all(tilings.values))
    yield Row(f"{peers} peers: {WHOLE.lower()}", whole, target=tiled, headline=True)
    for figure in ALL_PSS, SOCKETS:
        yield Row(f"{peers} peers: {figure}", results[figure]["Phoenix"], headline=True)
    rows = [
        [figure, by_name["Phoenix"], by_name.get("bare", "")] for figure, by_name in results.items()
    ]
    yield harness.table(["", f"{peers} peers", f"{peers} processes that only import trio"], rows)
