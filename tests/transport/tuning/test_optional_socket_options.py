"""A kernel may refuse socket options that Python has names for, as WSL 1 does."""

import pytest

from tests.support.programs import finish, join, start_counter

REFUSING_KERNEL = """
import errno, socket

def refusing(method):
    def call(self, level, option, *value):
        if level == socket.IPPROTO_TCP and option != socket.TCP_NODELAY:
            open("refused", "w").close()
            raise OSError(errno.ENOPROTOOPT, "Protocol not available")
        return method(self, level, option, *value)
    return call

socket.socket.setsockopt = refusing(socket.socket.setsockopt)
socket.socket.getsockopt = refusing(socket.socket.getsockopt)
"""


@pytest.mark.slow
def test_a_job_needs_no_tcp_option_but_nodelay(jobs):
    (jobs.folder / "sitecustomize.py").write_text(REFUSING_KERNEL)
    jobs.env["PYTHONPATH"] = str(jobs.folder)
    launchers = start_counter(jobs, 2), join(jobs)
    jobs.wait_for_members(3)
    finish(jobs, *launchers)
    assert (jobs.folder / "refused").exists()
