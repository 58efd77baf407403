"""The one interface under gather, map, ranks and matrices.

A `Work` is one peer's part in a job-wide call, and its `Call` is its handle on the runtime. Vps may
come and go at any safe point of the call, with their store entries and the work's own items.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import trio
from trio.lowlevel import checkpoint_if_cancelled

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._codec.exceptions import pack_exception, unpack_exception
from phoenix._codec.fingerprint import describe, fingerprint
from phoenix._codec.packed import pack, unpack
from phoenix._protocol import messages as m
from phoenix._runtime.current import current
from phoenix._runtime.failure import sole_cause
from phoenix._runtime.waiting import Signal as Signal
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import CALL, Frame
from phoenix._transport.interface import PendingSend

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer

_SPEED_WINDOW_S = 0.15
_UNITS_TO_BALANCE = 4


class Work:
    """Every method runs on trio's thread. The first exception from any fails the whole call."""

    call: Call
    stays = False  # while true, a leaver that holds nothing is not yet stopped
    units: int | None = None  # how many indivisible things are spread over the space, if few
    spins = 1  # `wait` polls this many times as long as a receiver does, before it sleeps

    def begin(self, call: Call, vps: VpSet) -> None:
        """Called first. The sets with which the peers begin tile the space."""

    async def run(self) -> None:
        """This peer's part. It is cancelled when the call ends, and may return before that."""

    def deliver(self, dest: Any, message: Any) -> None:
        """A message posted to vps held here. Called inside `wait`, `safe_point` and `poll`."""

    def busy(self) -> VpSet:
        """The vps that may not move now."""
        return VpSet.empty()

    def export(self, vps: VpSet) -> list[Any]:
        """Forget `vps`, and give sendable items for their heir. Store entries go by themselves."""
        return []

    def install(self, vps: VpSet, items: list[Any]) -> None:
        """Take on `vps`, which began elsewhere. Their store entries are in place."""

    def hold(self, on: bool) -> None:
        """While on, a checkpoint is wanted: come to rest, and start nothing that can wait.

        `deliver` goes on, and no vps move.
        """

    def is_at_rest(self) -> bool:
        """Whether `snapshot` may be called."""
        return not self.busy()

    def stalled(self, round: int) -> None:
        """All are held, nothing runs or is in flight, and yet some peer is not at rest."""

    def snapshot(self) -> list[Any]:
        """What `export` would give for all that is held, forgetting nothing and posting nothing.

        After a crash, a fresh work begins with no vps, and these items go to its `install`.
        """
        return []


