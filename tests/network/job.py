"""Runs chatter.py with one peer on each of some hosts."""

import os
import signal
from pathlib import Path

from tests.support.jobs import wait_until

PROGRAM = Path(__file__).with_name("chatter.py")
RECOVER = ["--recover", "--checkpoint-every", 0.5]
PORT = 7400  # the same everywhere, so that hosts behind NATs have the same address and port


class Chatter:
    def __init__(self, jobs):
        self._jobs = jobs
        self.launchers = {}  # by host, in the order of the peers' ids

    def start(self, first, *others, flags=(), env=None):
        self._flags, self._env = flags, env
        self._launch(first, "-n", 1, "--job-file", self._jobs.job_file, PROGRAM)
        self.go_on()
        for host in others:
            self.join(host)

    def join(self, host):
        self._launch(host, "--join", self._jobs.job_file)
        self._wait(lambda: host.name in self.rounds()[-1][1], f"{host.name} to join")
        self.go_on()

    def rounds(self):
        """Of each finished round, its number and the hosts that wrote in it."""
        path = self._jobs.folder / "rounds"
        rows = map(str.split, path.read_text().splitlines() if path.exists() else [])
        return [(int(number), writers) for number, *writers in rows]

    def go_on(self):
        """Wait for a whole round, in which every peer hears from every other."""
        seen = len(self.rounds())
        self._wait(lambda: len(self.rounds()) > seen + 1, "another round")

    def wait_for_writers(self, *hosts):
        names = sorted(host.name for host in hosts)
        wait_until(lambda: self.rounds()[-1][1] == names, f"a round among {names}")

    def relays(self, host):
        """What `phoenix status` says of relayed links: the relays, by pair of peers."""
        links = host.status()["relayed"]
        both_ways = {(link["from"], link["to"]): link["via"] for link in links}
        both_ways |= {ends[::-1]: via[::-1] for ends, via in both_ways.items()}
        return {ends: via for ends, via in both_ways.items() if ends[0] < ends[1]}

    def wait_for_relays(self, host, expected):
        self._wait(lambda: self.relays(host) == expected, f"the relays {expected}")

    def hold_the_gil(self, host, seconds):
        order = self._jobs.folder / f"hold-{host.name}"
        order.with_name("order").write_text(str(seconds))
        order.with_name("order").rename(order)
        self._wait(lambda: not order.exists(), "the GIL to be taken")

    def leave(self, host):
        launcher = self.launchers[host]
        launcher.signal(signal.SIGTERM)
        assert launcher.wait() == 0, self

    def crash(self, host):
        launcher = self.launchers.pop(host)
        os.kill(*launcher.peer_pids(), signal.SIGKILL)
        launcher.wait()

    def failure(self, host):
        """Wait for the launcher on `host` to fail, and return what it said."""
        launcher = self.launchers[host]
        assert launcher.wait() != 0, self
        assert "all arrived" not in launcher.stdout
        return self.launchers.pop(host).stderr

    def finish(self):
        self.go_on()
        (self._jobs.folder / "stop").touch()
        launchers = self.launchers.values()
        assert [launcher.wait() for launcher in launchers] == [0] * len(launchers), self
        assert sum(launcher.stdout.count("all arrived") for launcher in launchers) == 1, self

    def __repr__(self):
        return "\n".join(f"on {host.name}: {each}" for host, each in self.launchers.items())

    def _launch(self, host, *arguments):
        listen = ["--listen", f"{host.address}:{PORT}"]
        self.launchers[host] = host.start(*listen, *self._flags, *arguments, env=self._env)

    def _wait(self, condition, what):
        def is_met():
            assert not any(launcher.status for launcher in self.launchers.values()), self
            return condition()

        wait_until(is_met, what)
