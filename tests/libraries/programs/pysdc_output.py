"""Writes and reads a decomposed field with pySDC's files, which use collective MPI-IO."""

import hashlib
from pathlib import Path

import numpy as np
from mpi4py import MPI
from pySDC.helpers.blocks import BlockDecomposition
from pySDC.helpers.fieldsIO import FieldsIO, Rectilinear
from reporting import report

comm = MPI.COMM_WORLD
shape, times = (10, 7), [0.0, 0.5, 2.0]
whole = np.random.default_rng(1).normal(size=(2, *shape))
starts, counts = BlockDecomposition(comm.size, shape, gRank=comm.rank).localBounds
own = whole[:, *(slice(start, start + count) for start, count in zip(starts, counts, strict=True))]

Rectilinear.setupMPI(comm, starts, counts)
output = Rectilinear(np.float64, "fields.pysdc")
output.setHeader(nVar=2, coords=[np.linspace(0, 1, points) for points in shape])
output.initialize()
for time in times:
    output.addField(time, (1 + time) * own)
comm.Barrier()

written = FieldsIO.fromFile("fields.pysdc")
for index, time in enumerate(times):
    found_time, field = written.readField(index)
    assert found_time == time and np.array_equal(field, (1 + time) * own)
if comm.rank == 0:
    digest = hashlib.sha256(Path("fields.pysdc").read_bytes()).hexdigest()
    report({"ranks": comm.size, "times": written.times, "digest": digest})
