"""The collective methods of `Comm`. Those with capitals take buffers, and the rest objects."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from phoenix import _codec as codec
from phoenix._comm.collectives import Combiner
from phoenix._comm.collectives.allreduce import butterfly
from phoenix._comm.collectives.alltoall import run_alltoall
from phoenix._comm.collectives.bcast import run_bcast
from phoenix._comm.collectives.gather import run_gather
from phoenix._comm.collectives.scan import EXSCAN, SCAN
from phoenix._comm.collectives.scatter import run_scatter
from phoenix.mpi._communicators import data_movement, reductions
from phoenix.mpi._communicators.algorithm_choice import lowest_first
from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._communicators.data_movement import (
    PreparedCollective,
    allgather_values,
    run_collective,
)
from phoenix.mpi._communicators.request import Prequest
from phoenix.mpi._data.ops import SUM, Op
from phoenix.mpi._data.pickling import Packed, pack, unpack
from phoenix.mpi._objects import info as hints
from phoenix.mpi._objects.errors import ERR_ROOT, MPIError
from phoenix.mpi._objects.info import INFO_NULL

Method = Callable[..., Any]


def forms(name: str, plan: Callable[..., PreparedCollective]) -> tuple[Method, Method, Method]:
    """Make the blocking, non-blocking and persistent methods of one collective on buffers.

    `plan` checks the arguments, and returns the coroutine function that does the work.
    """
    signature = inspect.signature(plan).replace(return_annotation=inspect.Signature.empty)
    count = len(signature.parameters) - 1

    def blocking(self: CommBase, *args: Any, **kwargs: Any) -> None:
        _raise(self._run(plan(self, *args, **kwargs)))

    def started(self: CommBase, *args: Any, **kwargs: Any) -> Any:
        return self._start(plan(self, *args, **kwargs), _raise)

    def persistent(self: CommBase, *args: Any, info: Any = INFO_NULL, **kwargs: Any) -> Any:
        if len(args) == count + 1:
            args, info = args[:-1], args[-1]
        hints.checked_hints(info)
        run = plan(self, *args, **kwargs)
        return Prequest._restarting(lambda: self._start(run, _raise))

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
    plan.__qualname__ = name  # for the TypeError of a wrong call
    return blocking, started, persistent


def _raise(error: MPIError | None) -> None:
    if error is not None:
        raise error


def own(packed: Packed) -> Any:
    """This rank's own object, copied so that it shares no memory with what was passed in."""
    return unpack(packed if type(packed) is bytes else codec.copy(packed))


def packed_items(objects: Any, count: int) -> list[Packed]:
    objects = [None] * count if objects is None else list(objects)
    if len(objects) != count:
        raise ValueError(f"expecting {count} items, got {len(objects)}")
    return list(map(pack, objects))


def _unpacked(items: list[Packed], rank: int) -> list[Any]:
    return [own(item) if source == rank else unpack(item) for source, item in enumerate(items)]


def _as_term(obj: Any) -> Any:
    """An object as it travels in a reduction: pickled, unless it is a plain number."""
    return obj if type(obj) is float or type(obj) is int else pack(obj, True)


def _from_term(value: Any) -> Any:
    return value if type(value) is float or type(value) is int else unpack(value)


def _on_objects(op: Any) -> tuple[Combiner, str]:
    """An operation that combines pickled objects, and its name for the call's signature."""
    if not callable(op):
        raise TypeError(f"op must be an MPI.Op or a function, not {type(op).__name__}")
    name = op._state.name if isinstance(op, Op) and op._live_state().constant else "a function"
    return Combiner(lambda left, right: _as_term(op(_from_term(left), _from_term(right)))), name


def _fold(comm: CommBase, signature: str, sendobj: Any, op: Any, count: int) -> Any:
    """Reduce the objects of the first `count` ranks strictly from the left: ((0 1) 2) 3."""
    terms = _unpacked(allgather_values(comm, signature, pack(sendobj))[:count], comm._context.rank)
    return functools.reduce(op, terms) if terms else None


