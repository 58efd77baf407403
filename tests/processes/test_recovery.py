"""Real peers that are killed, stopped and resumed."""

import json
import os
import signal

import pytest

from tests.support.jobs import wait_until
from tests.support.programs import finish, join, start_counter

OFTEN = ("--checkpoint-every", 0.05)


def wait_for_a_checkpoint(jobs):
    def has_one():
        asked = jobs.phoenix("status", "--json", jobs.job_file, status=None)
        return asked.status == 0 and json.loads(asked.stdout)["checkpoint"]

    wait_until(has_one, "a checkpoint")


def test_a_job_outlives_all_its_founders_and_its_file_and_status_stay_right(jobs):
    first = start_counter(jobs, 2, "--recover", *OFTEN)
    wait_for_a_checkpoint(jobs)
    founders = jobs.wait_for_members(2)
    os.kill(founders[0]["pid"], signal.SIGKILL)
    first.wait_for("recovered on 1 peer, from checkpoint")
    second = join(jobs, "-n", 2)
    jobs.wait_for_members(3)
    os.kill(founders[1]["pid"], signal.SIGTERM)
    joiners = jobs.wait_for_members(2)
    os.kill(joiners[0]["pid"], signal.SIGKILL)
    second.wait_for("recovered on 1 peer, from checkpoint")
    [last] = jobs.wait_for_members(1)
    assert (last["id"], last["share"]) == (joiners[1]["id"], 1)
    finish(jobs, first, second)


LARGE_STATE = """
import numpy as np

VPS = [(2 * index + 1) << 60 for index in range(8)]

async def should_stop():
    await trio.sleep(0.02)
    return Path("stop").exists()

async def main():
    store = phoenix.Store("state")
    await phoenix.gather(lambda vps: store.update({v: np.ones(1 << 20) for v in VPS if v in vps}))
    while not await phoenix.once(should_stop):
        pass
    sums = await phoenix.gather(lambda vps: sum(array.sum() for _, array in store.items(vps)))
    await phoenix.once(print, "right" if sum(sums) == 8 << 20 else "wrong")

phoenix.run(main)
"""


@pytest.mark.slow
def test_a_job_that_shrank_to_one_peer_survives_its_loss_as_soon_as_another_has_joined(jobs):
    """The 64 MiB take long enough to copy that an early announcement would lose them."""
    flags = "-vv", "--recover", "--checkpoint-every", 1, "--job-file", jobs.job_file
    first = jobs.start("-n", 2, *flags, jobs.program(LARGE_STATE))
    leaver, survivor = jobs.wait_for_members(2)
    first.wait_for("checkpoint 1 is whole")
    os.kill(leaver["pid"], signal.SIGTERM)
    first.wait_for(rf"pid {leaver['pid']}\) left")
    second = join(jobs)
    first.wait_for(r"peer 2 \(.*\) joined")
    os.kill(survivor["pid"], signal.SIGKILL)
    second.wait_for("recovered on 1 peer, from checkpoint")
    (jobs.folder / "stop").touch()
    assert (second.wait(), second.stdout) == (0, "right\n"), second


@pytest.mark.slow
def test_sigterm_to_all_writes_a_checkpoint_that_only_the_same_program_resumes(jobs):
    folder = ("--checkpoint-dir", "saved")
    first = start_counter(jobs, 3, *folder)
    first.signal(signal.SIGTERM)
    assert first.wait() == 75, first
    assert "a checkpoint was written to" in first.stderr
    other = jobs.run("-n", 1, *folder, "--resume", "program.py", "other", status=1)
    assert "resume it with the same program and arguments" in other.stderr
    second = jobs.start("-n", 2, *folder, "--resume", "program.py")
    second.wait_for("resumed on 2 peers")
    (jobs.folder / "stop").touch()
    assert (second.wait(), second.stdout) == (0, "counts agree\n"), second


STUBBORN = """
async def main():
    await phoenix.once(print, "began")
    if 0 in P_get_assigned_vps() and not Path("once").exists():
        Path("once").touch()
        os.kill(os.getpid(), signal.SIGTERM)
        await trio.sleep_forever()
    await phoenix.once(print, "ended")

phoenix.run(main)
"""


