import pytest

from tests.support.hosts import Hosts

pytestmark = pytest.mark.slow

LOCKS_IN_OPPOSITE_ORDERS = """
from mpi4py import MPI
comm = MPI.COMM_WORLD
win = MPI.Win.Allocate(8, comm=comm)
win.Lock(comm.rank)
comm.Barrier()
win.Lock(1 - comm.rank)
"""

ON_TWO_HOSTS = """
import numpy as np
from mpi4py import MPI
comm = MPI.COMM_WORLD
try:
    MPI.Win.Allocate_shared(8, comm=comm)
except MPI.Exception as error:
    print("refused", error.error_class == MPI.ERR_RMA_SHARED, "Split_type" in str(error))
MPI.Win.Allocate_shared(8, comm=comm.Split_type(MPI.COMM_TYPE_SHARED)).Free()
data = np.full(1 << 19, comm.rank + 1.0)
comm.Allreduce(MPI.IN_PLACE, data)
win = MPI.Win.Create(data, comm=comm)
win.Fence()
win.Accumulate(np.ones(len(data)), 1 - comm.rank)
win.Fence()
win.Free()
print("values", set(data.tolist()))
"""


def test_a_deadlock_on_locks_says_who_waits_for_whose(jobs):
    launcher = jobs.run("--mpi4py", "-n", 2, jobs.program(LOCKS_IN_OPPOSITE_ORDERS), status=None)
    assert launcher.status != 0
    for rank in (0, 1):
        assert f"Lock, for the lock on rank {1 - rank}'s window" in launcher.stderr, launcher


def test_windows_work_across_hosts_but_share_no_memory_there(jobs):
    program = jobs.program(ON_TWO_HOSTS)
    with Hosts(jobs) as hosts:
        launchers = hosts.start_mpi_job_on_two(program, ranks_each=1)
        for launcher in launchers:
            assert launcher.wait() == 0, launcher
            assert launcher.stdout == "refused True True\nvalues {4.0}\n", launcher
