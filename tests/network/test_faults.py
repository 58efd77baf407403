import os
import signal
import time

import pytest

from tests.network.job import RECOVER
from tests.support.hosts import DROP, REJECT
from tests.support.jobs import wait_until

pytestmark = pytest.mark.slow
DEAD_AFTER_S = 4
SOON_DEAD = ["--dead-after", DEAD_AFTER_S]
# The default of 30 s, or the kernel's quarter of an hour, would be far past this.
SLACK_S = 12


def has_given_up(host, other):
    """Whether `host` is dialling `other` in vain."""
    return host.call("ss", "-Htn", "state", "syn-sent", "dst", other.address)


@pytest.mark.parametrize("relayed", [False, True], ids=["direct", "relayed"])
def test_a_black_hole_ends_the_job_in_the_stated_time(hosts, job, relayed):
    a, b, c = hosts.add(), hosts.add(), hosts.add()
    if relayed:
        hosts.partition([a], [c])
    job.start(a, b, c, flags=SOON_DEAD)
    hosts.black_hole(c)
    began_s = time.monotonic()
    complaint = job.failure(a)
    assert DEAD_AFTER_S / 2 < time.monotonic() - began_s < DEAD_AFTER_S + SLACK_S
    assert "peer 2" in complaint and "could not be reached for 4 s" in complaint
    assert "peer 2" in job.failure(b)
    assert "was lost" in job.failure(c)


def test_the_job_recovers_from_a_black_hole_round_its_lead_which_cannot_return(hosts, job):
    a, b, c = hosts.add(), hosts.add(), hosts.add()
    job.start(a, b, c, flags=[*RECOVER, *SOON_DEAD])
    sleeper = job.launchers[a].peer_pids()[0]
    hosts.black_hole(a)
    os.kill(sleeper, signal.SIGSTOP)  # so that it does not give up by itself
    job.wait_for_writers(b, c)
    hosts.reconnect(a)
    os.kill(sleeper, signal.SIGCONT)
    job.failure(a)
    job.finish()


@pytest.mark.parametrize("verdict", [DROP, REJECT], ids=["drops", "rejects"])
def test_a_partition_that_heals_in_time_loses_nothing(hosts, job, verdict):
    a, b, c = hosts.add(), hosts.add(), hosts.add()
    job.start(a, b, c, flags=["--dead-after", 15])
    hosts.partition([a], [b, c], verdict)
    if verdict == DROP:
        wait_until(lambda: has_given_up(a, b), "the connection to be given up")
    else:
        wait_until(lambda: not a.call("ss", "-Htn", "state", "established"), "every reset")
    hosts.heal()
    job.finish()


@pytest.mark.parametrize("verdict", [DROP, REJECT], ids=["drops", "rejects"])
def test_of_an_even_split_only_the_half_with_the_longest_serving_goes_on(hosts, job, verdict):
    a, b, c, d = (hosts.add() for _ in range(4))
    job.start(a, b, c, d, flags=[*RECOVER, *SOON_DEAD])
    hosts.partition([a, c], [b, d], verdict)
    assert "majority" in job.failure(b) + job.failure(d)
    job.wait_for_writers(a, c)
    hosts.heal()
    job.finish()
    assert all(a.name in writers for number, writers in job.rounds() if number)


def test_resets_lose_nothing_on_a_slow_and_lossy_link(hosts, job):
    near, far = hosts.add(), hosts.add()
    hosts.delay(far, one_way_ms=20)
    for host in (near, far):
        host.lose(percent=1)
    job.start(near, far, hosts.behind_nat(), env={"BULK": "200"})
    for host in (near, far):
        assert host.reset_connections()
        job.go_on()
    job.finish()


@pytest.mark.parametrize("tls", [True, False], ids=["default", "no-tls"])
def test_a_capture_at_a_relay_shows_the_payload_only_without_tls(jobs, hosts, job, tls):
    relay, path = hosts.add(), jobs.folder / "capture"
    token = "4f1c9a7be2d84c06a35b7e19d0c8f2a6"
    tcpdump = relay.capture(path)
    job.start(
        relay,
        hosts.behind_nat(),
        hosts.behind_nat(),
        flags=[] if tls else ["--no-tls"],
        env={"PHOENIX_TOKEN": token},
    )
    job.wait_for_relays(relay, {(1, 2): [0]})
    job.finish()
    tcpdump.signal(signal.SIGINT)
    tcpdump.wait()
    seen = path.read_bytes()
    assert len(seen) > 1_000_000
    assert token.encode() not in seen
    assert not (tls and b"def end_round" in seen)  # joiners fetch the program
    for text in (b"the quick brown fox", b'["news",'):  # a message, and the talk of relays
        assert (text not in seen) == tls, text
