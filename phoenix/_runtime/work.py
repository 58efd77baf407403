"""The interface through which `gather`, `map`, ranks and matrix operations use the runtime.

Each of those job-wide calls subclasses `Work`, which does one peer's part of the call. The `Work`
is given a `Call`, with which it sends messages, waits and reports results. Vps may come and go at
any safe point of the call. They take with them their store entries and the work's *items*, which
are sendable values that describe its progress. A checkpoint saves the same items. `perform`, in
`_api/job_wide_calls.py`, runs a work.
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
from phoenix._codec.packed_value import pack
from phoenix._protocol import messages as m
from phoenix._protocol.held_vps import Holdings
from phoenix._protocol.member import Membership
from phoenix._runtime import dropped_coroutines
from phoenix._runtime.checkpoints.output_files import OutputFiles
from phoenix._runtime.delivery import Delivery
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.failure import never_a_success, sole_cause
from phoenix._runtime.host.machine import Machine
from phoenix._runtime.waiting import Signal as Signal
from phoenix._runtime.waiting import Waiting
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import CALL, TO_SENIOR, Frame
from phoenix._transport.interface import PendingSend
from phoenix._transport.posted_frame import PostedFrame as PostedFrame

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
        """Set up this peer's part, for the `vps` whose state is here when the call opens.

        This is called before any other method. Each vp begins on exactly one peer.
        """

    async def run(self) -> None:
        """Do this peer's part. This may return early, and is cancelled when the call ends."""

    def deliver(self, dest: Any, message: Any) -> None:
        """Handle a message that was sent with `Call.post` or `Call.send` to vps on this peer.

        The runtime calls this from inside `Call.wait`, `Call.safe_point` and `Call.poll`.
        """

    def busy(self) -> VpSet:
        """Return the vps that are in use, and so may not move to another peer now."""
        return VpSet.empty()

    def export(self, vps: VpSet) -> list[Any]:
        """Give up `vps`, and return sendable items for `install` on the peer that gets them.

        The items need not include store entries, which the runtime moves.
        """
        return []

    def install(self, vps: VpSet, items: list[Any]) -> None:
        """Take over `vps` from another peer, with the `items` that its `export` returned.

        Their store entries have already been installed.
        """

    def hold(self, on: bool) -> None:
        """Pause for a checkpoint if `on` is true, and resume if it is false.

        To pause, get to a state that `snapshot` can save, and start nothing that can be put off.
        During the pause `deliver` is still called, and no vps move.
        """

    def is_at_rest(self) -> bool:
        """Whether the work is in a state that `snapshot` can save for a checkpoint."""
        return not self.busy()

    def stalled(self, round: int) -> None:
        """Take another step, if that may help another peer to pause for a checkpoint.

        This is called when all peers were told to pause and no message is in flight, yet some peer
        cannot be saved because it waits for one that has already paused. `round` counts the times
        that the leader has asked for new reports in this attempt.
        """

    def snapshot(self) -> list[Any]:
        """Return the items that a checkpoint saves, without changing or sending anything.

        They are what `export` would return for all of this peer's vps. After a crash, a new `Work`
        begins with no vps, and these items go to its `install`.
        """
        return []


class CheckpointAttempts(Protocol):
    """The part of `Checkpointer` that a `Call` uses while it is paused for a checkpoint."""

    attempt: int  # the number of the attempt that is under way, or 0

    def wake(self) -> None: ...

    def give_up(self, why: str = "") -> None: ...


