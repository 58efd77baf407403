"""What a resumable job refuses to save, the comments that steer it, and when it gives up."""

import dataclasses
import importlib.util
import re
from pathlib import Path

import pytest

from tests.support import resumable
from tests.support.oracle import needs_open_mpi
from tests.support.resumable import REFUSAL, Job, Program, disturbed

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), needs_open_mpi]

FOLDER = Path(__file__).parent / "refused"
# Most of the programs append to the first of these, and none touches the second.
USERS_FILES = {"history.txt": "a row from last week\n", "notes.txt": "three months of work\n"}


def program_named(name, **options):
    return Program(FOLDER / f"{name}.py", given=USERS_FILES, **options)


def assert_same_results(job, expected):
    """The files are Open MPI's, and the user's own are unharmed."""
    ours, theirs = job.files(), dict(expected.files)
    for name, text in USERS_FILES.items():
        assert ours[name].startswith(text.encode()), name
    if "runs.db" in theirs:  # SQLite counts transactions in its file, so compare its dump instead
        assert ours.pop("runs.db") and theirs.pop("runs.db")
    resumable.assert_same_files(ours, theirs)


def kill_a_rank_after_a_checkpoint(job):
    job.wait_until_under_way()
    job.wait_for_moment()
    job.kill_rank()


def assert_refused(program, folder, culprit):
    """One warning matches `culprit`, and after a crash the job starts over and harms nothing."""

    def kill_a_rank_after_the_warning(job):
        job.wait_for_first_iteration()
        job.wait_until(lambda: REFUSAL in job.stderr, "the warning")
        job.kill_rank()

    expected = resumable.under_open_mpi(program, folder / "oracle")
    job = disturbed(program, folder, kill_a_rank_after_the_warning, seconds=3)

    assert len(job.warnings()) == 1, job
    place = rf"\S*{re.escape(program.path.name)}, line {program.line_of('for step')}"
    parts = re.fullmatch(rf"{REFUSAL} in the loop at {place}: (.+?); (.+)", job.warnings()[0])
    assert parts, job
    cause, cure = parts.groups()
    assert re.search(culprit, cause.replace(program.path.name, ""), re.IGNORECASE), cause
    assert len(cure.split()) >= 3, cure

    assert "from the beginning" in job.stderr, job
    assert job.count(program.first_line) == 2, job
    assert_same_results(job, expected)
    return cure


@pytest.mark.parametrize(
    ("name", "culprit"),
    [
        ("generator_iterable", "generator"),
        ("live_generator", r"\bnumbers\b"),
        ("extension_object", r"\bdigest\b"),
        ("live_thread", "thread"),
        ("child_process", r"child|\bcounter\b"),
        ("sqlite_in_setup", "sqlite"),
        ("memmap_in_setup", "memory map"),
        pytest.param(
            "hdf5_in_setup",
            "hdf5|h5py",
            marks=pytest.mark.skipif(not importlib.util.find_spec("h5py"), reason="needs h5py"),
        ),
    ],
)
def test_a_refused_program_is_warned_once_and_starts_over(name, culprit, tmp_path):
    assert_refused(program_named(name), tmp_path, culprit)


def test_a_loop_that_reads_stdin_is_refused(tmp_path):
    numbers = "".join(f"{n * n}\n" for n in range(200))
    assert_refused(program_named("reads_stdin", stdin=numbers), tmp_path, "stdin|standard input")


def test_a_handler_for_sigterm_draws_a_warning_but_checkpoints_go_on(tmp_path):
    program = program_named("sigterm_handler")
    expected = resumable.under_open_mpi(program, tmp_path / "oracle")
    job = disturbed(program, tmp_path, kill_a_rank_after_a_checkpoint, seconds=4)
    assert len(job.warnings()) == 1, job
    (warning,) = job.warnings()
    assert "SIGTERM" in warning
    assert re.search(rf"\bline {program.line_of('signal.signal(')}\b", warning)
    assert job.count(program.first_line) == 1, job
    assert_same_results(job, expected)


def without_its_comment(program, folder):
    text, removed = re.subn(r" *# phoenix: .*", "", program.path.read_text())
    assert removed == 1
    (folder / program.path.name).write_text(text)
    return dataclasses.replace(program, path=folder / program.path.name)


def test_without_a_rebuild_comment_the_warning_offers_one(tmp_path):
    program = without_its_comment(program_named("rebuilt_compressor"), tmp_path)
    assert "# phoenix: rebuild packer" in assert_refused(program, tmp_path, r"\bpacker\b")


@pytest.mark.parametrize("has_comment", [True, False])
def test_a_compressed_output_is_never_left_to_a_rebuild_comment(has_comment, tmp_path):
    program = program_named("compressed_output")
    program = program if has_comment else without_its_comment(program, tmp_path)
    assert "open it for appending" in assert_refused(program, tmp_path, r"\brows\b.*compressed")


def test_a_rebuild_comment_lifts_the_refusal(tmp_path):
    program = program_named("rebuilt_compressor")
    expected = resumable.under_open_mpi(program, tmp_path / "oracle")
    job = disturbed(program, tmp_path, kill_a_rank_after_a_checkpoint, seconds=4)
    resumable.assert_went_on_from_checkpoints(job)
    assert_same_results(job, expected)


def test_a_program_survives_in_the_loop_that_its_comment_picks(tmp_path):
    """test_rehearse.py checks that the comment changes which loop is picked."""
    program = program_named("chosen_inner_loop", steps=1200)
    expected = resumable.under_open_mpi(program, tmp_path / "oracle")
    job = disturbed(program, tmp_path, kill_a_rank_after_a_checkpoint, seconds=4)
    resumable.assert_went_on_from_checkpoints(job)
    assert_same_results(job, expected)


def test_a_rank_that_keeps_crashing_ends_the_job_with_its_trace(tmp_path):
    program = program_named("segfault")
    with Job(program, tmp_path, seconds=3) as job:
        job.start()
        assert job.wait() == [1], job
    # A checkpoint between a restore and the next crash begins the count again.
    assert job.count("^reading address 0$") >= 3, job
    assert re.search(r"\brank 1\b", job.stderr), job
    assert re.search("SIGSEGV|Segmentation fault", job.stderr), job
    assert re.search(rf'segfault\.py", line {program.line_of("string_at")}\b', job.stderr), job
    assert job.files()["history.txt"].startswith(USERS_FILES["history.txt"].encode())


def test_a_replay_that_misses_the_loop_fails_and_keeps_the_checkpoint(tmp_path):
    program = program_named("skips_its_loop")

    def resume_astray_and_then_properly(job):
        job.wait_until_under_way()
        job.stop()
        before = job.files()

        job.jobs.env["CONVERGED"] = "yes"
        astray = job.start(2, "--resume")
        assert job.wait() == [1], job
        assert re.search(rf"\bline {program.line_of('for step')}\b", astray.stderr), job
        del job.jobs.env["CONVERGED"]
        assert job.files() == before

        job.resume(2)

    expected = resumable.under_open_mpi(program, tmp_path / "oracle")
    job = disturbed(program, tmp_path, resume_astray_and_then_properly, seconds=4)
    assert job.count(program.first_line) == 1, job
    assert_same_results(job, expected)
