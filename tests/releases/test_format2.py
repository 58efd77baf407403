"""The first checkpoints of format 2. Every later release must resume them: never remake them."""

import json
import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).with_name("format2")
WORK = {"plain": 40, "nested": 40, "ranks": 12}
ANSWERS = {"plain": 1920, "nested": 1760, "ranks": 83376}


@pytest.mark.parametrize("stage", WORK)
def test_a_checkpoint_of_format_2_is_resumed(jobs, stage):
    saved = shutil.copytree(FIXTURES / stage, jobs.folder / "saved")
    job = jobs.run("--checkpoint-dir", saved, "--resume", FIXTURES / "program.py")
    result = json.loads(job.stdout)
    assert result.pop("done here")[stage] < WORK[stage]
    answers = {"plain": ANSWERS["plain"]} if stage == "plain" else ANSWERS
    assert result == {"begun in": stage, **answers}
