import pytest

# One peer stops itself, once, after the job has started.
STOPS = """
    async def main(victim):
        pids = await phoenix.gather(lambda vps: os.getpid())
        marker = Path("stopped")
        if not marker.exists() and pids[victim] == os.getpid():
            marker.touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        sizes = await phoenix.gather(lambda vps: vps.size)
        await phoenix.once(print, "whole" if sum(sizes) == 2**64 else sizes)

    phoenix.run(main, int(sys.argv[1]))
"""

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("victim", [0, 2], ids=["lead", "other"])]


def test_evicting_a_peer_ends_a_job_that_cannot_recover(jobs, victim):
    job = jobs.run("-n", 3, "--evict-after", 3, jobs.program(STOPS), victim, status=1)
    job.wait_for(rf"peer {victim} .* unresponsive for 3 s")


def test_a_job_recovers_without_the_peer_that_it_evicted(jobs, victim):
    job = jobs.run("-n", 3, "--evict-after", 3, "--recover", jobs.program(STOPS), victim)
    job.wait_for(rf"peer {victim} .* unresponsive for 3 s")
    assert job.stdout == "whole\n"
