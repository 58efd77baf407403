"""What `--recover` gives and costs."""

import hashlib
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

import harness
from page import Block, Check, Row, at_least, at_most
from recovery_job import HEAT_SIDE, PEERS, heat

JOB = harness.FOLDER / "recovery_job.py"
CHECKPOINT = "checkpoint 1"


def start(peers: int, *arguments: object) -> AbstractContextManager[subprocess.Popen]:
    command = harness.phoenix_command(peers, "-vv", *arguments)
    return harness.running(command, harness.STEADY_MALLOC, stderr=subprocess.STDOUT)


def kill_one(victim: str, mib_a_peer: int) -> harness.Figures:
    with start(PEERS, "--recover", "--checkpoint-every", 3, JOB, "ballast", mib_a_peer) as job:
        for line in job.stdout:
            if line.startswith(f"peer {victim}"):
                pid = int(line.split()[-1])
            elif f"{CHECKPOINT} is whole" in line:
                break
        else:
            raise harness.NotRun("the job ended before its first checkpoint")
        killed_at = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        output = job.stdout.read()
    if f"from {CHECKPOINT}" not in output:
        print(output)
        raise harness.NotRun("the job did not recover from its checkpoint")
    return {"seconds": harness.last_report(output)["at"] - killed_at}


def crash(quick: bool) -> Iterator[Block]:
    victims = {"The first peer, which leads, is killed, s": "first", "Another is, s": "other"}
    contenders = {
        figure: partial(kill_one, victim, 4 if quick else 256) for figure, victim in victims.items()
    }
    for figure, times in harness.alternate(contenders, 1 if quick else 3)["seconds"].items():
        yield Row(figure, times, target=at_most(2))


def timed(*arguments: object) -> harness.Figures:
    """Runs may differ by more than a checkpoint costs, so each checkpoint is timed too."""
    output, begun, spans = "", {}, []
    with start(2, *arguments) as job:
        for line in job.stdout:
            output += line
            if match := re.search(r"checkpoint (\d+) begins", line):
                begun[match[1]] = time.monotonic()
            elif match := re.search(r"checkpoint (\d+) is whole", line):
                spans.append(time.monotonic() - begun[match[1]])
        if job.wait():
            print(output)
            raise harness.NotRun(f"it failed, with status {job.returncode}")
    seconds = harness.last_report(output)["seconds"]
    return {"seconds": seconds, "span": max(spans, default=0), "count": len(spans)}


def checkpoints(quick: bool) -> Iterator[Block]:
    n, side, steps = (4096, 1024, 200) if quick else (20480, 4096, 300)
    recover = ["--recover", *["--checkpoint-every", 0.2] * quick]
    programs = {
        f"LU, n = {n}": [harness.ROOT / "examples/lu.py", f"--size={n}", "--json"],
        f"Heat, {side} x {side}, {steps} steps": [JOB, "heat", side, steps],
    }
    for name, program in programs.items():
        contenders = {
            "--recover": partial(timed, *recover, *program),
            "plain": partial(timed, *program),
        }
        results = harness.alternate(contenders, 1 if quick else 2)
        times = results["seconds"]
        figure = f"{name}, with `--recover`, s"
        yield Row(figure, times["--recover"], "plain", times["plain"], at_most(1.1))
        yield Row("Its checkpoints", results["count"]["--recover"])
        yield Row("The longest, from begun to whole, s", results["span"]["--recover"])


def peak_memory(mib_a_peer: int, percent: int) -> harness.Figures:
    """The most that any peer has had resident by the third checkpoint, over its share of state."""
    with tempfile.TemporaryDirectory() as folder:
        stop = Path(folder, "stop")
        flags = "-vv", "--recover", "--checkpoint-every", 1
        command = harness.phoenix_command(PEERS, *flags, JOB, "peak", mib_a_peer, percent)
        with harness.running(command, {"STOP": str(stop)}, stderr=subprocess.STDOUT) as job:
            harness.await_line(job, "checkpoint 3 is whole")
            stop.touch()
            return harness.last_report(job.stdout.read())


def memory(quick: bool) -> Iterator[Block]:
    mib_a_peer = 4 if quick else 512
    for percent, words in (0, "none"), (25, "a quarter"), (100, "all"):
        figure = f"A peer's peak memory / its {mib_a_peer} MiB of state, if {words} of that changes"
        yield Row(figure, peak_memory(mib_a_peer, percent)["peak"], target=at_most(3.5))


def heat_for(seconds: int, kill_every_s: float = 0) -> harness.Figures:
    """Run heat on two peers. If told to, kill the older of the two now and then, and replace it."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        flags = ["--job-file", f"{folder}/job.json", "--no-rerun", "--min-peers", 2]
        flags += ["--recover"] if kill_every_s else []
        command = harness.phoenix_command(1, *flags, JOB, "timed", seconds)

        def launch() -> subprocess.Popen:
            return stack.enter_context(harness.running(command, stderr=subprocess.DEVNULL))

        older, newer = launch(), launch()
        pids = [int(harness.await_line(each, r"pid (\d+)")[1]) for each in (older, newer)]
        began_at = time.monotonic()
        for kill in range(round(seconds / kill_every_s) if kill_every_s else 0):
            time.sleep(max(began_at + (kill + 0.5) * kill_every_s - time.monotonic(), 0))
            os.kill(pids[0], signal.SIGKILL)
            older, newer = newer, launch()
            pids = [pids[1], int(harness.await_line(newer, r"pid (\d+)")[1])]
        return harness.last_report(older.stdout.read() + newer.stdout.read())


def serial_digest(steps: int) -> str:
    plate = heat.cold_strip(HEAT_SIDE, HEAT_SIDE, hot_top=True)
    for _ in range(steps):
        heat.relax(plate)
    return hashlib.sha256(plate[1:-1, 1:-1].copy()).hexdigest()


def repeated_kills(quick: bool) -> Iterator[Block]:
    plain_s, seconds, kill_every_s = (1, 6, 6) if quick else (15, 300, 5)
    before, killed, after = heat_for(plain_s), heat_for(seconds, kill_every_s), heat_for(plain_s)
    plain = (before["steps"] + after["steps"]) / (2 * plain_s)
    figure = f"Heat, with a peer killed every {kill_every_s} s for {seconds} s, steps/s"
    yield Row(figure, killed["steps"] / seconds, "plain, undisturbed", plain, at_least(0.8))
    check = Check("the serial answer's bits", killed["digest"] == serial_digest(killed["steps"]))
    yield Row("Its steps", killed["steps"], target=check)
