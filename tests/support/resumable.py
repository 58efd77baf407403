"""Runs an ordinary mpi4py program as a resumable job, disturbs it, and compares it with Open MPI.

    program = Program(path, ranks=3)
    expected = under_open_mpi(program, tmp_path / "oracle")
    job = disturbed(program, tmp_path, lambda job: job.kill_rank())
    assert_same_files(job.files(), expected.files)

A program sleeps in each iteration, which stands for a larger problem. It reads the length of that
pause from the variable PAUSE, or from the argument that is given here as "{pause}".
"""

import contextlib
import os
import random
import re
import shutil
import signal
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from phoenix._cli.running_job import JobHandle
from phoenix.errors import PhoenixError
from tests.support.files import write_files
from tests.support.jobs import PATIENCE_S, SCRIPTS, Jobs, is_running
from tests.support.oracle import MPIEXEC, MPIEXEC_FLAGS

INTERVAL_S = 0.3
STOPPED = 75
REFUSAL = "warning: no checkpoint is taken"


@dataclass(frozen=True)
class Program:
    path: Path  # a script, or a folder whose script is main.py
    ranks: int = 2
    steps: int = 200  # about how many pauses it makes, one after another
    arguments: tuple[str, ...] = ()
    stdin: str = ""
    first_line: str = r"^step 0\b"  # matches what only the first iteration prints
    given: dict[str, str] = field(default_factory=dict)  # the user's files, there before the run

    def line_of(self, text):
        """The number of the only line of the script that contains `text`."""
        lines = self.path.read_text().splitlines()
        (number,) = (number for number, line in enumerate(lines, 1) if text in line)
        return number


class Outcome(NamedTuple):
    files: dict[str, bytes | None]
    stdout: str


class EndedEarly(AssertionError):
    """The program finished while a test still meant to disturb it."""


