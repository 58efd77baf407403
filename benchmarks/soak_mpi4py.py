"""An ordinary mpi4py program loses ranks and peers, and must write what it does under Open MPI.

    python benchmarks/soak.py --mpi4py --minutes 30

Jobs of about a minute run one after another, and every second one has a checkpoint folder. They are
disturbed in bursts, whose later blows aim at the restart that the first has caused. A burst stays
within what a job promises to survive: it kills at most two ranks and one peer, and the next waits
for a new checkpoint. The seed fixes the choices, but not how the processes are scheduled.
"""

import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import harness
import psutil

from phoenix._cli.running_job import JobHandle
from phoenix.errors import PhoenixError

PROGRAM = Path(__file__).resolve().with_name("soak_mpi4py_job.py")
RANKS, FEWEST_PEERS, FIRST_PEERS, MOST_PEERS = 3, 2, 3, 4
PAUSE_S, INTERVAL_S, HANG_S = 0.02, 0.3, 90.0
MOST_STEPS, FEWEST_STEPS, STEPS_A_SECOND = 1200, 400, 20
STEP = re.compile(r"(step (\d+) gives \S+) in process (\d+)")

RANK_KILLS, PEER_KILLS, JOINS, LEAVES = "ranks killed", "peers killed", "joins", "leaves"
EVENTS = [RANK_KILLS, PEER_KILLS, JOINS, LEAVES]
FAULTS = [
    *("wrong files", "wrong lines", "hangs", "starts from the beginning"),
    *("unexpected exits", "warnings", "processes left"),
]


class Ended(Exception):
    """Every launcher has exited."""


class Hung(Exception):
    """What the job failed to do in time."""


