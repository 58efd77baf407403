"""Ordinary mpi4py programs are killed, moved and resumed, and must give Open MPI's bytes."""

import importlib.util
from collections import Counter
from pathlib import Path

import pytest

from tests.support import resumable
from tests.support.oracle import needs_open_mpi
from tests.support.resumable import Program, disturbed

pytestmark = pytest.mark.timeout(600)

FOLDER = Path(__file__).parent / "programs"
PROGRAMS = [
    Program(FOLDER / "loops/heat.py", 3),
    Program(FOLDER / "loops/wave", 2, arguments=("{pause}",), first_line=r"^t = 0\.0$"),
    Program(FOLDER / "loops/jacobi.py", 3),
    Program(FOLDER / "loops/annealing.py", 2),
    Program(FOLDER / "loops/ising.py", 3),
    Program(FOLDER / "loops/sweep.py", 2, first_line=r"^coupling 0\.05$"),
    Program(FOLDER / "loops/kmeans.py", 2),
    Program(FOLDER / "loops/grid_search.py", 2),
    Program(FOLDER / "messages/brusselator.py", 4, arguments=("out", "--pause", "{pause}")),
    Program(FOLDER / "messages/histogram.py", 3),
    Program(FOLDER / "messages/coupled.py", 4),
    Program(FOLDER / "messages/overlap.py", 3),
    Program(FOLDER / "messages/pipeline.py", 3),
    Program(FOLDER / "messages/task_farm.py", 3),
    Program(FOLDER / "state/particles.py", 3),
    Program(FOLDER / "state/monte_carlo.py", 3),
    Program(FOLDER / "state/life_numba.py", 2),
    Program(
        FOLDER / "files/epidemic.py",
        2,
        arguments=("--pause", "{pause}"),
        stdin="200\n0.16\n",
        given={"results/stale.csv": "to be removed\n", "all_runs.csv": "0.3,0,100\n"},
    ),
    Program(FOLDER / "files/movie.py", 2, given={"frames/q999.png": "old", "frames/notes": "mine"}),
    Program(FOLDER / "files/own_restart.py", 2),
    Program(FOLDER / "files/records.py", 2),
]
UNSEEDED = Program(FOLDER / "state/unseeded.py", 2, steps=400, first_line=r"^draw 0 0 ")


def case(program):
    missing = "numba" in program.path.name and not importlib.util.find_spec("numba")
    marks = pytest.mark.skipif(missing, reason="needs numba")
    return pytest.param(program, id=program.path.stem, marks=marks)


every_program = pytest.mark.parametrize("program", [case(program) for program in PROGRAMS])


def test_every_program_in_the_folder_is_run():
    present = {path for path in FOLDER.glob("*/*") if path.name != "__pycache__"}
    assert present == {program.path for program in (*PROGRAMS, UNSEEDED)}


@needs_open_mpi
def test_a_top_level_loop_survives_a_killed_rank(tmp_path):
    def kill_a_rank(job):
        job.wait_until_under_way()
        job.kill_rank()

    program = Program(FOLDER / "loops/heat.py", 2)
    expected = resumable.under_open_mpi(program, tmp_path / "oracle")
    job = disturbed(program, tmp_path, kill_a_rank, seconds=2.5)
    resumable.assert_went_on_from_checkpoints(job)
    resumable.assert_same_files(job.files(), expected.files)


@pytest.mark.slow
@needs_open_mpi
@every_program
def test_without_recovery_a_program_gives_open_mpis_bytes(program, tmp_path):
    """If this fails too, then the fault is not in checkpoints or restores."""
    ours = resumable.without_recovery(program, tmp_path / "phoenix")
    theirs = resumable.under_open_mpi(program, tmp_path / "oracle")
    resumable.assert_same_files(ours.files, theirs.files)
    assert ours.stdout == theirs.stdout


@pytest.mark.slow
@needs_open_mpi
@every_program
def test_a_disturbed_program_gives_open_mpis_bytes(program, tmp_path):
    resumable.assert_survives(program, tmp_path, seed=program.path.stem)


def shown_and_kept(job):
    """How often the unseeded program showed each draw, and the draws in its files."""
    kept = b"".join(job.files().values()).decode().splitlines()
    steps = [f"draw {rank} {step}" for rank in range(2) for step in range(UNSEEDED.steps)]
    assert [line.partition(" (")[0] for line in kept] == steps
    return Counter(job.stdout.splitlines()), set(kept)


@pytest.mark.slow
def test_unseeded_generators_repeat_their_draws_after_a_restore(tmp_path):
    def disturb(job):
        resumable.every_disturbance(job)
        for _ in range(2):  # so that some kill is sure to lose an iteration
            job.wait_for_moment()
            job.kill_rank()

    job = disturbed(UNSEEDED, tmp_path, disturb, seconds=10)
    resumable.assert_went_on_from_checkpoints(job)
    shown, kept = shown_and_kept(job)
    assert set(shown) <= kept, "an iteration drew other numbers when it was repeated"
    assert max(shown.values()) > 1, "no iteration was repeated"


@pytest.mark.slow
def test_planned_changes_repeat_no_iteration(tmp_path):
    def disturb(job):
        job.wait_until_under_way()
        for change in (job.leave, job.join, job.stop):
            job.wait_for_moment()
            change()
        job.resume(1)

    job = disturbed(UNSEEDED, tmp_path, disturb)
    resumable.assert_went_on_from_checkpoints(job)
    shown, kept = shown_and_kept(job)
    assert shown == Counter(kept)
