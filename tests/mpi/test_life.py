"""How an MPI job starts and ends, well and badly."""

import os
import signal
import textwrap

import pytest

from tests.support.jobs import EXAMPLES, Jobs

slow = pytest.mark.slow
PRELUDE = """\
import os, sys, threading, time
import numpy as np
from mpi4py import MPI
comm = MPI.COMM_WORLD
rank = comm.rank
"""


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path) as jobs:
        yield jobs


def write(jobs, source, prelude=PRELUDE):
    path = jobs.folder / "program.py"
    path.write_text(prelude + textwrap.dedent(source))
    return path


def run(jobs, source, *flags, size=2, status=0, prelude=PRELUDE):
    return jobs.run("--mpi4py", "-n", size, *flags, write(jobs, source, prelude), status=status)


def test_an_exception_on_one_rank_ends_ranks_that_wait_or_compute(jobs):
    source = """
        print("before", rank)
        comm.Barrier()
        if rank == 1:
            raise ValueError("no good")
        comm.recv() if rank else time.sleep(300)
    """
    job = run(jobs, source, size=3, status=1)
    assert job.stderr.count("Traceback") == 1
    assert "ValueError: no good" in job.stderr and "raised by rank 1 of 3" in job.stderr
    assert sorted(job.stdout.splitlines()) == ["before 0", "before 1", "before 2"]


def test_a_deadlock_says_who_waits_for_whom(jobs):
    source = """
        if rank == 0:
            comm.send("unwanted", 1, tag=9)
            comm.Ssend(np.zeros(1), 2, tag=4)
        elif rank == 1:
            comm.recv(source=0, tag=3)
        elif rank == 2:
            comm.Barrier()
    """
    report = run(jobs, source, size=4, status=1).stderr
    assert "deadlock" in report
    assert "rank 0 waits in Ssend, for rank 2 to receive tag 4 (program.py, line 9)" in report
    assert "rank 1 waits in recv, for a message from rank 0, tag 3 (1 unmatched" in report
    assert "rank 2 waits in Barrier, for rank 1" in report
    assert "rank 3 waits in Finalize" in report


@slow
def test_a_deadlock_in_another_communicator_is_told_in_world_ranks(jobs):
    source = """
        pair = comm.Split(rank // 2, -rank)
        if rank < 2:
            pair.Split(rank).Create_intercomm(0, comm, 1 - rank).Bcast(np.ones(1), root=0)
        elif rank == 2:
            pair.Barrier()
    """
    report = run(jobs, source, size=4, status=1).stderr
    for rank in (0, 1):
        assert (
            f"rank {rank} waits in Bcast, for rank {1 - rank} in collective 0, Bcast(), on the "
            "intercommunicator of world ranks [1, 0]; check that only the root passes MPI.ROOT"
        ) in report
    assert "rank 2 waits in Barrier, for rank 3 in collective 0" in report
    assert report.count("MPI.ROOT") == 2


def test_without_a_launcher_the_world_has_one_rank_and_a_deadlock_raises(jobs):
    source = """
        from phoenix.mpi import MPI
        comm = MPI.COMM_WORLD
        comm.Send(bytes(1 << 20), 0)
        comm.Recv(bytearray(1 << 20))
        print(comm.size, comm.allreduce(5))
        comm.recv()
    """
    job = jobs.python(write(jobs, source, ""), status=1)
    assert job.stdout == "1 5\n"
    assert "rank 0 waits in recv, for a message from any rank" in job.stderr


@slow
def test_init_and_finalize_by_hand_and_without_the_flag(jobs):
    source = """
        import sys, threading
        from phoenix import mpi
        mpi.rc(initialize=False, finalize=False)
        from phoenix.mpi import MPI

        def refused(call):
            try:
                call()
            except MPI.Exception:
                return True

        assert not MPI.Is_initialized() and refused(MPI.COMM_WORLD.Get_rank)
        assert MPI.Init_thread(MPI.THREAD_FUNNELED) == MPI.THREAD_FUNNELED == MPI.Query_thread()
        assert refused(MPI.Init) and "mpi4py" not in sys.modules
        assert __name__ == "__main__" and threading.current_thread() is threading.main_thread()
        total = MPI.COMM_WORLD.allreduce(1)
        MPI.Finalize()
        assert MPI.Is_finalized() and refused(MPI.Finalize) and refused(MPI.COMM_WORLD.Barrier)
        print(total)
    """
    job = jobs.run("-n", 2, write(jobs, source, ""))
    assert (job.stdout, job.stderr) == ("2\n2\n", "")