class Call:
    def __init__(self, peer: Peer, work: Work, senior: int) -> None:
        self.number = peer.calls.finished
        self.me = peer.me
        self.senior = senior  # the longest-serving peer when the call opened
        self.is_senior = senior == peer.me
        self.work = work
        self.generation = peer.life.generation  # rises with each recovery, and on resuming
        self.recovering = peer.life.terms.saves  # the job takes checkpoints
        self.task = trio.lowlevel.current_task()
        self.outer_nurseries = len(self.task.child_nurseries)  # the program's, around the call
        self.reports_made = 0
        self._held_for = 0  # the attempt at a checkpoint, while the work is held
        self._peer = peer
        self._scope = trio.CancelScope()
        self._ended = Signal()
        self._stopped = False  # the work has failed here, or the call is closed
        self._reports: list[tuple[int, int, bytes]] = []
        self._report_bytes = 0
        self._report_at = 0.0
        self._amount = self._seconds = 0.0

    @property
    def peers(self) -> tuple[int, ...]:
        with self._peer.lock:
            return tuple(self._peer.roster.members)

    @property
    def held(self) -> VpSet:
        return self._peer.holdings.held

    @property
    def wanted(self) -> VpSet:
        """Held vps that are ordered to move."""
        with self._peer.lock:
            return self._peer.holdings.wanted

    @property
    def ownership(self) -> Ownership:
        """As this peer knows it, so perhaps stale."""
        return self._peer.post.router.ownership

    def post(self, dest: int | VpSet, message: object) -> list[PendingSend]:
        """Send on the call's private channel. Large arrays are borrowed: leave them unchanged."""
        body, buffers = codec.encode(message)
        peer = self._peer
        with peer.lock:
            if not isinstance(dest, int):
                return peer.post.broadcast(dest, Frame(CALL, self.number, dest, body, buffers))
            pending = peer.post.send(dest, Frame(CALL, self.number, dest, body, buffers))
        return [] if pending is None else [pending]

    async def send(self, dest: int | VpSet, message: object) -> None:
        """`post`, but on return the arrays are free. The message goes even if this is cancelled."""
        if pending_sends := self.post(dest, message):
            await self._peer.waiting.written(pending_sends)

    def post_to_senior(self, message: object) -> None:
        """`post` to the senior peer, where `dest` is -1. Dropped if that peer has left."""
        frame = Frame(CALL, self.number, -1, *codec.encode(message))
        with self._peer.lock:
            if self.senior in self._peer.roster.members:
                self._peer.post.send_to_peer(self.senior, frame)

    def report(self, key: int, value: object, weight: int = 1) -> None:
        """Add to the call's results. Each key is reported once in the whole job."""
        packed = pack(value)
        if not self._reports:
            self._report_at = perf_counter() + self._peer.machine.batch_s
        self.reports_made += 1
        self._reports.append((key, weight, packed))
        self._report_bytes += len(packed) + 50
        if self._report_bytes >= _limits.PIECE_BYTES:
            self.flush()

    def flush(self) -> None:
        """Send the reports made so far. Waiting does it too."""
        if self._reports:
            reports, self._reports, self._report_bytes = self._reports, [], 0
            with self._peer.lock:
                self._peer.control.request(m.Reported(self.number, reports))

    def poll(self) -> None:
        """Move bytes, and deliver what has come. Not a safe point."""
        with self._peer.lock:
            self._peer.poll(False)
        self._deliver()

    async def safe_point(self) -> None:
        peer = self._peer
        await peer.waiting.pace()
        with peer.lock:
            peer.poll(False)
        self._deliver()
        if peer.attention:
            peer.settle()
            self._deliver()
        if self._reports and perf_counter() >= self._report_at:
            self.flush()

    async def wait(self, signal: Signal, why: str | Callable[[], str]) -> None:
        """A safe point until `signal` is set; then clear it. `why` is for a deadlock report."""
        peer = self._peer
        waiting = peer.waiting
        has_spun = False  # then a cancellation can wait for the end of the time slice
        try:
            while True:
                if perf_counter() >= waiting.yield_at:
                    await waiting.pace(attending=True)
                elif not has_spun or self._stopped:
                    await checkpoint_if_cancelled()
                seen = waiting.events
                if peer.attention:
                    peer.settle()
                if peer.mailbox.private.count:
                    self._deliver()
                if signal.is_set:
                    signal.is_set = False
                    return
                if self._reports:
                    self.flush()
                has_spun = waiting.spin(seen, True, self.work.spins)
                if not has_spun:
                    await waiting.sleep(why, signal=signal)
        except BaseException:
            waiting.hand_over()
            raise

    async def computed(self, amount: float, seconds: float) -> None:
        """Say that `amount` of work took `seconds`, for balancing by speed. Not a safe point."""
        peer = self._peer
        seconds = await peer.machine.computed(self.me, amount, seconds)
        self._amount += amount
        self._seconds += seconds
        if self._seconds >= _SPEED_WINDOW_S and self._amount > 0:
            speed = m.Speed(self.number, self._amount, self._seconds)
            self._amount = self._seconds = 0.0
            units = self.work.units
            if units is None or units >= _UNITS_TO_BALANCE * len(peer.roster.members):
                with peer.lock:
                    peer.control.request(speed)

    def rested(self) -> None:
        """The work may have come to rest."""
        if self._held_for:
            self._peer.saver.wake()

    def decline(self, why: str = "") -> None:
        """Give up the checkpoint that is wanted. `why`, if given, is shown once as a warning."""
        with self._peer.lock:
            if self._held_for == self._peer.saver.attempt:
                self._peer.saver.give_up(why)

    # The rest is for the runtime.

    async def carry_out(self) -> None:
        calls = self._peer.calls
        self.work.call = self
        calls.open(self)
        try:
            with self._scope:
                if calls.is_closed:
                    self.stop()
                self.work.begin(self, self.held)
                if not self._stopped:
                    await self.work.run()
        except BaseException as raised:
            error = sole_cause(raised)
            if not isinstance(error, Exception | SystemExit):
                raise
            self._fail(error)
            del error  # its traceback holds this frame, and the cycle would keep matrices alive
        finally:
            self.flush()
        await self.wait(self._ended, lambda: f"waits for the other peers in {calls.signature}")

    def stop(self) -> None:
        self._stopped = True
        self._scope.cancel()
        self._ended.set()

    def busy(self) -> VpSet:
        busy: VpSet | None = self._guarded(self.work.busy)
        return VpSet.all() if busy is None else busy

    def export(self, vps: VpSet) -> list[Any] | None:
        items: list[Any] | None = self._guarded(self.work.export, vps)
        return items

    def install(self, vps: VpSet, items: list[Any]) -> None:
        self._guarded(self.work.install, vps, items)

    def hold(self, attempt: int) -> None:
        if not self._held_for:
            self._held_for = attempt
            self._guarded(self.work.hold, True)

    def release(self) -> None:
        """End the work's hold, if the lead has."""
        if self._held_for not in (0, self._peer.saver.attempt):
            self._held_for = 0
            self._guarded(self.work.hold, False)

    def is_at_rest(self) -> bool:
        return not self._reports and bool(self._guarded(self.work.is_at_rest))

    def stalled(self, round: int) -> None:
        self._guarded(self.work.stalled, round)

    def snapshot(self) -> list[Any] | None:
        items: list[Any] | None = self._guarded(self.work.snapshot)
        return items

    def _deliver(self) -> None:
        peer = self._peer
        queue = peer.mailbox.private
        while queue.count and not self._stopped:
            with peer.lock:
                frame = queue.popleft()
            try:
                self.work.deliver(frame.dest, codec.decode(frame.body, frame.buffers))
            except Exception as error:
                self._fail(error)

    def _guarded(self, method: Callable[..., Any], *arguments: object) -> Any:
        if self._stopped:
            return None
        try:
            return method(*arguments)
        except Exception as error:
            self._fail(error)
            return None

    def _fail(self, error: BaseException) -> None:
        if not self._stopped:
            self._stopped = True
            self._scope.cancel()
            peer = self._peer
            with peer.lock:
                packed = pack(pack_exception(error, peer.roster.name(self.me)))
                peer.control.request(m.Failed(self.number, packed))


