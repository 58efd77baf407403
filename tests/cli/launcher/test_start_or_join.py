"""What a joining launcher downloads from the job."""

import pytest

SIZE = """
from mpi4py import MPI
print("one of", MPI.COMM_WORLD.size)
"""


@pytest.mark.slow
def test_a_joiner_that_takes_the_program_takes_mpi4py_with_it(jobs):
    flags = "--mpi4py", "--min-peers", 2, "--job-file", jobs.job_file
    founder = jobs.start("-n", 1, *flags, jobs.program(SIZE))
    assert jobs.run("--join", jobs.job_file).stdout == "one of 2\n"
    assert (founder.wait(), founder.stdout) == (0, "one of 2\n")
