"""Message passing for Python where machines come and go."""

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest

if TYPE_CHECKING:
    from phoenix._api.batches import P_recv_many, P_send_many
    from phoenix._api.files import open as open
    from phoenix._api.hooks import Operation, add_hook, remove_hook
    from phoenix._api.job_wide_calls import gather, messages, once
    from phoenix._api.keys import vp_of
    from phoenix._api.messaging import (
        P_broadcast,
        P_get_assigned_vps,
        P_recv,
        P_send,
        P_set_assigned_vps,
        leave,
        log,
        pinned,
        progress,
        safe_point,
    )
    from phoenix._api.steps import steps
    from phoenix._api.store import Store
    from phoenix._api.task_farm import map
    from phoenix._cluster.executor import Cluster
    from phoenix._cluster.run import run
    from phoenix._codec import register_type
    from phoenix._comm.collectives import Reduction
    from phoenix._observe.saved_state import Checkpoint, load_checkpoint
    from phoenix._ranks import ANY, Comm, Rank, Request, run_ranks
    from phoenix._space.vpset import VpSet
    from phoenix.errors import (
        CheckpointError,
        DeadlockError,
        InternalError,
        JobError,
        JoinError,
        MatrixFileError,
        MismatchError,
        NotOwnedError,
        NotSendableError,
        PhoenixError,
        ProtocolError,
        RemoteError,
        ResourceError,
        UsageError,
    )

# `open` is left out, or `from phoenix import *` would hide the built-in function.
__all__ = [
    "ANY",
    "Checkpoint",
    "CheckpointError",
    "Cluster",
    "Comm",
    "DeadlockError",
    "InternalError",
    "JobError",
    "JoinError",
    "MatrixFileError",
    "MismatchError",
    "NotOwnedError",
    "NotSendableError",
    "Operation",
    "P_broadcast",
    "P_get_assigned_vps",
    "P_recv",
    "P_recv_many",
    "P_send",
    "P_send_many",
    "P_set_assigned_vps",
    "PhoenixError",
    "ProtocolError",
    "Rank",
    "Reduction",
    "RemoteError",
    "Request",
    "ResourceError",
    "Store",
    "UsageError",
    "VpSet",
    "add_hook",
    "gather",
    "leave",
    "load_checkpoint",
    "log",
    "map",
    "messages",
    "once",
    "pinned",
    "progress",
    "register_type",
    "remove_hook",
    "run",
    "run_ranks",
    "safe_point",
    "steps",
    "vp_of",
]

# Names load on first use, so that a launcher starts without trio and a peer without NumPy.
_HOMES = {
    "errors": [name for name in __all__ if name.endswith("Error")],
    "_comm.collectives": ["Reduction"],
    "_ranks": ["ANY", "Comm", "Rank", "Request", "run_ranks"],
    "_api.batches": ["P_recv_many", "P_send_many"],
    "_api.messaging": [name for name in __all__ if name.startswith("P_") and "many" not in name]
    + ["leave", "log", "pinned", "progress", "safe_point"],
    "_api.task_farm": ["map"],
    "_api.files": ["open"],
    "_api.hooks": ["Operation", "add_hook", "remove_hook"],
    "_api.job_wide_calls": ["gather", "messages", "once"],
    "_cluster.executor": ["Cluster"],
    "_cluster.run": ["run"],
    "_api.steps": ["steps"],
    "_api.store": ["Store"],
    "_observe.saved_state": ["Checkpoint", "load_checkpoint"],
    "_api.keys": ["vp_of"],
    "_space.vpset": ["VpSet"],
    "_codec": ["register_type"],
}


def _load(name: str) -> object:
    from importlib import import_module

    if name in ("errors", "linalg", "testing"):
        return import_module(f"phoenix.{name}")
    for home, names in _HOMES.items():
        if name in names:
            value = getattr(import_module(f"phoenix.{home}"), name)
            globals()[name] = value
            return value
    raise AttributeError(f"module 'phoenix' has no attribute {name!r}")


if not TYPE_CHECKING:  # or type checkers would accept any name
    __getattr__ = _load

    def __dir__():
        return [*__all__, "open"]


del TYPE_CHECKING
