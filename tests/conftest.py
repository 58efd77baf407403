import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from phoenix._codec.pickling import pickle_only_if
from tests.support.jobs import Jobs

# Methods marked `needs_lock` check their callers, here and in every peer that a test starts.
os.environ["_PHOENIX_CHECK_LOCKS"] = "1"

# Under nohup or a shell's `&`, these signals are ignored, and the tests' launchers would inherit
# that. They do not inherit a handler.
for number in signal.SIGHUP, signal.SIGINT:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

# The same examples in every run, and no failure for a slow machine.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture
def no_pickle():
    """As under --no-pickle."""
    with pickle_only_if(False):
        yield


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path) as jobs:
        yield jobs
