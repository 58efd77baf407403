"""The collectives on objects, between the two groups of an intercommunicator."""

from __future__ import annotations

import functools
from typing import Any

from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._communicators.data_movement import allgather_values, run_collective
from phoenix.mpi._communicators.inter import algorithms
from phoenix.mpi._communicators.inter.algorithms import groups_of
from phoenix.mpi._communicators.packed_objects import as_term, from_term, on_objects, packed_items
from phoenix.mpi._data.pickling import pack, unpack
from phoenix.mpi._objects.constants import PROC_NULL, ROOT


def bcast(comm: CommBase, obj: Any, root: int) -> Any:
    groups = groups_of(comm)
    root = groups.checked_root(root)
    mine = pack(obj) if root == ROOT else None
    packed = run_collective(comm, "bcast()", algorithms.bcast, groups, mine, root)
    return unpack(packed) if root >= 0 else None


def gather(
    comm: CommBase, sendobj: Any, root: int, signature: str = "gather()"
) -> list[Any] | None:
    groups = groups_of(comm)
    root = groups.checked_root(root)
    mine = pack(sendobj) if root >= 0 else None
    items = run_collective(comm, signature, algorithms.gather, groups, mine, root)
    return list(map(unpack, items)) if root == ROOT else None


def scatter(comm: CommBase, sendobj: Any, root: int) -> Any:
    groups = groups_of(comm)
    root = groups.checked_root(root)
    items = packed_items(sendobj, len(groups.remote)) if root == ROOT else []
    packed = run_collective(comm, "scatter()", algorithms.scatter, groups, items, root)
    return unpack(packed) if root >= 0 else None


def allgather(comm: CommBase, sendobj: Any, signature: str = "allgather()") -> list[Any]:
    items = allgather_values(comm, signature, pack(sendobj))
    return [unpack(items[rank]) for rank in groups_of(comm).remote]


def alltoall(comm: CommBase, sendobj: Any) -> list[Any]:
    groups = groups_of(comm)
    items = packed_items(sendobj, len(groups.remote))
    items = run_collective(comm, "alltoall()", algorithms.alltoall, groups, items)
    return list(map(unpack, items))


def reduce(comm: CommBase, sendobj: Any, op: Any, root: int) -> Any:
    groups = groups_of(comm)
    root = groups.checked_root(root)
    if comm._folds_from_left:
        gathered = gather(comm, sendobj, root, "reduce()")
        return functools.reduce(op, gathered) if gathered else None
    if root == PROC_NULL:
        return run_collective(comm, "reduce()", algorithms.idle)
    # The root combines nothing, so its `op` need not be the other group's.
    terms, operation = (None, None) if root == ROOT else ([as_term(sendobj)], on_objects(op)[0])
    total = run_collective(
        comm, "reduce()", algorithms.reduce, groups, terms, operation, root, "objects"
    )
    return from_term(total[0]) if root == ROOT else None


def allreduce(comm: CommBase, sendobj: Any, op: Any) -> Any:
    operation, name = on_objects(op)
    signature = f"allreduce(op={name})"
    if comm._folds_from_left:
        return functools.reduce(op, allgather(comm, sendobj, signature))
    groups, terms = groups_of(comm), [as_term(sendobj)]
    total = run_collective(comm, signature, algorithms.allreduce, groups, terms, operation)
    return from_term(total[0])
