"""Which child processes make a resumable job refuse a snapshot."""

import os
import subprocess
import sys

import pytest

from phoenix._resumable.state.refusals import _live_children

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="children are listed in /proc")


def test_a_child_counts_from_the_moment_that_it_is_started():
    """`Popen` can return before the kernel shows the child's command line."""
    for _ in range(1000):
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            assert child.pid in _live_children()


def test_a_child_that_has_exited_does_not_count_and_keeps_its_status():
    with subprocess.Popen(["false"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert child.pid not in _live_children()
    assert child.returncode == 1


def test_the_resource_tracker_of_multiprocessing_does_not_count():
    program = (
        "from multiprocessing import resource_tracker\n"
        "from phoenix._resumable.state.refusals import _live_children\n"
        "resource_tracker.ensure_running()\n"
        "print(_live_children())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
