"""What a peer needs from the computer that it runs on. The simulation replaces it."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import trio

from phoenix._address import Address
from phoenix._protocol.lifecycle import Ending
from phoenix._runtime.host.cores import within_quota
from phoenix._runtime.host.free_memory import free_bytes
from phoenix._runtime.launch_settings import Launch

Result = TypeVar("Result")


class Machine:
    """Cores, threads and timing, and hooks that a launcher's peer or a simulated one overrides."""

    # Tasks that never block still let others run this often. A trio checkpoint costs as much as
    # a message, so there is not one for each.
    time_slice_s = 0.004
    # A receiver polls this long before it sleeps, since waking costs five times the latency.
    spin_s = 0.0005
    # A busy peer collects its reports for this long, and sends them together.
    batch_s = 0.02
    # An item of `map` can kill this peer alone, which is not so if peers share a process.
    items_can_crash = True
    # A `steps` loop takes snapshots of its state for at most this share of the time.
    snapshot_share = 0.02
    # Check `steps` loops thoroughly, and make what is found an error and not a warning.
    is_strict = False

    def cores(self) -> int:
        """How many cores the peers on this host have between them."""
        if hasattr(os, "sched_getaffinity"):
            # A peer bound to one core shares the host with peers bound to the others.
            with suppress(OSError):
                usable = os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid())
                return within_quota(len(usable))
        return within_quota(os.cpu_count() or 1)

    def most_cores(self) -> int:
        """All of the host's cores. Peers that are each confined to a few may use them all."""
        return os.cpu_count() or 1

    def memory_bytes(self) -> int:
        """The memory that is free for the peers on this host, or 0 if that is not known."""
        return free_bytes()

    def identity(self) -> tuple[str, int]:
        """This process's host name and pid."""
        return socket.gethostname(), os.getpid()

    async def contacts(self, launch: Launch) -> list[Address]:
        """The addresses at which a joiner can apply now. The list is empty once the job is over."""
        assert launch.contacts is not None
        return await self.blocking(launch.contacts)

    async def blocking(self, fn: Callable[[], Result]) -> Result:
        """Run `fn`, which may wait for a disk, on a thread."""
        return await trio.to_thread.run_sync(fn, thread_name="phoenix disk", abandon_on_cancel=True)

    async def computed(self, peer: int, amount: float, seconds: float) -> float:
        """Return the time to report for `amount` of work: `seconds`, unless it is simulated."""
        return seconds

    def tidy(self) -> None:
        """A hook that runs after a recovery, to collect the discarded state as garbage."""

    def began_leaving(self) -> None:
        """Called, from any thread, when this peer starts to leave."""

    def reached_safe_point(self, has_gained_vps: bool) -> None:
        """Called after a safe point has installed whatever state had arrived."""

    def ended(self, ending: Ending) -> None:
        """A hook for a subclass to report how this peer's part in the job has ended.

        It may be called from any thread, and while `main` still runs.
        """
