"""What an executor needs of its workers, and what a worker does before its first task."""

import linecache
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import util
from types import ModuleType
from typing import Any, Protocol

from phoenix._api.wrong_state import WrongStateError
from phoenix._cluster.programs import extend_path, import_path
from phoenix.mpi._data.pickling import pack, unpack

# The name under which workers import the script, so that its `__main__` block does not run.
WORKER_MAIN = "__worker__"


class Workers(Protocol):
    """Ranks, peers or threads that run tasks, perhaps for several executors."""

    def count(self) -> int: ...

    def add_setup(self, setup: "WorkerSetup") -> int:
        """Have each worker call `setup` before its first task that names the returned number."""

    def drop_setup(self, number: int) -> None: ...

    def submit(self, setup: int, fn: Callable[..., Any], args: tuple[Any, ...]) -> Future[Any]: ...

    def interrupt(self, futures: Iterable[Future[Any]]) -> None:
        """Stop these running tasks, if that can be done."""

    def close(self, *, wait: bool) -> None:
        """Let the workers go, once the tasks are done."""


class JobOfWorkers(Protocol):
    """A pool job, as executors see it."""

    is_master: bool
    all_run_script: bool

    def pass_block(self) -> int:
        """Count a `with MPICommExecutor()`. On a worker, wait until the master is past it."""

    def await_block(self, number: int) -> None:
        """On a worker, wait until the main thread has got to that block, or has finished."""


class _Process:
    """This process's part in pools."""

    shared: Workers | None = None  # under `-m mpi4py.futures` or in a pool job, for every executor
    pool_job: JobOfWorkers | None = None
    comm_workers: Any = None  # set in a worker
    is_importing_main = has_imported_main = False


process = _Process()


def get_comm_workers() -> Any:
    """Return the communicator of all the workers. Only a task may call this."""
    if process.comm_workers is None:
        raise WrongStateError("get_comm_workers can be called only in a worker")
    return process.comm_workers


@dataclass
class MainModule:
    """The master's `__main__`, as a worker needs it in order to unpickle what that defines."""

    name: str | None  # if it was run with -m
    file: str | None
    text: str
    argv: list[str]
    path: list[str]

    @staticmethod
    def of_this_process() -> "MainModule":
        main = sys.modules[WORKER_MAIN] = sys.modules["__main__"]
        name, file = getattr(main.__spec__, "name", None), getattr(main, "__file__", None)
        name = None if name == "__main__" else name
        # The launcher has put the job's own text in this cache.
        text = "".join(linecache.getlines(file, vars(main))) if file else ""
        return MainModule(name, file, text, list(sys.argv), import_path())

    def load(self, variables: dict[str, Any]) -> None:
        """Run the script in a module that starts with these variables."""
        module = sys.modules["__main__"] = sys.modules[WORKER_MAIN] = ModuleType(WORKER_MAIN)
        vars(module).update(variables)
        if self.file is None:
            return
        module.__file__ = self.file
        if self.name is not None:
            module.__spec__ = util.find_spec(self.name)
            module.__package__ = self.name.rpartition(".")[0]
        linecache.cache[self.file] = (0, None, self.text.splitlines(keepends=True), self.file)
        process.is_importing_main = True
        try:
            exec(compile(self.text, self.file, "exec", dont_inherit=True), vars(module))
        finally:
            process.is_importing_main = False


class Pickled:
    """A value that a worker unpickles only on request, after it has imported the script."""

    def __init__(self, value: Any) -> None:
        self._value, self._packed = value, None

    def __getstate__(self) -> dict[str, Any]:
        return {"_value": None, "_packed": pack(self._value)}

    def get(self) -> Any:
        return self._value if self._packed is None else unpack(self._packed)


@contextmanager
def _breaking_on_error() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise BrokenExecutor(f"a worker could not be set up: {error!r}") from error


@dataclass
class WorkerSetup:
    """An executor's options for its workers. Calling this applies them."""

    main: MainModule | None  # None if the workers run the script, and so take no option from here
    imports_main: bool
    block: int | None  # of the MPICommExecutor, in a pool job
    path: list[str]
    wdir: str | None
    env: dict[str, str]
    variables: Pickled  # for the script's globals
    initializer: Pickled  # with its arguments

    def __call__(self) -> None:
        if process.pool_job is None or not process.pool_job.is_master:
            with _breaking_on_error():
                self._prepare_process()
        self.initialize()

    def initialize(self) -> None:
        with _breaking_on_error():
            initializer, args = self.initializer.get()
            if initializer is not None:
                initializer(*args)

    def _prepare_process(self) -> None:
        if process.pool_job is not None:
            # Until then, the main thread may still be changing `sys.argv` and `__main__`.
            process.pool_job.await_block(self.block or 1)
        if self.main is None:
            return
        sys.argv[:] = self.main.argv
        extend_path(self.main.path)
        sys.path += [entry for entry in self.path if entry not in sys.path]
        if self.wdir is not None:
            os.chdir(self.wdir)
        os.environ.update(self.env)
        if self.imports_main and not process.has_imported_main:
            self.main.load(self.variables.get())
            process.has_imported_main = True
        else:
            vars(sys.modules["__main__"]).update(self.variables.get())
