from pathlib import Path

import pytest

from tests.support import oracle, resumable

test_as_open_mpi = oracle.comparison(Path(__file__).parent / "programs/sync.py", quick=())


def test_a_mutex_guards_a_file(jobs):
    program = jobs.program("""
        from pathlib import Path
        from mpi4py.util.sync import Counter, Mutex

        assert next(Counter(7)) == 7  # before the program has imported MPI
        from mpi4py import MPI

        world, total = MPI.COMM_WORLD, Path("total")
        mutex = Mutex(comm=world)
        for _ in range(50):
            with mutex:
                total.write_text(str(int(total.read_text()) + 1 if total.exists() else 1))
        mutex.free()
        if world.rank == 0:
            print(total.read_text())
    """)
    job = jobs.run("--mpi4py", "-n", 3, program)
    assert (job.stdout, job.stderr) == ("150\n", "")


@pytest.mark.slow
def test_a_wait_that_nobody_will_end_is_reported_as_a_deadlock(jobs):
    program = jobs.program("""
        from mpi4py import MPI
        from mpi4py.util.sync import Semaphore

        Semaphore(0, comm=MPI.COMM_WORLD).acquire()
    """)
    assert "deadlock" in jobs.run("--mpi4py", "-n", 2, program, status=1).stderr.lower()


@pytest.mark.slow
@pytest.mark.timeout(300)
@oracle.needs_open_mpi
def test_shared_objects_survive_a_restart(tmp_path):
    def kill_ranks(job):
        job.wait_until_under_way()
        for _ in range(2):
            job.wait_for_moment()
            job.kill_rank()

    program = resumable.Program(Path(__file__).parent / "programs/sync_restarted.py")
    expected = resumable.under_open_mpi(program, tmp_path / "oracle")
    job = resumable.disturbed(program, tmp_path, kill_ranks, seconds=4)
    resumable.assert_went_on_from_checkpoints(job)
    resumable.assert_same_files(job.files(), expected.files)
