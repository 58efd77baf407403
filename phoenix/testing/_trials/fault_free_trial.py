"""A plain trial: one seed's workload, run under churn while an audit checks the guarantees."""

from random import Random

from phoenix.errors import DeadlockError, JobError
from phoenix.testing._cluster import GuaranteeViolation
from phoenix.testing._simulation import Simulation
from phoenix.testing._trials.large_jobs import as_if_large
from phoenix.testing._trials.message_audit import Audit
from phoenix.testing._trials.workload import DeliberateError, Workload

_LIMIT_S = 30.0
_EXPECTED = {"error": DeliberateError, "crash": JobError, "deadlock": DeadlockError}


def trial(seed: int) -> Simulation:
    """Run the workload of `seed`. A failure carries the command that repeats it."""
    random = Random(f"trial {seed}")
    churn = random.random() < 0.9
    peers = random.choice([1, 2, 2, 3, 3, 4, 5])
    simulation = Simulation(peers, churn, seed, erratic=True, limit_s=_LIMIT_S)
    workload = Workload(simulation, Audit(simulation), churn)
    try:
        with as_if_large(seed):
            _run(simulation, workload)
    except Exception as error:
        error.add_note(f"Repeat it with: python -m phoenix.testing --first {seed} --seeds 1")
        raise
    return simulation


def _run(simulation: Simulation, workload: Workload) -> None:
    try:
        simulation.run(workload.main)
    except (DeliberateError, JobError) as error:
        if type(error) is not _EXPECTED.get(workload.fault):
            raise
    else:
        if workload.fault:
            raise GuaranteeViolation(f"no silent hang: the job finished after a {workload.fault}")
    if simulation.refusals and not workload.fault:
        raise GuaranteeViolation(f"a joiner was refused: {simulation.refusals[0]}")
