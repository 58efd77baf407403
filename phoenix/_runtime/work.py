"""The one interface under `gather`, `map`, ranks and matrix operations.

A `Work` is one peer's part in a job-wide call, and its `Call` is its handle on the runtime. Vps may
come and go at any safe point of the call, with their store entries and the work's own items. A
checkpoint saves the same items. `perform`, in `_api/job_wide_calls.py`, runs a work.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol

import trio
from trio.lowlevel import checkpoint_if_cancelled

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._codec.exceptions import pack_exception
from phoenix._codec.packed import pack
from phoenix._protocol import messages as m
from phoenix._protocol.held_vps import Holdings
from phoenix._protocol.member import Membership
from phoenix._runtime.delivery import Delivery
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.failure import sole_cause
from phoenix._runtime.machine import Machine
from phoenix._runtime.waiting import Signal as Signal
from phoenix._runtime.waiting import Waiting
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import CALL, TO_SENIOR, Frame
from phoenix._transport.interface import PendingSend

# A peer tells the leader its speed after this much computing.
_SPEED_WINDOW_S = 0.15
# With fewer indivisible units of work than this for each peer, balancing by speed cannot help.
_UNITS_TO_BALANCE = 4


class Work:
    """One peer's part in a job-wide call. A subclass overrides the methods that it needs.

    Every method runs on trio's thread. The first exception from any fails the whole call.
    """

    call: Call
    stays = False  # while true, a leaver that holds nothing is not yet stopped
    units: int | None = None  # how many indivisible things are spread over the space, if few
    spins = 1  # `wait` polls this many times as long as a receiver does, before it sleeps

    def begin(self, call: Call, vps: VpSet) -> None:
        """Called first, with the vps that this peer holds. Each vp is given to exactly one peer."""

    async def run(self) -> None:
        """Do this peer's part. It is cancelled when the call ends, and may return before that."""

    def deliver(self, dest: Any, message: Any) -> None:
        """Take a message for vps held here. Called inside `wait`, `safe_point` and `poll`."""

    def busy(self) -> VpSet:
        """The vps that may not move now."""
        return VpSet.empty()

    def export(self, vps: VpSet) -> list[Any]:
        """Forget `vps`, and give sendable items for their new holder. Stores move by themselves."""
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
        """Called when every work is held and nothing is in flight, yet some work is not at rest.

        That work waits for one that has stopped, so this one may have to take another step.
        """

    def snapshot(self) -> list[Any]:
        """What `export` would give for all that is held, forgetting nothing and posting nothing.

        After a crash, a fresh work begins with no vps, and these items go to its `install`.
        """
        return []


class CheckpointAttempts(Protocol):
    """What a held work needs from the checkpointer."""

    attempt: int  # the number of the attempt that is under way, or 0

    def wake(self) -> None: ...

    def give_up(self, why: str = "") -> None: ...


