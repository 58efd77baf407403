import pytest

from tests.network.job import Chatter
from tests.support.hosts import Hosts


@pytest.fixture
def hosts(jobs):
    with Hosts(jobs) as hosts:
        yield hosts


@pytest.fixture
def job(jobs, hosts):
    job = Chatter(jobs)
    yield job
    print(job)
