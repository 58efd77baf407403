"""Tells others which item of `map` this peer is running, so that they can name it after a crash.

The launcher is told, and under `--recover` also the peer that would be the candidate in the
election after this peer's death. Announcements are rationed by a token bucket, so that they cost
quick items little. In a call that a crash has interrupted, every item is announced.
"""

from collections.abc import Iterable
from time import monotonic, thread_time

from phoenix._codec.fingerprint import describe
from phoenix._protocol.member import Membership
from phoenix._protocol.suspect_items import Item, ItemRunning
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.host.machine import Machine
from phoenix._runtime.launch_settings import Launch

_PER_SECOND, _BURST = 100, 50
# An item whose repr is slow uses more tokens, so that announcing takes at most this share of time.
_TIME_SHARE = 0.04


class ItemAnnouncer:
    """Announces this peer's items, and remembers the latest announcement of each other peer."""

    def __init__(
        self, membership: Membership, dispatcher: Dispatcher, launch: Launch, machine: Machine
    ) -> None:
        self.interrupted_call = -1  # the furthest call in which a crash has halted this peer
        self._membership, self._dispatcher, self._launch = membership, dispatcher, launch
        self._is_on = machine.items_can_crash
        self._allowed_at = 0.0  # when the bucket next has a token
        self._is_announced = False
        self._running: dict[int, tuple[Item, float]] = {}  # by peer: its item, and since when
        self._halted_at = 0.0
        dispatcher.on(ItemRunning, self._on_running)

    def begin(self, call: int, fn: object, index: int, item: object) -> None:
        """Note that `fn(item)` is about to run, as item `index` of job-wide call number `call`."""
        now = monotonic()
        if (now >= self._allowed_at or call == self.interrupted_call) and self._is_on:
            self._allowed_at = min(max(self._allowed_at, now - _BURST / _PER_SECOND), now)
            began = thread_time()
            text = f"item {index} of map({describe(fn)}), {describe(item)}"
            self._allowed_at += max(1 / _PER_SECOND, (thread_time() - began) / _TIME_SHARE)
            self._announce(Item(call, index, text))
        elif self._is_announced:
            self._announce(None)

    def end(self) -> None:
        """Note that no item follows the last one at once."""
        if self._is_announced:
            self._announce(None)

    def halt(self) -> None:
        """Note that a loss has halted the job, which stops the clock of every peer's item."""
        self._halted_at = monotonic()

    def running_on(self, peers: Iterable[int]) -> list[tuple[Item, float]]:
        """Return the items that these peers were running at the halt, each with its seconds."""
        known = [self._running[peer] for peer in peers if peer in self._running]
        return [(item, self._halted_at - since) for item, since in known]

    def _announce(self, item: Item | None) -> None:
        membership = self._membership
        self._is_announced = item is not None
        self._launch.report({"event": "item", "item": item and vars(item)})
        if not membership.settings.recover:
            return
        with self._dispatcher.lock:
            members = membership.roster.members
            witness = next((peer for peer in members if peer != membership.me), None)
            if witness is not None and membership.is_live:
                self._dispatcher.tell(witness, ItemRunning(item))

    def _on_running(self, sender: int, running: ItemRunning) -> None:
        if running.item is None:
            self._running.pop(sender, None)
        else:
            self._running[sender] = running.item, monotonic()
