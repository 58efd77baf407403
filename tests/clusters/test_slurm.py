"""Jobs under a real Slurm, with two nodes of two CPUs."""

import pytest

from tests.support.checkout import ROOT
from tests.support.hosts import Hosts
from tests.support.jobs import wait_until
from tests.support.oracle import needs_open_mpi
from tests.support.programs import COUNTER, finish
from tests.support.ring_job import FLAGS, RingJob
from tests.support.slurm import Slurm

pytestmark = pytest.mark.slow
SAMPLE = ROOT / "deploy" / "slurm.sbatch"
QUICK_RECOVERY = "--dead-after", 3, "--checkpoint-every", 0.5


@pytest.fixture
def slurm(jobs):
    with Hosts(jobs) as hosts, Slurm(jobs, hosts) as slurm:
        yield slurm
    for path in jobs.folder.glob("slurm-*.out"):
        print(path.name, path.read_text(), sep="\n")


def output_of(jobs):
    return "".join(path.read_text() for path in sorted(jobs.folder.glob("slurm-*.out")))


def hosts_of(slurm, members):
    return [peer["host"] for peer in slurm.head.wait_for_members(members)["peers"]]


def finish_after_the_requeue(jobs, slurm, job):
    wait_until(lambda: slurm.state(job) == "PENDING", "the requeue")
    (jobs.folder / "stop").touch()
    # A node refuses a job that starts in the same second in which its last run was ended.
    slurm.ask("scontrol", "update", f"JobId={job}", "StartTime=now+2")
    wait_until(lambda: slurm.state(job) == "COMPLETED", "the end")
    assert (output_of(jobs).count("began"), output_of(jobs).count("counts agree")) == (1, 1)


def test_a_job_grows_by_allocations_and_drains_when_they_are_taken_away(jobs, slurm):
    program = jobs.program(COUNTER)
    task = "phoenix-run", "--job-file", jobs.job_file, program
    first = slurm.head.spawn("srun", "--nodes=2", "--ntasks=2", "--job-name=first", *task)
    first.wait_for("began")
    assert hosts_of(slurm, 2) == ["node1", "node2"]
    assert not list(jobs.folder.glob(".job.json.step*"))

    spare = slurm.submit("--partition=spare", "--ntasks=2", SAMPLE)
    hosts_of(slurm, 4)
    slurm.ask("srun", "--partition=urgent", "--ntasks=2", "true")
    assert slurm.state(spare) == "PREEMPTED"
    assert hosts_of(slurm, 2) == ["node1", "node2"]

    last = slurm.head.spawn("srun", "--ntasks=2", *task)
    hosts_of(slurm, 4)
    slurm.ask("scancel", "--name=first")
    first.wait()
    assert min(peer["id"] for peer in slurm.head.wait_for_members(2)["peers"]) == 4
    (jobs.folder / "stop").touch()
    assert (last.wait(), last.stdout) == (0, "counts agree\n"), last
    assert first.stdout == "began\n"


def test_a_requeued_job_goes_on_from_its_checkpoint(jobs, slurm):
    job = slurm.submit("--ntasks=3", SAMPLE, jobs.program(COUNTER))
    wait_until(lambda: "began" in output_of(jobs), "the start")
    hosts_of(slurm, 3)
    slurm.ask("scontrol", "requeue", job)
    finish_after_the_requeue(jobs, slurm, job)


def test_ranks_follow_the_tasks_and_one_that_fails_early_ends_them_all(jobs, slurm):
    program = jobs.program("""
        if os.environ.get("FAIL") == os.environ["SLURM_PROCID"]:
            sys.exit(3)
        from mpi4py import MPI
        tasks = MPI.COMM_WORLD.gather(os.environ["SLURM_PROCID"])
        if MPI.COMM_WORLD.rank == 0:
            print(*tasks)
    """)
    task = "phoenix-run", "--mpi4py", "--job-file", jobs.job_file, program
    assert slurm.ask("srun", "--ntasks=4", "--distribution=cyclic", *task) == "0 1 2 3"
    failing = slurm.head.spawn("srun", "--ntasks=2", *task, env={"FAIL": "1"})
    assert failing.wait() == 3 and "exited with status 3" in failing.stderr


