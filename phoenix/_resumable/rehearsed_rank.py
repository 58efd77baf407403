"""A rank's side of a rehearsal: digests of its variables and files, and repeatable clocks."""

import hashlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from phoenix._codec.deep_fingerprint import deep_fingerprint
from phoenix._resumable.files.rank_files import unwatched
from phoenix._resumable.loops.tracker import LoopRun
from phoenix._resumable.program import ResumableProgram
from phoenix._resumable.state.anchors import class_attributes
from phoenix._resumable.state.reducers import Unsaved
from phoenix._resumable.state.snapshot import ProgramState
from phoenix._runtime.failure import LIBRARIES
from phoenix.mpi._startup import environment

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
_TICK_S = 0.001
# The objects of these packages hold addresses and times, and so are never equal in two runs.
_NOT_COMPARED = ("matplotlib", "tqdm", "rich", "logging")


class RehearsedRank:
    """Makes a rank stop in the first loop that can be saved, or in `forced`, and describes it."""

    def __init__(self, program: ResumableProgram, rank: int, scratch: str, forced: str | None):
        self._program, self._rank, self._scratch = program, rank, scratch
        self._clocks = _RepeatableClocks()
        program.tracker.forced = forced
        program.tracker.pause(True)

    def fix_clocks(self, origins: dict[str, float] | None = None) -> dict[str, float]:
        """Have the clocks count on from `origins`, or else from now, and return those readings."""
        origins = origins or self._clocks.read()
        self._clocks.start(origins)
        return origins

    def describe(self) -> dict[str, Any]:
        """Return the fields of a `RankDescription`, but for the loop."""
        with unwatched():
            files = _digests_of_files(self._scratch) if self._rank == 0 else {}
        variables = _describe_variables(self._program.state, self._program.tracker.stack[-1])
        return variables | {"files": files}


def _describe_variables(state: ProgramState, run: LoopRun) -> dict[str, Any]:
    scopes, reducer = state.scopes(), state.reducer(run)
    variables = dict(_data_of(state, run))
    total_bytes = _size(state.graph_of(variables, reducer, run, scopes).saved())
    sizes, digests = {}, {"the figures of pyplot": _describe_figures()}
    _forget_global_seed()
    for name, value in variables.items():
        is_saved = id(value) not in reducer.rebuilt and id(value) not in reducer.dropped
        if is_saved:
            sizes[name] = _size(state.graph_of(value, reducer, run, scopes).saved())
        package = type(value).__module__.partition(".")[0]
        is_compared = is_saved and package not in _NOT_COMPARED and type(value) is not Unsaved
        digests[name] = deep_fingerprint(value).hex() if is_compared else ""
    rebuilt = sorted({path.partition(":")[2] for path in reducer.rebuilt.values()})
    return {"digests": digests, "sizes": sizes, "rebuilt": rebuilt, "total_bytes": total_bytes}


def _describe_figures() -> str:
    """Count what is drawn in each figure. One that no variable leads to is not saved."""
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    figures = [each.canvas.figure for each in helpers.Gcf.get_all_fig_managers()] if helpers else []
    return str(sorted([len(axes.get_children()) for axes in each.axes] for each in figures))


def _forget_global_seed() -> None:
    """Drop the unused entropy in NumPy's global generator, to which SciPy's distributions refer."""
    state = np.random.get_state()
    np.random.seed(0)
    np.random.set_state(state)


def _data_of(state: ProgramState, run: LoopRun) -> Iterator[tuple[str, Any]]:
    """Yield the variables and class attributes by name, without modules, classes and functions."""
    for scope in state.scopes():
        place = scope.label.partition("#")[0]
        for name, value in state.variables_of(scope, run.entry_state).items():
            if isinstance(value, type) and value.__module__ == scope.namespace["__name__"]:
                held = class_attributes(value).items()
                yield from (
                    (f"{name}.{key} ({place})", each) for key, each in held if key[0] != "_"
                )
            elif not isinstance(value, type | ModuleType | FunctionType):
                yield f"{name} ({place})", value


def _size(graph: Any) -> int:
    data, regions, _, _, buffers = graph
    return len(data) + sum(np.size(each) for each in (*(region[0] for region in regions), *buffers))


def _digests_of_files(scratch: str) -> dict[str, str]:
    """Return a digest of each file that the program has written, by its own path."""
    mirror, digests = Path(scratch, "files"), {}
    for path in mirror.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                name = os.path.relpath(f"/{path.relative_to(mirror)}")
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


class _RepeatableClocks:
    """Makes the program's clocks give the same readings after a checkpoint and after its restore.

    Otherwise every program that times itself or writes a log would seem to differ. From `start`
    on, each reading is a millisecond after the one before.
    """

    def __init__(self) -> None:
        self._origins: dict[str, float] = {}
        self._readings = 0
        self._real = {name: getattr(time, name) for name in _CLOCKS}
        for name in _CLOCKS:
            setattr(time, name, self._wrap(name, self._real[name], float))
            in_ns = self._wrap(name, getattr(time, f"{name}_ns"), lambda now: int(now * 1e9))
            setattr(time, f"{name}_ns", in_ns)

    def read(self) -> dict[str, float]:
        readings = {name: clock() for name, clock in self._real.items()}
        return readings | {"Wtime": environment.Wtime()}

    def start(self, origins: dict[str, float]) -> None:
        self._origins, self._readings = origins, 0
        environment.set_time(origins["Wtime"], at=origins["perf_counter"])

    def _wrap(self, name: str, real: Callable[[], Any], convert: Callable[[float], Any]) -> Any:
        def read() -> Any:
            caller = sys._getframe(1).f_code
            is_ours = caller.co_filename.startswith((*LIBRARIES, threading.__file__))
            is_program = caller is environment.Wtime.__code__ or not is_ours
            if not (
                self._origins
                and is_program
                and threading.current_thread() is threading.main_thread()
            ):
                return real()
            self._readings += 1
            return convert(self._origins[name] + self._readings * _TICK_S)

        return read
