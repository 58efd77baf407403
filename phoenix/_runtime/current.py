"""The peer that the calling task belongs to. A simulation has many in one process."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast

from phoenix.errors import UsageError

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer

PEER: ContextVar[Peer] = ContextVar("phoenix peer")


def current(caller: str) -> Peer:
    peer = PEER.get(None)
    if peer is None:
        raise outside_a_job(caller)
    return peer


class _Watched:
    def __init__(self, peer: Peer, on_use: Callable[[], None]) -> None:
        vars(self).update(_peer=peer, _on_use=on_use)

    def __getattr__(self, name: str) -> Any:
        if name in ("shards", "post", "mailbox", "claim"):
            self._on_use()
        return getattr(self._peer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._peer, name, value)


def watch_this_task(on_use: Callable[[], None] | None) -> None:
    """Call `on_use` when this task, or one that it starts, uses stores, messages or claims.

    A checkpoint saves those as they are, so code that has used them cannot simply be run again.
    Only these tasks pay for the watching.
    """
    peer: Any = PEER.get()
    if isinstance(peer, _Watched):
        peer = peer._peer
    PEER.set(peer if on_use is None else cast("Peer", _Watched(peer, on_use)))


def outside_a_job(caller: str) -> UsageError:
    return UsageError(
        f"{caller} was called outside phoenix.run; call it from the async function that you pass "
        "to phoenix.run"
    )
