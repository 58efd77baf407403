"""The collective methods of `Comm`. Those with capitals take buffers, and the rest objects."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from phoenix._comm.blocking.collective import abandon_unfinished
from phoenix._comm.collectives.alltoall import run_alltoall
from phoenix._comm.collectives.gather import run_gather
from phoenix._comm.collectives.scan import EXSCAN, SCAN
from phoenix._comm.collectives.scatter import run_scatter
from phoenix.mpi._communicators import data_movement, reductions
from phoenix.mpi._communicators.algorithm_choice import broadcast, for_objects, lowest_first
from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._communicators.data_movement import (
    PreparedCollective,
    allgather_values,
    run_collective,
)
from phoenix.mpi._communicators.inter import buffers as inter_buffers
from phoenix.mpi._communicators.inter import objects as inter_objects
from phoenix.mpi._communicators.packed_objects import (
    as_term,
    from_term,
    on_objects,
    own,
    packed_items,
)
from phoenix.mpi._communicators.request import Prequest
from phoenix.mpi._data.ops import SUM, Op
from phoenix.mpi._data.pickling import Packed, pack, unpack
from phoenix.mpi._objects import info as hints
from phoenix.mpi._objects.errors import ERR_ROOT, MPIError
from phoenix.mpi._objects.info import INFO_NULL

Method = Callable[..., Any]
Plan = Callable[..., PreparedCollective]


def forms(name: str, plan: Plan, inter_plan: Plan | None = None) -> tuple[Method, Method, Method]:
    """Make the blocking, non-blocking and persistent methods of one collective on buffers.

    `plan` checks the arguments, and returns the coroutine function that does the work.
    `inter_plan` does so on an intercommunicator, if that needs another.
    """
    between_groups = inter_plan or plan
    signature = inspect.signature(plan).replace(return_annotation=inspect.Signature.empty)
    count = len(signature.parameters) - 1

    def blocking(self: CommBase, *args: Any, **kwargs: Any) -> None:
        prepare = plan if self._context.joint is None else between_groups
        _raise(self._run(prepare(self, *args, **kwargs)))

    def started(self: CommBase, *args: Any, **kwargs: Any) -> Any:
        prepare = plan if self._context.joint is None else between_groups
        return self._start(prepare(self, *args, **kwargs), _raise)

    def persistent(self: CommBase, *args: Any, info: Any = INFO_NULL, **kwargs: Any) -> Any:
        if len(args) == count + 1:
            args, info = args[:-1], args[-1]
        hints.checked_hints(info)
        prepare = plan if self._context.joint is None else between_groups
        run = prepare(self, *args, **kwargs)
        request = Prequest._restarting(lambda: self._start(run, _raise))
        return request._made_by(self, f"{name}_init", *args, **kwargs)

    info = inspect.Parameter("info", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=INFO_NULL)
    with_info = signature.replace(parameters=[*signature.parameters.values(), info])
    for method, known_as, shown in (
        (blocking, name, signature),
        (started, f"I{name.lower()}", signature),
        (persistent, f"{name}_init", with_info),
    ):
        method.__name__ = method.__qualname__ = known_as
        method.__code__ = method.__code__.replace(co_name=known_as)  # for reports of deadlocks
        vars(method)["__signature__"] = shown
    plan.__qualname__ = between_groups.__qualname__ = name  # for the TypeError of a wrong call
    return blocking, started, persistent


def _raise(error: MPIError | None) -> None:
    if error is not None:
        raise error


def _unpacked(items: list[Packed], rank: int) -> list[Any]:
    return [own(item) if source == rank else unpack(item) for source, item in enumerate(items)]


def _fold(comm: CommBase, signature: str, sendobj: Any, op: Any, count: int) -> Any:
    """Reduce the objects of the first `count` ranks strictly from the left: ((0 1) 2) 3."""
    terms = _unpacked(allgather_values(comm, signature, pack(sendobj))[:count], comm._context.rank)
    return functools.reduce(op, terms) if terms else None


class Collectives(CommBase):
    """The collectives that every kind of communicator has.

    They ask the context whether it is an intercommunicator's, since a plain `Comm` may be a handle
    on either kind. The fast path declines every collective of an intercommunicator.
    """

    _Barrier, Ibarrier, Barrier_init = forms("Barrier", data_movement.barrier)
    _Bcast, Ibcast, Bcast_init = forms("Bcast", data_movement.bcast, inter_buffers.bcast)
    Gather, Igather, Gather_init = forms("Gather", data_movement.gather, inter_buffers.gather)
    Gatherv, Igatherv, Gatherv_init = forms("Gatherv", data_movement.gatherv, inter_buffers.gatherv)
    Scatter, Iscatter, Scatter_init = forms("Scatter", data_movement.scatter, inter_buffers.scatter)
    Scatterv, Iscatterv, Scatterv_init = forms(
        "Scatterv", data_movement.scatterv, inter_buffers.scatterv
    )
    Allgather, Iallgather, Allgather_init = forms(
        "Allgather", data_movement.allgather, inter_buffers.allgather
    )
    Allgatherv, Iallgatherv, Allgatherv_init = forms(
        "Allgatherv", data_movement.allgatherv, inter_buffers.allgatherv
    )
    Alltoall, Ialltoall, Alltoall_init = forms(
        "Alltoall", data_movement.alltoall, inter_buffers.alltoall
    )
    Alltoallv, Ialltoallv, Alltoallv_init = forms(
        "Alltoallv", data_movement.alltoallv, inter_buffers.alltoallv
    )
    Alltoallw, Ialltoallw, Alltoallw_init = forms(
        "Alltoallw", data_movement.alltoallw, inter_buffers.alltoallw
    )
    Reduce, Ireduce, Reduce_init = forms("Reduce", reductions.reduce, inter_buffers.reduce)
    _Allreduce, Iallreduce, Allreduce_init = forms(
        "Allreduce", reductions.allreduce, inter_buffers.allreduce
    )
    Reduce_scatter, Ireduce_scatter, Reduce_scatter_init = forms(
        "Reduce_scatter", reductions.reduce_scatter, inter_buffers.reduce_scatter
    )
    Reduce_scatter_block, Ireduce_scatter_block, Reduce_scatter_block_init = forms(
        "Reduce_scatter_block", reductions.reduce_scatter_block, inter_buffers.reduce_scatter_block
    )

    # The next five try the fast path first. It may leave a collective half done, for the Python
    # code to finish, and a signal handler may raise between the two.

    def Barrier(self) -> None:
        context = self._context
        try:
            if not context.driver.fast_path.barrier(context):
                self._Barrier()
        except BaseException as error:
            abandon_unfinished(context, error)
            raise

    def Bcast(self, buf: Any, root: int = 0) -> None:
        context = self._context
        try:
            if not context.driver.fast_path.bcast(context, buf, root):
                self._Bcast(buf, root)
        except BaseException as error:
            abandon_unfinished(context, error)
            raise

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        context = self._context
        try:
            if not context.driver.fast_path.allreduce(context, sendbuf, recvbuf, op):
                self._Allreduce(sendbuf, recvbuf, op)
        except BaseException as error:
            abandon_unfinished(context, error)
            raise

    def bcast(self, obj: Any, root: int = 0) -> Any:
        context = self._context
        if context.joint is not None:
            return inter_objects.bcast(self, obj, root)
        root = self._rank(root, ERR_ROOT)
        mine = pack(obj) if root == context.rank else None
        try:
            packed = context.driver.fast_path.bcast_bytes(context, mine, root)
            if packed is None:
                packed = run_collective(self, f"bcast(root={root})", broadcast, mine, root)
        except BaseException as error:
            abandon_unfinished(context, error)
            raise
        return unpack(packed) if mine is None else own(packed)

    def allreduce(self, sendobj: Any, op: Any = SUM) -> Any:
        context = self._context
        if context.joint is not None:
            return inter_objects.allreduce(self, sendobj, op)
        if self._folds_from_left:
            return _fold(self, f"allreduce(op={on_objects(op)[1]})", sendobj, op, context.size)
        try:
            total = context.driver.fast_path.allreduce_float(context, sendobj, op)
            return _allreduce(self, sendobj, op) if total is None else total
        except BaseException as error:
            abandon_unfinished(context, error)
            raise

    def barrier(self) -> None:
        _barrier(self)

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        if self._context.joint is not None:
            return inter_objects.gather(self, sendobj, root)
        root = self._rank(root, ERR_ROOT)
        items = run_collective(self, f"gather(root={root})", run_gather, pack(sendobj), root)
        return _unpacked(items, root) if root == self._context.rank else None

    def scatter(self, sendobj: Any, root: int = 0) -> Any:
        if self._context.joint is not None:
            return inter_objects.scatter(self, sendobj, root)
        root, context = self._rank(root, ERR_ROOT), self._context
        items = packed_items(sendobj, context.size) if root == context.rank else None
        packed = run_collective(self, f"scatter(root={root})", run_scatter, items, root)
        return own(packed) if root == context.rank else unpack(packed)

    def allgather(self, sendobj: Any) -> list[Any]:
        if self._context.joint is not None:
            return inter_objects.allgather(self, sendobj)
        return _unpacked(allgather_values(self, "allgather()", pack(sendobj)), self._context.rank)

    def alltoall(self, sendobj: Any) -> list[Any]:
        if self._context.joint is not None:
            return inter_objects.alltoall(self, sendobj)
        items = packed_items(sendobj, self._context.size)
        return _unpacked(
            run_collective(self, "alltoall()", run_alltoall, items), self._context.rank
        )

    def reduce(self, sendobj: Any, op: Any = SUM, root: int = 0) -> Any:
        if self._context.joint is not None:
            return inter_objects.reduce(self, sendobj, op, root)
        root = self._rank(root, ERR_ROOT)
        operation, name = on_objects(op)
        signature = f"reduce(op={name}, root={root})"
        if self._folds_from_left:
            items = run_collective(self, signature, run_gather, pack(sendobj), root)
            return (
                functools.reduce(op, _unpacked(items, root)) if root == self._context.rank else None
            )
        total = run_collective(self, signature, lowest_first, [as_term(sendobj)], operation, root)
        return from_term(total[0]) if root == self._context.rank else None


_barrier = Collectives.Barrier  # as it is without hooks, which would see two calls in one


def _allreduce(comm: CommBase, sendobj: Any, op: Any) -> Any:
    operation, name = on_objects(op)
    algorithm = for_objects(comm._context.size, comm._context.network, is_pure=name != "a function")
    terms = [as_term(sendobj)]
    return from_term(
        run_collective(comm, f"allreduce(op={name})", algorithm, terms, operation, None)[0]
    )


class Scans(CommBase):
    """The prefix reductions, which only an `Intracomm` has."""

    Scan, Iscan, Scan_init = forms("Scan", reductions.scan)
    Exscan, Iexscan, Exscan_init = forms("Exscan", reductions.exscan)

    def scan(self, sendobj: Any, op: Any = SUM) -> Any:
        return _prefix(self, SCAN.by_name["recursive_doubling"].run, "scan", sendobj, op)

    def exscan(self, sendobj: Any, op: Any = SUM) -> Any:
        return _prefix(self, EXSCAN.by_name["recursive_doubling"].run, "exscan", sendobj, op)


def _prefix(comm: CommBase, run: Method, called: str, sendobj: Any, op: Any) -> Any:
    operation, name = on_objects(op)
    if comm._folds_from_left:
        count = comm._context.rank + (called == "scan")
        return _fold(comm, f"{called}(op={name})", sendobj, op, count)
    total = run_collective(comm, f"{called}(op={name})", run, [as_term(sendobj)], operation)
    return None if total is None else from_term(total[0])
