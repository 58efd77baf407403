"""Runs the coroutines of the collectives without trio, and spreads news of their failures.

A mismatch is found by whichever rank's ledger meets it, and must not leave the others waiting:

- A rank whose collective fails tells every member, and ignores what still comes for it.
- A mismatch fails that collective on every rank that has not finished it. Any other error fails it
  only where it then stalls, since it may have come after the failed rank had done its part.
- A stalled rank shows its signature to its two neighbours, which finds a mismatch in which nobody
  sends.
- A mismatch that all ranks have got past is raised at the end of the next collective.
"""

from __future__ import annotations

import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any

from phoenix import _codec as codec
from phoenix._comm.collectives.channel import Channel, Envelope, Ledger
from phoenix._comm.spill_store import SpillStore
from phoenix._transport.frame import DirectFrame
from phoenix._transport.interface import PendingSend
from phoenix.errors import MismatchError
from phoenix.mpi._engine.activity import Activity
from phoenix.mpi._engine.header import COLLECTIVE, NOTICE
from phoenix.mpi._objects.errors import ERR_NOT_SAME, ERR_OTHER, MPIError
from phoenix.mpi._objects.status import Status

if TYPE_CHECKING:
    from phoenix.mpi._engine.context import Context

Operate = Callable[[Channel], Coroutine[Any, Any, Any]]

_SHOWN, _FAILED, _STRAYED = range(3)


class Roll:
    """A context's collectives, by number. Every method needs the lock."""

    def __init__(self, spill_store: SpillStore) -> None:
        self.ledger = Ledger(spill_store)
        self.running: dict[int, Collective] = {}
        self.failures: dict[int, tuple[int, str]] = {}  # the class of the error, and its words
        self.stray: tuple[int, str] | None = None  # a mismatch that no rank has raised

    def deliver(self, context: Context, envelope: Envelope) -> None:
        number = envelope[0]
        if number in self.failures and number < self.ledger.count and number not in self.running:
            return
        try:
            self.ledger.deliver(envelope)
        except MismatchError as error:
            self._on_mismatch(context, number, str(error))

    def on_notice(self, context: Context, notice: tuple[Any, ...]) -> None:
        subject, number, *details = notice
        if subject == _SHOWN:
            source, theirs = details
            if self.ledger.recent.get(number, theirs) != theirs and number not in self.failures:
                error = self.ledger.stray((number, source, 0, theirs, None, None))
                self._on_mismatch(context, number, str(error))
            return
        error_class, text = details
        if subject == _STRAYED and number < self.ledger.count and number not in self.running:
            return
        self.failures.setdefault(number, (error_class, text))
        if self.stray is not None and self.stray[0] == number and subject == _FAILED:
            self.stray = None
        if error_class == ERR_NOT_SAME and number in self.running:
            self.running[number].interrupt(MPIError(error_class, text))

    def tell(self, context: Context, subject: int, number: int, failure: tuple[int, str]) -> None:
        self.failures[number] = failure
        for rank in range(context.size):
            if rank != context.rank:
                context.post(rank, (subject, number, *failure), purpose=NOTICE)

    def _on_mismatch(self, context: Context, number: int, text: str) -> None:
        if number in self.running:
            self.running[number].interrupt(MPIError(ERR_NOT_SAME, text))
        else:
            self.stray = self.stray or (number, text)
            self.tell(context, _STRAYED, number, (ERR_NOT_SAME, text))


