"""Running under Slurm: reading its variables, and the rendezvous of the tasks of one `srun`.

`srun` starts one launcher for each task, and these must act as one. They meet in a hidden file
beside the job file, where each writes the addresses of its peers. The last task to arrive decides
for all of them whether to start a job or join one. So a step is never split between two jobs, and
peers are numbered in the order of the tasks. The last task to read the decision removes the file.

The rendezvous file changes only under the job file's write lock, and is always replaced atomically.
"""

import contextlib
import errno
import json
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from phoenix import _limits
from phoenix._address import Address
from phoenix._cli.bootstrap.jobfile import JobFile
from phoenix.errors import JoinError, PhoenixError, UsageError

_REPORT_WAIT_AFTER_SECONDS = 5.0


@dataclass(frozen=True)
class SlurmTask:
    """This process's place among the tasks that one `srun` started."""

    step: str  # identifies the srun: equal for all of its tasks, and for no others
    number: int
    count: int
    index_on_node: int
    cores: int | None  # this task's share of the node's cores, if Slurm says
    origin: str  # the address of the machine where srun runs


def current_task(environment: Mapping[str, str]) -> SlurmTask | None:
    """Return the Slurm task that this process is, or None if `srun` did not start it.

    A batch script and the shell of `salloc` are not tasks. They have only some of the variables.
    """
    number, count = _number(environment, "PROCID"), _number(environment, "STEP_NUM_TASKS")
    if number is None or count is None or number >= count:
        return None
    if "SLURM_PTY_PORT" in environment and os.isatty(0):
        return None  # the command was typed into the shell of `srun --pty`, so it runs only once
    step = ".".join(
        str(_number(environment, n) or 0) for n in ("JOB_ID", "RESTART_COUNT", "STEP_ID")
    )
    cores = _number(environment, "CPUS_PER_TASK")
    if not cores and (on_node := _number(environment, "CPUS_ON_NODE")):
        cores = max(1, on_node // _tasks_on_node(environment))
    origin = environment.get("SLURM_LAUNCH_NODE_IPADDR", "")
    return SlurmTask(step, number, count, _number(environment, "LOCALID") or 0, cores, origin)


def was_requeued(environment: Mapping[str, str]) -> bool:
    return bool(_number(environment, "RESTART_COUNT"))


def _tasks_on_node(environment: Mapping[str, str]) -> int:
    """Return how many of the step's tasks run on this node."""
    node = _number(environment, "NODEID") or 0
    # Slurm writes `2(x3),1` for two tasks on each of three nodes, and one task on the fourth.
    runs = environment.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", runs):
        node -= int(nodes or 1)
        if node < 0:
            return max(1, int(tasks))
    return 1


def _number(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else None


def rendezvous(
    file: JobFile,
    task: SlurmTask,
    digest: str,
    addresses: list[Address],
    decide: Callable[[list[Address]], Any],
    say: Callable[[str], None],
) -> tuple[Any, int]:
    """Wait for all the tasks of this `srun`, and return the decision that they share.

    Each task brings its program's `digest` and its peers' `addresses`. The last to arrive calls
    `decide` with the addresses of all the tasks, while it holds the job file's write lock. If the
    digests differ or `decide` fails, every task raises an error.

    Returns the result of `decide`, and the index of this task's first address in the whole list.
    """
    shared = _RendezvousFile(file, task)
    began = time.monotonic()
    try:
        with file.locked():
            state = shared.read()
            state["tasks"][shared.own_key] = {"digest": digest, "addresses": addresses}
            if len(state["tasks"]) == task.count and "decision" not in state:
                tasks = shared.in_order(state)
                is_agreed = all(each["digest"] == digest for each in tasks)
                everybody = [(host, port) for each in tasks for host, port in each["addresses"]]
                try:
                    state["decision"] = decide(everybody) if is_agreed else None
                except (PhoenixError, OSError) as error:  # tell the tasks that are waiting
                    trouble = f"task {task.number} could not start the job: {error}"
                    shared.write(state | {"decision": None, "trouble": trouble})
                    raise
            shared.write(state)
        while "decision" not in state:
            waited = time.monotonic() - began
            if waited > _limits.GATHERING_SECONDS:
                raise JoinError(shared.describe_absence(state))
            if waited > _REPORT_WAIT_AFTER_SECONDS:
                say(shared.describe_absence(state))
            # Poll less often in a large step, so that its tasks do not swamp the file server.
            time.sleep(0.02 + 0.001 * task.count)
            try:
                state = shared.read()
            except OSError as error:
                if error.errno != errno.ESTALE:  # NFS gives this if the file is replaced mid-read
                    raise
    finally:
        shared.withdraw()
    if state["decision"] is None:
        differ = "the tasks of this srun have different programs or arguments"
        raise UsageError(state.get("trouble", differ))
    before = shared.in_order(state)[: task.number]
    return state["decision"], sum(len(each["addresses"]) for each in before)


class _RendezvousFile:
    """One task's access to the file in which the tasks of a step meet.

    The file is a JSON object. "tasks" maps each task's number to its digest and addresses.
    "decision" appears once all have arrived, and is null on failure, when "trouble" may give the
    reason. "gone" counts the tasks that have left since the decision.
    """

    def __init__(self, file: JobFile, task: SlurmTask) -> None:
        self.own_key = str(task.number)
        self._file = file
        self._count = task.count
        self._path = file.companion_path(f"step-{task.step}")

    def read(self) -> Any:
        try:
            with open(self._path, "rb") as file:
                return json.load(file)
        except FileNotFoundError:
            return {"tasks": {}, "gone": 0}

    def write(self, state: Any) -> None:
        self._file.write_atomically(self._path, json.dumps(state))

    def in_order(self, state: Any) -> list[Any]:
        return [state["tasks"][str(number)] for number in range(self._count)]

    def withdraw(self) -> None:
        """Take this task out of the rendezvous, and delete the file if no other task needs it."""
        with contextlib.suppress(OSError), self._file.locked():
            state = self.read()
            if "decision" in state:
                state["gone"] += 1
            else:
                state["tasks"].pop(self.own_key, None)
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
