"""Checkpoints that the first release wrote. Every later one must resume them: never remake them."""

import json
import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).with_name("format1")
WORK = {"messages": 120, "map": 60, "ranks": 120}
STAGES = [*WORK, "cyclic", "cyclic-2d"]
ANSWERS = {"messages": 2460, "map": 70210, "ranks": 3966, "cyclic": True, "cyclic-2d": True}


@pytest.mark.parametrize(("stage", "peers"), list(zip(STAGES, [3, 1, 3, 1, 2], strict=True)))
def test_a_checkpoint_of_format_1_is_resumed(jobs, stage, peers):
    saved = shutil.copytree(FIXTURES / stage, jobs.folder / "saved")
    job = jobs.run("-n", peers, "--checkpoint-dir", saved, "--resume", FIXTURES / "program.py")
    result = json.loads(job.stdout)
    done = result.pop("done here")
    assert result == {"begun in": stage, **ANSWERS}
    assert done.keys() == WORK.keys() & STAGES[STAGES.index(stage) :]
    assert stage not in WORK or done[stage] < WORK[stage]
