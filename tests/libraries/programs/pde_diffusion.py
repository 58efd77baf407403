"""Splits a field among the ranks with py-pde, which finds its reductions by `MPI._addressof`.

Each part then diffuses by itself. The solver that couples the parts calls MPI from compiled code.
"""

import numpy as np
import pde
from pde.grids._mesh import GridMesh
from pde.tools import mpi
from reporting import report

whole = pde.ScalarField.random_uniform(pde.UnitGrid([12, 6]), rng=np.random.default_rng(1))
mesh = GridMesh.from_grid(whole.grid)
data = mesh.split_field_data_mpi(whole.data)
part = pde.ScalarField(pde.UnitGrid([4, 6]), data)
final = pde.DiffusionPDE(0.5).solve(part, t_range=1, dt=0.1, backend="scipy", tracker=None)
combined = mesh.combine_field_data_mpi(final.data)
reduced = [int(mpi.mpi_allreduce(mpi.rank + 1, name)) for name in ("MIN", "MAX", "SUM")]
if mpi.is_main:
    report({"reduced": reduced, "field": combined.tolist()})