def is_alive(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def files_in(folder: Path) -> dict[str, bytes]:
    """Leaves out what Phoenix keeps aside, such as the bytes that it has cut off."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {
        str(name): (folder / name).read_bytes()
        for name in names
        if not any(part.startswith(".phoenix") for part in name.parts)
    }


class Launcher:
    """A `phoenix-run` of one peer."""

    def __init__(self, job: "Job", *arguments: object) -> None:
        self.process = subprocess.Popen(
            harness.phoenix_command(1, "-v", "--transport", job.transport, *arguments),
            cwd=job.work,
            env={**os.environ, "PHOENIX_REGISTRY": str(job.folder / "registry")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.number, self.fate = len(job.launchers), ""
        self.reader = threading.Thread(target=self._read, args=[job], daemon=True)
        self.reader.start()

    def _read(self, job: "Job") -> None:
        with self.process.stdout as lines:
            for line in lines:
                job.hear(self, line.rstrip())


class Job:
    def __init__(self, folder: Path, seed: int, steps: int, transport: str) -> None:
        self.folder, self.seed, self.steps, self.transport = folder, seed, steps, transport
        self.work, self.oracle, self.file = folder / "work", folder / "oracle", folder / "job.json"
        self.chance = random.Random(seed)
        self.counts, self.in_restarts = Counter(), Counter()
        self.launchers: list[Launcher] = []
        self.log: list[str] = []
        self.lines: list[str] = []  # that the program printed, without the process
        self.furthest = -1  # of the steps
        self.printer = 0  # the process that printed last; a replay prints nothing

    # Looking.

    def note(self, text: str) -> None:
        self.log.append(f"{time.monotonic():.2f} {text}")

    def fault(self, kind: str, detail: object) -> None:
        self.counts[kind] += 1
        self.note(f"<FAULT {kind}: {detail}>")

    def hear(self, launcher: Launcher, line: str) -> None:
        self.note(f"launcher {launcher.number}: {line}")
        if match := STEP.fullmatch(line):
            self.lines.append(match[1])
            self.furthest, self.printer = max(self.furthest, int(match[2])), int(match[3])
        elif re.search("from the beginning|starts afresh", line):
            self.fault("starts from the beginning", line)
        elif re.search("warning|traceback", line, re.IGNORECASE):
            self.fault("warnings", line)

    def status(self) -> dict:
        with suppress(PhoenixError):
            return JobHandle(str(self.file)).ask("health")
        return {"peers": [], "checkpoint": None}

    def checkpoint(self) -> int:
        return (self.status()["checkpoint"] or {"number": 0})["number"]

    def staying(self) -> list[Launcher]:
        return [each for each in self.launchers if not each.fate and each.process.poll() is None]

    def members(self) -> list[tuple[Launcher, int]]:
        """Each peer that has joined and is to stay, as its launcher and its own process."""
        peers = {each["pid"] for each in self.status()["peers"] if each["state"] != "joining"}
        found = []
        for launcher in self.staying():
            with suppress(psutil.Error):
                children = psutil.Process(launcher.process.pid).children()
                found += [(launcher, each.pid) for each in children if each.pid in peers]
        return found

    def processes(self) -> list[psutil.Process]:
        """All that the job has started, even orphans, which are known by where they run."""
        return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(self.work)]

    def wait_until(self, condition: Callable[[], object], what: str) -> object:
        deadline = time.monotonic() + HANG_S
        while not (value := condition()):
            if all(each.process.poll() is not None for each in self.launchers):
                raise Ended
            if time.monotonic() > deadline:
                raise Hung(what)
            time.sleep(0.05)
        return value

    def wait_until_saved(self) -> None:
        """Wait for new work to be in a checkpoint. The first may have begun before that work."""
        self.wait_until(lambda: is_alive(self.printer), "compute again")
        furthest = self.furthest
        self.wait_until(lambda: self.furthest > furthest, "get further")
        number = self.wait_until(self.checkpoint, "take a checkpoint")
        self.wait_until(lambda: self.checkpoint() >= number + 2, "take more checkpoints")

    # Disturbing.

    def launch(self, *arguments: object) -> None:
        self.launchers.append(Launcher(self, *arguments))

    def send(self, pid: int, number: int) -> bool:
        """A status may be stale, so this makes sure that the process is still the job's."""
        with suppress(psutil.Error):
            if (process := psutil.Process(pid)).cwd() == str(self.work):
                process.send_signal(number)
                return True
        return False

    def live_ranks(self) -> list[dict]:
        ranks = [each for each in self.status().get("ranks") or [] if is_alive(each["pid"])]
        return sorted(ranks, key=lambda each: each["rank"])

    def disturb(self, burst: Counter) -> None:
        members = self.members()
        can_shrink = len(members) > FEWEST_PEERS
        # A joiner that came too late to find the job would wait for the next.
        can_grow = len(self.staying()) < MOST_PEERS and self.furthest < 0.85 * self.steps
        events = [RANK_KILLS] * 6 * (burst[RANK_KILLS] < 2) + [JOINS] * 4 * can_grow
        events += ([PEER_KILLS] * 7 * (not burst[PEER_KILLS]) + [LEAVES] * 3) * can_shrink
        if not events:
            return
        event = self.chance.choice(events)
        if event == RANK_KILLS:
            rank = self.chance.choice(self.wait_until(self.live_ranks, "start its ranks"))
            victim, pid = f"rank {rank['rank']}", rank["pid"]
        elif event != JOINS:
            launcher, pid = self.chance.choice(members)
            victim, launcher.fate = f"launcher {launcher.number}", event
        is_restarting = not is_alive(self.printer)
        if event == JOINS:
            victim = f"launcher {len(self.launchers)}"
            self.launch("--join", self.file)
        elif not self.send(pid, signal.SIGTERM if event == LEAVES else signal.SIGKILL):
            return
        self.note(f"<{event}: {victim}{', in a restart' * is_restarting}>")
        burst[event] += 1
        self.counts[event] += 1
        self.in_restarts[event] += is_restarting

    def burst(self) -> None:
        burst = Counter()
        time.sleep(self.chance.uniform(0, 2 * INTERVAL_S))
        self.disturb(burst)
        for _ in range(self.chance.choice([0, 1, 2, 2, 3])):
            deadline = time.monotonic() + 2  # not every join or leave moves a rank
            while is_alive(self.printer) and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(self.chance.uniform(0, 1.2))
            self.disturb(burst)
        time.sleep(0.1)  # for the last victim to die

    # The whole job.

    def run(self) -> None:
        self.work.mkdir()
        flags = ["--mpi4py", "--recover", "--ranks", RANKS, "--min-peers", FIRST_PEERS]
        flags += ["--checkpoint-every", INTERVAL_S, "--job-file", self.file]
        flags += ["--checkpoint-dir", self.folder / "checkpoints"] * (self.seed % 2)
        self.launch(*flags, PROGRAM, self.seed, self.steps, PAUSE_S)
        for _ in range(FIRST_PEERS - 1):
            self.launch("--join", self.file)
        try:
            self.wait_until(lambda: self.furthest > 0, "start")
            while True:
                self.wait_until_saved()
                self.burst()
        except Hung as what:
            self.fault("hangs", f"it did not {what} in {HANG_S:g} s; {self.status()}")
            self.note_stacks()
        except Ended:
            self.check_end()

    def note_stacks(self) -> None:
        with suppress(harness.NotRun):
            self.note(harness.output_of([harness.script("phoenix"), "stacks", str(self.file)], 20))

    def check_end(self) -> None:
        for launcher in self.launchers:
            launcher.reader.join(5)
            status = launcher.process.returncode
            if status and launcher.fate != PEER_KILLS:
                self.fault("unexpected exits", f"launcher {launcher.number}, status {status}")
        for process in psutil.wait_procs(self.processes(), 5)[1]:
            if is_alive(process.pid):
                self.fault("processes left", process)
        lines = self.run_oracle()
        ours, theirs = files_in(self.work), files_in(self.oracle)
        self.counts["files checked"] += len(theirs)
        for name in sorted({*ours, *theirs}):
            if ours.get(name) != theirs.get(name):
                self.fault("wrong files", name)
        # Lines may be printed again after a crash, but never differently.
        for line in sorted(set(self.lines) - set(lines)):
            self.fault("wrong lines", line)
        if self.lines.count(lines[0]) > 1:
            self.fault("starts from the beginning", "the first step ran again")

    def run_oracle(self) -> list[str]:
        self.oracle.mkdir()
        command = harness.mpiexec(RANKS, shared_memory=True)
        command += ["--wdir", str(self.oracle), "--mca", "mpi_yield_when_idle", "1"]
        output = harness.output_of(
            [*command, *harness.python_command(PROGRAM, self.seed, self.steps, 0)]
        )
        return [match[1] for match in STEP.finditer(output)]

    def close(self) -> None:
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        for launcher in self.launchers:
            launcher.process.kill()
            launcher.process.wait()
            launcher.reader.join(5)
        (self.folder / "log.txt").write_text("\n".join(self.log) + "\n")


def soak(minutes: float, seed: int, transport: str) -> bool:
    """Returns whether all went well. Each job has a seed of its own, counting up from `seed`."""
    counts, in_restarts = Counter(), Counter()
    began = time.monotonic()
    while (left_s := began + 60 * minutes - time.monotonic()) > 0:
        steps = min(max(int(left_s * STEPS_A_SECOND), FEWEST_STEPS), MOST_STEPS)
        job = Job(Path(tempfile.mkdtemp(prefix="phoenix-soak-")).resolve(), seed, steps, transport)
        try:
            job.run()
        finally:
            job.close()
        summary = ", ".join(f"{job.counts[event]} {event}" for event in EVENTS)
        print(f"seed {seed}: {summary}", file=sys.stderr)
        if any(job.counts[fault] for fault in FAULTS):
            faults = [line for line in job.log if "<FAULT" in line]
            print(*faults[:5], f"Its log and files are in {job.folder}", sep="\n", file=sys.stderr)
        else:
            shutil.rmtree(job.folder)
        counts += job.counts + Counter(jobs=1)
        in_restarts += job.in_restarts
        seed += 1
    spent = (time.monotonic() - began) / 60
    print(f"{spent:.1f} minutes on {harness.hardware()}, --transport {transport}\n")
    by_moment = {"In all": counts, "During a restart or a replay": in_restarts}
    rows = [[name, *(each[event] for event in EVENTS)] for name, each in by_moment.items()]
    print(harness.table(["", *EVENTS], rows), end="\n\n")
    checks = ["jobs", "files checked", *FAULTS]
    print(harness.table(checks, [[counts[each] for each in checks]]))
    return bool(counts["files checked"]) and not any(counts[fault] for fault in FAULTS)
