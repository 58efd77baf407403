"""The functions with which programs send and receive many messages at once, as arrays."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from phoenix._api import hooks
from phoenix._api.batch_arguments import checked_values, checked_vps
from phoenix._api.combining import combined
from phoenix._codec import decode
from phoenix._runtime.current import current_using_state
from phoenix._space.vpset import VpSet
from phoenix._tags import stored_as
from phoenix._transport.batch_frame import Array, arrays_of, frames_of
from phoenix._transport.frame import TO_EACH, Frame
from phoenix._transport.interface import PendingSend

_SEND_MANY = hooks.OperationKind("P_send_many", hooks.size_of_argument(1))
_RECV_MANY = hooks.OperationKind("P_recv_many", hooks.size_of_received)


@stored_as("phoenix.runtime.api:P_send_many")
async def P_send_many(
    vps: ArrayLike, values: ArrayLike, combine: Literal["sum", "prod", "min", "max"] | None = None
) -> None:
    """Send `values[i]` to the vp `vps[i]`, for each `i` in order. Each is a message of its own.

    With `combine`, the values for the same vp are first combined into one message. On return the
    caller may change both arrays.
    """
    if hooks.HOOKS and hooks.should_wrap():
        return await hooks.call_with_hooks(_SEND_MANY, P_send_many, vps, values, combine)
    peer = current_using_state("P_send_many")
    await peer.waiting.pace()
    if not peer.membership.is_active:
        await peer.replay.catch_up()
    dests = checked_vps(vps)
    rows = checked_values(values, len(dests))
    if combine is not None:
        dests, rows = combined(dests, rows, combine)
    frames = frames_of(peer.calls.finished, dests, rows)
    # Nothing is awaited between the frames, so a cancelled call has sent all of them or none.
    pending_sends: list[PendingSend] = []
    with peer.lock:
        for frame in frames:
            if peer.membership.is_active:
                pending_sends += peer.delivery.send_batch(frame, borrowed=combine is None)
            else:
                peer.replay.defer(frame)
    peer.waiting.note_activity()
    if pending_sends:
        await peer.waiting.written(pending_sends)
    return None


@stored_as("phoenix.runtime.api:P_recv_many")
async def P_recv_many() -> tuple[Any, Any]:
    """Wait for messages to vps that this peer owns, and return one or more as `(vps, values)`.

    Both are arrays, with one row for each message. A broadcast comes as it does from `P_recv`.
    """
    if hooks.HOOKS and hooks.should_wrap():
        return await hooks.call_with_hooks(_RECV_MANY, P_recv_many)
    peer = current_using_state("P_recv_many")
    if not peer.membership.is_active:
        await peer.replay.catch_up()
    ready = peer.mailbox.ready
    await peer.waiting.until(
        lambda: ready.count and not peer.migration.must_stay_at_safe_point(),
        lambda: f"waits in P_recv_many, owning {peer.holdings.owned}",
    )
    with peer.lock:
        frame = ready.popleft()
        if frame.dest == TO_EACH:
            frame = peer.mailbox.with_following(frame)
    peer.idle.note_first_receive()
    return as_batch(frame)


def as_batch(frame: Frame) -> tuple[Any, Any]:
    """Return what a program that receives in batches gets for `frame`."""
    if frame.dest == TO_EACH:
        return arrays_of(frame)
    message = decode(frame.body, frame.buffers)
    if isinstance(frame.dest, VpSet):
        return frame.dest, message
    return np.array([frame.dest], np.uint64), _one_row(message)


def _one_row(message: Any) -> Array:
    """Return an array whose only row is `message`. It holds an object if nothing else is exact."""
    kind = type(message)
    if kind is np.ndarray:
        row: Array = message[np.newaxis]
        return row
    if kind is int and -(2**63) <= message < 2**63:
        return np.array([message], np.int64)
    is_numpy_scalar = isinstance(message, np.generic) and not isinstance(message, str | bytes)
    if kind in (bool, float, complex) or is_numpy_scalar:
        return np.array([message])
    row = np.empty(1, object)
    row[0] = message
    return row
