"""The executors of `mpi4py.futures`. They choose their workers, and keep track of their futures."""

import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import BrokenExecutor, Executor, Future
from functools import partial
from itertools import chain, islice
from typing import Any, Self

from phoenix._api.wrong_state import WrongStateError
from phoenix._cluster.mapping import map_tasks
from phoenix._runtime.host.cores import usable_cores
from phoenix.mpi import MPI
from phoenix.mpi.futures._peer_workers import PeerWorkers
from phoenix.mpi.futures._rank_workers import join_as_rank
from phoenix.mpi.futures._thread_workers import ThreadWorkers
from phoenix.mpi.futures._workers import MainModule, Pickled, Workers, WorkerSetup, process


class MPIPoolExecutor(Executor):
    """Runs calls on a pool of workers, which it starts on first use unless the job has them."""

    Future = Future

    def __init__(
        self,
        max_workers: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        **kwargs: Any,
    ) -> None:
        if max_workers is not None and int(max_workers) <= 0:
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        self._max_workers, self._options = max_workers and int(max_workers), kwargs
        self._initializer = initializer, tuple(initargs)
        self._given: Workers | None = None  # by MPICommExecutor, whose workers run the script
        self._block: int | None = None
        self._tasks: _Tasks | None = None
        self._lock, self._is_shut_down = threading.RLock(), False

    @property
    def num_workers(self) -> int:
        """The number of workers, which are started if need be, or 0 after a shutdown."""
        return 0 if self._is_shut_down else self._started().workers.count()

    def bootup(self, wait: bool = True) -> Self:
        """Start the workers now, and not at the first task."""
        self._started()
        return self

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> futures.Future[Any]:
        with self._lock:
            return self._started().submit(partial(fn, **kwargs) if kwargs else fn, args)

    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        unordered: bool = False,
    ) -> Iterator[Any]:
        """Like the built-in `map`. With `unordered`, results come as they are ready."""
        calls = zip(*iterables, strict=False)
        return self.starmap(fn, calls, timeout, chunksize, buffersize, unordered)

    def starmap(
        self,
        fn: Callable[..., Any],
        iterable: Iterable[Iterable[Any]],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        unordered: bool = False,
    ) -> Iterator[Any]:
        """Like `map`, where each item holds the arguments of one call."""
        if chunksize < 1:
            raise ValueError("chunksize must be at least 1")
        calls, interrupt = iter(iterable), self._started().workers.interrupt
        run = partial(map_tasks, timeout_s=timeout, buffersize=buffersize, unordered=unordered)
        if chunksize == 1:
            return run(lambda args: self.submit(fn, *args), interrupt, calls)
        chunks = iter(lambda: list(islice(calls, chunksize)), [])
        return chain.from_iterable(
            run(partial(self.submit, partial(call_each, fn)), interrupt, chunks)
        )

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut_down, tasks = True, self._tasks
        if tasks is not None:
            tasks.end(wait=wait, cancels=cancel_futures)

    def _new_workers(self) -> Workers:
        for name in ("python_args", "python_exe"):
            if self._options.get(name) and self._options[name] != sys.executable:
                raise NotImplementedError(
                    f"the option {name} is not supported; give that Python or those flags to "
                    "`phoenix-run --mpi4py -m mpi4py.futures`"
                )
        return PeerWorkers(self._wanted_count() or max(usable_cores() - MPI.COMM_WORLD.size, 1))

    def _wanted_count(self) -> int:
        return self._max_workers or max(int(os.environ.get("MPI4PY_FUTURES_MAX_WORKERS") or 0), 0)

    def _shared_workers(self) -> Workers | None:
        return self._given or process.shared

    def _started(self) -> "_Tasks":
        with self._lock:
            if self._is_shut_down:
                raise WrongStateError("the executor was used after it was shut down")
            if process.is_importing_main:
                raise WrongStateError(
                    "a worker used an executor while it imported the script; put that code under "
                    '`if __name__ == "__main__":`'
                )
            if self._tasks is None:
                shared = self._shared_workers()
                self._tasks = _Tasks(shared or self._new_workers(), self._setup(), shared is None)
                weakref.finalize(self, self._tasks.end, wait=False, cancels=False).atexit = False
            return self._tasks

    def _setup(self) -> WorkerSetup:
        options = self._options
        return WorkerSetup(
            None if self._given else MainModule.of_this_process(),
            bool(options.get("main", True)),
            self._block,
            [os.fspath(entry) for entry in options.get("path") or ()],
            options.get("wdir"),
            dict(options.get("env") or ()),
            Pickled(dict(options.get("globals") or ())),
            Pickled(self._initializer),
        )


