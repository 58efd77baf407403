"""A member's side of checkpoints: it comes to rest, saves its part, and keeps others' copies.

Messages are handled on any thread, under the network's lock. Whatever touches the program's state
happens in one task on trio's thread, while the program's tasks are suspended.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING

import trio

from phoenix import _codec as codec
from phoenix._protocol import checkpoint_messages as s
from phoenix._protocol import messages as m
from phoenix._protocol.checkpoint_schedule import CheckpointSchedule
from phoenix._runtime import parts
from phoenix._runtime.clerk import Clerk
from phoenix._runtime.parts import Block
from phoenix._transport.frame import PROTOCOL, REPLICA, Frame
from phoenix.errors import PhoenixError

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer

# A held peer looks at itself this often: soon after a change, and then ever less.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.0003, 0.02
# A pinned task may need the very peers that are held, so it is not awaited for long.
_PINNED_S = 0.05
_FAILURES_TO_WARN = 8


class Saver:
    def __init__(self, peer: Peer) -> None:
        self.attempt = 0  # of the hold that is on, if any
        self.is_last = False  # no peer would remain
        self.incoming: dict[int, tuple[s.Replica, list[Block]]] = {}  # by sender
        self._peer = peer
        self._clerk = Clerk(peer, self._start, lambda: self._own)
        self._woken = trio.Event()
        self._chores: list[Callable[[], Awaitable[None]]] = []
        self._pacing: CheckpointSchedule | None = None
        self._hold: s.Hold | None = None
        self._proceed: s.Proceed | None = None  # not yet seen by the pacing
        self._round = 0
        self._stalled = False  # not yet told to the work
        self._reported: tuple[int, ...] | None = None
        self._save: s.Save | None = None
        self._own: list[Block] = []
        self._is_done = False  # this peer has saved or given up, and awaits the lead's word
        self._pinned_at = math.inf
        self._pause_s = _FIRST_PAUSE_S
        peer.control.handlers |= {
            s.Hold: self._on_hold,
            s.Again: self._on_again,
            s.Save: self._on_save,
            s.Proceed: self._on_proceed,
            s.Copy: self._on_copy,
            s.Kept: self._on_kept,
            s.Stopping: self._on_stopping,
        }

    async def run(self) -> None:
        peer = self._peer
        terms = peer.life.terms
        async with trio.open_nursery() as nursery:
            if terms.folder and not (terms.resume or peer.life.generation):
                nursery.start_soon(self._clerk.warn_of_an_earlier_run)
            while True:
                self._woken = trio.Event()
                with peer.lock:
                    while self._chores:
                        nursery.start_soon(self._chores.pop(0))
                    wake_at = self._look(trio.current_time())
                    save = self._save_if_ready()
                if save is not None:
                    self._save_part(*save)
                del save
                with trio.move_on_at(wake_at):
                    await self._woken.wait()

    def wake(self) -> None:
        """Any thread may call it."""
        self._peer.waiting.on_trio_thread(self._wake)

    def give_up(self, why: str = "", *, timed_out: bool = False) -> None:
        if self._hold is not None and not self._is_done:
            self._is_done = True
            self._peer.control.request(s.Unable(self.attempt, why, timed_out))

    def note_parking(self) -> None:
        peer = self._peer
        if self.is_last and peer.is_parked and not peer.dismissed:
            why = f"{peer.roster.name(peer.me)} called leave() where no checkpoint can be cut"
            peer.control.request(s.Stuck(why))

    def expect(self, sender: int, spare: s.Replica) -> None:
        self.incoming[sender] = spare, []

    def collect(self, sender: int, frame: Frame) -> None:
        spare, blocks = self.incoming[sender]
        blocks.append((frame.body, frame.buffers))
        if len(blocks) == spare.blocks:
            del self.incoming[sender]
            self._peer.life.replicas.copies[spare.number, spare.part] = blocks
            self._peer.control.request(s.Copied(spare.number, spare.part))

    def _on_hold(self, _: int, hold: s.Hold) -> None:
        self._hold, self.attempt, self._pinned_at = hold, hold.attempt, math.inf
        self._peer.is_held = True
        self._peer.observer.note("checkpoint began", number=hold.number)
        self._peer.alert()
        self._on_again(_, s.Again(hold.attempt, stalled=False))

    def _on_again(self, _: int, again: s.Again) -> None:
        self._round, self._stalled, self._pause_s = again.round, again.stalled, _FIRST_PAUSE_S
        self._reported = self._save = None
        self._own, self._is_done = [], False
        self.wake()

    def _on_save(self, _: int, save: s.Save) -> None:
        self._save = save
        self.wake()

    def _on_proceed(self, _: int, proceed: s.Proceed) -> None:
        peer, hold = self._peer, self._hold
        assert hold is not None
        if proceed.saved:
            peer.observer.note("checkpoint cut", number=hold.number)
            if peer.life.terms.recover:
                peer.life.replicas.copies[hold.number, peer.me] = self._own
            if proceed.to_disk:
                self._clerk.unwritten = self._own
        self._hold, self._save, self._own, self._proceed = None, None, [], proceed
        self.attempt, peer.is_held = 0, False
        peer.alert()
        self.wake()

    def _on_copy(self, _: int, copy: s.Copy) -> None:
        blocks = self._peer.life.replicas.copies[copy.number, copy.part]
        self._peer.stream(copy.to, _frames(copy, blocks))

    def _on_kept(self, _: int, kept: s.Kept) -> None:
        self._peer.life.replicas.keep_only(kept.manifest)
        self._peer.observer.note("checkpoint done", number=kept.manifest.number)

    def _on_stopping(self, *_: object) -> None:
        self.is_last = True
        self.note_parking()
        self._peer.alert()

    def _start(self, chore: Callable[[], Awaitable[None]]) -> None:
        self._chores.append(chore)
        self.wake()

    def _wake(self) -> None:
        self._woken.set()

    def _look(self, now: float) -> float:
        """Do what is due, and say when to look again."""
        peer = self._peer
        if not (peer.active and peer.life.terms.saves) or peer.ending is not None:
            return math.inf
        pacing = self._pacing = self._pacing or CheckpointSchedule(peer.life.terms.every_s, now)
        if peer.calls.call is not None:
            peer.calls.call.release()
        if self._proceed is not None:
            pacing.ended(now, self._proceed, hurry=self.is_last)
            self._proceed = None
        if self._hold is None:
            if pacing.is_due(now) and peer.roster.leader == peer.me:
                peer.control.request(s.Due())
            return pacing.due_at
        if self._is_done:
            return math.inf
        if pacing.is_overdue(now, self.attempt):
            self.give_up(timed_out=True)
        else:
            self._come_to_rest(self._hold, now, pacing)
        self._pause_s = min(1.5 * self._pause_s, _LONGEST_PAUSE_S)
        return now + self._pause_s

    def _come_to_rest(self, hold: s.Hold, now: float, pacing: CheckpointSchedule) -> None:
        peer, call = self._peer, self._peer.calls.call
        if not self._is_settled(hold):
            return
        if call is not None:
            call.hold(self.attempt)
            if self._stalled:
                self._stalled = False
                call.stalled(self._round - self.attempt)
            call.flush()
        if self._hold is not hold or self._is_done:
            return
        at_rest = self._is_at_rest()
        self._pinned_at = min(self._pinned_at, now) if peer.pins else math.inf
        if peer.pins and at_rest:
            is_between = call is None and peer.calls.resting_task is None
            if is_between or now >= self._pinned_at + _PINNED_S:
                why = f"{peer.roster.name(peer.me)} stays inside pinned()"
                self.give_up(why if pacing.failures >= _FAILURES_TO_WARN else "")
        elif self._save is None and (at_rest or (call is not None and peer.watch.is_stalled(call))):
            state = (at_rest, *self._counts())
            if state != self._reported:
                self._reported, self._pause_s = state, _FIRST_PAUSE_S
                balance, stir = peer.post.router.balance(), peer.waiting.wakings + state[1]
                peer.control.request(s.Rest(self._round, at_rest, balance, stir))

    def _is_settled(self, hold: s.Hold) -> bool:
        """Whether this peer is where the hold is, and no vps are coming or going."""
        peer = self._peer
        calls = peer.calls
        if calls.finished != hold.call or calls.is_closed or calls.signature is None:
            return False
        if hold.is_open != (calls.call is not None):
            return False
        is_moving = peer.handoffs.arrivals or peer.post.router.fenced or peer.holdings.orders
        return not (is_moving or (peer.holdings.has_news and not peer.pins))

    def _is_at_rest(self) -> bool:
        calls = self._peer.calls
        assert calls.signature is not None
        if calls.call is not None:
            return not self._peer.mailbox.private and calls.call.is_at_rest()
        return calls.signature.name != m.MESSAGES or calls.resting_task is not None

    def _counts(self) -> tuple[int, int, int]:
        router, call = self._peer.post.router, self._peer.calls.call
        reports = call.reports_made if call is not None else 0
        return sum(router.sent.values()), sum(router.received.values()), reports

    def _save_if_ready(self) -> tuple[s.Save, list[Block]] | None:
        peer, save, hold = self._peer, self._save, self._hold
        if save is None or hold is None or self._is_done or peer.ending is not None:
            return None
        if self._reported != (True, *self._counts()):
            self._is_done = True
            peer.control.request(s.Saved(save.round, None))
        elif self._is_settled(hold) and self._is_at_rest() and not peer.pins:
            try:
                return save, parts.save_messages(peer)
            except MemoryError:
                self.give_up("there is no memory for a copy of the waiting messages")
        return None

    def _save_part(self, save: s.Save, messages: list[Block]) -> None:
        """Without the lock, as copying takes long and the network has other duties."""
        peer, call = self._peer, self._peer.calls.call
        try:
            items = call.snapshot() if call is not None else []
            if items is None:
                return  # the call has failed, which ends the hold
            blocks = parts.save_state(peer, items, save.reports) + messages
        except (PhoenixError, MemoryError) as error:
            with peer.lock:
                self.give_up(str(error) or "there is no memory for it")
            return
        with peer.lock:
            if self._save is save and peer.ending is None:
                self._own, self._is_done = blocks, True
                part = s.Part(peer.holdings.held, sum(map(parts.size_bytes, blocks)))
                peer.control.request(s.Saved(save.round, part))


def _frames(copy: s.Copy, blocks: list[Block]) -> Iterator[Frame]:
    yield Frame(PROTOCOL, 0, 0, *codec.encode(s.Replica(copy.number, copy.part, len(blocks))))
    for body, buffers in blocks:
        yield Frame(REPLICA, 0, 0, body, buffers)