def test_a_leaver_past_its_grace_names_its_blocker_and_counts_as_crashed(jobs):
    job = jobs.run("-n", 2, "--recover", "--grace", 0.3, jobs.program(STUBBORN))
    assert job.stdout.count("ended") == 1
    assert "it has not reached a safe point" in job.stderr
    assert "recovered on 1 peer" in job.stderr


@pytest.mark.slow
def test_a_last_peer_that_reaches_no_checkpoint_in_its_grace_says_so(jobs):
    flags = "--checkpoint-dir", "saved", "--grace", 0.3
    job = jobs.run("-n", 1, *flags, jobs.program(STUBBORN), status=75)
    assert "no checkpoint was written" in job.stderr


@pytest.mark.slow
def test_a_killed_job_resumes_from_its_newest_periodic_checkpoint(jobs):
    first = start_counter(jobs, 2, "--checkpoint-dir", "saved", *OFTEN)
    wait_for_a_checkpoint(jobs)
    os.kill(first.peer_pids()[0], signal.SIGKILL)
    assert first.wait() != 0
    (jobs.folder / "stop").touch()
    second = jobs.run("-n", 3, "--checkpoint-dir", "saved", "--resume", "program.py")
    assert second.stdout == "counts agree\n"


COMPUTES_THROUGH_THE_ELECTION = """
from phoenix._runtime.current import PEER

def part(vps):
    peer = PEER.get()
    if peer.membership.generation:
        return "fresh", vps.size
    if peer.me == 1:
        Path("computing").touch()
        while peer.membership.plan is None:  # its progress thread votes meanwhile
            time.sleep(0.01)
    elif peer.me == 2:
        while not Path("computing").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    return "stale", vps.size

async def main():
    runs, sizes = zip(*await phoenix.gather(part))
    await phoenix.once(print, set(runs), sum(sizes) == 2**64)

phoenix.run(main)
"""


def test_what_a_halted_main_reports_after_the_election_does_not_reach_the_next_generation(jobs):
    job = jobs.start("-n", 3, "--recover", jobs.program(COMPUTES_THROUGH_THE_ELECTION))
    assert (job.wait(), job.stdout) == (0, "{'fresh'} True\n"), job


BATCHES = """
    import numpy as np

    VPS, COPIES = phoenix.vp_of(np.arange(64)), 2000
    counts = phoenix.Store("counts")

    async def send(first):
        numbers = np.repeat(np.arange(first, first + COPIES), len(VPS))
        await phoenix.P_send_many(np.tile(VPS, COPIES), numbers)
        for vp in VPS:
            await P_send(vp, first + COPIES)

    async def main():
        await phoenix.once(print, "began")
        sent = 0
        while not await phoenix.once(Path("stop").exists):
            await phoenix.once(send, sent)
            sent += COPIES + 1
            async for vps, numbers in phoenix.messages(batches=True):
                for vp in set(vps.tolist()):
                    before, mine = counts.get(vp, 0), numbers[vps == np.uint64(vp)]
                    counts[vp] = before + len(mine)
                    assert np.array_equal(mine, np.arange(before, counts[vp]))
        parts = await phoenix.gather(counts.items)
        assert [count for part in parts for _, count in part] == [sent] * len(VPS)
        await phoenix.once(print, "counts agree")

    phoenix.run(main)
"""


@pytest.mark.slow
def test_batches_arrive_once_and_in_order_through_a_join_a_leave_and_a_kill(jobs):
    folder = jobs.folder / "saved"
    options = "--recover", "--checkpoint-every", 0.2, "--checkpoint-dir", folder
    job = jobs.start("-n", 3, "--job-file", jobs.job_file, *options, jobs.program(BATCHES))
    job.wait_for("began")
    joiner = jobs.start("--join", jobs.job_file)
    os.kill(jobs.wait_for_members(4)[0]["pid"], signal.SIGTERM)
    victim = jobs.wait_for_members(3)[0]
    before = set(folder.glob("checkpoint-*"))
    wait_until(lambda: len(set(folder.glob("checkpoint-*")) - before) > 1, "a checkpoint")
    os.kill(victim["pid"], signal.SIGKILL)
    job.wait_for("recovered")
    jobs.wait_for_members(2)
    (jobs.folder / "stop").touch()
    assert (job.wait(), joiner.wait()) == (0, 0), (job, joiner)
    assert (job.stdout + joiner.stdout).count("counts agree") == 1
