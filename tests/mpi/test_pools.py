"""`mpi4py.futures` and `mpi4py.util.pool`: against mpi4py's, and while workers come and go."""

import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import oracle
from tests.support.jobs import is_running, wait_until

TASKS = Path(__file__).parent / "pools/tasks.py"
COMMANDS = {"pool": ["-m", "mpi4py.futures", TASKS, "pool"], "comm": [TASKS, "comm"]}

pytestmark = pytest.mark.slow


@oracle.needs_open_mpi
@pytest.mark.parametrize("how", COMMANDS)
def test_pools_do_what_mpi4pys_do(jobs, how):
    real = jobs.spawn(
        oracle.MPIEXEC, *oracle.MPIEXEC_FLAGS, "-n", 3, sys.executable, *COMMANDS[how]
    )
    assert real.wait() == 0 and "True 2 -100000.0" in real.stdout, real
    for flags in ([], ["--recover"]):
        ours = jobs.run("--mpi4py", "-n", 3, *flags, *COMMANDS[how])
        assert (ours.stdout, ours.stderr) == (real.stdout, "")
    if how == "pool":  # Spawned workers share nothing, so only the first executor's lines compare.
        spawned = jobs.run("--mpi4py", "-n", 1, TASKS, "pool")
        assert spawned.stdout.splitlines()[:13] == real.stdout.splitlines()[:13]


def write(jobs, source):
    (jobs.folder / "script.py").write_text(textwrap.dedent(source))
    return "script.py"


WAITING = """
    import os, time
    from mpi4py import MPI
    from mpi4py.futures import {executor}

    def work(n):
        print("began", n, os.getpid(), MPI.COMM_WORLD.Get_rank())
        while n >= 2 and not os.path.exists("go"):
            time.sleep(0.01)
        return n * n

    if __name__ == "__main__":
        with {executor}() as executor:
            if executor is not None:
                print("master", os.getpid(), executor.num_workers)
                print("sum", sum(executor.map(work, range(10))))
"""


@pytest.mark.parametrize(
    ("executor", "runner"),
    [
        ("MPIPoolExecutor", ["-m", "mpi4py.futures"]),
        ("MPIPoolExecutor", []),
        ("MPICommExecutor", []),
    ],
)
def test_under_recover_a_pool_outlives_a_worker_and_uses_a_joiner(jobs, executor, runner):
    script = write(jobs, WAITING.format(executor=executor))
    job = jobs.start("--mpi4py", "--recover", "-n", 3, "--job-file", "job.json", *runner, script)
    workers = dict(job.wait_for(r"^began [2-9] (\d+) (\d+)", 2))
    assert len(set(workers.values())) == 2
    os.kill(int(next(iter(workers))), signal.SIGKILL)
    joiner = jobs.start("--join", "job.json")
    joiner.wait_for(r"^began [2-9] ")
    (jobs.folder / "go").touch()
    assert (job.wait(), joiner.wait()) == (0, 0), (job, joiner)
    assert job.stdout.count("master") == job.stdout.count("began 0") == 1
    assert "sum 285" in job.stdout
    assert ("do not run what follows" in job.stderr) == (executor == "MPICommExecutor")


def test_a_worker_that_is_slow_to_start_is_not_set_up_too_soon(jobs):
    (jobs.folder / "sitecustomize.py").write_text(
        "import runpy, time\n"
        "run = runpy.run_module\n"
        "runpy.run_module = lambda *a, **k: (time.sleep(slow()), run(*a, **k))\n"
        "def slow():\n"
        "    from phoenix.mpi.futures._workers import process\n"
        "    return 0 if process.pool_job.is_master else 1\n"
    )
    (jobs.folder / "go").touch()
    script = write(jobs, WAITING.format(executor="MPIPoolExecutor"))
    command = "--mpi4py", "--recover", "-n", 2, "-m", "mpi4py.futures", script
    assert "sum 285" in jobs.run(*command, env={"PYTHONPATH": str(jobs.folder)}).stdout


@pytest.mark.parametrize(
    ("number", "status", "cause"),
    [(signal.SIGKILL, 137, "was killed by SIGKILL"), (signal.SIGTERM, 75, "to leave")],
)
def test_a_pool_job_ends_with_its_script(jobs, number, status, cause):
    script = write(jobs, WAITING.format(executor="MPIPoolExecutor"))
    job = jobs.start("--mpi4py", "--recover", "-n", 3, "-m", "mpi4py.futures", script)
    pids = job.wait_for(r"^began [2-9] (\d+)", 2)
    os.kill(int(job.wait_for(r"^master (\d+)")[0]), number)
    assert job.wait() == status and cause in job.stderr, job
    wait_until(lambda: not any(is_running(int(pid)) for pid in pids), "the workers to end")


@pytest.mark.parametrize("flags", [[], ["--recover"]])
@pytest.mark.parametrize(("ending", "status"), [("1 / 0", 1), ("exit(3)", 3), ("exit(0)", 0)])
def test_the_scripts_status_is_the_jobs(jobs, flags, ending, status):
    script = write(jobs, ending)
    job = jobs.run("--mpi4py", *flags, "-n", 2, "-m", "mpi4py.futures", script, status=status)
    assert job.stderr.count("\nZeroDivisionError") == (status == 1)


def test_workers_that_are_ranks_can_communicate_and_peers_say_that_they_cannot(jobs):
    script = write(
        jobs,
        """
        from mpi4py import futures

        def total():
            return getattr(futures, "get_comm_" + "workers")().allreduce(1)

        if __name__ == "__main__":
            with futures.MPIPoolExecutor() as executor:
                print([each.result() for each in [executor.submit(total), executor.submit(total)]])
        """,
    )
    command = "--mpi4py", "-n", 3, "-m", "mpi4py.futures", script
    assert jobs.run(*command).stdout == "[2, 2]\n"
    assert "give --ranks with --recover" in jobs.run("--recover", *command, status=1).stderr
    assert jobs.run("--recover", "--ranks", 3, *command).stdout == "[2, 2]\n"


def test_a_script_without_a_guard_is_told_to_have_one(jobs):
    source = "from mpi4py.futures import *\nMPIPoolExecutor(1).submit(abs, 1).result()"
    job = jobs.run("--mpi4py", "-n", 1, write(jobs, source), status=1)
    assert 'put that code under `if __name__ == "__main__":`' in job.stderr
