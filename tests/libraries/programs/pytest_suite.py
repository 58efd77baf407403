"""A suite for pytest-mpi. Its test file is this one, and each rank reports every outcome."""

import sys

import pytest
from mpi4py import MPI
from reporting import report

comm = MPI.COMM_WORLD


@pytest.mark.mpi(min_size=2)
def test_enough_ranks():
    assert comm.allreduce(1) == comm.size > 1


@pytest.mark.mpi(min_size=99)
def test_too_few_ranks():
    raise AssertionError("pytest-mpi should have skipped this")


@pytest.mark.mpi
def test_shared_folder(mpi_tmp_path):
    (mpi_tmp_path / str(comm.rank)).touch()
    comm.Barrier()
    assert len(list(mpi_tmp_path.iterdir())) == comm.size


@pytest.mark.mpi_xfail
def test_expected_to_fail():
    assert comm.size == 1


class Outcomes:
    def __init__(self):
        self.by_test = {}

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
            self.by_test[report.nodeid.rpartition("::")[2]] = outcome


if __name__ == "__main__":
    outcomes = Outcomes()
    flags = [
        "--with-mpi",
        "-p",
        "pytest_mpi",
        "-p",
        "no:cacheprovider",
        f"--basetemp=tmp{comm.rank}",
    ]
    status = pytest.main([*flags, __file__], plugins=[outcomes])
    everybody = comm.gather(outcomes.by_test)
    if comm.rank == 0:
        report({"outcomes": everybody})
    sys.exit(status)
