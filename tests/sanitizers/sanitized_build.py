"""Proves that `make test-sanitized` tests the sanitized extension, in child processes too.

That target names this file. Other runs do not collect it, since they use the ordinary build.
"""

import re
from pathlib import Path

import pytest

from phoenix._native import _datapath

PROGRAM = """
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
for size in (1, 1000, 300_000):
    total = np.empty(size)
    comm.Allreduce(np.full(size, comm.rank + 1.0), total)
    assert (total == 3).all()
print("loaded", sys.modules["phoenix._native._datapath"].__file__)
"""

# Hands the extension a buffer whose last byte is past the end of its allocation.
OVERFLOW = """
import ctypes, socket
from phoenix._native import _datapath

malloc = ctypes.CDLL(None).malloc
malloc.restype = ctypes.c_void_p
near, far = socket.socketpair()
channel = _datapath.SharedChannel(_datapath.create_segment("test", 4096), 0, near.fileno())
channel.send((ctypes.c_char * 101).from_address(malloc(100)))
"""


def test_this_process_has_the_sanitized_build():
    code = Path(_datapath.__file__).read_bytes()
    assert b"__asan_report_load" in code and b"__ubsan_handle" in code


@pytest.mark.parametrize("flags", [(), ("--recover",)], ids=["peers", "resumable-ranks"])
def test_the_processes_of_a_job_load_the_same_build(jobs, flags):
    ran = jobs.run("-n", 2, "--mpi4py", *flags, jobs.program(PROGRAM))
    assert re.findall(r"loaded (.*)", ran.stdout) == [_datapath.__file__] * 2


def test_an_overflow_in_a_child_is_reported(jobs):
    env = {"ASAN_OPTIONS": "detect_leaks=0"}  # this report must not go with the real ones
    ran = jobs.python(jobs.program(OVERFLOW), env=env, status=1)
    assert "heap-buffer-overflow" in ran.stderr and "rings_put" in ran.stderr
