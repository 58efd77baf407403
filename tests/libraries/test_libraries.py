"""Small programs on real libraries give the same results under Phoenix as under Open MPI.

One rank of each program reports a result. N serial copies would report N of them.
"""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import oracle
from tests.support.jobs import Jobs

PROGRAMS = Path(__file__).with_name("programs")
RANKS = 3
PATIENCE_S = 140
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MPLBACKEND": "agg",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}
OUTCOMES = {
    "test_enough_ranks": "passed",
    "test_too_few_ranks": "skipped",
    "test_shared_folder": "passed",
    "test_expected_to_fail": "xfailed",
}
# For each program: its library, and the part of its result which shows that the ranks took part.
EXPECTED = {
    "emcee_schwimmbad": ("schwimmbad", {"ranks": [1, 2]}),
    "dynesty_schwimmbad": ("dynesty", {"workers": 2}),
    "pylops_inversion": ("pylops_mpi", {"ranks": 3}),
    "pysdc_heat": ("pySDC", {"ranks": 3}),
    "pysdc_output": ("pySDC", {"ranks": 3, "times": [0, 0.5, 2]}),
    "libensemble_sampling": ("libensemble", {"comms": "mpi", "flag": 0}),
    "openmdao_cases": ("openmdao", {"ranks": [0, 1, 2]}),
    "pde_diffusion": ("pde", {"reduced": [1, 3, 6]}),
    "pytest_suite": ("pytest_mpi", {"outcomes": [OUTCOMES] * 3}),
}


def needs(library):
    is_missing = importlib.util.find_spec(library) is None
    return pytest.mark.skipif(is_missing, reason=f"needs {library}, from the extra `libraries`")


def programs(names):
    return [pytest.param(name, marks=needs(EXPECTED[name][0])) for name in names]


def result_of(name, folder, *flags, real=False):
    folder.mkdir()
    shutil.copy(PROGRAMS / "reporting.py", folder)
    program = shutil.copy(PROGRAMS / f"{name}.py", folder)
    with Jobs(folder) as jobs:
        if real:
            launcher = oracle.MPIEXEC, *oracle.MPIEXEC_FLAGS, "-n", RANKS, sys.executable
            job = jobs.spawn(*launcher, "-m", "mpi4py", program, env=ENVIRONMENT)
        else:
            job = jobs.start("--mpi4py", "-n", RANKS, *flags, program, env=ENVIRONMENT)
        assert job.wait(PATIENCE_S) == 0, job
    results = [path.read_text() for path in folder.glob("result-*.json")]
    assert len(results) == 1, job
    result, expected = json.loads(results[0]), EXPECTED[name][1]
    assert {key: result[key] for key in expected} == expected
    return result


def approximately(value):
    """The two libraries add floats in different orders."""
    if isinstance(value, dict):
        return {key: approximately(part) for key, part in value.items()}
    if isinstance(value, list):
        return [approximately(part) for part in value]
    return pytest.approx(value, rel=1e-11, abs=1e-13) if isinstance(value, float) else value


@pytest.mark.slow
@pytest.mark.timeout(2 * PATIENCE_S + 20)
@oracle.needs_open_mpi
@pytest.mark.parametrize("name", programs(EXPECTED))
def test_a_library_gives_the_same_result_as_on_open_mpi(name, tmp_path):
    theirs = result_of(name, tmp_path / "theirs", real=True)
    ours = result_of(name, tmp_path / "ours")
    assert ours == approximately(theirs)


@pytest.mark.slow
@pytest.mark.timeout(PATIENCE_S + 20)
@pytest.mark.parametrize("name", programs(["libensemble_sampling", "openmdao_cases"]))
def test_a_library_finds_the_launcher_of_a_resumable_job(name, tmp_path):
    result_of(name, tmp_path / "ours", "--recover")


@pytest.mark.slow
@needs("openmdao")
def test_openmdao_asks_for_petsc_in_place_of_running_serial_copies(jobs):
    program = jobs.program("import openmdao.api as om; om.Problem(reports=False).setup()")
    job = jobs.run("--mpi4py", "-n", 2, program, status=1, env=ENVIRONMENT)
    assert "PETSc" in job.stderr


@pytest.mark.slow
@needs("pde")
def test_the_solver_of_py_pde_that_calls_mpi_from_compiled_code_is_refused(jobs):
    program = jobs.program("""
        import pde
        state = pde.ScalarField(pde.UnitGrid([8, 8]), 1)
        pde.DiffusionPDE().solve(state, t_range=1, dt=0.1, solver="explicit_mpi", tracker=None)
    """)
    job = jobs.run("--mpi4py", "-n", 2, program, status=1, env=ENVIRONMENT)
    assert "numba_mpi" in job.stderr


@pytest.mark.slow
@needs("numba_mpi")
def test_a_library_that_calls_mpi_from_compiled_code_is_told_why_it_cannot(jobs):
    job = jobs.run("--mpi4py", "-n", 1, jobs.program("import numba_mpi"), status=1)
    assert "interfaces to C" in job.stderr


def test_pytest_mpi_is_kept_from_skipping_our_own_tests_of_mpi(pytestconfig):
    assert pytestconfig.pluginmanager.is_blocked("pytest_mpi")
