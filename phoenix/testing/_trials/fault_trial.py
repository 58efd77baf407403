"""One seed's trial of recovery: the right answer, or an end that the faults excuse."""

import tempfile
from contextlib import ExitStack
from functools import cache
from random import Random
from typing import Any

from phoenix._runtime.supervisor import Supervisor
from phoenix.errors import JobError
from phoenix.testing._simulation import Simulation, Violation
from phoenix.testing._trials.checker import Fate, excuse
from phoenix.testing._trials.fault_injector import Havoc
from phoenix.testing._trials.programs import PROGRAMS

_LIMIT_S = 30.0


class Ordeal:
    """After `run`, `outcome` is "the right answer", "no majority", "no copy" or "nobody left"."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.outcome = ""
        self._random = random = Random(f"ordeal {seed}")
        self.names = random.sample(list(PROGRAMS), random.choice([1, 2]))
        self._has_disk = random.random() < 0.15

    def run(self) -> None:
        """A failure carries the faults, and the command that repeats it."""
        expected = [_answer(name) for name in self.names]
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory()) if self._has_disk else None
            self._set_up(folder)
            try:
                self._judge(expected)
            except Exception as error:
                error.add_note(f"Programs: {', '.join(self.names)}. Faults, by process:")
                error.add_note("\n".join(f"  {fault}" for fault in self.havoc.history))
                repeat = f"python -m phoenix.testing --faults --first {self.seed} --seeds 1"
                error.add_note(f"Repeat it with: {repeat}")
                raise

    def _set_up(self, folder: str | None) -> None:
        random = self._random
        self.simulation = simulation = Simulation(
            peers=random.choice([2, 3, 3, 3, 4, 4, 5]),
            churn=random.random() < 0.4,
            seed=self.seed,
            flops_per_s=1e6,
            erratic=True,
            limit_s=_LIMIT_S,
            recover=True,
            checkpoint_every_s=random.choice([0.5e-3, 1e-3, 2e-3, 4e-3]),
            checkpoint_dir=folder,
            dead_after_s=0.02,
        )
        simulation.faults = self.havoc = Havoc(simulation, random)

    def _judge(self, expected: list[Any]) -> None:
        try:
            self.simulation.run(_main, self.names)
        except JobError as error:
            self.outcome = self._excuse(error)
        else:
            self.outcome = "the right answer"
        for life in self.simulation.lives:
            if life.ending and life.ending.outcome == "finished" and life.peer.result != expected:
                raise Violation(f"a wrong answer: {life.peer.result}, and not {expected}")

    def _excuse(self, error: JobError) -> str:
        fates = [_fate(life) for life in self.simulation.lives]
        if found := excuse(str(error), self.havoc.burst, fates):
            return found
        raise Violation(f"the job should have survived: {error}") from error


def _fate(life: Supervisor) -> Fate:
    peer = life.peer
    return Fate(
        life.ending.outcome if life.ending else "",
        is_stayer=life.ending is not None
        and peer.membership.is_member
        and not life.membership.is_leaving,
        is_dismissed=peer.membership.is_dismissed,
        members=[member.pid for member in peer.membership.roster.members.values()],
    )


async def _main(names: list[str]) -> list[Any]:
    return [await PROGRAMS[name]() for name in names]


@cache
def _answer(name: str) -> Any:
    """What one peer gets, left in peace."""
    return Simulation(1).run(PROGRAMS[name])
