"""Shares out cases with OpenMDAO, which imports mpi4py only if it finds a launcher.

One model on several ranks would need PETSc, so each rank has a model of its own.
"""

import openmdao.api as om
from openmdao.utils.concurrent_utils import concurrent_eval
from openmdao.utils.mpi import MPI
from reporting import report

assert MPI is not None, "OpenMDAO found no launcher"
problem = om.Problem(comm=MPI.COMM_SELF, reports=False)
problem.model.add_subsystem("parabola", om.ExecComp("f = (x - 3) ** 2"), promotes=["*"])
problem.setup()


def evaluate(x):
    problem.set_val("x", x)
    problem.run_model()
    return MPI.COMM_WORLD.rank, problem.get_val("f").item()


answers = concurrent_eval(evaluate, [((x,), None) for x in range(9)], MPI.COMM_WORLD)
if MPI.COMM_WORLD.rank == 0:
    ranks, values = zip(*(answer for answer, _ in answers), strict=True)
    report({"ranks": sorted(set(ranks)), "values": values})
