"""One rank's traffic, and how its threads wait for it.

The network's lock guards everything here and in the contexts. A frame is acted on at once by the
thread that read it: a caller that waits, trio's, or the stand-in. So operations go on while the
program computes, and a waiting caller needs no other thread to get its message.
"""

from __future__ import annotations

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from time import monotonic, perf_counter
from typing import TYPE_CHECKING, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from phoenix import _codec as codec
from phoenix._comm.spill_store import SpillStore
from phoenix._runtime.meter import Meter
from phoenix._runtime.observer import Tap
from phoenix._transport.frame import BULK, DATA, DirectFrame, Lane, detached
from phoenix._transport.interface import PendingSend, Transport
from phoenix.errors import DeadlockError
from phoenix.mpi._engine import threads
from phoenix.mpi._engine.context import Context
from phoenix.mpi._engine.header import ANSWER, COLLECTIVE, EAGER, LANDED
from phoenix.mpi._engine.rendezvous import Rendezvous
from phoenix.mpi._objects.errors import ERR_OTHER, MPIError

if TYPE_CHECKING:
    from phoenix.mpi._engine.runner import Collective

Why: TypeAlias = str | Callable[[], str]

TICK_S = 0.1
# A waiter polls flat out for the first stretch, and for the second gives way between polls. Then it
# sleeps, since waking costs less than the wait already has.
_EAGER_S = 0.0001
_BURST = range(4)  # polls between two looks at the clock
_PATIENT_S = 0.003
_PATIENT_IN_A_CROWD_S = 0.0003


class _Sleeper(NamedTuple):
    done: Callable[[], object]
    why: Why
    bell: threading.Lock


