"""Runs one collective's coroutine for the blocking driver, as a blocking or a non-blocking call."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from phoenix import _codec as codec
from phoenix._comm.blocking.buffer_keys import KEY_BODY, NO_KEY
from phoenix._comm.blocking.diagnoses import root_advice
from phoenix._comm.blocking.driver import BlockingContext
from phoenix._comm.blocking.purposes import COLLECTIVE, KEY
from phoenix._comm.collectives.channel import Channel, Envelope, new_envelope
from phoenix._comm.request import CoroutineRequest
from phoenix._transport.frame import DirectFrame
from phoenix._transport.framing import Decoder
from phoenix._transport.interface import PendingSend

# Makes the coroutine of a collective from its channel.
CollectiveBody: TypeAlias = Callable[[Channel], Coroutine[Any, Any, Any]]

# The rank in a channel's description of its wait, which is a rank of the communicator.
_AWAITED_RANK = re.compile(r"(?<=^for rank )\d+(?= in collective)")


class CollectiveRequest(CoroutineRequest):
    """One collective on this rank. Its channel sends and waits through it, as the `Carrier`.

    It is also the channel's `BufferPoster`. The coroutine always runs with the driver's lock held.
    """

    # A step may run on any thread, so even a SystemExit must be kept for the caller.
    _CAUGHT = BaseException

    context: BlockingContext
    _pending: PendingSend | None = None  # the send that the coroutine waits for, if any
    _awaited_key: int | None = None  # the posted buffer that it waits for, if any
    _posted_keys: tuple[int, ...] = ()
    _next_key = NO_KEY  # of the memory in which the next message's array is to land
    _steps_when_idle = 0  # how many steps it had taken at the last idle tick
    _has_shown_signature = False
    _sent_already = 0  # how many of its next messages the fast path has sent

    def __init__(
        self, context: BlockingContext, convert: Callable[[Any], Any] | None = None
    ) -> None:
        """`result` applies `convert` to the collective's value, on the program's thread."""
        self.context, self.driver = context, context.driver
        self.rank, self.size, self.network = context.rank, context.size, context.network
        self._run_queue = context.driver.run_queue
        self._convert = convert

    # For the program's threads.

    def start(self, body: CollectiveBody) -> None:
        """Begin the collective. It goes on by itself, on whichever thread reads its messages."""
        with self.driver.engine.entered():
            self._begin(body)
        if self.done and self.error is not None:
            raise self.error

    def run(self, body: CollectiveBody) -> Any:
        """Run the collective to its end. Its steps and any user's reduction run on this thread."""
        driver = self.driver
        lock = driver.engine.entered()
        self._is_stepped_by_caller = True
        is_woken = partial(getattr, self, "_is_woken")  # cheaper to poll than a method
        try:
            with lock:
                self._begin(body)
            while not self.done:
                driver.engine.wait(is_woken, self.why)
                with lock:
                    self.step()
        except BaseException:
            # A signal handler has raised. Other ranks still depend on this collective, so it goes
            # on in the background.
            with lock:
                self._is_stepped_by_caller = self._is_woken = False
                if self in driver.failures.running.values():
                    self.set()
                    driver.run_ready()
            raise
        if self.error is not None:
            raise self.error
        return self.value

    def why(self) -> str:
        """Describe the wait in world ranks, as the rest of a deadlock report does."""
        context = self.context
        text = super().why().removeprefix(f"rank {self.rank} waits ")
        text = _AWAITED_RANK.sub(lambda rank: str(context.members[int(rank[0])]), text)
        if context.is_joint:
            signature = context.collectives.recent.get(self._number, "")
            return f"{text}{context.where}{root_advice(signature)}"
        return f"{text}{context.where}"

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value if self._convert is None else self._convert(self.value)

    # For the driver.

    def on_written(self) -> None:
        if (self._pending is not None and self._pending.written) or (
            self._awaited_key is not None and self.driver.transfers.is_filled(self._awaited_key)
        ):
            self.set()

    def on_idle(self) -> bool:
        """Look for the reason why this collective waits, after a tick in which no frame came.

        The collective counts as stalled from its second such tick in one wait. It then fails if it
        has failed on another rank. Otherwise it asks its neighbours to check that they called the
        same thing. Returns True if it is stalled and only another rank can make it go on.
        """
        if self._steps_when_idle != self._steps:
            self._steps_when_idle = self._steps
            return False
        keys = self.driver.buffer_keys.get((self.context.id, self._number))
        if self._is_woken or (keys is not None and keys.is_waiting):
            return False
        context, failures = self.context, self.driver.failures
        error = failures.known_error(context, self._number, only_mismatch=False)
        if error is not None and self._pending is None:
            self.interrupt(error)
            return False
        signature = context.collectives.recent.get(self._number)
        if signature and not self._has_shown_signature:
            self._has_shown_signature = True
            failures.stalled(context, self._number, signature)
        return True

    # For the channel and the algorithms. Ranks are those of the communicator.

    async def transmit(self, dest: int, envelope: Envelope, give: bool) -> None:
        body, buffers = codec.encode(envelope[:])  # the slice is a plain tuple
        key, self._next_key = self._next_key, NO_KEY
        pending = self._send(dest, DirectFrame(COLLECTIVE, self.context.id, 0, body, buffers, key))
        if buffers and not give:
            await self._until_written(pending, dest)

    async def transmit_to_all(self, envelope: Envelope) -> None:
        body, buffers = codec.encode(envelope[:])
        frame = DirectFrame(COLLECTIVE, self.context.id, 0, body, buffers)
        others = (rank for rank in range(self.size) if rank != self.rank)
        pending_sends = {rank: self._send(rank, frame) for rank in others}
        if buffers:
            for rank, pending in pending_sends.items():
                await self._until_written(pending, rank)

    def expect(self, source: int, place: memoryview | None) -> None:
        context, sender = self.context, self.context.members[source]
        index, key = self.driver.buffer_keys_of(context, self._number).post(sender, place)
        body = KEY_BODY.pack(self._number, index, key)
        self.driver.send_frame(sender, DirectFrame(KEY, context.id, 0, body))

    async def aim(self, dest: int) -> None:
        keys = self.driver.buffer_keys_of(self.context, self._number)
        self._next_key = await keys.next_key(self.context.members[dest], self)

    def post(self, buffer: memoryview) -> int:
        """Let another rank `write` into `buffer` until this collective ends, and return the key."""
        key = self.driver.transfers.post(np.frombuffer(buffer, np.uint8).data)  # a new object
        self._posted_keys += (key,)
        return key

    def write(self, dest: int, key: int, data: memoryview) -> Awaitable[None]:
        """Write straight into the buffer that `dest` has posted under `key`."""
        pending = self.driver.transfers.write(self.context.members[dest], key, data)
        return self._until_written(pending, dest)

    async def until_filled(self, key: int, source: int) -> None:
        """Wait until `source` has filled the buffer that this rank posted under `key`."""
        self._awaited_key = key
        while not self.driver.transfers.is_filled(key):
            await self.wait(self, lambda: f"for the data of rank {self.context.members[source]}")
        self._awaited_key = None

    def _send(self, dest: int, frame: DirectFrame) -> PendingSend | None:
        if self._sent_already:
            self._sent_already -= 1
            return None
        return self.driver.send_frame(self.context.members[dest], frame)

    async def _until_written(self, pending: PendingSend | None, dest: int) -> None:
        if pending is None:
            return
        self._pending, pending.awaited = pending, True
        try:
            while not pending.written:
                await self.wait(self, lambda: f"for rank {self.context.members[dest]} to read")
        finally:
            self._pending = None
            pending.detach()

    def _begin(self, body: CollectiveBody) -> None:
        context, failures = self.context, self.driver.failures
        channel = Channel(self, context.collectives, self)
        self._number = channel.number
        failures.running[context.id, channel.number] = self
        if self.driver.unfinished:
            self._take_over()
        self._coroutine = body(channel)
        self.step()
        if failures.failed and not self.done:
            error = failures.known_error(context, self._number, only_mismatch=True)
            if error is not None:
                self.interrupt(error)
                self.driver.run_ready()

    def _take_over(self) -> None:
        """If the fast path has begun this collective, have its steps repeated without effect."""
        context = self.context
        self._sent_already, received = self.driver.unfinished.pop(context.id, (0, []))
        for frame in Decoder().feed(b"".join(received)):
            context.collectives.deliver(new_envelope(codec.decode(frame.body, frame.buffers)))

    def _finish(self) -> None:
        driver = self.driver
        is_open = not driver.engine.is_closed
        try:
            if keys := driver.buffer_keys.pop((self.context.id, self._number), None):
                keys.withdraw(has_failed=self.error is not None)
            if self._posted_keys and self.error is not None:  # the program gets its buffers back
                driver.transfers.single_copy.revoke_locations()
                for key in self._posted_keys:
                    driver.transfers.withdraw(key)
            self.error = driver.failures.ended(self.context, self._number, self.error, is_open)
        finally:
            # This comes last, because a caller that sees `done` reads the outcome without the lock.
            self.done, self._why = True, str


def abandon_unfinished(context: BlockingContext, error: BaseException) -> None:
    """If the fast path has begun a collective and `error` came before Python took it over, fail it.

    Otherwise the context's next collective would be taken for the rest of that one.
    """

    async def fail(channel: Channel) -> None:
        raise error

    if context.id in context.driver.unfinished:
        with suppress(type(error)):
            CollectiveRequest(context).run(fail)
