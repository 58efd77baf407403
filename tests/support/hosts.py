"""Hosts for tests, and faults between them: network namespaces on a bridge in one of its own.

A namespace has no name. It lasts as long as the process that holds it, which ends with the test
run, so nothing is left behind and nothing of this machine's own network is touched. Hosts have
their own host names, and share the file system.

    with Hosts(jobs) as hosts:
        a, b = hosts.add(), hosts.add()
        a.start("-n", 1, "--job-file", jobs.job_file, "--listen", a.address, program)
        b.start("--join", jobs.job_file)
        hosts.partition([a], [b])
        hosts.heal()
"""

import functools
import json
import shutil
import subprocess
from itertools import count

import pytest

from tests.support.jobs import PATIENCE_S, SCRIPTS, wait_until

_TABLE = "table inet faults { chain input { type filter hook input priority 0; }; }"
DROP, REJECT = "drop", "tcp flags & rst == 0 reject with tcp reset"


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"this test needs {', '.join(missing)}")


@functools.cache
def _obstacle():
    probe = "ip link add type veth && ip link add type bridge && nft add table inet probe"
    tried = subprocess.run(["unshare", "--net", "--uts", "sh", "-c", probe], capture_output=True)
    return tried.stderr.decode().strip() if tried.returncode else None


class Host:
    address = None  # where it is on its network

    def __init__(self, jobs, name):
        self.name, self._jobs = name, jobs
        hold = f"hostname {name} && ip link set lo up && echo && exec cat"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "sh", "-c", hold],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), f"cannot make the host {name}"
        self.pid = self._holder.pid
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--uts"]  # runs a command here
        self.nft(_TABLE)

    def close(self):
        self._holder.communicate()

    def call(self, *argv, stdin=None):
        """Run a short command here, and return its output."""
        argv = [*self.prefix, *map(str, argv)]
        ran = subprocess.run(argv, input=stdin, capture_output=True, text=True, timeout=PATIENCE_S)
        assert ran.returncode == 0, f"{argv} on {self.name}: {ran.stderr}"
        return ran.stdout

    def ip(self, *commands):
        self.call("ip", "-batch", "-", stdin="\n".join(commands))

    def nft(self, *commands):
        self.call("nft", "-f", "-", stdin="\n".join(commands) + "\n")

    def spawn(self, *argv, **options):
        return self._jobs.spawn(*self.prefix, *argv, **options)

    def start(self, *arguments, **options):
        """Start `phoenix-run` here."""
        return self.spawn(SCRIPTS / "phoenix-run", *arguments, **options)

    def status(self, job=None):
        """What `phoenix status --json` says here; None if it gets no answer."""
        asked = self.spawn(SCRIPTS / "phoenix", "status", "--json", job or self._jobs.job_file)
        return json.loads(asked.stdout) if asked.wait() == 0 else None

    def wait_for_members(self, number, job=None):
        """Wait until the job has exactly `number` peers, each with a share. Return its status."""

        def settled():
            status = self.status(job) or {"peers": []}
            peers = status["peers"]
            return len(peers) == number and all(p["share"] and p["pid"] for p in peers) and status

        return wait_until(settled, f"{number} members")

    def filter(self, *rules):
        """Apply nftables rules to what arrives from other hosts, until the hosts heal."""
        self.nft(*(f'add rule inet faults input iifname != "lo" {rule}' for rule in rules))

    def firewall(self, verdict=DROP):
        """Let this host dial out only."""
        self.filter(f"tcp flags & (syn | ack) == syn {verdict}")

    def lose(self, percent):
        self.filter(f"meta l4proto tcp numgen random mod 100 < {percent} drop")

    def reset_connections(self):
        """Have the kernel abort every connection to another host. Return how many there were."""
        killed = self.call("ss", "-HKtn", "state", "established", "not", "dst", self.address)
        return len(killed.splitlines())

    def capture(self, path):
        """Record this host's traffic in `path`, until the returned command gets SIGINT."""
        require("tcpdump")
        flags = ["-n", "-U", "--immediate-mode", "-B", 32768, "-Z", "root"]
        tcpdump = self.spawn("tcpdump", *flags, "-i", "eth0", "-w", path)
        tcpdump.wait_for("listening on")
        return tcpdump


