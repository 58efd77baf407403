"""How a public function finds the peer that the calling task belongs to."""

from collections.abc import Callable
from contextvars import ContextVar

from phoenix._runtime.peer import PEER as PEER
from phoenix._runtime.peer import Peer
from phoenix.errors import UsageError

# What to call when this task uses stores, messages or claims. See `watch_this_task`.
ON_STATE_USE: ContextVar[Callable[[], None] | None] = ContextVar("phoenix watcher", default=None)


def current(caller: str) -> Peer:
    """Return the calling task's peer, or raise a UsageError that names the function `caller`."""
    peer = PEER.get(None)
    if peer is None:
        raise outside_a_job(caller)
    return peer


def current_using_state(caller: str) -> Peer:
    """Return the calling task's peer, for a function that uses stores, messages or claims.

    Unlike `current`, this also calls the callback that `watch_this_task` has set.
    """
    peer = PEER.get(None)
    if peer is None:
        raise outside_a_job(caller)
    if (on_use := ON_STATE_USE.get()) is not None:
        on_use()
    return peer


def watch_this_task(on_use: Callable[[], None] | None) -> None:
    """Call `on_use` when this task, or one that it starts, uses stores, messages or claims.

    A checkpoint saves those as they are, so code that has used them cannot simply be run again
    from an earlier point. None ends the watching.
    """
    ON_STATE_USE.set(on_use)


def outside_a_job(caller: str) -> UsageError:
    return UsageError(
        f"{caller} was called outside phoenix.run; call it from the async function that you pass "
        "to phoenix.run or cluster.run"
    )
