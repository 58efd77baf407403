"""Workers that are threads, for a pool whose communicator has no other rank."""

import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future
from itertools import count
from typing import Any

from phoenix.mpi import MPI
from phoenix.mpi.futures._workers import WorkerSetup, process


class ThreadWorkers:
    """Threads of the master's own process, which need none of the set-up but the initializer."""

    def __init__(self, threads: int) -> None:
        self._threads, self._numbers = threads, count()
        self._pool = futures.ThreadPoolExecutor(threads, "phoenix pool")
        self._setups: dict[int, tuple[WorkerSetup, set[int]]] = {}

    def count(self) -> int:
        return self._threads

    def add_setup(self, setup: WorkerSetup) -> int:
        self._setups[number := next(self._numbers)] = setup, set()
        return number

    def drop_setup(self, number: int) -> None:
        del self._setups[number]

    def submit(self, setup: int, fn: Callable[..., Any], args: tuple[Any, ...]) -> Future[Any]:
        return self._pool.submit(self._call, *self._setups[setup], fn, args)

    def interrupt(self, futures: Iterable[Future[Any]]) -> None:
        """Do nothing, since a thread cannot be stopped."""

    def close(self, *, wait: bool) -> None:
        self._pool.shutdown(wait)

    @staticmethod
    def _call(setup: WorkerSetup, threads: set[int], fn: Callable[..., Any], args: Any) -> Any:
        process.comm_workers = process.comm_workers or MPI.COMM_SELF
        if threading.get_ident() not in threads:
            setup.initialize()
            threads.add(threading.get_ident())
        return fn(*args)
