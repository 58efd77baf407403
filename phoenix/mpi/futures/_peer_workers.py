"""Workers that are the peers of a cluster: one that an executor spawns, or a pool job itself."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn

from phoenix._api import run
from phoenix._cluster import MANY_RUNS, payloads
from phoenix._cluster.executor import name_of
from phoenix._cluster.manager import ClusterManager
from phoenix._cluster.task_sender import TaskSender
from phoenix._codec.fingerprint import describe
from phoenix.mpi import MPI
from phoenix.mpi._communicators.base import CommState
from phoenix.mpi._data.pickling import pack, unpack
from phoenix.mpi._objects.errors import ERR_UNSUPPORTED_OPERATION, MPIError
from phoenix.mpi.futures._workers import WorkerSetup, process


class WorldOfPeers(MPI.Intracomm):
    """`COMM_WORLD` where the workers are peers. It has a rank and a size, and cannot communicate.

    Tasks often use their rank, as in a seed or a file's name, so each worker has one of its own.
    """

    def __init__(self, comm: Any = None, *, rank: int, size: int) -> None:
        self._state, self._place = CommState(), (rank, size)

    def Get_rank(self) -> int:
        return self._place[0]

    def Get_size(self) -> int:
        return self._place[1]

    rank, size = property(Get_rank), property(Get_size)

    @property
    def _context(self) -> NoReturn:
        raise MPIError(
            ERR_UNSUPPORTED_OPERATION,
            "the workers of this pool may come and go, so they cannot communicate; to make them "
            "ranks, use `phoenix-run --mpi4py -m mpi4py.futures`, and give --ranks with --recover",
        )


class PeerWorkers:
    """The master's side. Tasks are pickled as MPI would, so they name the script's functions."""

    def __init__(self, spawned: int | None, contact: dict[str, Any] | None = None) -> None:
        self._spawned = spawned
        self._sender = TaskSender(ClusterManager(spawned, {}, MANY_RUNS, contact))
        self._function = payloads.dumps(_call, "a task")

    def count(self) -> int:
        return self._spawned or max(len(self._sender.ask(self._sender.manager.describe)) - 1, 1)

    def add_setup(self, setup: WorkerSetup) -> int:
        return self._sender.add_setup(partial(_set_up, setup, self._spawned))

    def drop_setup(self, number: int) -> None:
        manager = self._sender.manager
        manager.io.post(partial(manager.client.set_setup, number, None))

    def submit(self, setup: int, fn: Callable[..., Any], args: tuple[Any, ...]) -> Future[Any]:
        self._sender.begin_call("submit")
        arguments, name = payloads.dumps((pack((fn, args)),), "a task"), name_of(fn)
        return self._sender.send(name, setup, (self._function, arguments), _Shown(name, args))

    def interrupt(self, futures: Iterable[Future[Any]]) -> None:
        meant = set(futures)
        self._sender.interrupt(lambda task: task.content.future in meant)

    def close(self, *, wait: bool) -> None:
        self._sender.shut_down(wait=wait)


class _Shown:
    def __init__(self, name: str, args: tuple[Any, ...]) -> None:
        self._name, self._args = name, args

    def __str__(self) -> str:
        return f"the task {self._name}({', '.join(map(describe, self._args))})"


class _Result:
    """Is unpickled as the value itself, by `MPI.pickle`."""

    def __init__(self, value: Any) -> None:
        self._packed = pack(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack, (self._packed,)


def _call(call: Any) -> _Result:
    fn, args = unpack(call)
    return _Result(fn(*args))


def _set_up(setup: WorkerSetup, spawned: int | None) -> None:
    if spawned is not None:
        world = WorldOfPeers(rank=run.own_id(), size=spawned)
        process.comm_workers = MPI.COMM_WORLD = world
    setup()