@slow
@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("comm.Abort(7)", 7, "rank 1 called Abort with code 7"),
        ("threading.Thread(target=comm.Abort, args=[7]).start(); comm.recv()", 7, "Abort"),
        ("sys.exit(3)", 3, "exited with status 3"),
        ("sys.exit('bad input')", 1, "bad input"),
        ("os._exit(4)", 4, "status 4"),
        ("sys.excepthook = lambda *_: comm.Abort(9); 1 / 0", 9, "Abort with code 9"),
        ("comm.Set_errhandler(MPI.ERRORS_ARE_FATAL); comm.send(1, 5)", 6, "MPI_ERR_RANK"),
    ],
)
def test_one_rank_ends_all(jobs, ending, status, words):
    source = f"""
        comm.Barrier()
        if rank == 1:
            print("last words")
            sys.stdout.flush() if "_exit" in {ending!r} else None
            {ending}
        time.sleep(300)
    """
    job = run(jobs, source, status=status)
    assert words in job.stderr and job.stdout == "last words\n"


@slow
def test_ranks_that_exit_together_lose_no_output(jobs):
    source = """
        log = open(f"log{rank}", "w")
        log.write("kept")
        if rank == 0:
            print("usage")
        sys.exit(2)
    """
    assert run(jobs, source, size=3, status=2).stdout == "usage\n"
    assert [(jobs.folder / f"log{rank}").read_text() for rank in range(3)] == ["kept"] * 3


@slow
def test_exit_handlers_and_late_threads_may_still_communicate(jobs):
    source = """
        import atexit
        atexit.register(lambda: print("at exit", comm.allreduce(1)))
        threading.Timer(0.05, lambda: print("thread", comm.allreduce(2))).start()
        threading.Thread(target=comm.recv, daemon=True).start()
    """
    job = run(jobs, source)
    assert sorted(job.stdout.splitlines()) == ["at exit 2"] * 2 + ["thread 4"] * 2
    assert job.stderr == ""


@slow
def test_threads_that_all_wait_are_a_deadlock(jobs):
    source = """
        thread = threading.Thread(target=comm.recv, kwargs={"tag": 5})
        thread.start()
        thread.join() if rank else comm.recv(tag=6)
    """
    report = run(jobs, source, status=1).stderr
    assert "deadlock" in report and report.count("tag 5") == 2 and report.count("tag 6") == 1


@slow
def test_finalize_finds_what_was_left_undone(jobs):
    job = run(jobs, "if rank == 0: comm.send(1, 1)\ncomm.Barrier()")
    assert "rank 1 never received 1 message" in job.stderr
    job = run(jobs, "if rank == 0: comm.bcast(1)", status=1)
    assert "MPI_ERR_NOT_SAME" in job.stderr


@slow
def test_a_joiner_is_turned_away_and_a_leaver_stops_the_job(jobs):
    source = """
        print("pid", rank, os.getpid(), flush=True)
        comm.recv() if rank else time.sleep(300)
    """
    program = write(jobs, source)
    job = jobs.start("--mpi4py", "-n", 2, "--job-file", jobs.job_file, program)
    pids = dict(job.wait_for(r"pid (\d) (\d+)", 2))
    joiner = jobs.run("--mpi4py", "--join", jobs.job_file, program, status=1)
    assert "its 2 ranks were fixed when it started" in joiner.stderr
    assert job.status is None
    os.kill(int(pids["1"]), signal.SIGTERM)
    assert job.wait() == 75
    assert "rank 1 was told to leave, and MPI ranks cannot move" in job.stderr


@slow
def test_several_launchers_make_one_world(jobs):
    program = write(jobs, "print(rank, comm.allreduce(1))")
    flags = "--mpi4py", "--min-peers", 3, "--job-file", jobs.job_file
    launchers = [jobs.start("-n", count, *flags, program) for count in (1, 2)]
    assert [launcher.wait() for launcher in launchers] == [0, 0], launchers
    lines = "".join(launcher.stdout for launcher in launchers).splitlines()
    assert sorted(lines) == ["0 3", "1 3", "2 3"]


@slow
def test_checkpoints_are_refused_without_the_flag_for_mpi4py(jobs):
    program = write(jobs, "from phoenix.mpi import MPI", "")
    launcher = jobs.run("-n", 2, "--recover", program, status=1)
    assert "checkpointed only under --mpi4py; add that flag" in launcher.stderr


@slow
def test_the_example_agrees_at_every_size(jobs):
    outputs = {jobs.run("--mpi4py", "-n", n, EXAMPLES / "mpi_heat.py").stdout for n in (1, 3)}
    assert len(outputs) == 1 and "steps" in outputs.pop()


def test_without_fast_reduce_objects_are_folded_from_the_left(jobs):
    source = """
        import importlib.metadata, mpi4py.typing
        mpi4py.rc.fast_reduce = False
        from mpi4py.MPI import COMM_WORLD as comm
        assert importlib.metadata.version("mpi4py") == mpi4py.__version__
        pair, prefixes = lambda *both: both, [0, (0, 1), ((0, 1), 2), (((0, 1), 2), 3)]
        assert comm.allreduce(comm.rank, pair) == prefixes[3]
        assert comm.reduce(comm.rank, pair, 2) == (prefixes[3] if comm.rank == 2 else None)
        assert comm.scan(comm.rank, pair) == prefixes[comm.rank]
        print(comm.exscan(comm.rank, pair) == [None, *prefixes][comm.rank])
    """
    assert run(jobs, source, size=4, prelude="").stdout.split() == ["True"] * 4
