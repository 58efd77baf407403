"""Peers are numbered in the order of their hosts."""

import pytest

from tests.network.job import RECOVER
from tests.support.hosts import DROP, REJECT

pytestmark = pytest.mark.slow


def test_peers_behind_nats_are_full_members_and_one_can_lead(hosts, job):
    first, left, right, spare = hosts.add(), hosts.behind_nat(), hosts.behind_nat(), hosts.add()
    job.start(first, left, right)
    job.wait_for_relays(first, {(1, 2): [0]})
    job.join(spare)
    job.leave(first)
    job.go_on()
    job.wait_for_relays(spare, {(1, 2): [3]})
    assert spare.status()["lead"] == 1
    job.join(hosts.behind_nat())  # the lead's address is this host's own too
    job.finish()


@pytest.mark.parametrize("verdict", [DROP, REJECT], ids=["drops", "rejects"])
def test_a_peer_behind_a_firewall_dials_back_and_needs_no_relay(hosts, job, verdict):
    first, walled, last = hosts.add(), hosts.add(), hosts.add()
    walled.firewall(verdict)
    job.start(first, walled, last)
    job.wait_for_relays(first, {})
    assert walled.reset_connections()
    job.finish()


def test_a_row_of_hosts_talks_over_several_hops_through_resets(hosts, job):
    row = [hosts.add() for _ in range(4)]
    for index, host in enumerate(row):
        hosts.partition([host], row[index + 2 :])
    job.start(*row, env={"BULK": "20000"})
    job.wait_for_relays(row[0], {(0, 2): [1], (1, 3): [2], (0, 3): [1, 2]})
    for host in row:
        assert host.reset_connections()
        job.go_on()
    job.finish()


def test_a_link_that_is_cut_in_mid_run_goes_round(hosts, job):
    a, b, c = hosts.add(), hosts.add(), hosts.add()
    job.start(a, b, c, flags=["--dead-after", 8])
    hosts.partition([a], [c])
    job.wait_for_relays(b, {(0, 2): [1]})
    job.finish()


def test_a_busy_relay_is_waited_for(hosts, job):
    first, left, right = hosts.add(), hosts.behind_nat(), hosts.behind_nat()
    job.start(first, left, right, flags=["--dead-after", 3])
    job.hold_the_gil(first, 6)
    job.finish()


def test_a_peer_that_the_last_relay_would_strand_leaves_with_it(hosts, job):
    first, left, right = hosts.add(), hosts.behind_nat(), hosts.behind_nat()
    job.start(first, left, right)
    job.leave(first)
    assert job.launchers[right].wait() == 0
    job.launchers[left].wait_for(r"peer 2 .* leaves too: it reaches the job only through a peer")
    job.finish()


def test_a_crash_behind_a_relay_is_known_for_an_exit(hosts, job):
    leader, relay, far = hosts.add(), hosts.add(), hosts.add()
    hosts.partition([leader], [far])
    job.start(leader, relay, far, flags=["--dead-after", 600])
    job.crash(leader)
    assert "peer 0" in job.failure(far)


def test_the_job_recovers_from_the_crash_of_a_relay(hosts, job):
    first, left, right, spare = hosts.add(), hosts.behind_nat(), hosts.behind_nat(), hosts.add()
    job.start(first, left, right, flags=RECOVER)
    job.wait_for_relays(first, {(1, 2): [0]})
    job.join(spare)
    job.crash(first)
    job.go_on()
    job.wait_for_relays(spare, {(1, 2): [3]})
    job.finish()
