"""Peers hand over and go, and the job loses nothing."""

import os
import random
import signal

import pytest

from tests.support.jobs import SCRIPTS, is_running, wait_until
from tests.support.programs import COUNTER, finish, join, start_counter

STREAM = """
VPS = [index << 60 for index in range(8, 16)]

async def stream():
    number = 0
    while not Path("stop").exists():
        for vp in VPS:
            await P_send(vp, number)
        number += 1
        if number % 20 == 0:
            await trio.sleep(0.002)
    await P_send(0, number)

async def main():
    received = phoenix.Store("received")
    if 0 in P_get_assigned_vps():
        await stream()
    async for vp, number in phoenix.messages():
        if vp == 0:
            received[vp] = number
            continue
        assert number == received.get(vp, 0), (vp, number, received.get(vp))
        received[vp] = number + 1
        if number == 100:
            print("flowing to", os.getpid())
    parts = await phoenix.gather(lambda vps: [count for _, count in received.items(vps)])
    sent, *counts = sum(parts, [])
    await phoenix.once(print, "complete" if counts == [sent] * 8 else (sent, counts))
phoenix.run(main)
"""

# The last peer does `stubborn` while the others wait for it.
STUBBORN = """
import ctypes
async def main():
    if 2**64 - 1 in P_get_assigned_vps():
        print("stubborn", os.getpid())
        {stubborn}
    await phoenix.gather(str)
phoenix.run(main)
"""


def await_exit(*pids):
    wait_until(lambda: not any(map(is_running, pids)), f"{pids} to exit")


def test_a_numbered_stream_to_a_leaving_owner_has_no_gap_repeat_or_swap(jobs):
    launcher = jobs.start("-n", 3, "--job-file", jobs.job_file, jobs.program(STREAM))
    launcher.wait_for("flowing", 8)
    leaver = jobs.wait_for_members(3)[2]["pid"]
    os.kill(leaver, signal.SIGTERM)
    await_exit(leaver)
    (jobs.folder / "stop").touch()
    assert (launcher.wait(), launcher.stdout.splitlines()[-1]) == (0, "complete"), launcher


@pytest.mark.parametrize("leavers", [(0, 1), (1, 2)])
@pytest.mark.slow
def test_two_of_three_peers_get_sigterm_together(jobs, leavers):
    launcher = start_counter(jobs, 3)
    peers = jobs.wait_for_members(3)
    pids = [peers[index]["pid"] for index in leavers]
    for pid in pids:
        os.kill(pid, signal.SIGTERM)
    await_exit(*pids)
    jobs.wait_for_shares([1])
    finish(jobs, launcher)
    assert launcher.stderr == ""


@pytest.mark.slow
def test_a_leave_and_a_join_overlap(jobs):
    founder, joiner = start_counter(jobs, 2), join(jobs, "-n", 2, env={"HOLD": "1"})
    leaver = jobs.wait_for_members(2)[0]["pid"]
    joiner.wait_for("holding", 2)
    (jobs.folder / "release").touch()
    os.kill(leaver, signal.SIGTERM)
    await_exit(leaver)
    jobs.wait_for_shares([1 / 3] * 3)
    finish(jobs, founder, joiner)


@pytest.mark.slow
def test_the_first_peer_leaves_and_later_joins_again(jobs):
    founder, destination = start_counter(jobs, 1), join(jobs)
    jobs.wait_for_members(2)
    founder.signal(signal.SIGHUP)
    assert founder.wait() == 0
    again = jobs.start(*founder.argv[1:])
    assert [peer["id"] for peer in jobs.wait_for_members(2)] == [1, 2]
    destination.press_ctrl_c()
    assert destination.wait() == 0
    finish(jobs, founder, destination, again)
    assert again.stdout == "counts agree\n"


def test_all_peers_get_sigterm(jobs):
    launcher = start_counter(jobs, 3, "--grace", 600)
    launcher.signal(signal.SIGTERM)
    assert launcher.wait(timeout_s=20) == 75
    assert launcher.stderr.count("phoenix-run:") == 1, launcher
    assert "checkpoint" in launcher.stderr
    assert "already stopped" in jobs.run("--join", jobs.job_file).stderr