class Job:
    """One program's job, through all its launchers. Leaving the `with` block kills what is left.

    The program is copied to `folder`/source and runs in `folder`/work, which holds nothing of the
    job's own. `seconds` is how long all its pauses take together.

    Each disturbance returns once the job has dealt with it, and all ranks run again.
    """

    def __init__(self, program, folder, seconds=0.0, seed=0):
        self.program = program
        self.work, self.saved = folder / "work", folder / "saved"
        self.job_file = folder / "job.json"
        self.random = random.Random(seed)
        self.launchers = []
        self.history = []  # what was done to the job, to explain a failure
        self._current = []  # the launchers since the last start or resume
        self._bereaved = []  # the launchers that lost a peer to `kill_peer`
        self._seen = {}  # ranks and peers by pid, which may have outlived their launcher's group

        self.work.mkdir(parents=True)
        write_files(self.work, program.given)
        if program.path.is_dir():
            script = shutil.copytree(program.path, folder / "source") / "main.py"
        else:
            (folder / "source").mkdir()
            script = shutil.copy(program.path, folder / "source")
        pause = f"{seconds / program.steps:.5f}"
        self.command = [script, *(word.format(pause=pause) for word in program.arguments)]
        self.jobs = Jobs(self.work)
        self.jobs.env |= {"PHOENIX_REGISTRY": str(folder / "registry"), "PAUSE": pause}

    def __enter__(self):
        return self

    def __exit__(self, *error):
        processes = list(self._seen.values())
        for launcher in self.launchers:
            if launcher.status is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    processes += psutil.Process(launcher.pid).children(recursive=True)
        self.jobs.__exit__(*error)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()  # psutil checks that the pid has not been reused

    def __repr__(self):
        return "\n".join([f"after {self.history}", *map(_abridged, self.launchers)])

    # Starting and ending

    def start(self, peers=None, *flags):
        """Start a launcher of `peers` peers, by default one for each rank. It does not wait."""
        self._current = []
        return self._launch(
            *("--mpi4py", "-n", peers or self.program.ranks, "--recover", *flags),
            *("--checkpoint-every", INTERVAL_S, "--checkpoint-dir", self.saved),
            *("--job-file", self.job_file, *self.command),
            stdin=self.program.stdin,
        )

    def wait(self, timeout_s=2 * PATIENCE_S):
        """Wait for the end. Return the launchers' statuses, but for any left with no live peer."""
        statuses = {launcher: launcher.wait(timeout_s) for launcher in self._current}
        return [
            status
            for launcher, status in statuses.items()
            if self._bereaved.count(launcher) < int(launcher.argv[launcher.argv.index("-n") + 1])
        ]

    def finish(self):
        """Wait for the end, which must be a success."""
        assert set(self.wait()) == {0}, self

    # Looking

    @property
    def stdout(self):
        return "".join(launcher.stdout for launcher in self.launchers)

    @property
    def stderr(self):
        return "".join(launcher.stderr for launcher in self.launchers)

    def warnings(self):
        """Every warning, from that word to the end of its line."""
        return re.findall(r"warning: .*", self.stderr, re.IGNORECASE)

    def count(self, pattern):
        """How often the program has printed something that matches `pattern`."""
        return len(re.findall(pattern, self.stdout, re.MULTILINE))

    def files(self):
        """The contents of each file in the working directory, and None for each folder."""
        names = (path.relative_to(self.work) for path in sorted(self.work.rglob("*")))
        return {
            str(name): None if (self.work / name).is_dir() else (self.work / name).read_bytes()
            for name in names
            if not any(part.startswith(".phoenix") for part in name.parts)
        }

    def status(self):
        """The "peers", "ranks" and "checkpoint" of `phoenix status --json`, or None if it fails."""
        try:
            answer = JobHandle(str(self.job_file)).ask("health")
        except PhoenixError:
            return None
        ranks, checkpoint = answer.get("ranks") or [], answer["checkpoint"]
        for pid in {each["pid"] for each in (*ranks, *answer["peers"])} - {None, *self._seen}:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._seen[pid] = psutil.Process(pid)
        number = checkpoint["number"] if checkpoint else None
        return {"peers": answer["peers"], "ranks": ranks, "checkpoint": number}

    # Waiting

    def wait_until(self, condition, what, timeout_s=PATIENCE_S):
        """Return the condition's first true value, and fail at once if the job ends before that."""
        deadline = time.monotonic() + timeout_s
        while True:
            ended = all(launcher.status is not None for launcher in self._current)
            statuses = self.wait() if ended else None
            if value := condition():
                return value
            if ended:
                failure = EndedEarly if set(statuses) == {0} else AssertionError
                raise failure(f"the job ended before {what}, {self}")
            assert time.monotonic() < deadline, f"gave up waiting for {what}, {self}"
            time.sleep(0.05)

    def wait_for_ranks(self, condition=lambda status: True, what="all ranks ran"):
        """Wait for a status in which every rank runs and `condition` holds, and return it."""

        def running():
            status = self.status()
            ranks = status["ranks"] if status else []
            live = sorted(each["rank"] for each in ranks if is_running(each["pid"]))
            return live == list(range(self.program.ranks)) and condition(status) and status

        return self.wait_until(running, what)

    def wait_for_first_iteration(self):
        self.wait_until(lambda: self.count(self.program.first_line), "the first iteration")

    def wait_for_checkpoint(self):
        """Wait for a checkpoint that is newer than any so far, and return its number."""
        before = self.wait_for_ranks()["checkpoint"]

        def newer():
            assert REFUSAL not in self.stderr, self
            status = self.status()
            return status and status["checkpoint"] not in (None, before) and status

        return self.wait_until(newer, "a new checkpoint")["checkpoint"]

    def wait_until_under_way(self):
        """Wait until no restore can go back to the first iteration."""
        self.wait_for_first_iteration()
        self.wait_for_checkpoint()  # this one may have been begun before that iteration
        self.wait_for_checkpoint()

    def wait_for_moment(self):
        """Wait for a new checkpoint, and then for a seeded part of the time until the next."""
        self.wait_for_checkpoint()
        time.sleep(self.random.uniform(0.1, 1) * INTERVAL_S)

    # Disturbing

    def kill_rank(self):
        """SIGKILL a rank, and wait until all ranks have been started again."""
        before = self.wait_for_ranks()
        victim = self._any_rank(before)
        self._signal(victim["pid"], signal.SIGKILL, f"kill rank {victim['rank']}")
        self.wait_for_ranks(lambda now: not _pids(now) & _pids(before), "the ranks' restart")

    def kill_peer(self):
        """SIGKILL a peer that runs a rank."""
        self._remove_peer(signal.SIGKILL, "kill")

    def leave(self):
        """Send SIGTERM to a peer that runs a rank."""
        self._remove_peer(signal.SIGTERM, "dismiss")

    def join(self):
        """Add a peer, and wait until it runs a rank, unless there are more peers than ranks."""
        before = {peer["id"] for peer in self.wait_for_ranks()["peers"]}
        self.history.append("join")
        self._launch("--join", self.job_file, "-n", 1)

        def joined(status):
            if len(before) >= self.program.ranks:
                return {peer["id"] for peer in status["peers"]} - before
            return {rank["peer"] for rank in status["ranks"]} - before

        self.wait_for_ranks(joined, "the joiner took its part")

    def stop(self):
        """Send SIGTERM to every launcher, and wait until the job has stopped short of its end."""
        ranks = _pids(self.wait_for_ranks())
        self.history.append("stop")
        for launcher in self._current:
            launcher.signal(signal.SIGTERM)
        statuses = set(self.wait())
        if statuses == {0}:
            raise EndedEarly(f"the job ended before it was stopped, {self}")
        assert statuses - {0} == {STOPPED}, self
        assert not any(map(is_running, ranks)), f"ranks outlived their job, {self}"

    def resume(self, peers):
        """Go on from the checkpoint on disk, which also says how many ranks there are."""
        self.history.append(f"resume on {peers}")
        launcher = self.start(peers, "--resume")
        self.wait_until(lambda: f"resumed on {peers} peer" in launcher.stderr, "it had resumed")
        self.wait_for_ranks()

    def _launch(self, *arguments, **options):
        launcher = self.jobs.start(*arguments, **options)
        self.launchers.append(launcher)
        self._current.append(launcher)
        return launcher

    def _any_rank(self, status):
        return self.random.choice(sorted(status["ranks"], key=lambda each: each["rank"]))

    def _signal(self, pid, number, what):
        self.history.append(what)
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            self.wait_until(lambda: False, f"the test could {what}")

    def _remove_peer(self, number, verb):
        before = self.wait_for_ranks()
        victim = self._any_rank(before)["peer"]
        (pid,) = (peer["pid"] for peer in before["peers"] if peer["id"] == victim)
        if number == signal.SIGKILL:
            with contextlib.suppress(psutil.NoSuchProcess):
                ancestors = {parent.pid for parent in psutil.Process(pid).parents()}
                self._bereaved += [each for each in self._current if each.pid in ancestors]
        self._signal(pid, number, f"{verb} peer {victim}")
        its_ranks = [rank["pid"] for rank in before["ranks"] if rank["peer"] == victim]

        def gone(now):
            members = [peer["id"] for peer in now["peers"]]
            return victim not in members and not any(map(is_running, its_ranks))

        self.wait_for_ranks(gone, f"peer {victim} and its ranks were gone")


