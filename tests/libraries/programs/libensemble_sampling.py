"""Evaluates a sample with libEnsemble, which chooses MPI only if it finds a launcher."""

import sys

import numpy as np
from libensemble import Ensemble
from libensemble.specs import ExitCriteria, GenSpecs, LibeSpecs, SimSpecs
from reporting import report


def generate(_, persis_info, specs):
    points = np.zeros(24, specs["out"])
    points["x"] = np.random.default_rng(1).normal(size=(24, 2))
    return points, persis_info


def simulate(points, persis_info, specs):
    values = np.zeros(len(points), specs["out"])
    values["f"] = np.linalg.norm(points["x"], axis=1)
    return values, persis_info


if __name__ == "__main__":
    assert "mpi4py.MPI" not in sys.modules
    specs = LibeSpecs(nworkers=2, disable_resource_manager=True)
    ensemble = Ensemble(libE_specs=specs)
    ensemble.gen_specs = GenSpecs(gen_f=generate, outputs=[("x", float, (2,))])
    ensemble.sim_specs = SimSpecs(sim_f=simulate, inputs=["x"], outputs=[("f", float)])
    ensemble.exit_criteria = ExitCriteria(sim_max=24)
    ensemble.add_random_streams()
    history, _, flag = ensemble.run()
    if ensemble.is_manager:
        result = {"comms": specs.comms, "flag": flag, "values": history["f"][:24].tolist()}
        report(result)
