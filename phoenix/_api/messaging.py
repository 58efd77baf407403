"""The functions with which programs send, receive, claim vps, leave and log."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import Any, SupportsIndex

from phoenix._api import hooks
from phoenix._api.hooks import HOOKS
from phoenix._codec import decode, encode
from phoenix._runtime.current import ON_STATE_USE, PEER, current, current_using_state, outside_a_job
from phoenix._space.vpset import SPACE, VpSet, checked_vp
from phoenix._tags import stored_as
from phoenix._transport.frame import TO_EACH, USER, Frame
from phoenix.errors import UsageError

# Whether this task is inside pinned(). Another task's pin is something to wait for, not an error.
_IS_PINNED = ContextVar("phoenix pinned", default=False)

# These three functions check for hooks themselves, and two of them write out `current_using_state`
# and skip `Waiting.pace` when it has nothing to do. Each extra call would show in the latency.
_SEND = hooks.OperationKind("P_send", hooks.size_of_argument(1))
_BROADCAST = hooks.OperationKind("P_broadcast", hooks.size_of_argument(1))
_RECV = hooks.OperationKind("P_recv", hooks.size_of_received)


@stored_as("phoenix.runtime.api:P_send")
async def P_send(dest: SupportsIndex, msg: object) -> None:
    """Send `msg` to the vp `dest`. On return the caller may change `msg`."""
    if HOOKS and hooks.should_wrap():
        return await hooks.call_with_hooks(_SEND, P_send, dest, msg)
    peer = PEER.get(None)
    if peer is None:
        raise outside_a_job("P_send")
    if (on_use := ON_STATE_USE.get()) is not None:
        on_use()
    vp = dest if type(dest) is int and 0 <= dest < SPACE else checked_vp(dest)
    waiting = peer.waiting
    if perf_counter() >= waiting.yield_at or waiting.may_be_cancelled():
        await waiting.pace()
    if not peer.membership.is_active:
        await peer.replay.catch_up()
    body, buffers = encode(msg)
    with peer.lock:
        frame = Frame(USER, peer.calls.finished, vp, body, buffers)
        if not peer.membership.is_active:
            return peer.replay.defer(frame)
        pending = peer.delivery.send(vp, frame)
    if waiting.resting_task is not None:
        waiting.note_activity()
    if pending is not None:
        await waiting.written([pending])
    return None


@stored_as("phoenix.runtime.api:P_broadcast")
async def P_broadcast(vps: VpSet, msg: object) -> None:
    """Send `msg` to every vp of `vps`. Each owner gets one delivery for its part."""
    if HOOKS and hooks.should_wrap():
        return await hooks.call_with_hooks(_BROADCAST, P_broadcast, vps, msg)
    peer = current_using_state("P_broadcast")
    _check_set(vps, "P_broadcast")
    await peer.waiting.pace()
    if not peer.membership.is_active:
        await peer.replay.catch_up()
    body, buffers = encode(msg)
    with peer.lock:
        frame = Frame(USER, peer.calls.finished, vps, body, buffers)
        if not peer.membership.is_active:
            return peer.replay.defer(frame)
        pending_sends = peer.delivery.broadcast(vps, frame)
    peer.waiting.note_activity()
    if pending_sends:
        await peer.waiting.written(pending_sends)
    return None


@stored_as("phoenix.runtime.api:P_recv")
async def P_recv() -> tuple[Any, Any]:
    """Wait for a message to a vp that this peer owns, and return `(dest, msg)`.

    For a broadcast, `dest` is a VpSet.
    """
    if HOOKS and hooks.should_wrap():
        return await hooks.call_with_hooks(_RECV, P_recv)
    peer = PEER.get(None)
    if peer is None:
        raise outside_a_job("P_recv")
    if (on_use := ON_STATE_USE.get()) is not None:
        on_use()
    membership, waiting, ready = peer.membership, peer.waiting, peer.mailbox.ready
    if not membership.is_active:
        await peer.replay.catch_up()
    if perf_counter() >= waiting.yield_at or waiting.may_be_cancelled():
        await waiting.pace()
    while True:
        seen = waiting.events
        if waiting.safe_point_is_due:
            peer.settle()
        if ready.count and not (membership.is_leaving and peer.migration.must_stay_at_safe_point()):
            if not peer.idle.has_received:
                peer.idle.note_first_receive()
            with peer.lock:
                frame = ready.popleft()
                if frame.buffers and frame.dest == TO_EACH:
                    return peer.mailbox.first_of(frame)
            return frame.dest, decode(frame.body, frame.buffers)
        if not waiting.spin(seen):
            await waiting.sleep(lambda: f"waits in P_recv, owning {peer.holdings.owned}")
        elif ready.count and not membership.is_leaving:
            continue
        await waiting.pace()


@stored_as("phoenix.runtime.api:P_get_assigned_vps")
def P_get_assigned_vps() -> VpSet:
    """The vps that this peer owns."""
    return current("P_get_assigned_vps").holdings.owned


@stored_as("phoenix.runtime.api:P_set_assigned_vps")
@hooks.operation
async def P_set_assigned_vps(vps: VpSet) -> None:
    """Own exactly `vps`. The first call turns automatic balancing off for the job.

    Missing vps are taken from their owners, with their state and waiting messages. Dropped ones
    have no owner until they are claimed. Of two overlapping claims, the later wins.
    """
    peer = current_using_state("P_set_assigned_vps")
    _check_set(vps, "P_set_assigned_vps")
    if _IS_PINNED.get():
        raise UsageError("P_set_assigned_vps moves vps, which pinned() forbids; call it outside")
    if not peer.membership.is_active:
        await peer.replay.catch_up()
    await peer.waiting.until(lambda: not peer.migration.pins, "waits to claim vps", safe=False)
    with peer.lock:
        if not peer.membership.is_active:
            return peer.replay.defer(vps)
        claim = peer.migration.claim(vps)
    return await peer.waiting.until(
        lambda: (
            peer.holdings.claims_granted >= claim and not peer.migration.must_stay_at_safe_point()
        ),
        f"waits in P_set_assigned_vps for {vps}",
    )


@stored_as("phoenix.runtime.api:safe_point")
@hooks.operation
async def safe_point() -> None:
    """Let Phoenix move vps to and from this peer now, as it may during `P_recv`."""
    peer = current("safe_point")
    if not peer.membership.is_active:
        await peer.replay.catch_up()
    peer.dispatcher.pump()
    await peer.waiting.until(
        lambda: not peer.migration.must_stay_at_safe_point(), "waits to hand over its vps"
    )


@stored_as("phoenix.runtime.api:pinned")
@contextmanager
def pinned() -> Iterator[None]:
    """Keep this peer's vps from changing during a `with` block, even at safe points.

    This covers the safe points of all the peer's tasks. A `messages()` loop does not end while the
    block is open.
    """
    peer = current("pinned")
    was_pinned = _IS_PINNED.get()
    _IS_PINNED.set(True)
    peer.migration.pin(1)
    try:
        yield
    finally:
        _IS_PINNED.set(was_pinned)
        peer.migration.pin(-1)


@stored_as("phoenix.runtime.api:leave")
@hooks.operation
async def leave() -> None:
    """Hand this peer's vps and state to the other peers and end it, as SIGTERM does.

    This normally never returns. Inside the function of a job-wide call it does return, and the peer
    leaves when its part of the call is done.
    """
    peer = current("leave")
    if _IS_PINNED.get():
        raise UsageError("leave() moves vps, which pinned() forbids; call it outside")
    peer.leave()
    if peer.calls.call is None:
        with peer.lock:
            peer.dispatcher.apply(peer.membership.park())
        await peer.waiting.until(lambda: False, "waits to hand over its vps")


@stored_as("phoenix.runtime.api:log")
def log(text: object) -> None:
    """Have every launcher show a line of text."""
    current("log").show({"event": "log", "text": str(text)})


@stored_as("phoenix.runtime.api:progress")
def progress(done: float, total: float) -> None:
    """Have every launcher that is on a terminal show a progress bar."""
    peer = current("progress")
    if not all(hasattr(number, "__float__") for number in (done, total)):
        raise TypeError(f"progress takes two numbers, not {done!r:.40} and {total!r:.40}")
    peer.report_progress(float(done), float(total))


def _check_set(vps: object, caller: str) -> None:
    if not isinstance(vps, VpSet):
        raise TypeError(
            f"{caller} takes a VpSet, not {type(vps).__name__}; build one with VpSet.of or "
            "VpSet.range"
        )
