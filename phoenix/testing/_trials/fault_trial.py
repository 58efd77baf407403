"""A fault trial: one seed's programs, run under `--recover` while faults are injected.

The job must give the right answer, or end in a way that the checker excuses. A job that survives
must also get back to normal: once the faults stop, its leavers leave, its joiners join, and it
takes another checkpoint.
"""

import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from random import Random
from typing import Any
from unittest import mock

import trio

from phoenix._api.job_wide_calls import once
from phoenix._protocol.leader import replicas
from phoenix.errors import JobError
from phoenix.testing._cluster import GuaranteeViolation
from phoenix.testing._simulation import Simulation
from phoenix.testing._trials.checker import BrokenPromise, TrialFacts, check
from phoenix.testing._trials.fault_injector import FaultInjector
from phoenix.testing._trials.large_jobs import as_if_large, starting_peers
from phoenix.testing._trials.programs import PROGRAMS

RIGHT_ANSWER = "the right answer"
_LIMIT_S = 30.0
_DEAD_AFTER_S = 0.02
# Longer than an attempt at a checkpoint that times out, and the wait before the next.
_BACK_TO_NORMAL_S = 10.0


class FaultTrial:
    """After `run`, `outcome` is RIGHT_ANSWER or the checker's excuse."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.outcome = ""
        self._random = random = Random(f"fault trial {seed}")
        self.names = random.sample(list(PROGRAMS), random.choice([1, 2]))
        self._has_disk = random.random() < 0.15
        self._has_large_parts = random.random() < 0.5
        self._calm_since: tuple[int, float] | None = None  # a position in the history, and its time
        self._is_back_to_normal = False

    def run(self) -> None:
        """Raise if the trial fails. The error's notes hold the history, and how to repeat it."""
        expected = [_answer(name) for name in self.names]
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory()) if self._has_disk else None
            if self._has_large_parts:  # they have two replicas, but 16 MiB would be slow to try
                stack.enter_context(mock.patch.object(replicas, "SMALL_PART_BYTES", 0))
            stack.enter_context(as_if_large(self.seed))
            self._set_up(folder)
            try:
                self._run_and_check(expected, folder)
            except Exception as error:
                events = self.simulation.history.events
                error.add_note(f"Programs: {', '.join(self.names)}. History:")
                error.add_note("\n".join(f"  {event}" for event in events))
                error.add_note(f"Faults, and the messages before them: {self.injector.injected}")
                repeat = f"python -m phoenix.testing --faults --first {self.seed} --seeds 1"
                error.add_note(f"Repeat it with: {repeat}")
                raise

    def _set_up(self, folder: str | None) -> None:
        random = self._random
        self.simulation = simulation = Simulation(
            peers=starting_peers(self.seed, random.choice([1, 2, 2, 3, 3, 3, 4, 4, 5])),
            churn=random.random() < 0.4,
            seed=self.seed,
            flops_per_s=1e6,
            erratic=True,
            limit_s=_LIMIT_S,
            recover=True,
            checkpoint_every_s=random.choice([0.5e-3, 1e-3, 2e-3, 4e-3]),
            checkpoint_dir=folder,
            dead_after_s=_DEAD_AFTER_S,
            peers_per_host=random.choice([1, 1, 1, 2, 2, 3]),
        )
        simulation.faults = self.injector = FaultInjector(simulation, random)

    def _run_and_check(self, expected: list[Any], folder: str | None) -> None:
        error = None
        try:
            self.simulation.run(self._main)
        except JobError as raised:
            error = raised
        for result in self.simulation.results():
            if result != expected:
                raise GuaranteeViolation(f"a wrong answer: {result}, and not {expected}")
        is_on_disk = folder is not None and len(list(Path(folder).glob("*[0-9]/manifest"))) > 1
        facts = TrialFacts(_DEAD_AFTER_S, 2 if self._has_large_parts else 3, is_on_disk)
        try:
            excuse = check(self.simulation.history.events, facts)
        except BrokenPromise as broken:
            raise GuaranteeViolation(f"the job should have survived: {broken}") from error
        if error is not None and excuse is None:
            raise GuaranteeViolation("some peers finished, and others failed") from error
        self.outcome = excuse or RIGHT_ANSWER

    async def _main(self) -> list[Any]:
        results = [await PROGRAMS[name]() for name in self.names]
        while not await once(self._wait_until_normal):
            pass
        return results

    async def _wait_until_normal(self) -> bool:
        """Pause faults and churn, wait a little, and say whether the job is back to normal.

        The programs are short, so without this a job could finish and hide that it was stuck.
        """
        simulation, now = self.simulation, trio.current_time()
        if self._is_back_to_normal:
            return True
        self._calm_since = self._calm_since or (len(simulation.history.events), now)
        position, began_at = self._calm_since
        trouble = self._trouble(position)
        self._is_back_to_normal = trouble is None
        self.injector.is_paused = simulation.churn_is_paused = trouble is not None
        if trouble is not None:
            if now - began_at > _BACK_TO_NORMAL_S:
                simulation.violate(f"no progress: {trouble}, {_BACK_TO_NORMAL_S} s after any fault")
            await trio.sleep(1e-3 + (now - began_at) / 2)
        return self._is_back_to_normal

    def _trouble(self, position: int) -> str | None:
        """What the job has yet to do, given that the faults stopped at `position`."""
        history = self.simulation.history
        running = history.started.keys() - history.ended.keys()
        if leavers := running & history.leavers:
            return f"processes {sorted(leavers)} have not left"
        if outsiders := running - set(history.members):
            return f"processes {sorted(outsiders)} have neither joined nor exited"
        whole = (each for each in history.promises if each.is_full and each.position >= position)
        if len(running) > 1 and not any(whole):
            return "no checkpoint has been taken"
        return None


@cache
def _answer(name: str) -> Any:
    """The result of a program on one peer, with no faults."""
    return Simulation(1).run(PROGRAMS[name])