class Hosts:
    def __init__(self, jobs):
        require("unshare", "nsenter", "ip", "ss", "nft")
        if obstacle := _obstacle():
            pytest.skip(f"network namespaces cannot be made here: {obstacle}")
        self._jobs, self._numbers = jobs, count(1)
        self._all = []
        self._switch = self._new("switch")
        self._switch.ip("link add bridge0 type bridge", "link set bridge0 up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in self._all:
            host.close()

    def add(self, name=None):
        """A host on the shared network."""
        number = next(self._numbers)
        host = self._new(name or f"host{number}")
        _plug(host, f"10.77.0.{number}", self._switch)
        return host

    def start_mpi_job_on_two(self, program, ranks_each):
        """Add two hosts, run one mpi4py job on them, and return its launchers."""
        flags = "--mpi4py", "-n", ranks_each, "--min-peers", 2 * ranks_each
        flags += "--job-file", self._jobs.job_file
        return [
            host.start(*flags, "--listen", f"{host.address}:7400", program)
            for host in (self.add(), self.add())
        ]

    def behind_nat(self, name=None):
        """A host behind a router of its own. Every such host has the same private address."""
        router = self.add()
        router.ip(
            "link add bridge0 type bridge",
            "address add 192.168.77.1/24 dev bridge0",
            "link set bridge0 up",
        )
        router.call("sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        router.nft(
            "table ip nat { chain out { type nat hook postrouting priority 100;"
            ' oifname "eth0" masquerade; }; }'
        )
        host = self._new(name or f"behind-{router.name}")
        _plug(host, "192.168.77.2", router)
        host.ip("route add default via 192.168.77.1")
        return host

    def partition(self, some, others, verdict=DROP):
        """Let nothing pass between two groups of hosts on the shared network."""
        for here, there in ((some, others), (others, some)):
            for host in here:
                host.filter(*(f"ip saddr {other.address} {verdict}" for other in there))

    def black_hole(self, host):
        """Let nothing in or out, and tell nobody: as when a host loses its power."""
        self._switch.ip(f"link set port{host.pid} nomaster")

    def reconnect(self, host):
        """Undo `black_hole`."""
        self._switch.ip(f"link set port{host.pid} master bridge0")

    def heal(self):
        """Undo partitions, firewalls and losses."""
        for host in self._all:
            host.nft("flush chain inet faults input")

    def delay(self, host, one_way_ms):
        """Delay all that enters or leaves a host. In user space, since a kernel may lack netem."""
        require("vde_switch", "wirefilter")
        switch, number = self._switch, host.pid
        near, far, bridge = f"near{number}", f"far{number}", f"side{number}"
        switch.ip(
            f"link add {bridge} type bridge",
            f"tuntap add {near} mode tap",
            f"tuntap add {far} mode tap",
            f"link set port{number} master {bridge}",
            f"link set {near} master {bridge} up",
            f"link set {far} master bridge0 up",
            f"link set {bridge} up",
        )
        hub = self._jobs.folder / f"hub{number}"
        # Each ends when its input does.
        switch.spawn("sh", "-c", f"sleep 600 | vde_switch --hub --tap {near} --sock {hub}")
        wait_until((hub / "ctl").exists, "the hub")
        switch.spawn("sh", "-c", f"sleep 600 | wirefilter -v {hub}:tap://{far} -d {one_way_ms}")
        wait_until(lambda: "state UP" in switch.call("ip", "link", "show", far), "the slow wire")

    def _new(self, name):
        self._all.append(Host(self._jobs, name))
        return self._all[-1]


def _plug(host, address, switch):
    port = f"port{host.pid}"
    switch.ip(
        f"link add {port} type veth peer name eth0 netns {host.pid}",
        f"link set {port} master bridge0 up",
    )
    host.ip(f"address add {address}/24 dev eth0", "link set eth0 up")
    host.address = address