class Collectives(CommBase):
    """The collectives that every kind of communicator has."""

    Barrier, Ibarrier, Barrier_init = forms("Barrier", data_movement.barrier)
    Bcast, Ibcast, Bcast_init = forms("Bcast", data_movement.bcast)
    Gather, Igather, Gather_init = forms("Gather", data_movement.gather)
    Gatherv, Igatherv, Gatherv_init = forms("Gatherv", data_movement.gatherv)
    Scatter, Iscatter, Scatter_init = forms("Scatter", data_movement.scatter)
    Scatterv, Iscatterv, Scatterv_init = forms("Scatterv", data_movement.scatterv)
    Allgather, Iallgather, Allgather_init = forms("Allgather", data_movement.allgather)
    Allgatherv, Iallgatherv, Allgatherv_init = forms("Allgatherv", data_movement.allgatherv)
    Alltoall, Ialltoall, Alltoall_init = forms("Alltoall", data_movement.alltoall)
    Alltoallv, Ialltoallv, Alltoallv_init = forms("Alltoallv", data_movement.alltoallv)
    Alltoallw, Ialltoallw, Alltoallw_init = forms("Alltoallw", data_movement.alltoallw)
    Reduce, Ireduce, Reduce_init = forms("Reduce", reductions.reduce)
    Allreduce, Iallreduce, Allreduce_init = forms("Allreduce", reductions.allreduce)
    Reduce_scatter, Ireduce_scatter, Reduce_scatter_init = forms(
        "Reduce_scatter", reductions.reduce_scatter
    )
    Reduce_scatter_block, Ireduce_scatter_block, Reduce_scatter_block_init = forms(
        "Reduce_scatter_block", reductions.reduce_scatter_block
    )

    def barrier(self) -> None:
        self._run(data_movement.barrier(self))

    def bcast(self, obj: Any, root: int = 0) -> Any:
        root = self._rank(root, ERR_ROOT)
        is_root = root == self._context.rank
        packed = run_collective(
            self, f"bcast(root={root})", run_bcast, pack(obj) if is_root else None, root
        )
        return own(packed) if is_root else unpack(packed)

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        root = self._rank(root, ERR_ROOT)
        items = run_collective(self, f"gather(root={root})", run_gather, pack(sendobj), root)
        return _unpacked(items, root) if root == self._context.rank else None

    def scatter(self, sendobj: Any, root: int = 0) -> Any:
        root, context = self._rank(root, ERR_ROOT), self._context
        items = packed_items(sendobj, context.size) if root == context.rank else None
        packed = run_collective(self, f"scatter(root={root})", run_scatter, items, root)
        return own(packed) if root == context.rank else unpack(packed)

    def allgather(self, sendobj: Any) -> list[Any]:
        return _unpacked(allgather_values(self, "allgather()", pack(sendobj)), self._context.rank)

    def alltoall(self, sendobj: Any) -> list[Any]:
        items = packed_items(sendobj, self._context.size)
        return _unpacked(
            run_collective(self, "alltoall()", run_alltoall, items), self._context.rank
        )

    def reduce(self, sendobj: Any, op: Any = SUM, root: int = 0) -> Any:
        root = self._rank(root, ERR_ROOT)
        operation, name = _on_objects(op)
        signature = f"reduce(op={name}, root={root})"
        if self._folds_from_left:
            items = run_collective(self, signature, run_gather, pack(sendobj), root)
            return (
                functools.reduce(op, _unpacked(items, root)) if root == self._context.rank else None
            )
        total = run_collective(self, signature, lowest_first, [_as_term(sendobj)], operation, root)
        return _from_term(total[0]) if root == self._context.rank else None

    def allreduce(self, sendobj: Any, op: Any = SUM) -> Any:
        operation, name = _on_objects(op)
        if self._folds_from_left:
            return _fold(self, f"allreduce(op={name})", sendobj, op, self._context.size)
        value = _as_term(sendobj)
        # A program's function runs once for all ranks, as in mpi4py, in case it is not pure.
        is_even = self._context.size.bit_count() == 1 and name != "a function"
        algorithm = butterfly if is_even else lowest_first
        return _from_term(
            run_collective(self, f"allreduce(op={name})", algorithm, [value], operation, None)[0]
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
    operation, name = _on_objects(op)
    if comm._folds_from_left:
        count = comm._context.rank + (called == "scan")
        return _fold(comm, f"{called}(op={name})", sendobj, op, count)
    total = run_collective(comm, f"{called}(op={name})", run, [_as_term(sendobj)], operation)
    return None if total is None else _from_term(total[0])
