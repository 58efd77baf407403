"""Real jobs for tests: start launchers, wait for what they print, and clean up after them."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest

SCRIPTS = Path(sysconfig.get_path("scripts"))
EXAMPLES = Path(__file__).parents[2] / "examples"
PATIENCE_S = 60.0
PRELUDE = """\
import os, signal, sys, time
from pathlib import Path
import trio
import phoenix
from phoenix import P_broadcast, P_get_assigned_vps, P_recv, P_send, P_set_assigned_vps, VpSet
signal.alarm(300)  # or a test run that is killed would leave this running for ever
"""


def wait_until(condition, what, timeout_s=PATIENCE_S):
    """Poll for something that gives no event, and return the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Command:
    """A process in a group of its own, whose output is collected as it comes."""

    def __init__(self, argv, *, env, cwd, stdin=""):
        self.argv = [str(word) for word in argv]
        self.process = subprocess.Popen(
            self.argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
        self.pid = self.process.pid
        self._changed = threading.Condition()
        self._output = {self.process.stdout: bytearray(), self.process.stderr: bytearray()}
        for pipe in self._output:
            threading.Thread(target=self._collect, args=(pipe,), daemon=True).start()
        with contextlib.suppress(BrokenPipeError), self.process.stdin as pipe:
            pipe.write(stdin.encode())

    def __repr__(self):
        return f"{self.argv}: status {self.status}\nstdout:\n{self.stdout}\nstderr:\n{self.stderr}"

    @property
    def stdout(self):
        return self._output[self.process.stdout].decode(errors="replace")

    @property
    def stderr(self):
        return self._output[self.process.stderr].decode(errors="replace")

    @property
    def status(self):
        return self.process.poll()

    def wait_for(self, pattern, count=1, timeout_s=PATIENCE_S):
        """Wait until a regular expression has `count` matches in the output, and return them."""

        def matches():
            return re.findall(pattern, f"{self.stdout}\n{self.stderr}", re.MULTILINE)

        with self._changed:
            self._changed.wait_for(lambda: len(matches()) >= count or self._silent(), timeout_s)
        assert len(matches()) >= count, f"expected {count} of {pattern!r} from {self}"
        return matches()

    def wait(self, timeout_s=PATIENCE_S):
        """Wait for the end, and return the exit status."""
        with self._changed:
            assert self._changed.wait_for(self._silent, timeout_s), f"still running: {self}"
        return self.process.wait(timeout_s)

    def signal(self, number):
        self.process.send_signal(number)

    def press_ctrl_c(self):
        """Signal the whole group, as a terminal does."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGINT)

    def peer_pids(self):
        return [child.pid for child in psutil.Process(self.pid).children()]

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()

    def _silent(self):
        return all(pipe.closed for pipe in self._output)

    def _collect(self, pipe):
        while not pipe.closed:
            data = pipe.read1()
            with self._changed:
                self._output[pipe] += data
                if not data:
                    pipe.close()
                self._changed.notify_all()


class Jobs:
    """Runs commands in `folder`, apart from the user's own jobs, and kills what is left of them."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.job_file = self.folder / "job.json"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("PHOENIX_")}
        if "PHOENIX_PURE_PYTHON" in os.environ:  # as under `make test-pure`
            self.env["PHOENIX_PURE_PYTHON"] = os.environ["PHOENIX_PURE_PYTHON"]
        self.env["PHOENIX_REGISTRY"] = str(self.folder / "registry")
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # or every peer compiles the package
        self.env.pop("PYTHONUNBUFFERED", None)  # which would hide lost output
        self._commands = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for command in self._commands:
            command.kill()

    def program(self, source, name="program.py"):
        """Write a program, after the usual imports. It calls `phoenix.run` itself."""
        path = self.folder / name
        path.write_text(PRELUDE + textwrap.dedent(source))
        return path

    def spawn(self, *argv, env=None, stdin=""):
        command = Command(argv, env=self.env | (env or {}), cwd=self.folder, stdin=stdin)
        self._commands.append(command)
        return command

    def start(self, *arguments, **options):
        """Start `phoenix-run`."""
        return self.spawn(SCRIPTS / "phoenix-run", *arguments, **options)

    def run(self, *arguments, status=0, timeout_s=PATIENCE_S, **options):
        """Run `phoenix-run` to its end, and check its exit status unless that is None."""
        return _ended(self.start(*arguments, **options), status, timeout_s)

    def python(self, *arguments, status=0, timeout_s=PATIENCE_S, **options):
        return _ended(self.spawn(sys.executable, *arguments, **options), status, timeout_s)

    def phoenix(self, *arguments, status=0, timeout_s=PATIENCE_S, **options):
        return _ended(self.spawn(SCRIPTS / "phoenix", *arguments, **options), status, timeout_s)

    def members(self):
        """The peers that `phoenix status` lists for `job_file`; none if it gets no answer."""
        asked = self.phoenix("status", "--json", self.job_file, status=None)
        return json.loads(asked.stdout)["peers"] if asked.status == 0 else []

    def wait_for_members(self, count):
        """Wait until the job in `job_file` has exactly `count` peers, each with a share."""

        def settled():
            peers = self.members()
            return len(peers) == count and all(p["share"] and p["pid"] for p in peers) and peers

        return wait_until(settled, f"{count} members")

    def wait_for_shares(self, shares):
        """Wait until the peers, by id, own these fractions of the space, to within 15%."""
        expected = pytest.approx(shares, rel=0.15)
        wait_until(lambda: [p["share"] for p in self.members()] == expected, f"shares of {shares}")


def _ended(command, status, timeout_s):
    command.wait(timeout_s)
    assert status in (None, command.status), f"expected status {status} from {command}"
    return command
