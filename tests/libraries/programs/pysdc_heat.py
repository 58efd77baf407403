"""Solves the heat equation with pySDC, in parallel across time steps and then across nodes."""

from mpi4py import MPI
from pySDC.implementations.controller_classes.controller_MPI import controller_MPI
from pySDC.implementations.controller_classes.controller_nonMPI import controller_nonMPI
from pySDC.implementations.problem_classes.HeatEquation_ND_FD import heatNd_unforced
from pySDC.implementations.sweeper_classes.generic_implicit import generic_implicit
from pySDC.implementations.sweeper_classes.generic_implicit_MPI import generic_implicit_MPI
from reporting import report

comm = MPI.COMM_WORLD
QUIET = {"logger_level": 40}


def description(sweeper, **options):
    return {
        "problem_class": heatNd_unforced,
        "problem_params": {"nvars": 31, "nu": 0.1, "freq": 2, "bc": "dirichlet-zero"},
        "sweeper_class": sweeper,
        "sweeper_params": {"quad_type": "RADAU-RIGHT", "num_nodes": comm.size, **options},
        "level_params": {"dt": 0.05, "restol": 1e-10},
        "step_params": {"maxiter": 50},
    }


def solve(controller, step):
    problem, end = step.levels[0].prob, 0.05 * 2 * comm.size
    solution, _ = controller.run(problem.u_exact(0), 0, end)
    assert abs(solution - problem.u_exact(end)) < 1e-2
    return comm.gather(solution.tolist())


by_steps = controller_MPI(QUIET, description(generic_implicit, QI="LU"), comm)
by_nodes = controller_nonMPI(1, QUIET, description(generic_implicit_MPI, QI="IEpar", comm=comm))
result = {"steps": solve(by_steps, by_steps.S), "nodes": solve(by_nodes, by_nodes.MS[0])}
if comm.rank == 0:
    report(result | {"ranks": len(result["steps"])})
