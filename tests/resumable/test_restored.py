"""Programs that lean on the hardest parts of a restore, each killed after many checkpoints."""

from pathlib import Path

import pytest

from tests.support import resumable
from tests.support.oracle import needs_open_mpi

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), needs_open_mpi]


@pytest.mark.parametrize(
    ("name", "kills"), [("objects", 2), ("handles", 2), ("positions", 6), ("nested", 6)]
)
def test_a_restored_program_gives_open_mpis_bytes(name, kills, tmp_path):
    def kill_ranks(job):
        job.wait_until_under_way()
        for _ in range(kills):
            job.wait_for_moment()
            job.kill_rank()

    program = resumable.Program(Path(__file__).parent / f"restored/{name}.py")
    expected = resumable.under_open_mpi(program, tmp_path / "oracle")
    job = resumable.disturbed(program, tmp_path, kill_ranks, seconds=2 + kills)
    resumable.assert_went_on_from_checkpoints(job)
    resumable.assert_same_files(job.files(), expected.files)
