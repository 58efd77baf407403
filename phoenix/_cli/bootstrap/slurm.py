"""What Slurm's variables say about this process."""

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
    """One of the processes that one `srun` started."""

    step: str  # the same for all of them, and for no others
    number: int
    count: int
    index_on_node: int
    cores: int | None  # its share of the node's
    origin: str  # the address of the machine where srun runs


def current_task(environment: Mapping[str, str]) -> SlurmTask | None:
    """None in a batch script or in salloc's shell, which have only some of the variables."""
    number, count = _number(environment, "PROCID"), _number(environment, "STEP_NUM_TASKS")
    if number is None or count is None or number >= count:
        return None
    if "SLURM_PTY_PORT" in environment and os.isatty(0):
        return None  # typed into the shell of `srun --pty`, which no other task has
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
    node = _number(environment, "NODEID") or 0
    runs = environment.get("SLURM_STEP_TASKS_PER_NODE", "")  # as in 2(x3),1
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
    """The decision, and the place of `addresses` among those of all the tasks."""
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
                except (PhoenixError, OSError) as error:  # the others would wait for it in vain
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
            time.sleep(0.02 + 0.001 * task.count)  # a thousand tasks must not swamp the file server
            try:
                state = shared.read()
            except OSError as error:
                if error.errno != errno.ESTALE:  # on NFS, it was replaced while it was read
                    raise
    finally:
        shared.withdraw()
    if state["decision"] is None:
        differ = "the tasks of this srun have different programs or arguments"
        raise UsageError(state.get("trouble", differ))
    before = shared.in_order(state)[: task.number]
    return state["decision"], sum(len(each["addresses"]) for each in before)


class _RendezvousFile:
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
