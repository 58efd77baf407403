"""A rank finds the variables that mpiexec would set, and what the rank starts does not."""

import json
import textwrap

import pytest

from tests.support import oracle

slow = pytest.mark.slow
MODES = [pytest.param([], id="plain"), pytest.param(["--recover"], id="resumable", marks=slow)]
PRELUDE = """\
import json, multiprocessing, os, subprocess, sys
def place():
    names = "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMI_RANK", "PMI_SIZE"
    return [os.getenv(name) for name in names]
"""


def write(jobs, source):
    path = jobs.folder / "program.py"
    path.write_text(PRELUDE + textwrap.dedent(source))
    return path


def printed(*commands):
    return sorted(json.loads(line) for each in commands for line in each.stdout.splitlines())


@pytest.mark.parametrize("flags", MODES)
def test_a_rank_finds_its_place_before_init_and_its_subprocesses_do_not(jobs, flags):
    source = """
        before = place()
        import mpi4py
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        assert not MPI.Is_initialized()
        assert MPI.Init_thread(MPI.THREAD_FUNNELED) == MPI.THREAD_FUNNELED
        assert place() == before and "PMI_SIZE" in os.environ and os.environb[b"PMI_SIZE"] == b"2"

        check = 'test -z "$PMI_SIZE$OMPI_COMM_WORLD_SIZE$PMI_RANK" -a "$KEPT" = yes'
        os.environ["KEPT"] = "yes"
        assert os.system(check) == 0
        for env in (None, os.environ, os.environ.copy(), {**os.environ}, os.environ | {}):
            subprocess.run(check, shell=True, env=env, check=True)

        assert os.environ.pop("PMI_RANK") == before[2] and "PMI_RANK" not in os.environ
        os.environ["PMI_SIZE"] = "7"
        assert os.getenv("PMI_SIZE") == "7" and os.system('test "$PMI_SIZE" = 7') == 0
        print(json.dumps([MPI.COMM_WORLD.rank, before, os.getenv("OMPI_COMM_WORLD_LOCAL_RANK")]))
    """
    # The launcher has values of its own, as it would under srun.
    job = jobs.run(
        "--mpi4py", "-n", 2, *flags, write(jobs, source), env={"PMI_SIZE": "1", "PMI_RANK": "0"}
    )
    assert printed(job) == [[0, ["0", "2"] * 2, "0"], [1, ["1", "2"] * 2, "1"]]
    assert "warning" not in job.stderr


@slow
@pytest.mark.parametrize("flags", MODES)
@pytest.mark.parametrize(
    ("ending", "status"), [("pass", 0), ("sys.exit(3)", 3), ("raise ValueError('no good')", 1)]
)
def test_a_script_may_ask_for_its_place_and_never_use_mpi(jobs, flags, ending, status):
    source = f"""
        if os.environ["PMI_RANK"] == "1":
            {ending}
        print(json.dumps(place()))
    """
    job = jobs.run("--mpi4py", "-n", 2, *flags, write(jobs, source), status=status)
    assert status or printed(job) == [["0", "2"] * 2, ["1", "2"] * 2]
    assert ("ValueError: no good" in job.stderr) == (status == 1)


@slow
def test_the_size_counts_the_peers_of_every_launcher(jobs):
    source = """
        before = place()
        from mpi4py import MPI
        print(json.dumps([MPI.COMM_WORLD.rank, before]))
    """
    program = write(jobs, source)
    first = jobs.start("--mpi4py", "-n", 2, "--min-peers", 3, "--job-file", jobs.job_file, program)
    second = jobs.run("--mpi4py", "-n", 1, "--join", jobs.job_file, program)
    assert first.wait() == 0, first
    assert printed(first, second) == [[rank, [str(rank), "3"] * 2] for rank in range(3)]


@slow
def test_the_size_of_a_resumable_job_is_its_number_of_ranks(jobs):
    program = write(jobs, "print(json.dumps(place()))")
    job = jobs.run("--mpi4py", "--recover", "-n", 1, "--ranks", 3, program)
    assert printed(job) == [[str(rank), "3"] * 2 for rank in range(3)]


@slow
def test_without_the_flag_there_are_no_variables(jobs):
    program = write(jobs, "from phoenix.mpi import MPI; print(json.dumps(place()))")
    assert printed(jobs.run("-n", 2, program)) == [[None] * 4] * 2


@slow
@pytest.mark.parametrize("flags", MODES)
def test_the_workers_of_multiprocessing_are_not_ranks(jobs, flags):
    source = """
        def in_worker(is_forked):
            from mpi4py import MPI
            return place(), is_forked or MPI.COMM_WORLD.size == 1

        if __name__ == "__main__":
            assert place()[1] == "2"
            from mpi4py import MPI
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(json.dumps(pool.apply(in_worker, [method == "fork"])))
    """
    job = jobs.run("--mpi4py", "-n", 2, *flags, write(jobs, source))
    assert printed(job) == [[[None] * 4, True]] * 6
    assert "mpiexec" not in job.stderr


@slow
@oracle.needs_open_mpi
@pytest.mark.parametrize("flags", MODES)
def test_a_rank_may_start_a_real_mpi_or_another_job(jobs, flags):
    source = f"""
        assert place()[1] == "3"
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 0:
            show = "MPI.COMM_WORLD.rank or print(MPI.get_vendor()[0], MPI.COMM_WORLD.size)"
            real = [sys.executable, "-c", "from mpi4py import MPI; " + show]
            ours = [sys.executable, "-c", "from phoenix.mpi import MPI; " + show]
            mpiexec = {[oracle.MPIEXEC, *oracle.MPIEXEC_FLAGS, "-n", "2"]!r}
            for command in (real, mpiexec + real, ours):
                subprocess.run(command, env=os.environ.copy(), stdin=subprocess.DEVNULL, check=True)
        MPI.COMM_WORLD.Barrier()
    """
    no_network = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "sm,self"}
    job = jobs.run("--mpi4py", "-n", 3, *flags, write(jobs, source), env=no_network)
    assert job.stdout.splitlines() == ["Open MPI 1", "Open MPI 2", "Phoenix 1"]
    assert "mpiexec" not in job.stderr


@slow
def test_a_rank_is_not_warned_that_mpiexec_started_it(jobs):
    source = """
        from phoenix._started_by import mpiexec_warning
        print(json.dumps([place()[1], mpiexec_warning()]))
    """
    assert printed(jobs.run("--mpi4py", "-n", 2, write(jobs, source))) == [["2", None]] * 2


@pytest.mark.slow
def test_a_program_that_calls_phoenix_run_is_no_rank(jobs):
    program = jobs.program("""
        rank = os.environ.get("PMI_RANK")
        async def main():
            await phoenix.once(print, rank)
        phoenix.run(main)
    """)
    assert jobs.run("--mpi4py", "-n", 2, program).stdout == "None\n"