def _pids(status):
    return {rank["pid"] for rank in status["ranks"]}


def _abridged(launcher):
    stdout, stderr = launcher.stdout[-1500:], launcher.stderr[-6000:]
    return f"{' '.join(launcher.argv)}: status {launcher.status}\n{stdout}\n{stderr}"


def under_open_mpi(program, folder):
    """What the program writes and prints under real mpi4py, with no pauses."""
    return _undisturbed(
        program, folder, MPIEXEC, *MPIEXEC_FLAGS, "-n", program.ranks, sys.executable
    )


def without_recovery(program, folder):
    """What the program writes and prints under plain `phoenix-run --mpi4py`, with no pauses."""
    return _undisturbed(program, folder, SCRIPTS / "phoenix-run", "--mpi4py", "-n", program.ranks)


def _undisturbed(program, folder, *launcher):
    with Job(program, folder) as job:
        command = job.jobs.spawn(*launcher, *job.command, stdin=program.stdin)
        job.launchers.append(command)
        assert command.wait() == 0, command
        return Outcome(job.files(), command.stdout)


def disturbed(program, folder, disturb, seconds=8.0, seed=0):
    """Start the program, call `disturb(job)`, and return the job once it has finished.

    On a loaded machine the program may end before every disturbance has hit it. Then it is run
    afresh with longer pauses, and the test fails only if it ends early for a third time.
    """
    for stretch in (1, 2, 4):
        with Job(program, folder / f"run-{stretch}", stretch * seconds, seed) as job:
            job.start()
            try:
                disturb(job)
            except EndedEarly:
                if stretch == 4:
                    raise
            else:
                job.finish()
                return job


