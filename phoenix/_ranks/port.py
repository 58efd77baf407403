"""How an operation waits, and how it reaches other peers."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any, Protocol

import trio

from phoenix._comm.collectives import channel
from phoenix._ranks.switchboard import Message
from phoenix._runtime.work import Call, Signal
from phoenix._space.vpset import VpSet


class Port(Protocol):
    @property
    def cancellable(self) -> bool:
        """Whether a wait can be given up."""

    def new_signal(self) -> channel.Signal: ...

    def wait(self, signal: Any, why: Callable[[], str]) -> Awaitable[None]:
        """Wait until `signal` is set, and clear it."""

    def send(self, dest: int | VpSet, message: Message) -> Awaitable[None]:
        """Send before any wait. On return, the message's arrays are free again."""

    def let_others_run(self) -> Awaitable[None]:
        """For operations that never wait, so that a loop of them cannot starve the peer."""


class TaskPort:
    """The port of a rank's own task. It adds up the time that the rank did not spend computing."""

    cancellable = True
    new_signal = Signal

    def __init__(self, call: Call, missed: Callable[[], None]) -> None:
        self.waited_s = 0.0
        self._call = call
        self._missed = missed

    async def wait(self, signal: Signal, why: Callable[[], str]) -> None:
        started = perf_counter()
        try:
            await self._call.wait(signal, why)
        except trio.Cancelled:
            self._missed()
            raise
        finally:
            self.waited_s += perf_counter() - started

    async def send(self, dest: int | VpSet, message: Message) -> None:
        started = perf_counter()
        await self._call.send(dest, message)
        self.waited_s += perf_counter() - started

    async def let_others_run(self) -> None:
        started = perf_counter()
        await self._call.safe_point()
        self.waited_s += perf_counter() - started
