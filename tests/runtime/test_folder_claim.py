"""Whose checkpoints a job resumes, and what becomes of the others, on the simulated network."""

from dataclasses import dataclass, make_dataclass, replace

import pytest
import trio

import phoenix
from phoenix._protocol.roster import Program
from phoenix._storage.checkpoint_folder import CheckpointFolder
from phoenix.errors import JobError, MismatchError
from phoenix.testing import _cluster
from tests.support.jobs import wait_until
from tests.support.simulated import eventually, with_faults

PROGRAM = Program("p.py", "1", (), (("helper.py", "1"), ("other.py", "1")), (("NumPy", "2.0"),))
EDITED = replace(PROGRAM, modules=(("helper.py", "2"), ("other.py", "1")))


async def answer(given, argument=0, rounds=12):
    """Return what the run that began the work was `given`."""
    first = await phoenix.once(lambda _: given, argument)
    for _ in range(rounds):
        await phoenix.once(trio.sleep, 1e-3)
    return first


@pytest.fixture
def job(tmp_path, monkeypatch):
    def make(program=PROGRAM, script=lambda _: trio.sleep(0), peers=2, **launch):
        monkeypatch.setattr(_cluster, "_PROGRAM", program)
        made = with_faults(script, peers, checkpoint_dir=tmp_path, erratic=False)
        made._settings |= launch
        return made

    return make


def slurm(number, restart=0):
    implied = {"resume": bool(restart), "resume_own_only": bool(restart)}
    return {"slurm_job": str(number), "slurm_restart": restart, **implied}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("program", "named"),
    [
        (EDITED, "helper.py"),
        (replace(PROGRAM, modules=PROGRAM.modules[:1]), "other.py"),
        (replace(PROGRAM, digest="2"), "p.py"),
        (replace(PROGRAM, arguments=("x",)), "the arguments"),
    ],
)
def test_a_changed_program_is_resumed_only_if_that_is_allowed(job, tmp_path, program, named):
    job().run(answer, "old")
    before = contents(tmp_path)
    with pytest.raises(JobError, match=f"what differs: {named};.* --allow-changed"):
        job(program, resume=True).run(answer, "new")
    assert contents(tmp_path) == before
    assert job(program, resume=True, allow_changed=True).run(answer, "new", 0, 30) == "old"
    assert job(program, resume=True).run(answer, "newer", 0, 30) == "old"


def test_a_checkpoint_that_lists_no_modules_is_resumed(job):
    job(replace(PROGRAM, modules=None, versions=())).run(answer, "old")
    assert job(resume=True).run(answer, "new") == "old"


def test_another_version_of_a_library_draws_a_warning(job):
    job().run(answer, "old")
    resumed = job(replace(PROGRAM, versions=(("NumPy", "2.1"),)), resume=True)
    assert resumed.run(answer, "new") == "old"
    assert "written with NumPy 2.0, and this job has 2.1" in resumed.notices[0]


@pytest.mark.parametrize(
    ("arguments", "how"),
    [
        (([1] * 9,), r"call 1 is now once\(.*\[1, .*, and was once\(.*\[0, "),
        (([0] * 8 + [1],), "call 1 is still once.* differ in a part that is not shown"),
        (([0] * 9, 1), "call 3 is now return from main, and was once"),
    ],
)
def test_a_change_to_an_earlier_call_is_named_and_costs_nothing(job, tmp_path, arguments, how):
    job().run(answer, "old", [0] * 9)
    before = contents(tmp_path)
    with pytest.raises(MismatchError, match=f"{how}.*undo that change"):
        job(EDITED, resume=True, allow_changed=True).run(answer, "new", *arguments)
    assert contents(tmp_path) == before


@dataclass
class Point:
    x: int
    y: int


def test_a_dataclass_whose_fields_were_swapped_is_refused(job, monkeypatch):
    job().run(answer, Point(1, 2))
    swapped = make_dataclass("Point", ["y", "x"])
    monkeypatch.setitem(globals(), "Point", swapped)
    with pytest.raises(JobError, match=r"Point had the fields \['x', 'y'\]"):
        job(EDITED, resume=True, allow_changed=True).run(answer, None)


