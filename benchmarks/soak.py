"""Real peers join, leave and are killed every second or two, while every answer is checked.

    python benchmarks/soak.py --minutes 30

Jobs run one after another, each with `--recover` and a checkpoint folder. In each, one peer other
than the first is spared, so that a leak would show in its memory and descriptors. With --mpi4py,
the jobs are those of soak_mpi4py.py instead. --transport is passed to every launcher, and so is
PHOENIX_PURE_PYTHON if it is set.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import soak_mpi4py
from harness import hardware, phoenix_command, table
from soak_job import expected

PROGRAM = Path(__file__).with_name("soak_job.py")
FEWEST_PEERS, MOST_PEERS = 3, 5
HANG_S = 90.0


class Launcher:
    """A `phoenix-run` of one peer."""

    def __init__(self, job: "Job") -> None:
        flags = ["--job-file", job.folder / "job.json", "--recover", "--checkpoint-every", 0.5]
        flags += ["--checkpoint-dir", job.folder / "checkpoints"]
        flags += ["--transport", job.transport]
        if job.launchers:
            flags[0] = "--join"
        self.process = subprocess.Popen(
            phoenix_command(1, *flags, PROGRAM, job.stop_file),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.fate = ""
        self.number = len(job.launchers)
        self.reader = threading.Thread(target=self._read, args=[job], daemon=True)
        self.reader.start()

    def peer(self) -> psutil.Process | None:
        with suppress(psutil.Error, IndexError):
            return psutil.Process(self.process.pid).children()[0]
        return None

    def send(self, number: int) -> bool:
        with suppress(psutil.Error):
            if peer := self.peer():
                peer.send_signal(number)
                return True
        return False

    def _read(self, job: "Job") -> None:
        with self.process.stdout as lines:
            for line in lines:
                job.hear(self, line.rstrip())


class Job:
    def __init__(self, folder: Path, counts: Counter, transport: str) -> None:
        self.folder, self.counts, self.transport = folder, counts, transport
        self.stop_file = folder / "stop"
        self.launchers: list[Launcher] = []
        self.log: list[str] = []
        self.rounds = 0
        self.progress_at = time.monotonic()

    def hear(self, launcher: Launcher, line: str) -> None:
        self.log.append(f"{time.monotonic():.2f} launcher {launcher.number}: {line}")
        if line.startswith("{"):
            figures = json.loads(line)
            number = figures.pop("round")
            self.counts["answers checked"] += len(figures)
            self.counts["wrong answers"] += len(figures.items() - expected(number).items())
            if number >= self.rounds:
                self.rounds, self.progress_at = number + 1, time.monotonic()

    def live(self) -> list[Launcher]:
        return [each for each in self.launchers if not each.fate and each.process.poll() is None]

    def is_stuck(self) -> bool:
        return time.monotonic() - self.progress_at > HANG_S

    def wait_for_a_round(self) -> None:
        rounds = self.rounds
        while self.rounds == rounds and self.live() and not self.is_stuck():
            time.sleep(0.1)

    def disturb(self, chance: random.Random, spared: Launcher) -> None:
        live = self.live()
        events = ["joins"] * 2 * (len(live) < MOST_PEERS)
        event = chance.choice(events + ["leaves", "kills"] * (len(live) > FEWEST_PEERS))
        if event == "joins":
            self.launchers.append(launcher := Launcher(self))
        else:
            launcher = chance.choice([each for each in live if each is not spared])
            if not launcher.send(signal.SIGKILL if event == "kills" else signal.SIGTERM):
                return
            launcher.fate = event
        self.hear(launcher, f"<{event}>")
        self.counts[event] += 1

    def finish(self) -> None:
        self.stop_file.touch()
        # A joiner that came too late to find the job would wait for the next.
        spared = self.launchers[1]
        with suppress(subprocess.TimeoutExpired):
            spared.process.wait(0 if self.is_stuck() else HANG_S)
        self.counts["hangs"] += spared.process.poll() is None
        for launcher in self.launchers:
            try:
                status = launcher.process.wait(2)
            except subprocess.TimeoutExpired:
                self.counts["hangs"] += launcher.fate == "leaves"
            else:
                self.hear(launcher, f"<exit status {status}>")
                self.counts["unexpected exits"] += status != 0 and launcher.fate != "kills"

    def close(self) -> None:
        for launcher in self.launchers:
            launcher.send(signal.SIGKILL)
            launcher.process.kill()
            launcher.process.wait()
            launcher.reader.join()


def footprint(launcher: Launcher) -> tuple[int, int] | None:
    with suppress(psutil.Error):
        if peer := launcher.peer():
            return peer.memory_info().rss >> 20, peer.num_fds()
    return None


def soak(job: Job, seconds: float, chance: random.Random) -> list[tuple[int, int]]:
    """Give the spared peer's MiB and descriptors at each event."""
    for _ in range(FEWEST_PEERS):
        job.launchers.append(Launcher(job))
        job.wait_for_a_round()
    spared, samples = job.launchers[1], []
    end = time.monotonic() + seconds
    while time.monotonic() < end and spared in job.live() and not job.is_stuck():
        job.disturb(chance, spared)
        time.sleep(chance.uniform(1, 2))
        samples += filter(None, [footprint(spared)])
    job.wait_for_a_round()
    job.finish()
    return samples


def by_fifths(values: list[int]) -> str:
    fifths = [values[len(values) * k // 5 : len(values) * (k + 1) // 5] for k in range(5)]
    return ", ".join(str(max(fifth)) for fifth in fifths if fifth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--jobs", type=int, default=3, help="the time is divided among them")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mpi4py", action="store_true", help="soak resumable mpi4py jobs instead")
    parser.add_argument(
        "--transport", choices=["auto", "tcp"], default="auto", help="as for phoenix-run"
    )
    options = parser.parse_args()
    if options.mpi4py:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the job is ended too
        sys.exit(not soak_mpi4py.soak(options.minutes, options.seed, options.transport))
    chance, rows = random.Random(options.seed), []
    faults = ["wrong answers", "hangs", "unexpected exits"]
    counts = Counter(dict.fromkeys(["joins", "leaves", "kills", "answers checked", *faults], 0))
    for number in range(1, options.jobs + 1):
        before = sum(counts[fault] for fault in faults)
        with tempfile.TemporaryDirectory(prefix="phoenix-soak-") as folder:
            job = Job(Path(folder), counts, options.transport)
            try:
                samples = soak(job, 60 * options.minutes / options.jobs, chance)
            finally:
                job.close()
        if sum(counts[fault] for fault in faults) > before:
            print(f"job {number} went wrong:", *job.log, sep="\n", file=sys.stderr)
        rows.append([number, job.rounds, *(by_fifths([s[k] for s in samples]) for k in (0, 1))])
    print(f"{options.minutes:g} minutes on {hardware()}, --transport {options.transport}\n")
    print(table(list(counts), [counts.values()]), end="\n\n")
    print(table(["job", "rounds", "peak MiB in each fifth", "peak descriptors"], rows))
    sys.exit(any(counts[fault] for fault in faults) or not counts["answers checked"])


if __name__ == "__main__":
    main()
