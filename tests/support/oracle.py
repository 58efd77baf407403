"""Runs an ordinary mpi4py program on Open MPI and on Phoenix, and compares them case by case.

A program is a file of functions named `case_*`, which take no arguments. Every rank runs them in
order, and what each returns or raises there is its outcome. One job runs all of a program's cases.

    test_as_open_mpi = oracle.comparison(Path(__file__).parent / "programs/windows.py")
"""

import functools
import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.jobs import SCRIPTS, Jobs

RUNNER = Path(__file__).with_name("cases.py")
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(SCRIPTS), *os.get_exec_path()]))
# Shared memory only, so that Open MPI looks at no network.
MPIEXEC_FLAGS = [
    *("--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "pml", "ob1", "--mca", "btl", "sm,self", "--mca", "osc", "^ucx"),
    *("--mca", "coll", "^ucc,hcoll", "--mca", "mpi_yield_when_idle", "1"),
]

needs_open_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and Open MPI"
)


def cases_of(program):
    return re.findall(r"^def case_(\w+)\(", Path(program).read_text(), re.MULTILINE)


@functools.cache
def outcomes(program, size, real=False):
    """By case, each rank's outcome; and the launcher's output, to explain any that are missing."""
    with tempfile.TemporaryDirectory() as folder, Jobs(folder) as jobs:
        arguments = RUNNER, program, folder
        if real:
            command = jobs.spawn(MPIEXEC, *MPIEXEC_FLAGS, "-n", size, sys.executable, *arguments)
        else:
            command = jobs.start("--mpi4py", "-n", size, *arguments)
        try:
            command.wait()
        except AssertionError:
            command.process.terminate()  # so that it ends its ranks; the cases before still count
            command.wait()
        found = {}
        for path in sorted(Path(folder).glob("rank*.jsonl")):
            for name, outcome in map(json.loads, path.read_text().splitlines()):
                found.setdefault(name, []).append(outcome)
        found["clean_exit"] = [command.status] * size
        return found, repr(command)


def outcome(program, size, case, real=False):
    found, output = outcomes(program, size, real)
    assert len(found.get(case, ())) == size, f"{case} did not end on every rank: {output}"
    failures = [each for each in found[case] if isinstance(each, dict) and "crashed" in each]
    assert not failures, failures[0]["crashed"]
    assert case != "clean_exit" or found[case] == [0] * size, output
    return found[case]


def differences(ours, theirs, path):
    if type(ours) is type(theirs) is list and len(ours) == len(theirs):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if type(ours) is type(theirs) is dict:
        for key in ours | theirs:
            yield from differences(ours.get(key), theirs.get(key), f"{path}[{key}]")
    elif ours != theirs:
        yield f"{path}: Phoenix gives {ours!s:.300}, and Open MPI {theirs!s:.300}"


def sizes(every=(1, 2, 3, 4), quick=(3,)):
    return [size if size in quick else pytest.param(size, marks=pytest.mark.slow) for size in every]


def comparison(program, every=(1, 2, 3, 4), quick=(3,)):
    """A test of every case at every size. Sizes that are not `quick` are marked slow."""

    @needs_open_mpi
    @pytest.mark.parametrize("case", [*cases_of(program), "clean_exit"])
    @pytest.mark.parametrize("size", sizes(every, quick))
    def test(size, case):
        ours, theirs = outcome(program, size, case), outcome(program, size, case, real=True)
        assert ours == theirs, "\n".join(list(differences(ours, theirs, "rank"))[:10])

    return test
