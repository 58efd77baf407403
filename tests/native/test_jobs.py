"""Whole jobs with the fast path: deadlocks, mismatches, threads, signals and Finalize."""

import textwrap

import pytest

PRELUDE = """
import threading
import numpy as np

from phoenix.mpi import MPI

comm = MPI.COMM_WORLD
rank, other = comm.rank, 1 - comm.rank
mine, total = np.full(3, rank + 1.0), np.zeros(3)
fast = type(comm._context.driver.fast_path).__name__
assert (fast == "FastPath") == (os.environ["PHOENIX_PURE_PYTHON"] == "0")
for _ in range(50):
    comm.Allreduce(mine, total)
    comm.Barrier()
    comm.Sendrecv(mine, other, 0, total, other)
"""


@pytest.fixture(params=["0", pytest.param("1", marks=pytest.mark.slow)], ids=["C", "Python"])
def run(request, jobs):
    def run(source, status=0):
        program = jobs.program(PRELUDE + textwrap.dedent(source))
        env = {"PHOENIX_PURE_PYTHON": request.param}
        return jobs.run("-n", 2, program, status=status, env=env)

    return run


def test_a_deadlock_is_reported_after_frames_that_python_never_saw(run):
    job = run("comm.Recv(total, 1, 5) if rank == 0 else comm.Allreduce(mine, total)", None)
    assert job.status and "deadlock" in job.stderr, job
    assert "rank 0 waits in Recv, for a message from rank 1, tag 5" in job.stderr
    assert "collective 100, Allreduce(3 of float64, op=MPI_SUM)" in job.stderr


@pytest.mark.slow
def test_ranks_that_each_take_themselves_for_the_root_fail(run):
    source = """
        for root in (0, 0, 0, 1, 1, 1, rank):
            comm.Bcast(mine, root)
    """
    job = run(source, None)
    assert job.status and "ranks disagree on collective 106" in job.stderr, job


def test_threads_with_their_own_tags_and_communicators_do_not_disturb_each_other(run):
    source = """
        def work(tag, own):
            got = np.zeros(1)
            for number in range(100):
                comm.Send(np.full(1, 1000.0 * tag + number), other, tag)
                comm.Recv(got, other, tag) if number % 2 else comm.Irecv(got, other, tag).Wait()
                assert got[0] == 1000 * tag + number
                assert own.allreduce(float(tag + number)) == 2 * (tag + number)
            finished.append(tag)

        finished = []
        threads = [threading.Thread(target=work, args=(tag, comm.Dup())) for tag in range(3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert len(finished) == 3
    """
    run(source)


@pytest.mark.slow
def test_a_signal_handler_can_end_a_receive_or_a_collective_that_sleeps(run):
    source = """
        def interrupt(*_):
            if comm._context.driver.engine.sleepers and not comm._context.driver.lock._is_owned():
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise TimeoutError

        def interrupted(call, *arguments):
            signal.signal(signal.SIGALRM, interrupt)
            signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
            try:
                call(*arguments)
            except TimeoutError:
                return True

        if rank == 0:
            assert interrupted(comm.Recv, total, 1, 5)
            assert interrupted(comm.Allreduce, mine, total)
            comm.send("go on", 1)
            assert comm.recv(source=1, tag=5) == "not lost"
        else:
            while not comm.Iprobe(0):  # which is no deadlock
                time.sleep(0.001)
            comm.recv(source=0)
            comm.Allreduce(mine, total)
            assert total[0] == 3
            comm.send("not lost", 0, 5)
        assert comm.allreduce(1.0) == 2
    """
    run(source)


@pytest.mark.slow
def test_calls_after_finalize_raise(run):
    source = """
        MPI.Finalize()
        for call in (
            lambda: comm.Send(mine, other),
            lambda: comm.Recv(total, other),
            lambda: comm.Allreduce(mine, total),
            comm.Barrier,
        ):
            try:
                call()
            except MPI.Exception as error:
                print("refused:", error, flush=True)
    """
    assert run(source).stdout.count("after Finalize") == 8


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 5])
def test_a_job_in_which_one_rank_has_no_fast_path_gives_the_same_bits(jobs, size):
    program = jobs.folder / "program.py"
    source = """
        import hashlib, numpy as np
        from phoenix.mpi import MPI

        comm, digest = MPI.COMM_WORLD, hashlib.sha256()
        generator = np.random.default_rng(comm.rank)
        for step in range(30):
            mine = generator.normal(size=[1, 7, 600][step % 3])
            comm.Allreduce(MPI.IN_PLACE, mine)
            comm.Bcast(shown := generator.normal(size=4), step % comm.size)
            digest.update(mine.tobytes() + shown.tobytes())
            digest.update(comm.allreduce(float(generator.normal())).hex().encode())
        kinds = comm.gather(type(comm._context.driver.fast_path).__name__)
        digests = comm.gather(digest.hexdigest())
        if comm.rank == 0:
            print(kinds.count("FastPath"), *set(digests))
    """
    first_is_pure = """
        import contextlib, os
        with contextlib.suppress(FileExistsError):
            os.mkdir("pure")
            from phoenix.mpi._communicators import fast_path
            fast_path.install = lambda driver: None
    """
    program.write_text(textwrap.dedent(source))
    count, digest = jobs.run("-n", size, program, env={"PHOENIX_PURE_PYTHON": "1"}).stdout.split()
    assert count == "0"
    assert jobs.run("-n", size, program).stdout.split() == [str(size), digest]
    program.write_text(textwrap.dedent(first_is_pure) + textwrap.dedent(source))
    assert jobs.run("-n", size, program).stdout.split() == [str(size - 1), digest]