class Call:
    """Connects a `Work`, one peer's part in a running job-wide call, with the runtime.

    The `Work` uses the methods up to `decline`, and the runtime uses the others.
    """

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
        files: OutputFiles,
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
        self._checkpointer, self._files, self._machine = checkpointer, files, machine
        self._lock, self._inbox = dispatcher.lock, delivery.mailbox.private
        self._task = trio.lowlevel.current_task()
        self._outer_nurseries = len(self._task.child_nurseries)  # the program's, around the call
        self._blocked_at = -1  # `Waiting.wakings` when the work was last found to be blocked
        self._held_for = 0  # the attempt at a checkpoint, while the work is held
        self._signature: m.Signature | None = None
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
    def hosts(self) -> dict[int, str]:
        """The name of each peer's host."""
        with self._lock:
            return {peer: each.host for peer, each in self._membership.roster.members.items()}

    @property
    def held(self) -> VpSet:
        """The vps whose state is on this peer."""
        return self._holdings.held

    @property
    def wanted(self) -> VpSet:
        """The vps on this peer that the leader has ordered it to send to another."""
        with self._lock:
            return self._holdings.wanted

    @property
    def ownership(self) -> Ownership:
        """The ownership map as this peer knows it, which may be stale."""
        return self._delivery.router.ownership

    def post(self, dest: int | VpSet, message: object) -> list[PendingSend]:
        """Send `message` to the `Work` that holds the vp or vps `dest`, without waiting.

        Large arrays are not copied, so leave them unchanged until the returned sends are written.
        """
        body, buffers = codec.encode(message)
        frame = Frame(CALL, self.number, dest, body, buffers)
        with self._lock:
            if not isinstance(dest, int):
                return self._delivery.broadcast(dest, frame)
            pending = self._delivery.send(dest, frame)
        return [] if pending is None else [pending]

    async def send(self, dest: int | VpSet, message: object) -> None:
        """Send as `post` does, and wait until the message's arrays may be changed again.

        If the wait is cancelled, the message is still sent, and this returns normally.
        """
        if pending := self.post(dest, message):
            await self._waiting.written(pending)

    def post_to_senior(self, message: object) -> None:
        """Send `message` to the `Work` on the peer that was the leader when the call opened.

        Its `deliver` gets -1 as `dest`. The message is dropped if that peer has left.
        """
        frame = Frame(CALL, self.number, TO_SENIOR, *codec.encode(message))
        with self._lock:
            if self.senior in self._membership.roster.members:
                self._delivery.send_to_peer(self.senior, frame)

    def post_to_all(self, message: object) -> None:
        """Send `message` to the `Work` of every peer that holds vps, and of those that hold none.

        The latter get -1 as `dest`, and are left out while they are joining or leaving.
        """
        self.post(VpSet.all(), message)
        encoded = codec.encode(message)
        with self._lock:
            roster = self._membership.roster
            for peer in roster.staying():
                if peer not in roster.joining and peer not in self.ownership.holders:
                    self._delivery.send_to_peer(peer, Frame(CALL, self.number, TO_SENIOR, *encoded))

    def post_receive(self, dest: int | VpSet, like: object) -> PostedFrame:
        """Let a message to `dest` that differs from `like` only in its large arrays land in those.

        The arrays must be contiguous. Until `withdraw_receive`, they may be written at any time,
        and `dest` must be a single vp that stays on this peer, so that nothing is forwarded.
        """
        frame = Frame(CALL, self.number, dest, *codec.encode(like))
        with self._lock:
            return self._delivery.post_frame(frame)

    def withdraw_receive(self, posted: PostedFrame, *, is_delivered: bool) -> None:
        """End a `post_receive`. Unless it `is_delivered`, its message stops using the arrays."""
        with self._lock:
            self._delivery.withdraw_frame(posted, is_consumed=is_delivered)

    def report(self, key: int, value: object, weight: int = 1) -> None:
        """Add `value` to the job-wide call's results, which are ordered by `key`.

        Each key must be reported only once in the whole job. The call ends when the weights of all
        peers' results add up to the total that was given to `perform`.
        """
        dropped_coroutines.check()
        self._files.flush()
        packed = pack(value)
        if not self._reports:
            self._report_at = perf_counter() + self._machine.batch_s
        self.reports_made += 1
        self._reports.append((key, weight, packed))
        self._report_bytes += len(packed) + 50
        if self._report_bytes >= _limits.PIECE_BYTES:
            self.flush()

    def flush(self) -> None:
        """Send the leader the results that `report` has buffered. `wait` does this too."""
        if self._reports:
            reports, self._reports, self._report_bytes = self._reports, [], 0
            with self._lock:
                self._dispatcher.request(m.CallResults(self.number, reports))

    def poll(self) -> None:
        """Poll the transport, and deliver the messages that have come. No vps move."""
        self._dispatcher.pump()
        self._deliver()

    async def safe_point(self) -> None:
        """Deliver the messages that have come, and let vps come and go."""
        waiting = self._waiting
        if self._checkpointer.attempt > self._held_for:
            waiting.end_time_slice()  # the checkpointer's task needs a turn, to pause the work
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
                elif (not has_spun or self._stopped) and waiting.may_be_cancelled():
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
        """Record that `amount` of work took `seconds`, so that the leader can balance by speed.

        This is not a safe point.
        """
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
        """Tell the checkpointer that the work, if asked to pause, may now be ready to save."""
        if self._held_for:
            self._checkpointer.wake()

    def decline(self, why: str = "") -> None:
        """Abandon the checkpoint that the work was asked to pause for.

        `why`, if given, is shown once as a warning.
        """
        with self._lock:
            if self._held_for == self._checkpointer.attempt:
                self._checkpointer.give_up(why)

    # The rest is for the runtime. It calls the work only through these methods, which turn the
    # work's first exception into a failure of the whole call, and call it no more after that.

    async def carry_out(self, open_call: Callable[[Call], None], signature: m.Signature) -> None:
        """Run the work, and then wait until the leader has closed the call."""
        self.work.call, self._signature = self, signature
        open_call(self)
        dropped_coroutines.watch()
        try:
            with self._scope:
                self.work.begin(self, self.held)
                if not self._stopped:
                    await self.work.run()
        except BaseException as raised:
            # The program's groups are passed on whole, except around a `sys.exit` in a child task.
            error = raised if isinstance(raised, Exception) else sole_cause(raised)
            if not isinstance(error, Exception | SystemExit):
                raise
            self._fail(error)
            del error  # its traceback holds this frame, and the cycle would keep matrices alive
        finally:
            self.flush()
        await self.wait(self._ended, lambda: f"waits for the other peers in {signature}")

    def stop(self) -> None:
        """Cancel what is left of the work, because the leader has closed the job-wide call."""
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
        """Ask this peer's `Work` to pause, so that a checkpoint can save its state.

        This does nothing if it has been asked already. `release` ends the pause.
        """
        if not self._held_for:
            self._held_for = self._checkpointer.attempt
            self._guarded(self.work.hold, True)

    def release(self) -> None:
        """Resume the `Work`, if it paused for an attempt at a checkpoint that is now over."""
        if self._held_for not in (0, self._checkpointer.attempt):
            self._held_for = 0
            self._guarded(self.work.hold, False)

    def is_blocked(self) -> bool:
        """Whether every task of the work waits for another peer.

        Blocked tasks stay so until one of them is woken, so only then are they looked at again.
        """
        waiting = self._waiting
        if waiting.wakings != self._blocked_at:
            if waiting.blocked_tasks(self._task, self._outer_nurseries) is None:
                return False
            self._blocked_at = waiting.wakings
        return waiting.is_calm

    def is_at_rest(self) -> bool:
        return not self._reports and bool(self._guarded(self.work.is_at_rest))

    def stalled(self, round: int) -> None:
        self._guarded(self.work.stalled, round)

    def snapshot(self) -> list[Any] | None:
        """Return the work's items. A MemoryError is raised, as it fails only the checkpoint."""
        items: list[Any] | None = self._guarded(self.work.snapshot, passes=MemoryError)
        return items

    def _deliver(self) -> None:
        inbox = self._inbox
        while inbox.count and not self._stopped:
            with self._lock:
                frame = inbox.popleft()
            try:
                self.work.deliver(frame.dest, codec.decode(frame.body, frame.buffers))
            except (Exception, SystemExit) as error:
                self._fail(error)

    def _guarded(
        self, method: Callable[..., Any], *arguments: object, passes: type | tuple[()] = ()
    ) -> Any:
        if self._stopped:
            return None
        try:
            return method(*arguments)
        except (Exception, SystemExit) as error:
            if isinstance(error, passes):
                raise
            self._fail(error)
            return None

    def _fail(self, error: BaseException) -> None:
        if not self._stopped:
            self._stopped = True
            self._scope.cancel()
            error = never_a_success(error, self._signature)
            with self._lock:
                packed = pack(pack_exception(error, self._membership.name))
                self._dispatcher.request(m.CallFailed(self.number, packed))