class Call:
    """An open job-wide call on one peer. The work uses the first half, and the runtime the rest."""

    def __init__(
        self,
        work: Work,
        number: int,
        senior: int,
        membership: Membership,
        dispatcher: Dispatcher,
        waiting: Waiting,
        delivery: Delivery,
        holdings: Holdings,
        checkpointer: CheckpointAttempts,
        machine: Machine,
    ) -> None:
        self.work = work
        self.number = number  # how many job-wide calls came before this one
        self.me = membership.me
        self.senior = senior  # the longest-serving peer when the call opened
        self.is_senior = senior == self.me
        self.generation = membership.generation  # rises with each recovery, and on resuming
        self.recovering = membership.settings.saves  # the job takes checkpoints
        self.reports_made = 0
        self._membership, self._dispatcher, self._waiting = membership, dispatcher, waiting
        self._delivery, self._holdings = delivery, holdings
        self._checkpointer, self._machine = checkpointer, machine
        self._lock, self._inbox = dispatcher.lock, delivery.mailbox.private
        self._task = trio.lowlevel.current_task()
        self._outer_nurseries = len(self._task.child_nurseries)  # the program's, around the call
        self._held_for = 0  # the attempt at a checkpoint, while the work is held
        self._scope = trio.CancelScope()
        self._ended = Signal()
        self._stopped = False  # the work has failed here, or the call is closed
        self._reports: list[tuple[int, int, bytes]] = []  # not yet sent to the leader
        self._report_bytes = 0
        self._report_at = 0.0
        self._amount = self._seconds = 0.0  # of computing, since the last report of speed

    @property
    def peers(self) -> tuple[int, ...]:
        with self._lock:
            return tuple(self._membership.roster.members)

    @property
    def held(self) -> VpSet:
        """The vps whose state is on this peer."""
        return self._holdings.held

    @property
    def wanted(self) -> VpSet:
        """The held vps that the leader has ordered to move."""
        with self._lock:
            return self._holdings.wanted

    @property
    def ownership(self) -> Ownership:
        """The ownership map as this peer knows it, which may be stale."""
        return self._delivery.router.ownership

    def post(self, dest: int | VpSet, message: object) -> list[PendingSend]:
        """Send on the call's private channel. Large arrays are borrowed: leave them unchanged."""
        body, buffers = codec.encode(message)
        frame = Frame(CALL, self.number, dest, body, buffers)
        with self._lock:
            if not isinstance(dest, int):
                return self._delivery.broadcast(dest, frame)
            pending = self._delivery.send(dest, frame)
        return [] if pending is None else [pending]

    async def send(self, dest: int | VpSet, message: object) -> None:
        """`post`, but on return the arrays are free. The message goes even if this is cancelled."""
        if pending := self.post(dest, message):
            await self._waiting.written(pending)

    def post_to_senior(self, message: object) -> None:
        """`post` to the senior peer, where `dest` is -1. Dropped if that peer has left."""
        frame = Frame(CALL, self.number, TO_SENIOR, *codec.encode(message))
        with self._lock:
            if self.senior in self._membership.roster.members:
                self._delivery.send_to_peer(self.senior, frame)

    def report(self, key: int, value: object, weight: int = 1) -> None:
        """Add to the call's results. Each key is reported once in the whole job."""
        packed = pack(value)
        if not self._reports:
            self._report_at = perf_counter() + self._machine.batch_s
        self.reports_made += 1
        self._reports.append((key, weight, packed))
        self._report_bytes += len(packed) + 50
        if self._report_bytes >= _limits.PIECE_BYTES:
            self.flush()

    def flush(self) -> None:
        """Send the reports made so far to the leader. Waiting does this too."""
        if self._reports:
            reports, self._reports, self._report_bytes = self._reports, [], 0
            with self._lock:
                self._dispatcher.request(m.CallResults(self.number, reports))

    def poll(self) -> None:
        """Move bytes, and deliver the messages that have come. This is not a safe point."""
        self._dispatcher.pump()
        self._deliver()

    async def safe_point(self) -> None:
        """Deliver the messages that have come, and let vps come and go."""
        waiting = self._waiting
        await waiting.pace()
        self.poll()
        if waiting.safe_point_is_due:
            waiting.settle()
            self._deliver()
        if self._reports and perf_counter() >= self._report_at:
            self.flush()

    async def wait(self, signal: Signal, why: str | Callable[[], str]) -> None:
        """Stay at a safe point until `signal` is set, and clear it. `why` is for a deadlock report.

        Messages are delivered meanwhile, for this task and for every other task of the work.
        """
        waiting = self._waiting
        has_spun = False  # then a cancellation can wait for the end of the time slice
        try:
            while True:
                if perf_counter() >= waiting.yield_at:
                    await waiting.pace(attending=True)
                elif not has_spun or self._stopped:
                    await checkpoint_if_cancelled()
                seen = waiting.events
                if waiting.safe_point_is_due:
                    waiting.settle()
                if self._inbox.count:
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
        seconds = await self._machine.computed(self.me, amount, seconds)
        self._amount += amount
        self._seconds += seconds
        if self._seconds >= _SPEED_WINDOW_S and self._amount > 0:
            speed = m.SpeedSample(self.number, self._amount, self._seconds)
            self._amount = self._seconds = 0.0
            units = self.work.units
            if units is None or units >= _UNITS_TO_BALANCE * len(self._membership.roster.members):
                with self._lock:
                    self._dispatcher.request(speed)

    def rested(self) -> None:
        """Tell the checkpointer that a held work may have come to rest."""
        if self._held_for:
            self._checkpointer.wake()

    def decline(self, why: str = "") -> None:
        """Give up the checkpoint that is wanted. `why`, if given, is shown once as a warning."""
        with self._lock:
            if self._held_for == self._checkpointer.attempt:
                self._checkpointer.give_up(why)

    # The rest is for the runtime. It calls the work only through these methods, which turn the
    # work's first exception into a failure of the whole call, and call it no more after that.

    async def carry_out(self, open_call: Callable[[Call], None], signature: m.Signature) -> None:
        """Run the work, and then wait until the leader has closed the call."""
        self.work.call = self
        open_call(self)
        try:
            with self._scope:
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
        await self.wait(self._ended, lambda: f"waits for the other peers in {signature}")

    def stop(self) -> None:
        """The call has closed, so cancel what is left of the work."""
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

    def hold(self) -> None:
        """Have the work come to rest, for the checkpoint that is being attempted."""
        if not self._held_for:
            self._held_for = self._checkpointer.attempt
            self._guarded(self.work.hold, True)

    def release(self) -> None:
        """Let a held work go on, if the attempt that it was held for is over."""
        if self._held_for not in (0, self._checkpointer.attempt):
            self._held_for = 0
            self._guarded(self.work.hold, False)

    def is_blocked(self) -> bool:
        """Whether every task of the work waits for another peer."""
        return self._waiting.blocked_tasks(self._task, self._outer_nurseries) is not None

    def is_at_rest(self) -> bool:
        return not self._reports and bool(self._guarded(self.work.is_at_rest))

    def stalled(self, round: int) -> None:
        self._guarded(self.work.stalled, round)

    def snapshot(self) -> list[Any] | None:
        items: list[Any] | None = self._guarded(self.work.snapshot)
        return items

    def _deliver(self) -> None:
        inbox = self._inbox
        while inbox.count and not self._stopped:
            with self._lock:
                frame = inbox.popleft()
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
            with self._lock:
                packed = pack(pack_exception(error, self._membership.name))
                self._dispatcher.request(m.CallFailed(self.number, packed))
