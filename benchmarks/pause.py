"""The pause for a checkpoint on two peers, with ten times the ranks, store entries or items."""

import re
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import harness
from harness import Samples
from page import Block, Row, at_most
from pause_job import READY

JOB = harness.FOLDER / "pause_job.py"
FACTOR = 10
TIMEOUT_S = 45


@dataclass(frozen=True)
class Case:
    name: str  # of a program in the job
    words: str
    usual: int
    checkpoints: int  # how many are timed


CASES = [
    Case("allreduce", "ranks", 1_000, 9),
    Case("entries", "store entries", 100_000, 3),
    Case("items", "items of `map`", 100_000, 3),
]


def pauses(name: str, count: int, every_s: float, wanted: int) -> Samples:
    """Time `wanted` checkpoints from begun to cut, leaving out any begun while the job set up.

    If an attempt at a checkpoint is given up, the time runs on until a later attempt succeeds.
    A slow machine may give fewer figures, since the job is stopped after `TIMEOUT_S`.
    """
    flags = "-vv", "--recover", "--checkpoint-every", every_s
    command = harness.phoenix_command(2, *flags, JOB, name, count)
    output, is_ready, begun, spans = "", False, {}, []
    with harness.running(command, stderr=subprocess.STDOUT) as job:
        stop_at = time.monotonic() + TIMEOUT_S
        timer = threading.Timer(TIMEOUT_S, job.terminate)
        timer.start()
        try:
            for line in job.stdout:
                output += line
                is_ready |= READY in line
                if is_ready and (match := re.search(r"checkpoint (\d+) begins", line)):
                    begun.setdefault(match[1], time.monotonic())
                elif (match := re.search(r"checkpoint (\d+) is cut", line)) and match[1] in begun:
                    spans.append(time.monotonic() - begun[match[1]])
                    if len(spans) == wanted:
                        return Samples(spans)
        finally:
            timer.cancel()
    if spans and time.monotonic() >= stop_at:
        return Samples(spans)
    print(output)
    raise harness.NotRun(f"the job ended after {len(spans)} of {wanted} checkpoints")


def measure(quick: bool) -> Iterator[Block]:
    """Ranks sometimes need one more step before they can all be saved, so means are compared."""
    every_s, lines = 0.1 if quick else 0.5, []
    for case in CASES:
        usual, wanted = (case.usual // 20, 1) if quick else (case.usual, case.checkpoints)
        few, many = (pauses(case.name, count, every_s, wanted) for count in (usual, FACTOR * usual))
        ratio = Samples([statistics.mean(many.values) / statistics.mean(few.values)])
        figure = f"The pause with {FACTOR * usual:,} {case.words}, against {usual:,}, ratio"
        yield Row(figure, ratio, target=at_most(15))
        lines.append([case.words.capitalize(), f"{usual:,}", few, many])
    yield harness.table(["State", "Usual size", "Pause, s", "With ten times as much, s"], lines)