@pytest.mark.slow
def test_all_launchers_get_sigterm(jobs):
    launchers = start_counter(jobs, 1, "--grace", 600), join(jobs, "--grace", 600)
    jobs.wait_for_members(2)
    for launcher in launchers:
        launcher.signal(signal.SIGTERM)
    assert sorted(launcher.wait(timeout_s=20) for launcher in launchers) in ([0, 75], [75, 75])


@pytest.mark.parametrize("flags", [(), ("--min-peers", 3)], ids=["in-preamble", "short-of-peers"])
@pytest.mark.slow
def test_sigterm_before_the_job_begins(jobs, flags):
    program, env = jobs.program(COUNTER), {} if flags else {"HOLD": "1"}
    launcher = jobs.start("-n", 2, "--job-file", jobs.job_file, *flags, program, env=env)
    assert wait_until(jobs.members, "an answer") if flags else launcher.wait_for("holding", 2)
    launcher.signal(signal.SIGTERM)
    assert launcher.wait(timeout_s=20) == 75


def test_a_peer_leaves_by_calling_leave(jobs):
    program = jobs.program("""
        async def main():
            store = phoenix.Store("store")
            if 0 in P_get_assigned_vps():
                store[0] = "bequest"
                await phoenix.leave()
                print("still here")
            parts = await phoenix.gather(lambda vps: dict(store.items(vps)))
            print([part for part in parts if part])
        phoenix.run(main)
    """)
    assert jobs.run("-n", 2, "--tag-output", program).stdout == "[1] [{0: 'bequest'}]\n"


@pytest.mark.parametrize(
    ("stubborn", "blocker"),
    [
        ("with phoenix.pinned(): await trio.sleep(600)", "pinned"),
        ("time.sleep(600)", "safe point"),
    ],
)
@pytest.mark.slow
def test_a_leaver_that_outstays_its_grace_counts_as_crashed(jobs, stubborn, blocker):
    program = jobs.program(STUBBORN.format(stubborn=stubborn))
    launcher = jobs.start("-n", 2, "--grace", 0.3, program)
    os.kill(int(launcher.wait_for(r"stubborn (\d+)")[0]), signal.SIGTERM)
    assert launcher.wait(timeout_s=20) == 1
    [cause] = launcher.stderr.splitlines()
    assert "grace" in cause and blocker in cause, launcher


@pytest.mark.slow
def test_the_launcher_kills_an_overdue_leaver_that_holds_the_gil(jobs):
    stubborn = "ctypes.PyDLL(None).system(b'echo holding; sleep 600')"
    launcher = jobs.start("-n", 1, "--grace", 0.3, jobs.program(STUBBORN.format(stubborn=stubborn)))
    launcher.wait_for("holding")
    launcher.signal(signal.SIGTERM)
    assert launcher.wait(timeout_s=20) == 1
    assert "did not leave within the grace of 0.3 s, and was killed" in launcher.stderr


@pytest.mark.slow
def test_nohup_keeps_peers_through_a_hangup(jobs):
    arguments = "-n", 1, "--job-file", jobs.job_file, jobs.program(COUNTER)
    launcher = jobs.spawn("nohup", SCRIPTS / "phoenix-run", *arguments)
    launcher.wait_for("began")
    os.killpg(launcher.pid, signal.SIGHUP)
    jobs.wait_for_members(1)
    finish(jobs, launcher)


@pytest.mark.slow
def test_a_peer_that_holds_the_gil_for_30_s_is_not_taken_for_dead(jobs):
    program = jobs.program(STUBBORN.format(stubborn="ctypes.PyDLL(None).sleep(30)"))
    assert jobs.run("-n", 3, program).stderr == ""


@pytest.mark.slow
def test_counts_survive_a_run_of_overlapping_joins_and_leaves(jobs):
    def has_member(launcher):
        return {peer["pid"] for peer in jobs.members()} & set(launcher.peer_pids())

    dice = random.Random(0)
    everyone = [start_counter(jobs, 2)]
    for _ in range(8):
        elders = [launcher for launcher in everyone if launcher.status is None]
        everyone.append(join(jobs, "-n", dice.randint(1, 3)))
        wait_until(lambda: has_member(everyone[-1]), "a joiner to be a member")
        for launcher in elders:
            launcher.signal(signal.SIGTERM)
    finish(jobs, *everyone)
