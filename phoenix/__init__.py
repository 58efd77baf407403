"""Message passing for Python where machines come and go."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from phoenix.errors import (
        CheckpointError,
        DeadlockError,
        JobError,
        JoinError,
        MismatchError,
        NotOwnedError,
        NotSendableError,
        PhoenixError,
        ProtocolError,
        RemoteError,
        UsageError,
    )
    from phoenix.ranks import ANY, Comm, Rank, run_ranks
    from phoenix.runtime.api import (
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
    from phoenix.runtime.farm import map
    from phoenix.runtime.hooks import Operation, add_hook, remove_hook
    from phoenix.runtime.jobwide import gather, messages, once
    from phoenix.runtime.process import run
    from phoenix.runtime.store import Store
    from phoenix.space.keys import vp_of
    from phoenix.space.vpset import VpSet
    from phoenix.wire.codec import register_type

__all__ = [
    "ANY",
    "CheckpointError",
    "Comm",
    "DeadlockError",
    "JobError",
    "JoinError",
    "MismatchError",
    "NotOwnedError",
    "NotSendableError",
    "Operation",
    "P_broadcast",
    "P_get_assigned_vps",
    "P_recv",
    "P_send",
    "P_set_assigned_vps",
    "PhoenixError",
    "ProtocolError",
    "Rank",
    "RemoteError",
    "Store",
    "UsageError",
    "VpSet",
    "add_hook",
    "gather",
    "leave",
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
    "vp_of",
]

# Names load on first use, so that a launcher starts without trio and a peer without NumPy.
_HOMES = {
    "errors": [name for name in __all__ if name.endswith("Error")],
    "ranks": ["ANY", "Comm", "Rank", "run_ranks"],
    "runtime.api": [name for name in __all__ if name.startswith("P_")]
    + ["leave", "log", "pinned", "progress", "safe_point"],
    "runtime.farm": ["map"],
    "runtime.hooks": ["Operation", "add_hook", "remove_hook"],
    "runtime.jobwide": ["gather", "messages", "once"],
    "runtime.process": ["run"],
    "runtime.store": ["Store"],
    "space.keys": ["vp_of"],
    "space.vpset": ["VpSet"],
    "wire.codec": ["register_type"],
}


def _load(name: str) -> Any:
    if name in ("linalg", "testing"):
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
        return __all__