def test_a_changed_program_goes_back_to_the_old_checkpoint_on_a_joiner_alone(job, tmp_path):
    async def script(simulation):
        await eventually(lambda: len(simulation.notices) == 3)
        simulation.join()
        await eventually(lambda: simulation.lives[-1].membership.has_vote)
        await trio.sleep(0.01)
        for life in simulation.lives[:-1]:
            simulation.crash(life.peer)

    async def main(given):
        first = await answer(given)
        while not await phoenix.once(lambda: resumed.recoveries):
            await phoenix.once(trio.sleep, 1e-3)
        return first

    job().run(answer, "old")
    resumed = job(EDITED, script, 4, resume=True, allow_changed=True, checkpoint_every_s=30)
    assert resumed.run(main, "new") == "old"
    assert f"recovered on 1 peer, from {tmp_path}" in resumed.notices[-2]


def test_each_earlier_run_is_set_aside_and_can_be_resumed_there(job, tmp_path):
    job().run(answer, "first")
    for number, given in enumerate(["second", "third"], 1):
        fresh = job()
        assert fresh.run(answer, given) == given
        [notice] = fresh.notices
        assert notice.endswith(f"--checkpoint-dir {tmp_path}/set-aside-{number} --resume")
    for place, given in {"set-aside-1": "first", "set-aside-2": "second", "": "third"}.items():
        assert job(checkpoint_dir=str(tmp_path / place), resume=True).run(answer, "new") == given


def test_a_run_that_writes_nothing_leaves_no_older_run_to_be_resumed(job):
    job().run(answer, "first")
    job(checkpoint_every_s=30).run(answer, "second")
    assert job(resume=True).run(answer, "third") == "third"


def test_checkpoints_that_cannot_be_set_aside_are_not_replaced(job, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError("not allowed")

    job().run(answer, "first")
    before = contents(tmp_path)
    monkeypatch.setattr(CheckpointFolder, "set_aside", refuse)
    second = job()
    assert second.run(answer, "second") == "second"
    assert "not allowed" in second.notices[0]
    assert contents(tmp_path) == before


def test_a_job_whose_folder_was_taken_over_writes_no_more(job, tmp_path):
    async def main():
        await phoenix.once((tmp_path / ".in-use/rival.1").touch)
        return await answer("done")

    ousted = job()
    assert ousted.run(main) == "done"
    assert "another job has taken over" in ousted.notices[0]
    assert CheckpointFolder(tmp_path).committed() == []


def test_a_requeue_resumes_its_own_job_and_no_other(job, tmp_path):
    job(**slurm(100)).run(answer, "100")
    assert job(**slurm(200, 1)).run(answer, "200") == "200"
    assert job(**slurm(200, 2)).run(answer, "again") == "200"
    assert job(EDITED, **slurm(300, 1)).run(answer, "300") == "300"
    assert len(CheckpointFolder(tmp_path).set_aside_runs()) == 2


@pytest.mark.parametrize("gives_resume_again", [False, True])
def test_a_requeue_goes_on_from_what_its_job_was_told_to_resume(job, gives_resume_again):
    job(**slurm(100)).run(answer, "100")
    job(**slurm(200) | {"resume": True}, checkpoint_every_s=30).run(answer, "200")
    requeued = job(**slurm(200, 1) | {"resume_own_only": not gives_resume_again})
    assert requeued.run(answer, "again") == "100"


def test_after_a_requeue_each_step_resumes_its_own_run(job):
    steps = [replace(PROGRAM, arguments=(name,)) for name in "abc"]
    for step in steps[:2]:
        job(step, **slurm(100)).run(answer, step.arguments[0])
    assert [job(step, **slurm(100, 1)).run(answer, "new") for step in steps] == ["a", "b", "new"]


@pytest.mark.parametrize("steps_before", [1, 2])
def test_a_repeated_command_never_resumes_another_step(job, steps_before):
    for step in range(steps_before):
        job(**slurm(100)).run(answer, step)
    requeued = [job(**slurm(100, 1)) for _ in range(2)]
    assert [each.run(answer, step) for step, each in enumerate(requeued)] == [0, 1]
    assert "give each its own --checkpoint-dir" in requeued[1].notices[0]


def test_an_allocation_that_lent_peers_resumes_the_job_that_it_joined(job, tmp_path):
    async def script(simulation):
        simulation._start("start", 2, slurm_job="200")

    async def main(given):
        first = await answer(given, 0, 30)
        await phoenix.once(
            wait_until, lambda: len(list(tmp_path.glob(".slurm-runs/*"))) > 1, "both"
        )
        return first

    first = job(script=script, **slurm(100))
    first.run(main, "100")
    assert job(**slurm(200, 1)).run(main, "200") == "100"
