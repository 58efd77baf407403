"""Watches ring.py as a resumable job, whichever launcher started it.

ring = RingJob(jobs.folder, ranks=3, status=host.status)
launcher = host.start(*FLAGS, "-n", 3, "--job-file", jobs.job_file, *ring.command)
ring.wait_for_checkpoint()
ring.kill_rank(1)
ring.hurry()
assert launcher.wait() == 0
ring.assert_as_under_open_mpi(launcher.stdout)
"""

import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.support.jobs import Jobs, wait_until
from tests.support.oracle import MPIEXEC, MPIEXEC_FLAGS
from tests.support.resumable import assert_same_files

FLAGS = "--mpi4py", "--recover", "--checkpoint-every", 0.5


class RingJob:
    def __init__(self, folder, ranks, status):
        """`status` returns what `phoenix status --json` says, or nothing if there is no answer."""
        self.status, self._folder, self._size = status, folder, ranks
        self.script = Path(shutil.copy(Path(__file__).with_name("ring.py"), folder))
        self.command = self.script, folder
        self.out = folder / "out"
        self.launchers = []  # if one of these fails, a wait for the ranks fails at once

    def wait_for_ranks(self, condition=lambda ranks: True, what="every rank"):
        """Wait until all ranks run and meet `condition`. Return them, each with its "host"."""

        def running():
            assert not any(launcher.status for launcher in self.launchers), self.launchers
            status = self.status() or {"peers": []}
            hosts = {peer["id"]: peer["host"] for peer in status["peers"]}
            ranks = sorted(status.get("ranks") or [], key=lambda each: each["rank"])
            ranks = [each | {"host": hosts.get(each["peer"])} for each in ranks]
            is_whole = [each["rank"] for each in ranks] == list(range(self._size))
            return is_whole and condition(ranks) and ranks

        return wait_until(running, what)

    def wait_for_hosts(self, *names):
        """Wait until the ranks run on exactly these hosts, and have made progress there."""
        self.wait_for_ranks(
            lambda ranks: {each["host"] for each in ranks} == set(names), f"ranks on {names}"
        )
        self.wait_for_checkpoint()

    def pids(self):
        return [each["pid"] for each in self.wait_for_ranks()]

    def go_on(self):
        """Wait until rank 0 has done more steps than it can do without hearing from every rank."""
        log = self.out / "rank0.log"
        wait_until(log.exists, "the start")
        before = log.read_text().count("\n")
        wait_until(lambda: log.read_text().count("\n") > before + self._size, "more steps")

    def wait_for_checkpoint(self):
        """Wait for more steps, and then for a checkpoint that begins after them."""

        def number():
            return wait_until(self.status, "a status")["checkpoint"] or 0

        self.go_on()
        before = number()
        wait_until(lambda: number() > before + 1, "a new checkpoint")

    def kill_rank(self, rank):
        """SIGKILL a rank, and wait until all have been started again and have made progress."""
        before = self.pids()
        os.kill(before[rank], signal.SIGKILL)
        self.wait_for_ranks(
            lambda ranks: not {each["pid"] for each in ranks} & set(before), "the ranks' restart"
        )
        self.wait_for_checkpoint()

    def hurry(self):
        (self._folder / "hurry").touch()

    def assert_as_under_open_mpi(self, stdout, stdin=""):
        """The job never started over, and has left Open MPI's files and no others."""
        assert (stdout.count("began"), stdout.count("finished\n")) == (1, 1), stdout
        with tempfile.TemporaryDirectory() as folder, Jobs(folder) as jobs:
            (jobs.folder / "hurry").touch()
            mpiexec = MPIEXEC, *MPIEXEC_FLAGS, "-n", self._size, sys.executable
            # Open MPI does not pass on the end of an input that is empty from the start.
            oracle = jobs.spawn(*mpiexec, self.script, folder, stdin=stdin or "\n")
            assert oracle.wait() == 0, oracle
            assert_same_files(_files_in(self.out), _files_in(jobs.folder / "out"))


def _files_in(folder):
    files = (path for path in folder.iterdir() if not path.name.startswith(".phoenix"))
    return {path.name: path.read_bytes() for path in files}
