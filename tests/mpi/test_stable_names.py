"""Pickles of MPI objects load, whichever release wrote them."""

import subprocess
import sys

# Written by the first release. Never regenerate it.
FIRST_RELEASE = (
    b"(lcphoenix.mpi._handles\n_constant\np0\n(VINT\np1\ntRacphoenix.mpi._datatypes\n_re"
    b"make\n(cphoenix.mpi._datatypes\nDatatype\np2\ng0\n(g1\ng2\ntRVVECTOR\n(dVcount\np3\nI2"
    b"\nsVblocklength\nI1\nsVstride\nI3\nsI01\ntRag0\n(VSUM\ntRac__builtin__\ngetattr\np4\n(c"
    b"phoenix.mpi._ops\nOp\nVCreate\np5\ntR(c__builtin__\nmax\nI00\ntRag4\n(cphoenix.mpi._"
    b"info\nInfo\ng5\ntR((l(Va\nVb\ntatRaccopy_reg\n_reconstructor\n(cphoenix.mpi._status"
    b"\nStatus\nc__builtin__\nobject\nNtR(dVerror\nI0\nsVsource\nI-1\nsVtag\nI7\nsg3\nI0\nsVca"
    b"ncelled\nI00\nsbacphoenix.mpi._errors\n_rebuild\n(I4\nVwhy\ntRacphoenix.mpi._memor"
    b"y\nIN_PLACE\nag0\n(VCOMM_WORLD\ncphoenix.mpi._comm\nIntracomm\ntRacphoenix.mpi._en"
    b"vironment\nWtime\na."
)

LOAD = """
import inspect, pickle, pickletools, sys

saved = sys.stdin.buffer.read()
values = pickle.loads(saved)
assert "phoenix.mpi.MPI" not in sys.modules, "loading a pickle must not initialize MPI"

from phoenix.mpi import MPI

integer, vector, add, custom, info, status, error, in_place, world, wtime = values
assert integer is MPI.INT and add is MPI.SUM and in_place is MPI.IN_PLACE and wtime is MPI.Wtime
assert vector.decode() == (MPI.INT, "VECTOR", {"count": 2, "blocklength": 1, "stride": 3})
assert type(custom) is MPI.Op and info.items() == [("a", "b")]
assert type(status) is MPI.Status and status.tag == 7
assert type(error) is MPI.Exception and str(error) == "MPI_ERR_TAG: invalid tag: why"
assert world == MPI.COMM_WORLD
assert inspect.getsource(MPI.Status).startswith("class Status")


def names(data):
    return {name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"}


assert names(pickle.dumps(values, 0)) == names(saved)
"""


def test_the_first_releases_pickles_load_and_new_ones_hold_the_same_names():
    done = subprocess.run(
        [sys.executable, "-c", LOAD], input=FIRST_RELEASE, capture_output=True, timeout=60
    )
    assert done.returncode == 0, done.stderr.decode()
