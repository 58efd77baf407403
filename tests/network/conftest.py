import pytest

from tests.support.hosts import Hosts


@pytest.fixture
def hosts(jobs):
    with Hosts(jobs) as hosts:
        yield hosts
