"""Real jobs that are old or large: `steps`, the default interval, and many peers that leave."""

import os
import signal

import pytest

from tests.support.programs import finish, join, start_counter

LOOP = """
def should_stop():
    time.sleep(0.002)
    return Path("stop").exists()

async def main():
    state = {"total": 0}
    async for i in phoenix.steps(range(10**9), state):
        if i in (0, 100):
            print("at", i, flush=True)
        state["total"] += i
        if await phoenix.once(should_stop):
            break
    await phoenix.once(print, "right" if state["total"] == i * (i + 1) // 2 else "wrong")

phoenix.run(main)
"""


@pytest.mark.slow
def test_a_lone_peer_is_joined_and_lost_and_the_loop_never_starts_again(jobs):
    flags = "-vv", "--recover", "--job-file", jobs.job_file
    first = jobs.start("-n", 1, *flags, jobs.program(LOOP))
    [founder] = jobs.wait_for_members(1)
    first.wait_for("at 100")
    second = join(jobs)
    first.wait_for(r"peer 1 \(.*\) joined")
    first.wait_for("checkpoint 1 is whole")
    os.kill(founder["pid"], signal.SIGKILL)
    second.wait_for(r"work goes on, [\d.]+ s after recovery 1")
    (jobs.folder / "stop").touch()
    assert second.wait() == 0, second
    assert second.stdout.replace("at 100\n", "") == "right\n"


DEADLOCK = """
async def main():
    while not await phoenix.once(Path("stop").exists):
        await trio.sleep(0.01)
    await phoenix.gather(lambda _: None)
    await P_recv()

phoenix.run(main)
"""


@pytest.mark.slow
def test_a_deadlock_is_reported_at_the_default_interval(jobs):
    job = jobs.start("-n", 2, "-vv", "--recover", jobs.program(DEADLOCK))
    job.wait_for("checkpoint 1 is whole")
    (jobs.folder / "stop").touch()
    assert job.wait() == 1
    assert "deadlock" in job.stderr


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--recover",)])
def test_the_older_half_of_a_job_with_a_tree_leaves_together(jobs, flags):
    job = start_counter(jobs, 20, *flags)
    members = jobs.wait_for_members(20)
    for member in members[:10]:
        os.kill(member["pid"], signal.SIGTERM)
    staying = jobs.wait_for_members(10)
    assert [each["id"] for each in staying] == [each["id"] for each in members[10:]]
    assert "was lost" not in job.stderr
    finish(jobs, job)