def test_tasks_that_share_a_node_take_consecutive_ports(jobs, slurm):
    flags = "--job-file", jobs.job_file, "--listen", "0.0.0.0:7400"
    job = slurm.head.spawn("srun", "--ntasks=4", "phoenix-run", *flags, jobs.program(COUNTER))
    job.wait_for("began")
    addresses = [peer["address"] for peer in slurm.head.wait_for_members(4)["peers"]]
    assert addresses == [f"{node.address}:{port}" for node in slurm.nodes for port in (7400, 7401)]
    finish(jobs, job)


def test_a_job_outlives_a_node_that_fails(jobs, slurm):
    job = slurm.submit("--ntasks=3", SAMPLE, *QUICK_RECOVERY, jobs.program(COUNTER))
    wait_until(lambda: "began" in output_of(jobs), "the start")
    assert hosts_of(slurm, 3) == ["node1", "node1", "node2"]
    wait_until(lambda: (slurm.head.status() or {}).get("checkpoint"), "a checkpoint")
    slurm.fail(slurm.nodes[1])
    assert hosts_of(slurm, 2) == ["node1", "node1"]
    assert slurm.state(job) == "RUNNING"
    (jobs.folder / "stop").touch()
    wait_until(lambda: slurm.state(job) not in ("RUNNING", "COMPLETING"), "the end")
    assert (output_of(jobs).count("began"), output_of(jobs).count("counts agree")) == (1, 1)
    assert slurm.state(job) == "COMPLETED"


def start_with_a_majority_on_node2(jobs, slurm):
    slurm.submit("--nodelist=node1", "--ntasks=1", "--no-requeue", "--wrap=sleep 300")
    job = slurm.submit("--ntasks=3", SAMPLE, *QUICK_RECOVERY, jobs.program(COUNTER))
    wait_until(lambda: list(jobs.folder.glob("checkpoints/checkpoint-*[2-9]")), "a checkpoint")
    assert hosts_of(slurm, 3) == ["node1", "node2", "node2"]
    return job


def test_a_job_that_loses_a_majority_with_a_node_requeues_itself(jobs, slurm):
    job = start_with_a_majority_on_node2(jobs, slurm)
    slurm.fail(slurm.nodes[1])
    wait_until(lambda: slurm.state(job) == "PENDING", "the requeue")
    slurm.repair(slurm.nodes[1])
    finish_after_the_requeue(jobs, slurm, job)


def test_a_job_that_loses_the_batch_scripts_node_can_be_requeued(jobs, slurm):
    job = start_with_a_majority_on_node2(jobs, slurm)
    slurm.fail(slurm.nodes[0])
    assert hosts_of(slurm, 2) == ["node2", "node2"]
    slurm.ask("scontrol", "requeue", job)
    slurm.repair(slurm.nodes[0])
    finish_after_the_requeue(jobs, slurm, job)


@needs_open_mpi
def test_a_resumable_job_outlives_a_killed_rank_and_is_resumed_after_scancel(jobs, slurm):
    ring, title = RingJob(jobs.folder, 3, slurm.head.status), "typed at the head\n"
    task = "phoenix-run", *FLAGS, "--job-file", jobs.job_file, "--checkpoint-dir", "saved"
    first = slurm.head.spawn(
        "srun", "--ntasks=3", "--job-name=first", *task, *ring.command, stdin=title
    )
    ring.wait_for_hosts("node1", "node2")
    ring.kill_rank(2)
    slurm.ask("scancel", "--name=first")  # sends SIGTERM to every process, and so to the ranks
    first.wait()

    second = slurm.head.spawn("srun", "--ntasks=2", "--nodes=2", *task, "--resume", *ring.command)
    second.wait_for("resumed on 2 peers")
    ring.hurry()
    assert second.wait() == 0 and "warning" not in first.stderr + second.stderr, (first, second)
    ring.assert_as_under_open_mpi(first.stdout + second.stdout, title)
    assert "put back" not in second.stderr, second  # so no step was done twice
