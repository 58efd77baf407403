"""An iterative solver under `phoenix.steps` is joined and recovered, when young and when old."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator

import harness
from harness import Samples, await_line
from page import Block, Row, at_most

JOB = harness.FOLDER / "age_job.py"
FIGURES = "time to join, s", "time to recover, s", "size of a checkpoint on disk, kB"


def join_and_kill(job: subprocess.Popen, folder: str) -> tuple[float, float, float]:
    """Start a joiner, and kill it after the next checkpoint. Returns the three `FIGURES`."""
    command = harness.phoenix_command(1, "--join", f"{folder}/job.json")
    started_at = time.monotonic()
    with harness.running(command, stderr=subprocess.DEVNULL) as joiner:
        pid = int(await_line(joiner, r"pid (\d+)")[1])
        await_line(job, rf"pid {pid}\) joined")
        join_s = time.monotonic() - started_at
        await_line(job, "is whole")
        killed_at = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        await_line(job, "work goes on, ")
        recover_s = time.monotonic() - killed_at
    listing = harness.output_of(
        [harness.script("phoenix"), "checkpoints", "--json", f"{folder}/saved"]
    )
    intact = [each for each in json.loads(listing)["checkpoints"] if each["state"] == "intact"]
    return join_s, recover_s, intact[-1]["bytes"] / 1000


def at_age(calls: int, rounds: int) -> list[Samples]:
    with tempfile.TemporaryDirectory() as folder:
        flags = "-vv", "--recover", "--job-file", f"{folder}/job.json"
        command = harness.phoenix_command(
            2, *flags, "--checkpoint-dir", f"{folder}/saved", JOB, calls
        )
        with harness.running(command, stderr=subprocess.STDOUT) as job:
            await_line(job, "^aged")
            figures = [join_and_kill(job, folder) for _ in range(rounds)]
    return [Samples(list(values)) for values in zip(*figures, strict=True)]


def measure(quick: bool) -> Iterator[Block]:
    calls, rounds = (100, 1) if quick else (10_000, 7)
    young, old = at_age(calls, rounds), at_age(10 * calls, rounds)
    for figure, ours, theirs in zip(FIGURES, old, young, strict=True):
        after = f"After {10 * calls:,} calls: {figure}"
        yield Row(after, ours, f"after {calls:,}", theirs, at_most(1.2))
