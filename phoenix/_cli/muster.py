"""The tasks of one `srun` meet in a hidden file beside the job file, and act as one.

Each writes where its peers listen. The last to arrive decides for all, so a step never splits
between two jobs, and peers are numbered in the order of the tasks. The last to learn the decision
removes the file. It changes only under the job file's lock, and only by being replaced whole.
"""

import contextlib
import errno
import json
import os
import time
from collections.abc import Callable
from typing import Any

from phoenix import _limits
from phoenix._address import Address
from phoenix._cli.jobfile import JobFile
from phoenix._cli.slurm import Task
from phoenix.errors import JoinError, PhoenixError, UsageError

_QUIET_SECONDS = 5.0


def muster(
    file: JobFile,
    task: Task,
    digest: str,
    addresses: list[Address],
    decide: Callable[[list[Address]], Any],
    say: Callable[[str], None],
) -> tuple[Any, int]:
    """The decision, and the place of `addresses` among those of all the tasks."""
    roll = _Roll(file, task)
    began = time.monotonic()
    try:
        with file.locked():
            state = roll.read()
            state["tasks"][roll.me] = {"digest": digest, "addresses": addresses}
            if len(state["tasks"]) == task.count and "decision" not in state:
                tasks = roll.in_order(state)
                is_agreed = all(each["digest"] == digest for each in tasks)
                everybody = [(host, port) for each in tasks for host, port in each["addresses"]]
                try:
                    state["decision"] = decide(everybody) if is_agreed else None
                except (PhoenixError, OSError) as error:  # the others would wait for it in vain
                    trouble = f"task {task.number} could not start the job: {error}"
                    roll.write(state | {"decision": None, "trouble": trouble})
                    raise
            roll.write(state)
        while "decision" not in state:
            waited = time.monotonic() - began
            if waited > _limits.GATHERING_SECONDS:
                raise JoinError(roll.describe_absence(state))
            if waited > _QUIET_SECONDS:
                say(roll.describe_absence(state))
            time.sleep(0.02 + 0.001 * task.count)  # a thousand tasks must not swamp the file server
            try:
                state = roll.read()
            except OSError as error:
                if error.errno != errno.ESTALE:  # on NFS, it was replaced while it was read
                    raise
    finally:
        roll.withdraw()
    if state["decision"] is None:
        differ = "the tasks of this srun have different programs or arguments"
        raise UsageError(state.get("trouble", differ))
    before = roll.in_order(state)[: task.number]
    return state["decision"], sum(len(each["addresses"]) for each in before)


class _Roll:
    def __init__(self, file: JobFile, task: Task) -> None:
        self.me = str(task.number)
        self._file = file
        self._count = task.count
        self._path = file.beside(f"step-{task.step}")

    def read(self) -> Any:
        try:
            with open(self._path, "rb") as file:
                return json.load(file)
        except FileNotFoundError:
            return {"tasks": {}, "gone": 0}

    def write(self, state: Any) -> None:
        self._file.replace(self._path, json.dumps(state))

    def in_order(self, state: Any) -> list[Any]:
        return [state["tasks"][str(number)] for number in range(self._count)]

    def withdraw(self) -> None:
        with contextlib.suppress(OSError), self._file.locked():
            state = self.read()
            if "decision" in state:
                state["gone"] += 1
            else:
                state["tasks"].pop(self.me, None)
            if state["gone"] >= len(state["tasks"]):
                os.unlink(self._path)
            else:
                self.write(state)

    def describe_absence(self, state: Any) -> str:
        absent = [number for number in range(self._count) if str(number) not in state["tasks"]]
        return (
            f"{len(absent)} of {self._count} tasks, among them task {min(absent, default=0)}, have "
            f"not come to {self._file.path}; every node must share that folder"
        )
