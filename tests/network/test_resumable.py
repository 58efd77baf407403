"""Resumable mpi4py jobs with a peer on each of some hosts. Their ranks have no ports."""

import signal

import pytest

from tests.network.job import PORT
from tests.support.jobs import SCRIPTS
from tests.support.oracle import needs_open_mpi
from tests.support.ring_job import FLAGS, RingJob

pytestmark = [pytest.mark.slow, needs_open_mpi]
TITLE = "a title for every rank\n"


def start(jobs, ring, first, *flags):
    listen = "--listen", f"{first.address}:{PORT}"
    flags = *FLAGS, "-n", 1, *listen, "--job-file", jobs.job_file, *flags
    ring.launchers.append(first.start(*flags, *ring.command, stdin=TITLE))
    return ring.launchers[-1]


def join(jobs, host, *flags):
    return host.start("--listen", f"{host.address}:{PORT}", "--join", jobs.job_file, *flags)


def finish(ring, *launchers):
    ring.hurry()
    assert [launcher.wait() for launcher in launchers] == [0] * len(launchers), launchers
    ring.assert_as_under_open_mpi("".join(launcher.stdout for launcher in launchers), TITLE)


def reset_ranks(host, pid):
    """Have the kernel abort the connections of one process to other hosts, and count them."""
    rows = host.call("ss", "-Htnp", "state", "established", "not", "dst", host.address)
    ends = [row.split()[2:4] for row in rows.splitlines() if f"pid={pid}," in row]
    for near, far in ends:
        host.call("ss", "-Ktn", "src", near, "dst", far)
    return len(ends)


def test_ranks_talk_over_tls_and_a_reset_restarts_nothing(jobs, hosts):
    near, far, walled = hosts.add(), hosts.add(), hosts.add()
    walled.firewall()
    ring = RingJob(jobs.folder, 3, near.status)
    tcpdump = far.capture(capture := jobs.folder / "capture")
    launchers = [start(jobs, ring, near, "--min-peers", 3), join(jobs, far), join(jobs, walled)]
    ring.wait_for_hosts(near.name, far.name, walled.name)
    ranks = ring.wait_for_ranks()
    for host in (near, far, walled):
        (pid,) = (each["pid"] for each in ranks if each["host"] == host.name)
        assert f"pid={pid}," not in host.call("ss", "-Hltnp")
        assert reset_ranks(host, pid)
        ring.go_on()
    assert walled.reset_connections()  # the peer's too, through which the rank must ask
    ring.wait_for_checkpoint()
    assert ring.pids() == [each["pid"] for each in ranks]
    finish(ring, *launchers)
    assert not any("warning" in launcher.stderr for launcher in launchers), launchers

    tcpdump.signal(signal.SIGINT)
    tcpdump.wait()
    assert capture.stat().st_size > 1 << 20 and TITLE.strip().encode() not in capture.read_bytes()


def test_ranks_behind_nats_talk_through_a_relay_that_runs_no_rank_and_leaves(jobs, hosts):
    first, left, right, spare = hosts.add(), hosts.behind_nat(), hosts.behind_nat(), hosts.add()
    ring = RingJob(jobs.folder, 2, first.status)
    relay = start(jobs, ring, first, "--ranks", 2, "--weight", 0.01)
    ring.go_on()
    launchers = [relay, join(jobs, left), join(jobs, right)]
    ring.wait_for_hosts(left.name, right.name)
    assert [link["via"] for link in first.status()["relayed"]][:1] == [[0]]
    pids = ring.pids()
    assert first.reset_connections()
    ring.go_on()

    launchers.append(join(jobs, spare, "--weight", 0.01))
    ring.status = spare.status
    ring.wait_for_ranks(lambda _: len(spare.status()["peers"]) == 4, "the second relay")
    relay.signal(signal.SIGTERM)
    assert relay.wait() == 0, relay
    ring.wait_for_checkpoint()
    assert ring.pids() == pids
    ring.kill_rank(1)
    finish(ring, *launchers)


def test_a_joiner_keeps_no_rank_whose_files_it_does_not_see(jobs, hosts):
    first, blind = hosts.add(), hosts.add()
    ring = RingJob(jobs.folder, 3, first.status)
    founder = start(jobs, ring, first, "--ranks", 3)
    ring.wait_for_hosts(first.name)
    private = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', ring.out
    joiner = blind.spawn(*private, SCRIPTS / "phoenix-run", "--join", jobs.job_file)
    ring.wait_for_hosts(first.name, blind.name)
    assert [each["host"] for each in ring.wait_for_ranks()] == [first.name, blind.name, first.name]
    finish(ring, founder, joiner)
    for launcher in (founder, joiner):
        assert launcher.stderr.count("warning: rank 2 must run elsewhere") == 1, launcher
        assert f"does not see {ring.out}/rank2.log" in launcher.stderr
