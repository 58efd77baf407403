"""Runs one collective's coroutine for the blocking driver, as a blocking or a non-blocking call."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeAlias

from phoenix import _codec as codec
from phoenix._comm.blocking.driver import COLLECTIVE, BlockingContext
from phoenix._comm.collectives.channel import Channel, Envelope
from phoenix._comm.request import CoroutineRequest
from phoenix._transport.frame import DirectFrame
from phoenix._transport.interface import PendingSend

# Makes the coroutine of a collective from its channel.
CollectiveBody: TypeAlias = Callable[[Channel], Coroutine[Any, Any, Any]]


class CollectiveRequest(CoroutineRequest):
    """One collective on this rank. Its channel sends and waits through it, as the `Carrier`.

    The coroutine always runs with the driver's lock held.
    """

    # A step may run on any thread, so even a SystemExit must be kept for the caller.
    _CAUGHT = BaseException

    context: BlockingContext
    _pending: PendingSend | None = None  # the send that the coroutine waits for, if any
    _awaited_key: int | None = None  # the posted buffer that it waits for, if any
    _steps_when_idle = 0  # how many steps it had taken at the last idle tick
    _has_shown_signature = False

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
        text = super().why().removeprefix(f"rank {self.rank} waits ")
        return f"{text}{self.context.where}"

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value if self._convert is None else self._convert(self.value)

    # For the driver.

    def on_written(self) -> None:
        if (self._pending is not None and self._pending.written) or (
            self._awaited_key is not None and self.driver.is_filled(self._awaited_key)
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
        if self._is_woken:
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
        context = self.context
        frame = DirectFrame(COLLECTIVE, context.id, 0, body, buffers)
        pending = self.driver.send_frame(context.members[dest], frame)
        if buffers and not give:
            await self._until_written(pending, dest)

    async def transmit_to_all(self, envelope: Envelope) -> None:
        body, buffers = codec.encode(envelope[:])
        context, pending_sends = self.context, {}
        for rank, member in enumerate(context.members):
            if rank != self.rank:
                frame = DirectFrame(COLLECTIVE, context.id, 0, body, buffers)
                pending_sends[rank] = self.driver.send_frame(member, frame)
        if buffers:
            for rank, pending in pending_sends.items():
                await self._until_written(pending, rank)

    def write(self, dest: int, key: int, data: memoryview) -> Awaitable[None]:
        """Write straight into the buffer that `dest` has posted under `key`."""
        return self._until_written(self.driver.write(self.context.members[dest], key, data), dest)

    async def until_filled(self, key: int, source: int) -> None:
        """Wait until `source` has filled the buffer that this rank posted under `key`."""
        self._awaited_key = key
        while not self.driver.is_filled(key):
            await self.wait(self, lambda: f"for the data of rank {source}")
        self._awaited_key = None

    async def _until_written(self, pending: PendingSend | None, dest: int) -> None:
        if pending is None:
            return
        self._pending, pending.awaited = pending, True
        try:
            while not pending.written:
                await self.wait(self, lambda: f"for rank {dest} to read")
        finally:
            self._pending = None
            pending.detach()

    def _begin(self, body: CollectiveBody) -> None:
        context, failures = self.context, self.driver.failures
        channel = Channel(self, context.collectives)
        self._number = channel.number
        failures.running[context.id, channel.number] = self
        self._coroutine = body(channel)
        self.step()
        if failures.failed and not self.done:
            error = failures.known_error(context, self._number, only_mismatch=True)
            if error is not None:
                self.interrupt(error)
                self.driver.run_ready()

    def _finish(self) -> None:
        driver = self.driver
        is_open = not driver.engine.is_closed
        try:
            self.error = driver.failures.ended(self.context, self._number, self.error, is_open)
        finally:
            # This comes last, because a caller that sees `done` reads the outcome without the lock.
            self.done, self._why = True, str
