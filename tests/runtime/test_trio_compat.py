"""Phoenix checks trio's private names, and runs without them."""

import re
from pathlib import Path

import pytest
import trio

import phoenix
from phoenix._runtime import trio_compat
from phoenix.errors import DeadlockError
from phoenix.testing._cluster import GuaranteeViolation
from phoenix.testing._simulation import Simulation
from tests.support.relay import RIGHT, relay


def lose_the_deadline(monkeypatch):
    monkeypatch.setattr(trio_compat, "has_deadline", lambda task: task._renamed_in_this_trio)


def misread_the_deadline(monkeypatch):
    monkeypatch.setattr(trio_compat, "has_deadline", lambda task: False)


def lose_the_nursery(monkeypatch):
    monkeypatch.setattr(trio_compat, "_NURSERY_EXIT", "Renamed.__aexit__")


def test_the_installed_trio_can_be_inspected():
    job = Simulation(2, limit_s=5)
    with pytest.raises(DeadlockError):
        job.run(lambda: phoenix.P_recv())
    assert job.notices == []


@pytest.mark.parametrize("change", [lose_the_deadline, misread_the_deadline, lose_the_nursery])
def test_with_another_trio_a_job_warns_and_runs_without_deadlock_reports(monkeypatch, change):
    async def waits_with_a_timeout():
        with trio.move_on_after(3):
            await phoenix.P_recv()
        return await relay()

    change(monkeypatch)
    job = Simulation(2, limit_s=60)
    assert job.run(waits_with_a_timeout) == RIGHT
    assert job.notices == [trio_compat.NO_DEADLOCK_REPORTS]
    with pytest.raises(GuaranteeViolation, match="still run"):
        Simulation(2, limit_s=5).run(lambda: phoenix.P_recv())


def test_a_job_without_a_launcher_prints_the_warning(monkeypatch, capsys):
    lose_the_deadline(monkeypatch)
    assert phoenix.run(phoenix.once, abs, -1) == 1
    assert "a deadlock will hang instead of being reported" in capsys.readouterr().err


def test_a_scheduler_that_cannot_be_seeded_draws_a_warning(monkeypatch):
    monkeypatch.delattr(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING")
    with pytest.warns(RuntimeWarning, match="cannot be seeded"), trio_compat.seeded_scheduler(0):
        pass


def test_no_other_file_names_trios_private_parts():
    private = re.compile(r"trio\._[a-z]|\btask\._[a-z]|NurseryManager")
    sources = Path(phoenix.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["trio_compat.py"]


@pytest.mark.parametrize("has_the_name", [True, False])
def test_a_cancelled_send_raises_with_or_without_trios_private_flag(monkeypatch, has_the_name):
    async def main():
        await phoenix.P_send(0, "begins a time slice")
        with trio.CancelScope() as scope:
            scope.cancel()
            await phoenix.P_send(0, "cancelled")
        return scope.cancelled_caught, [msg async for _, msg in phoenix.messages()]

    if not has_the_name:
        monkeypatch.setattr(trio_compat, "current_task", object)
    assert phoenix.run(main) == (True, ["begins a time slice"])
