"""MPI-IO in a resumable job: the files come out right, or else the loop is refused."""

from pathlib import Path

import pytest

from tests.resumable.files.ranks import tree
from tests.resumable.test_refusals import assert_refused, program_named
from tests.support import resumable
from tests.support.files import write_files
from tests.support.oracle import needs_open_mpi

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), needs_open_mpi]

PROGRAM = resumable.Program(
    Path(__file__).parent / "restored/mpi_io.py",
    given={"counts.txt": "00070007", "history.txt": "a row from last week\n"},
)


def test_files_are_open_mpis_after_kills_and_a_resume(tmp_path):
    def disturb(job):
        job.wait_until_under_way()
        for _ in range(2):
            job.wait_for_moment()
            job.kill_rank()
        job.stop()
        job.resume(1)
        job.wait_until(lambda: job.count("^second loop$"), "the second loop")
        job.wait_for_checkpoint()
        job.wait_for_moment()
        job.kill_rank()

    expected = resumable.under_open_mpi(PROGRAM, tmp_path / "oracle")
    job = resumable.disturbed(PROGRAM, tmp_path, disturb, seconds=8)
    resumable.assert_went_on_from_checkpoints(job)
    resumable.assert_same_files(job.files(), expected.files)


def test_a_rehearsal_leaves_the_real_files_alone(jobs):
    write_files(jobs.folder, PROGRAM.given)
    before = tree(jobs.folder)
    jobs.env["PAUSE"] = "0.02"
    command = jobs.phoenix("rehearse", "-n", 2, PROGRAM.path, status=0)
    assert "the same variables and files" in command.stdout
    assert tree(jobs.folder) == before | {"registry": {}}


def test_a_large_read_of_set_ups_own_output_is_refused(tmp_path):
    program = program_named("mpi_io_read_back")
    culprit = rf"line {program.line_of('Read_at_all')}, read more of mesh\.bin through MPI-IO"
    cure = assert_refused(program, tmp_path, culprit)
    assert "before the loop, open that file only with MODE_RDONLY" in cure


def test_a_removed_file_that_stays_open_is_refused(tmp_path):
    cure = assert_refused(program_named("mpi_io_removed"), tmp_path, r"scratch\.bin .* MPI-IO")
    assert "within one iteration" in cure


def test_an_atomic_write_keeps_its_lock_although_the_journal_copies_the_file(jobs):
    (jobs.folder / "given.txt").write_text("old")
    program = jobs.program("""
        import fcntl, os, struct
        from mpi4py import MPI
        from phoenix.mpi._io import runs

        def show_lock(descriptor, *_):
            # Unlike F_GETLK, this inquiry also finds the locks of its own process.
            query = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
            answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, query)
            print(struct.unpack_from("h", answer)[0] == fcntl.F_WRLCK)

        runs.write_at = show_lock
        file = MPI.File.Open(MPI.COMM_WORLD, "given.txt", MPI.MODE_RDWR)
        file.Set_atomicity(True)
        file.Write_at(0, b"new")
        file.Close()
    """)
    assert jobs.run("--mpi4py", "-n", 1, "--recover", program).stdout == "True\n"


def test_large_reads_in_one_loop_leave_the_next_loop_its_checkpoints(jobs):
    program = jobs.program("""
        import glob, time
        from mpi4py import MPI

        file = MPI.File.Open(MPI.COMM_WORLD, "table.bin", MPI.MODE_CREATE | MPI.MODE_RDWR)
        file.Set_size(5 << 20)
        checkpoints = set()
        while len(checkpoints) < 2:
            checkpoints.update(glob.glob("saved/checkpoint-????????"))
            file.Read_at(0, bytearray(5 << 20))
            time.sleep(0.05)
        for step in range(20):
            time.sleep(0.05)
        file.Close()
    """)
    flags = "--recover", "--checkpoint-every", 0.1, "--checkpoint-dir", "saved"
    assert resumable.REFUSAL not in jobs.run("--mpi4py", "-n", 1, *flags, program).stderr


def test_a_replay_reads_what_one_loop_wrote_and_the_next_removed(jobs):
    program = jobs.program("""
        import os, signal, time
        from mpi4py import MPI

        for step in range(20):
            file = MPI.File.Open(MPI.COMM_WORLD, "mesh.bin", MPI.MODE_CREATE | MPI.MODE_WRONLY)
            file.Write(bytes([step]) * (2 << 20))
            file.Close()
            time.sleep(0.05)
        file, mesh = MPI.File.Open(MPI.COMM_WORLD, "mesh.bin"), bytearray(2 << 20)
        file.Read(mesh)
        file.Close()
        assert mesh[-1] == 19
        for step in range(40):
            if step == 0:
                MPI.File.Delete("mesh.bin")
            time.sleep(0.05)
            if step == 39 and os.system("mkdir crashed 2>/dev/null") == 0:
                os.kill(os.getpid(), signal.SIGKILL)
        print("done")
    """)
    job = jobs.run("--mpi4py", "-n", 1, "--recover", "--checkpoint-every", 0.1, program)
    assert job.stdout == "done\n" and "warning" not in job.stderr
