"""What a peer assumes about where it runs. The simulation replaces it."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import trio

from phoenix._address import Address
from phoenix._runtime.cores import within_quota
from phoenix._runtime.failure import Ending
from phoenix._runtime.launch import Launch

Result = TypeVar("Result")


class Machine:
    # Tasks that never block still let others run this often. A trio checkpoint costs as much as
    # a message, so there is not one for each.
    time_slice_s = 0.004
    # A receiver polls this long before it sleeps, since waking costs five times the latency.
    spin_s = 0.0005
    # A busy peer collects its reports for this long, and sends them together.
    batch_s = 0.02

    def cores(self) -> int:
        if hasattr(os, "sched_getaffinity"):
            # A peer bound to one core shares the host with peers bound to the others.
            with suppress(OSError):
                usable = os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid())
                return within_quota(len(usable))
        return within_quota(os.cpu_count() or 1)

    def identity(self) -> tuple[str, int]:
        return socket.gethostname(), os.getpid()

    async def contacts(self, launch: Launch) -> list[Address]:
        assert launch.contacts is not None
        return await self.blocking(launch.contacts)

    async def blocking(self, fn: Callable[[], Result]) -> Result:
        return await trio.to_thread.run_sync(fn, thread_name="phoenix disk", abandon_on_cancel=True)

    async def computed(self, peer: int, amount: float, seconds: float) -> float:
        """The time to count for `amount` of work that took `seconds` by the wall clock."""
        return seconds

    def tidy(self) -> None:
        """A generation has ended, and its state is garbage."""

    def began_leaving(self) -> None:
        """Called from any thread."""

    def ended(self, ending: Ending) -> None:
        """Called from any thread, perhaps while `main` still computes."""
