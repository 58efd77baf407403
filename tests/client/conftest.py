import os

import pytest

import phoenix
from tests.support.jobs import wait_until


@pytest.fixture(scope="module", autouse=True)
def own_registry(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PHOENIX_REGISTRY", str(tmp_path_factory.mktemp("registry")))
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.fixture(scope="module")
def shared():
    """A cluster of two, for the tests that leave its peers alone."""
    with phoenix.Cluster(peers=2) as cluster:
        yield cluster
        cluster.interrupt()


@pytest.fixture
def cluster():
    with phoenix.Cluster(peers=2) as cluster:
        yield cluster
        cluster.interrupt()


@pytest.fixture
def gate(tmp_path):
    """A place where tasks say that they have begun, and wait to be let through."""

    class Gate:
        def wait(self, name):
            import time

            (tmp_path / f"{name}.{os.getpid()}").touch()
            while not (tmp_path / "open").exists():
                time.sleep(0.005)
            return os.getpid()

        def open(self):
            (tmp_path / "open").touch()

        def arrived(self, name):
            return {int(path.suffix[1:]) for path in tmp_path.glob(f"{name}.*")}

    gate = Gate()
    yield gate
    gate.open()


@pytest.fixture
def await_arrival(gate):
    def await_arrival(name, count=1):
        wait_until(lambda: len(gate.arrived(name)) >= count, f"{count} of {name} at the gate")
        return gate.arrived(name)

    return await_arrival