async def perform(name: str, arguments: object, work: Work, total: int) -> list[Any]:
    """One job-wide call, which ends when reports of `total` weight have been made.

    Every peer gets their values in the order of their keys, or the same exception. A joiner that
    replays the call gets those from the record, and never touches `work`.
    """
    peer = current(name)
    calls = peer.calls
    shown = ", ".join(map(describe, arguments if isinstance(arguments, tuple) else [arguments]))
    signature = m.Signature(name, fingerprint(arguments), shown, total)
    await calls.enter(signature)
    if peer.active:
        try:
            why = f"waits for the other peers to reach {signature}"
            await peer.waiting.until(lambda: calls.senior is not None, why)
            assert calls.senior is not None
            await Call(peer, work, calls.senior).carry_out()
        except BaseException:
            calls.abandon()
            raise
    outcome = calls.finish()
    if outcome.error is not None:
        raise unpack_exception(unpack(outcome.error))
    return [unpack(value) for value in outcome.values]


def next_call_number() -> int:
    """The same on every peer, joiners too."""
    return current("a job-wide call").calls.finished


def held_entries(name: str) -> dict[int, Any]:
    """The live entries of a store, for every vp held here, owned or not."""
    return current("a job-wide call").shards[name].entries


def store_names() -> list[str]:
    return list(current("a job-wide call").shards)


def drop_store(name: str) -> None:
    current("a job-wide call").shards.pop(name, None)