def call_each(fn: Callable[..., Any], chunk: list[Iterable[Any]]) -> list[Any]:
    return [fn(*args) for args in chunk]


class _Tasks:
    """One executor's unfinished tasks, on workers that it may share with others."""

    def __init__(self, workers: Workers, setup: WorkerSetup, owns_workers: bool) -> None:
        self.workers, self._owns_workers = workers, owns_workers
        self._setup: int | None = workers.add_setup(setup)
        self._pending: set[Future[Any]] = set()
        self._lock, self._is_ending = threading.RLock(), False
        self._first: Future[Any] | None = None  # of those that are pending
        self._breakage: BaseException | None = None

    def submit(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Future[Any]:
        if self._first is not None and self._first.done():
            self._note_breakage(self._first)  # its waiter may be here before its callback has run
            self._first = None
        if self._breakage is not None:
            raise BrokenExecutor(str(self._breakage)) from self._breakage
        assert self._setup is not None
        try:
            future = self.workers.submit(self._setup, fn, args)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            (future := Future()).set_exception(error)
        with self._lock:
            self._first = self._first if self._pending else future
            self._pending.add(future)
        future.add_done_callback(self._on_done)
        return future

    def end(self, *, wait: bool, cancels: bool) -> None:
        with self._lock:
            self._is_ending, pending = True, list(self._pending)
        for future in pending if cancels else ():
            future.cancel()
        self._release_if_idle()
        if wait:
            futures.wait([future for future in pending if not future.cancelled()])
            if self._owns_workers:
                self.workers.close(wait=True)

    def _note_breakage(self, future: Future[Any]) -> None:
        if not future.cancelled() and type(error := future.exception()) is BrokenExecutor:
            self._breakage = error

    def _on_done(self, future: Future[Any]) -> None:
        self._note_breakage(future)
        with self._lock:
            self._pending.discard(future)
        if self._is_ending:
            self._release_if_idle()

    def _release_if_idle(self) -> None:
        with self._lock:
            if self._pending or self._setup is None:
                return
            setup, self._setup = self._setup, None
        self.workers.drop_setup(setup)
        if self._owns_workers:
            self.workers.close(wait=False)


class ThreadPoolExecutor(MPIPoolExecutor):
    """An `MPIPoolExecutor` whose workers are threads of this process."""

    def _shared_workers(self) -> None:
        return None

    def _new_workers(self) -> Workers:
        return ThreadWorkers(self._wanted_count() or 1)


class ProcessPoolExecutor(MPIPoolExecutor):
    """An `MPIPoolExecutor` that always starts workers of its own."""

    def _shared_workers(self) -> None:
        return None


class MPICommExecutor:
    """In its `with` block, rank `root` gets an executor, and the other ranks work and get None."""

    def __init__(self, comm: Any = None, root: int = 0, **kwargs: Any) -> None:
        comm = MPI.COMM_WORLD if comm is None else comm
        if isinstance(comm, MPI.Intercomm):
            raise ValueError("MPICommExecutor needs an intracommunicator")
        if not 0 <= root < comm.Get_size():
            raise ValueError(f"the root must be from 0 to {comm.Get_size() - 1}, not {root}")
        self._comm, self._root, self._options = comm, root, kwargs
        self._executor: MPIPoolExecutor | None = None
        self._own_workers: Workers | None = None

    def __enter__(self) -> MPIPoolExecutor | None:
        executor, job = MPIPoolExecutor(**self._options), process.pool_job
        is_whole_job = self._comm is MPI.COMM_WORLD and self._root == 0
        if is_whole_job and job is not None and job.all_run_script:
            executor._block, executor._given = job.pass_block(), process.shared
            self._executor = executor if job.is_master else None
        elif is_whole_job and process.shared is not None:
            self._executor = executor
        else:
            self._own_workers = executor._given = join_as_rank(self._comm, self._root)
            self._executor = executor if self._own_workers else None
        return self._executor

    def __exit__(self, *_: object) -> None:
        executor, workers = self._executor, self._own_workers
        self._executor = self._own_workers = None
        if executor is not None:
            executor.shutdown()
        if workers is not None:
            workers.close(wait=True)
