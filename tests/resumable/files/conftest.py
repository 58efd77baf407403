import pytest

from tests.resumable.files.ranks import PretendJob


@pytest.fixture
def job(tmp_path):
    job = PretendJob(tmp_path)
    yield job
    job.kill()
