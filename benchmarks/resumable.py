"""What `--recover` gives and costs an unchanged mpi4py program."""

import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import harness
from page import Block, Check, Row, at_least, at_most

from phoenix._cli.running_job import JobHandle

JOB = harness.FOLDER / "resumable_job.py"
RANKS, FOR_EVER, PATIENCE_S = 2, 10**9, 120
LARGE_KIB, QUICK_KIB, SMALL_KIB = 256 * 1024, 4 * 1024, 256


class Step(NamedTuple):
    """The beginning of an iteration, as rank 0 has printed it."""

    at: float
    number: int
    pid: int


class Job(ExitStack):
    """The program `relax` as it runs, through all its launchers, which end with the block."""

    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.file = self.folder / "job.json"
        self.launchers: list[subprocess.Popen] = []
        self.readers: list[threading.Thread] = []
        self.steps: list[Step] = []
        self.checkpoints: dict[str, float] = {}  # when each was whole
        self.log: list[str] = []
        self.signalled_at = 0.0

    def start(self, peers: int, flags: list, kib: int, steps: int = FOR_EVER) -> None:
        sweeps = max(QUICK_KIB * 8 // kib, 1)  # so that a step takes milliseconds at least
        program = [JOB, "relax", kib, sweeps, steps]
        self.launch(peers, "--mpi4py", "--job-file", self.file, *flags, *program)
        self.wait_until(lambda: self.steps, "begin")

    def launch(self, peers: int, *arguments: object) -> None:
        command = harness.phoenix_command(peers, "-vv", *arguments)
        options = {"stderr": subprocess.STDOUT, "cwd": self.folder}
        launcher = self.enter_context(harness.running(command, harness.STEADY_MALLOC, **options))
        self.callback(launcher.kill)  # on SIGTERM it would first save or hand over its ranks
        self.launchers.append(launcher)
        self.readers.append(threading.Thread(target=self._read, args=[launcher], daemon=True))
        self.readers[-1].start()

    def _read(self, launcher: subprocess.Popen) -> None:
        with open(os.dup(launcher.stdout.fileno())) as lines:
            for line in lines:
                if match := re.fullmatch(r"step (\d+) at (\S+) in (\d+)\n", line):
                    self.steps.append(Step(float(match[2]), int(match[1]), int(match[3])))
                    continue
                self.log.append(line)
                if match := re.search(r"checkpoint (\d+) is whole", line):
                    self.checkpoints.setdefault(match[1], time.monotonic())

    def fail(self, reason: str) -> None:
        print(*self.log, sep="", file=sys.stderr)
        raise harness.NotRun(reason)

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            has_ended = not any(reader.is_alive() for reader in self.readers)
            if condition():
                return
            if has_ended or time.monotonic() > deadline:
                self.fail(f"the job did not {what}")
            time.sleep(0.02)

    def wait_for_checkpoint(self) -> None:
        count = len(self.checkpoints)
        self.wait_until(lambda: len(self.checkpoints) > count, "take a checkpoint")

    def signal_rank(self, rank: int, number: int, *, its_peer: bool = False) -> None:
        status = JobHandle(str(self.file)).ask("health")
        (found,) = (each for each in status["ranks"] if each["rank"] == rank)
        if its_peer:
            (found,) = (each for each in status["peers"] if each["id"] == found["peer"])
        self.signalled_at = time.monotonic()
        os.kill(found["pid"], number)

    def restarts_after(
        self, disturb: Callable[[], None], watch_s: float
    ) -> list[tuple[Step, Step]]:
        """The steps on either side of each restart. Balancing may follow one with another."""
        first = len(self.steps) - 1
        disturb()
        self.wait_until(lambda: self.steps[-1].pid != self.steps[first].pid, "compute again")
        until = time.monotonic() + watch_s
        self.wait_until(lambda: self.steps[-1].at > until, "go on")
        if any("from the beginning" in line for line in self.log):
            self.fail("the job started again from the beginning")
        return [(a, b) for a, b in pairwise(sorted(self.steps[first:])) if a.pid != b.pid]


def run_through(flags: list, kib: int, steps: int) -> harness.Figures:
    with Job() as job:
        job.start(RANKS, flags, kib, steps + 1)
        job.readers[0].join()
        if status := job.launchers[0].wait():
            job.fail(f"it failed, with status {status}")
    first, last = job.steps[0].at, job.steps[-1].at
    count = sum(first < at < last for at in job.checkpoints.values())
    return {"seconds": last - first, "checkpoints": count}


def undisturbed(quick: bool) -> Iterator[Block]:
    """A short trial finds how many steps last long enough for a few checkpoints."""
    kib, trial, seconds = (QUICK_KIB, 20, 1) if quick else (LARGE_KIB, 100, 50)
    steps = round(seconds * trial / run_through([], kib, trial)["seconds"])
    flags = ["--recover", *["--checkpoint-every", 0.3] * quick]
    contenders = {
        "--recover": partial(run_through, flags, kib, steps),
        "plain": partial(run_through, [], kib, steps),
    }
    results = harness.alternate(contenders, 1 if quick else 3)
    ours, plain = results["seconds"].values()
    yield Row(f"Undisturbed, {kib >> 10} MiB a rank, s", ours, "plain", plain, at_most(1.05))
    yield Row("Checkpoints in that time", results["checkpoints"]["--recover"])


def tight(quick: bool) -> Iterator[Block]:
    program = [JOB, "tight", *((10**5, 200) if quick else (2 * 10**7, 10_000))]
    contenders = {
        "--recover": harness.phoenix_command(RANKS, "--mpi4py", "--recover", *program),
        "plain": harness.phoenix_command(RANKS, "--mpi4py", *program),
    }
    results = harness.alternate(contenders, 1 if quick else 7)
    for name, figure, target in [
        ("inner", "An iteration of a tight inner loop, ns", at_most(1.03)),
        ("outermost", "An iteration of a tight outermost loop, ns", None),
        ("latency", "8 bytes one way, us", at_most(1.03)),
    ]:
        yield Row(figure, results[name]["--recover"], "plain", results[name]["plain"], target)


def start_up(kib: int) -> harness.Figures:
    with Job() as job:
        began = time.monotonic()
        job.start(RANKS, [], kib)
        return {"start": job.steps[0].at - began}


def disturb_in_turn(kib: int, every_s: float) -> harness.Figures:
    """The peers go from three to two by a kill, to one by a leave, and to two by a join."""
    figures = {}
    with Job() as job:
        job.start(RANKS + 1, ["--recover", "--ranks", RANKS, "--checkpoint-every", every_s], kib)
        disturbances = {
            "rank": partial(job.signal_rank, 1, signal.SIGKILL),
            "peer": partial(job.signal_rank, 0, signal.SIGKILL, its_peer=True),
            "leave": partial(job.signal_rank, 1, signal.SIGTERM, its_peer=True),
            "join": partial(job.launch, 1, "--join", job.file),
        }
        for name, disturb in disturbances.items():
            if name != "join":  # a lone peer takes no checkpoints
                job.wait_for_checkpoint()
            restarts = job.restarts_after(disturb, every_s / 2)
            figures[name] = sum(after.at - before.at for before, after in restarts)
            if name in ("rank", "peer"):
                figures[name] -= job.signalled_at - restarts[0][0].at
            else:
                twice = sum(before.number + 1 - after.number for before, after in restarts)
                figures[f"{name} twice"] = twice
    return figures


def pauses(quick: bool) -> Iterator[Block]:
    kib = QUICK_KIB if quick else LARGE_KIB
    contenders = {
        "--recover": partial(disturb_in_turn, kib, 0.3 if quick else 3),
        "plain": partial(start_up, kib),
    }
    results = harness.alternate(contenders, 1 if quick else 3)
    start = results["start"]["plain"]
    for name, figure in {
        "rank": "From SIGKILL of a rank to computing again, s",
        "peer": "From SIGKILL of a peer to computing again, s",
        "join": "The pause for a join, s",
        "leave": "The pause for a leave, s",
    }.items():
        ours = results[name]["--recover"]
        target = Check("at most 1 s more", ours.median <= start.median + 1)
        yield Row(figure, ours, "plain start-up and set-up", start, target)
        if twice := results.get(f"{name} twice", {}).get("--recover"):
            yield Row("Iterations done twice", twice, target=Check("none", not any(twice.values)))


def progress(flags: list, seconds: float, kill_every_s: float = 0) -> float:
    """Steps a second, of which a step that is done twice counts once."""
    with Job() as job:
        job.start(RANKS, flags, SMALL_KIB)
        began = job.steps[0].at
        for kill in range(round(seconds / kill_every_s) if kill_every_s else 0):
            time.sleep(max(began + (kill + 0.5) * kill_every_s - time.monotonic(), 0))
            job.restarts_after(partial(job.signal_rank, kill % RANKS, signal.SIGKILL), 0)
        time.sleep(max(began + seconds - time.monotonic(), 0))
        job.wait_until(lambda: job.steps[-1].at > began + seconds, "go on")
        return [step.number for step in job.steps if step.at <= began + seconds][-1] / seconds


def under_fire(quick: bool) -> Iterator[Block]:
    """The plain job runs before and after, so that a drift in the machine's speed cancels."""
    plain_s, seconds, kill_every_s = (0.3, 3, 3) if quick else (15, 300, 10)
    before = progress([], plain_s)
    ours = progress(["--recover", *["--checkpoint-every", 0.3] * quick], seconds, kill_every_s)
    plain = statistics.mean([before, progress([], plain_s)])
    figure = f"A rank killed every {kill_every_s} s for {seconds} s, steps/s"
    yield Row(figure, ours, "plain, undisturbed", plain, at_least(0.75))


def measure(quick: bool) -> Iterator[Block]:
    for rows in (undisturbed, tight, pauses, under_fire):
        yield from rows(quick)