class Engine:
    def __init__(
        self,
        transport: Transport,
        lock: threading.RLock,
        poll: Callable[[bool], bool],
        members: Sequence[tuple[int, str]],
        me: int,
        cost_parameters: str = "",
    ) -> None:
        """`members` has the peer and the host of each rank."""
        self.lock = lock
        # Whether this thread holds the lock. `threading.Condition` asks in the same way.
        self.is_inside: Callable[[], bool] = lock._is_owned  # type: ignore[attr-defined]
        peers = [peer for peer, _ in members]
        self.rank, self.size = peers.index(me), len(peers)
        self.hosts = [host for _, host in members]
        self.cost_parameters = cost_parameters
        self.spill_store = SpillStore()
        self.contexts: dict[int, Context] = {}
        self.freed: WeakValueDictionary[int, Context] = WeakValueDictionary()  # held by requests
        self.rendezvous = Rendezvous(self)
        self.collectives: dict[Collective, None] = {}  # those under way
        self.sleepers: dict[int, _Sleeper] = {}  # by thread
        self.is_stuck = False  # only a frame can make the program go on
        self.is_closed = False
        # Under a launcher, these are set to tie the engine to its peer.
        self.sent: dict[int, int] = defaultdict(int)
        self.received: dict[int, int] = defaultdict(int)
        self.meter = Meter()
        self.tap: Tap | None = None
        self.has_a_core = False
        self.on_change: Callable[[], None] | None = None  # a thread sleeps, or is no longer stuck
        self._send, self._poll = transport.send, poll
        self._transport = transport
        self._peers = [None if peer == me else peer for peer in peers]
        self._ranks = {peer: rank for rank, peer in enumerate(peers)}
        self._chores: deque[Callable[[], None]] = deque()
        self._is_doing_chores = False
        self._exposed: dict[int, tuple[memoryview, Callable[[], None] | None]] = {}
        self._is_polled = False
        self._quiet_since = (0, 0.0)  # frames received, and when that was first seen

    def context(self, number: int) -> Context:
        """Messages may come before this rank has made their communicator."""
        context = self.contexts.get(number) or self.freed.get(number)
        if context is None:
            context = self.contexts[number] = Context(self, number)
        return context

    def entered(self) -> AbstractContextManager[object]:
        """The lock, for a call of the program's. Python runs signal handlers and finalizers at any
        point, even in the middle of a frame, and the lock would let their calls in."""
        if self.is_inside():
            raise _interrupting()
        return self.lock

    # Frames. These need the lock.

    def post(self, rank: int, frame: DirectFrame, lane: Lane = DATA) -> PendingSend | None:
        """Send to a world rank. A parcel still reads the frame's buffers."""
        peer = self._peers[rank]
        if peer is None:
            self.check_open()
            self.soon(partial(self._act, rank, detached(frame)))
            return None
        self.sent[peer] += 1
        if self.tap is not None:
            self.tap.sent(peer, frame)
        return self._send(peer, lane, frame)

    def on_frame(self, peer: int, frame: DirectFrame) -> None:
        self.received[peer] += 1
        if self.tap is not None:
            self.tap.arrived(peer, frame)
        context = self.contexts.get(frame.context)
        # Small messages skip the queue of chores.
        if context is not None and frame.purpose == EAGER and not frame.buffers:
            context.inbox.arrive(self._ranks[peer], frame.tag, frame.body)
        elif context is not None and frame.purpose == COLLECTIVE:
            context.roll.deliver(context, codec.decode(frame.body, frame.buffers))
        else:
            self.soon(partial(self._act, self._ranks[peer], frame))
            return
        if self.sleepers:
            self.stir()

    def on_written(self) -> None:
        for collective in list(self.collectives):
            collective.on_written()
        self.stir()

    def soon(self, chore: Callable[[], None]) -> None:
        """One chore's sends cause the next, so they run from a queue, never inside each other."""
        chores = self._chores
        chores.append(chore)
        if self._is_doing_chores:
            return
        self._is_doing_chores = True
        try:
            while chores:
                chores.popleft()()
        finally:
            self._is_doing_chores = False
        if self.sleepers:
            self.stir()

    def expose(self, view: memoryview, then: Callable[[], None] | None = None) -> int:
        """A key by which one other rank can `land` bytes in `view`."""
        key = self._transport.post_buffer(view)
        self._exposed[key] = view, then
        return key

    def land(self, rank: int, key: int, data: memoryview) -> PendingSend | None:
        # On the bulk lane, so that small messages pass it.
        frame = DirectFrame(LANDED, 0, 0, b"", [data] if data else (), key)
        return self.post(rank, frame, BULK)

    def has_landed(self, key: int) -> bool:
        return key not in self._exposed

    def _act(self, rank: int, frame: DirectFrame) -> None:
        purpose, body, buffers = frame.purpose, frame.body, frame.buffers
        if purpose == ANSWER:
            self.rendezvous.on_answer(rank, body)
        elif purpose == LANDED:
            self._on_landed(frame.key, buffers)
        else:
            self.context(frame.context).take(rank, purpose, frame.tag, body, buffers)

    def _on_landed(self, key: int, buffers: Sequence[memoryview]) -> None:
        view, then = self._exposed.pop(key)
        if self._transport.withdraw_buffer(key) and buffers:  # the network put them elsewhere
            view[: len(buffers[0])] = buffers[0]
        if then is not None:
            then()
        else:
            self.on_written()

    # Waiting. Callers do not hold the lock.

    def progress(self) -> None:
        with self.entered():
            self._poll(False)

    def wait(self, done: Callable[[], object], why: Why) -> None:
        """Block this thread until `done`, which is called with the lock, on any thread."""
        if self.is_inside():
            raise _interrupting()
        meter = self.meter
        if meter.is_on or not self._spin(done):
            meter.block(partial(self._describe, threading.get_ident(), why))
            try:
                if not (meter.is_on and self._spin(done)):
                    self._sleep(done, why)
            finally:
                meter.unblock()

    def _spin(self, done: Callable[[], object]) -> bool:
        """Poll for a while, unless another thread does. Say whether the wait is over."""
        if self._is_polled:
            return False
        lock, poll = self.lock, self._poll
        self._is_polled = True
        try:
            stirred_at = 0.0
            while True:
                with lock:
                    if done():
                        return True
                    for _ in _BURST:
                        if poll(True):
                            if done():
                                return True
                            stirred_at = 0.0
                            break
                if not stirred_at:
                    stirred_at = perf_counter()
                    continue
                idle_s = perf_counter() - stirred_at
                if (idle_s > _EAGER_S or not self.has_a_core) and not self._give_way(idle_s):
                    return False
        finally:
            self._is_polled = False

    def _give_way(self, idle_s: float) -> bool:
        """Say whether to go on polling."""
        if self.rendezvous.sends:
            with self.lock:
                self.rendezvous.pull_offers()
        if self.size == 1 or idle_s > (_PATIENT_S if self.has_a_core else _PATIENT_IN_A_CROWD_S):
            return False
        os.sched_yield()
        # Locks are not fair, so a poller would keep the program's other threads out.
        return idle_s <= _EAGER_S or len(threads.of_the_program()) == 1

    def _sleep(self, done: Callable[[], object], why: Why) -> None:
        thread = threading.get_ident()
        try:
            while True:
                sleeper = _Sleeper(done, why, threading.Lock())  # the last may have rung too late
                sleeper.bell.acquire()
                with self.lock:
                    if done():
                        return
                    if self.is_closed and threading.current_thread() is not threading.main_thread():
                        raise SystemExit  # quietly, as for a listener that outlives the program
                    self.check_open()
                    self._rouse(thread)  # a signal handler waits inside this thread's own wait
                    self.sleepers[thread] = sleeper
                    self.stir()
                if self.on_change is not None:
                    self.on_change()
                    sleeper.bell.acquire()
                elif not sleeper.bell.acquire(timeout=TICK_S):
                    self._watch_alone()
        finally:
            with self.lock:
                self._rouse(thread)
                self.stir()

    def _watch_alone(self) -> None:
        """Without a launcher there is no job to end, so a deadlock is the caller's error."""
        with self.lock:
            self.tick()
            if self.is_stuck:
                raise DeadlockError(f"deadlock: {self.describe_waits()}")

    # These need the lock.

    def stir(self) -> None:
        """Something has changed, so wake the threads that waited for it."""
        if self.is_stuck:
            self.is_stuck = False
            if self.on_change is not None:
                self.on_change()
        if self.sleepers and self.rendezvous.sends:
            self.rendezvous.pull_offers()
        for thread, sleeper in list(self.sleepers.items()):
            if self.is_closed or sleeper.done():
                self._rouse(thread)

    def _rouse(self, thread: int) -> None:
        if sleeper := self.sleepers.pop(thread, None):
            sleeper.bell.release()

    def tick(self) -> None:
        """Call this often. After a quiet spell it tries what could end the waits, or gives up."""
        frames, now = sum(self.received.values()), monotonic()
        if frames != self._quiet_since[0]:
            self._quiet_since = frames, now
        if now - self._quiet_since[1] < TICK_S:
            return
        self._quiet_since = frames, now
        is_settled = all([each.on_quiet() for each in list(self.collectives)])  # noqa: C419
        if self.sleepers:
            is_settled &= not self.rendezvous.has_pullable
            self.rendezvous.pull_offers(at_any_cost=True)
        self.on_written()
        self.is_stuck = is_settled and threads.are_all_among(self.sleepers.keys())

    def count_unmatched(self) -> int:
        return sum(context.inbox.count_unmatched() for context in self.contexts.values())

    def describe_waits(self) -> str:
        sleepers = self.sleepers.items()
        return "; ".join(self._describe(thread, sleeper.why) for thread, sleeper in sleepers)

    def _describe(self, thread: int, why: Why) -> str:
        operation, place = threads.call_of(thread)
        text = why if isinstance(why, str) else why()
        if not text.startswith("in "):
            text = f"in {operation}, {text}"
        return f"rank {self.rank} waits {text}{place}"

    def close(self) -> None:
        self.is_closed = True
        self._peers = [None] * self.size
        self.stir()
        self.spill_store.close()

    def check_open(self) -> None:
        if self.is_closed:
            raise MPIError(ERR_OTHER, "MPI was used after Finalize, or after its job had ended")


def _interrupting() -> MPIError:
    return MPIError(
        ERR_OTHER,
        "a signal handler, finalizer or reduction function called MPI in the middle of another MPI "
        "call; only Abort is safe there, so set a flag and communicate afterwards",
    )
