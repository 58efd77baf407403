"""Intercommunicators and graph topologies come back from a checkpoint."""

from pathlib import Path

import pytest

from tests.support import resumable
from tests.support.oracle import needs_open_mpi

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), needs_open_mpi]


def test_intercommunicators_and_graphs_survive_kills(tmp_path):
    def kill_ranks(job):
        job.wait_until_under_way()
        for _ in range(3):
            job.wait_for_moment()
            job.kill_rank()

    program = resumable.Program(Path(__file__).parent / "restored/two_groups.py", 3)
    expected = resumable.under_open_mpi(program, tmp_path / "oracle")
    job = resumable.disturbed(program, tmp_path, kill_ranks, seconds=5)
    resumable.assert_went_on_from_checkpoints(job)
    resumable.assert_same_files(job.files(), expected.files)