def every_disturbance(job):
    """Kill a rank, kill a peer, leave, join, and stop and resume, in a seeded order."""
    job.wait_until_under_way()
    for name, peers in _itinerary(job.random, job.program.ranks):
        job.wait_for_moment()
        if name == "resume":
            job.stop()
            job.resume(peers)
        else:
            getattr(job, name)()


def _itinerary(rng, ranks):
    """Disturbances, each with the number of peers after it, which stays between 1 and `ranks`."""
    changes = {"kill_rank": 0, "kill_peer": -1, "leave": -1, "join": 1, "resume": None}
    while True:
        peers, itinerary = ranks, []
        for name in rng.sample(list(changes), len(changes)):
            if name == "resume":
                peers = rng.choice([count for count in range(1, ranks + 1) if count != peers])
            else:
                peers += changes[name]
            itinerary.append((name, peers))
        if all(1 <= peers <= ranks for _, peers in itinerary):
            return itinerary


def assert_same_files(ours, theirs):
    assert any(theirs.values()), "the oracle wrote nothing"
    assert sorted(ours) == sorted(theirs), f"only one run wrote {sorted({*ours} ^ {*theirs})}"
    for name, expected in theirs.items():
        if (found := ours[name]) != expected:
            shorter = min(len(found), len(expected))
            at = next((at for at in range(shorter) if found[at] != expected[at]), shorter)
            near = slice(max(at - 40, 0), at + 40)
            raise AssertionError(
                f"{name} has {len(found)} bytes and Open MPI's has {len(expected)}. They differ "
                f"from byte {at}: {found[near]!r}, and not {expected[near]!r}"
            )


def assert_went_on_from_checkpoints(job):
    """The job drew no warning, said that it used a checkpoint, and never started over."""
    assert not job.warnings(), job
    assert re.search("from checkpoint|resumed on", job.stderr), job
    assert not re.search("from the beginning|starts afresh", job.stderr), job
    assert job.count(job.program.first_line) == 1, job


def assert_survives(program, folder, seed=0):
    """The program goes through every disturbance, and writes what it writes under Open MPI."""
    expected = under_open_mpi(program, folder / "oracle")
    job = disturbed(program, folder, every_disturbance, seed=seed)
    assert_went_on_from_checkpoints(job)
    assert_same_files(job.files(), expected.files)
    # Lines may be printed again after a crash, but never differently.
    assert set(job.stdout.splitlines()) <= set(expected.stdout.splitlines()), job