class Collective(Activity):
    """One collective on this rank: the `Link` under its channel, and the only signal of that."""

    done = False
    value: Any = None
    error: BaseException | None = None
    _is_woken = False
    _pending_send: PendingSend | None = None
    _key: int | None = None
    _quiet_spells = 0
    _has_shown = False
    _interruption: MPIError | None = None

    def __init__(self, context: Context, finish: Callable[[Any], Any] | None = None) -> None:
        self.context, self.engine = context, context.engine
        self.rank, self.size, self.network = context.rank, context.size, context.network
        self._finish = finish
        self._why: Callable[[], str] = str

    def start(self, operate: Operate) -> None:
        """It goes on by itself, on whichever thread its messages arrive."""
        self._is_attended = False
        with self.engine.entered():
            self._begin(operate)
        if self.error is not None:
            self.result()

    def run(self, operate: Operate) -> Any:
        """All of it runs on this thread, and so does any function of the program's."""
        engine = self.engine
        lock = engine.entered()
        self._is_attended = True
        try:
            with lock:
                self._begin(operate)
            while not self.done:
                engine.wait(self._may_go_on, self.why)
                with lock:
                    self._resume()
        except BaseException:
            with lock:  # a signal handler has raised, and other ranks still depend on this
                self._is_attended = self._is_woken = False
                if self in engine.collectives:
                    self.set()
            raise
        return self.result()

    def is_done(self) -> bool:
        return self.done

    def why(self) -> str:
        text = self._why().removeprefix(f"rank {self.rank} waits ")
        return f"{text}{self.context.where}"

    def describe(self, status: Status) -> None:
        status._fill()

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value if self._finish is None else self._finish(self.value)

    # For the engine and the roll, with the lock.

    def interrupt(self, error: MPIError) -> None:
        self._interruption = self._interruption or error
        self.set()

    def on_written(self) -> None:
        if (self._pending_send is not None and self._pending_send.written) or (
            self._key is not None and self.engine.has_landed(self._key)
        ):
            self.set()

    def on_quiet(self) -> bool:
        """Nothing has come for a while. Say whether there is nothing left to try."""
        self._quiet_spells += 1
        if self._quiet_spells == 1 or self._is_woken:
            return False
        roll = self.context.roll
        if self._number in roll.failures and self._pending_send is None:
            self.interrupt(MPIError(*roll.failures[self._number]))
            return False
        if not self._has_shown and (signature := roll.ledger.recent.get(self._number)):
            self._has_shown = True
            for rank in {(self.rank + 1) % self.size, (self.rank - 1) % self.size}:
                shown = _SHOWN, self._number, self.rank, signature
                self.context.post(rank, shown, purpose=NOTICE)
        return True

    # For the channel.

    async def transmit(self, dest: int, envelope: Envelope, give: bool) -> None:
        body, buffers = codec.encode(envelope)
        context = self.context
        frame = DirectFrame(COLLECTIVE, context.number, 0, body, buffers)
        pending = self.engine.post(context.members[dest], frame)
        if buffers and not give:
            await self._written(pending, dest)

    async def transmit_to_all(self, envelope: Envelope) -> None:
        others = [rank for rank in range(self.size) if rank != self.rank]
        pending_sends = [self.context.post(rank, envelope, True, COLLECTIVE) for rank in others]
        for rank, pending in zip(others, pending_sends, strict=True):
            await self._written(pending, rank)

    def land(self, dest: int, key: int, data: memoryview) -> Awaitable[None]:
        """Write into the memory that `dest` has exposed as `key`."""
        return self._written(self.engine.land(self.context.members[dest], key, data), dest)

    async def landed(self, key: int, source: int) -> None:
        self._key = key
        while not self.engine.has_landed(key):
            await self.wait(self, lambda: f"for the data of rank {source}")
        self._key = None

    def new_signal(self) -> Collective:
        return self

    def set(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            if not self._is_attended:
                self.engine.soon(self._resume)

    @types.coroutine
    def wait(self, signal: Any, why: Callable[[], str]) -> Generator[None, None, None]:
        self._why = why
        yield

    async def _written(self, pending: PendingSend | None, dest: int) -> None:
        if pending is None:
            return
        self._pending_send, pending.awaited = pending, True
        try:
            while not pending.written:
                await self.wait(self, lambda: f"for rank {dest} to read")
        finally:
            self._pending_send = None
            pending.detach()

    def _may_go_on(self) -> bool:
        return self._is_woken

    def _begin(self, operate: Operate) -> None:
        roll = self.context.roll
        channel = Channel(self, roll.ledger)
        self._number = channel.number
        roll.running[channel.number] = self
        self.engine.collectives[self] = None
        self._coroutine = operate(channel)
        self._resume()
        failure = roll.failures.get(self._number)
        if failure is not None and failure[0] == ERR_NOT_SAME and not self.done:
            self.interrupt(MPIError(*failure))

    def _resume(self) -> None:
        if self.done:
            return
        self._quiet_spells = 0
        self._is_woken = True  # so that it is not resumed inside itself
        try:
            if self._interruption is None:
                self._coroutine.send(None)
            else:
                self._coroutine.throw(self._interruption)
        except StopIteration as stop:
            self.value = stop.value
        except MismatchError as error:
            self.error = MPIError(ERR_NOT_SAME, str(error))
        except BaseException as error:
            self.error = error
        else:
            self._is_woken = False
            return
        self._end()

    def _end(self) -> None:
        roll, error = self.context.roll, self.error
        if error is None and roll.stray is not None:
            self.error, roll.stray = MPIError(ERR_NOT_SAME, roll.stray[1]), None
        self.done, self._why = True, str  # from here, its caller may read it without the lock
        del roll.running[self._number], self.engine.collectives[self]
        if error is not None:
            roll.ledger.open.pop(self._number, None)
            roll.ledger.take_early(self._number)
            if not self.engine.is_closed:
                roll.tell(self.context, _FAILED, self._number, self._account(error))

    def _account(self, error: BaseException) -> tuple[int, str]:
        failed = f"the collective failed on rank {self.rank}"
        if not isinstance(error, MPIError):
            return ERR_OTHER, f"{failed} with {error!r:.300}"
        if error.detail.startswith(("the collective failed", "ranks disagree")):
            return error.Get_error_class(), error.detail
        return error.Get_error_class(), f"{failed}: {error.detail}"
