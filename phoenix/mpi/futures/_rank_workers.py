"""Workers that are the other ranks of a communicator."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from itertools import count
from typing import Any

from phoenix._api.wrong_state import WrongStateError
from phoenix._cluster.remote_errors import pack_error, unpack_error
from phoenix._runtime.failure import never_a_success
from phoenix.mpi import MPI
from phoenix.mpi._data.pickling import pack, unpack
from phoenix.mpi.futures._thread_workers import ThreadWorkers
from phoenix.mpi.futures._workers import Workers, WorkerSetup, process


def join_as_rank(comm: Any, root: int) -> Workers | None:
    """All ranks of `comm` call this. It returns the workers on `root`, and serves on the others."""
    if comm.Get_size() == 1:
        return ThreadWorkers(1)
    private, is_root = comm.Dup(), comm.Get_rank() == root
    workers = comm.Split(MPI.UNDEFINED if is_root else 0, comm.Get_rank())
    if is_root:
        return RankWorkers(private)
    outer, process.comm_workers = process.comm_workers, workers
    _serve(private, root)
    process.comm_workers = outer
    workers.Free()
    private.Free()
    return None


def _serve(comm: Any, root: int) -> None:
    """Run the tasks that `root` sends, each with its set-up if this rank has yet to do that."""
    where = f"rank {MPI.COMM_WORLD.Get_rank()}"
    outcome: tuple[bool, Any]
    failed_setups: dict[int, bytes] = {}
    while (task := comm.recv(source=root)) is not None:
        number, setup, call = task
        try:
            if setup is not None:
                unpack(setup)()
                setup = None
            if number in failed_setups:
                outcome = False, failed_setups[number]
            else:
                fn, args = unpack(call)
                outcome = True, pack(fn(*args))
        except (Exception, SystemExit) as error:
            outcome = False, (packed := pack_error(never_a_success(error, "a task"), where))
            if setup is not None:
                failed_setups[number] = packed
        comm.send((comm.Get_rank(), *outcome), root)


class RankWorkers:
    """The master's side. Each worker has one task at a time, so none waits behind another."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._idle = deque(rank for rank in range(comm.Get_size()) if rank != comm.Get_rank())
        self._count, self._numbers = len(self._idle), count()
        self._waiting: deque[tuple[Future[Any], int, Any]] = deque()
        self._running: dict[int, Future[Any]] = {}  # by rank
        self._setups: dict[int, tuple[Any, set[int]]] = {}  # pickled, with the ranks that had each
        self._changed, self._is_closing = threading.Condition(), False
        self._collector = threading.Thread(target=self._collect, name="phoenix pool", daemon=True)
        self._collector.start()

    def count(self) -> int:
        return self._count

    def add_setup(self, setup: WorkerSetup) -> int:
        self._setups[number := next(self._numbers)] = pack(setup, copy=True), set()
        return number

    def drop_setup(self, number: int) -> None:
        del self._setups[number]

    def submit(self, setup: int, fn: Callable[..., Any], args: tuple[Any, ...]) -> Future[Any]:
        future, call = Future[Any](), pack((fn, args), copy=True)
        with self._changed:
            if self._is_closing:
                raise WrongStateError(
                    "a task was submitted after the pool's workers had been let go"
                )
            self._waiting.append((future, setup, call))
            self._dispatch()
        return future

    def interrupt(self, futures: Iterable[Future[Any]]) -> None:
        """Do nothing, since Ctrl-C reaches the ranks by itself."""

    def close(self, *, wait: bool) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        if wait and threading.current_thread() is not self._collector:
            self._collector.join()

    def _dispatch(self) -> None:
        while self._idle and self._waiting:
            future, number, call = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                rank, (setup, ranks) = self._idle.popleft(), self._setups[number]
                self._comm.send((number, None if rank in ranks else setup, call), rank)
                ranks.add(rank)
                self._running[rank] = future
                self._changed.notify()

    def _collect(self) -> None:
        while self._expects_result():
            rank, has_returned, value = self._comm.recv()
            with self._changed:
                future = self._running.pop(rank)
                self._idle.append(rank)
                self._dispatch()
            try:
                value = unpack(value) if has_returned else unpack_error(value)
            except Exception as error:
                has_returned, value = False, error
            future.set_result(value) if has_returned else future.set_exception(value)
            del future, value
        for rank in self._idle:
            self._comm.send(None, rank)
        self._comm.Free()

    def _expects_result(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._running or self._is_closing)
            return bool(self._running)
