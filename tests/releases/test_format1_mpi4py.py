"""A checkpoint of a resumable mpi4py job. Every later release must resume it: never remake it.

Two peers wrote it when they were stopped in the second loop. They ran Python 3.11 and NumPy 1.26,
the oldest that Phoenix supports, since NumPy 1 cannot load a generator that NumPy 2 has pickled.

Their host was called fixture-host, and their directory was /srv/phoenix-release-fixture. Where that
does not exist, the job goes on in the present directory. The paths of open files do not follow it
there, so the program opens its output only after its loops.
"""

import json
import shutil
from pathlib import Path

import pytest

FIXTURE = Path(__file__).with_name("format1_mpi4py")
# What the program writes under mpi4py and Open MPI, by rank.
ANSWER = [
    [82601, [681, 945, 130, 793, 882, 989, 949, 868], [736223, 888643, 616928], [54, 52, 82]],
    [68951, [471, 757, 847, 574, 682, 834, 909, 893], [62610, 19938, 700949], [18, 85, 11]],
]


@pytest.mark.parametrize("peers", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_checkpoint_of_an_mpi4py_job_is_resumed(jobs, peers):
    saved = shutil.copytree(FIXTURE / "saved", jobs.folder / "saved")
    flags = "--mpi4py", "-n", peers, "--checkpoint-dir", saved, "--resume"
    job = jobs.run(*flags, FIXTURE / "program.py")
    assert job.stdout.splitlines() == [f"exchange {step}" for step in range(16, 40)], job
    assert json.loads((jobs.folder / "result.json").read_text()) == ANSWER
