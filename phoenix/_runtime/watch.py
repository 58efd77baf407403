"""Tells the lead when this peer is idle, so that it can end a quiet call or name a deadlock."""

from __future__ import annotations

import math
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import trio
from trio.lowlevel import Task

from phoenix._protocol import messages as m
from phoenix._runtime.failure import LIBRARIES

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer
    from phoenix._runtime.work import Call

# A peer between two messages of a stream is not worth reporting.
_REST_S = 0.001
_TICK_S = 0.2
_PROGRESS_S = 0.1


class Watch:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._poked = trio.Event()
        self._reported: tuple[int, ...] = ()
        self._reported_waits = False
        self._progress_at = -math.inf

    def poke(self) -> None:
        if self._peer.calls.resting_task is not None:
            self._poked.set()

    def answer(self, probe: m.Probe) -> m.Still:
        unchanged = self._activity() == self._reported
        if not unchanged:
            self._peer.waiting.notify()  # forwarding wakes no task, and a new report needs one
        return m.Still(probe.round, unchanged)

    def is_stalled(self, call: Call) -> bool:
        """Whether every task of the call's work waits for another peer."""
        waiting = self._peer.waiting
        tasks = [(call.task, call.outer_nurseries)]
        while tasks:
            task, outer = tasks.pop()
            inner = task.child_nurseries[outer:]
            children = [(child, 0) for each in inner for child in each.child_tasks]
            tasks += children
            if (sleeper := waiting.sleepers.get(task)) is not None:
                if sleeper.why is None:
                    return False
            elif not (children and _waits_for_children(task)):
                return False
        return waiting.is_calm

    def progress_is_due(self, is_last: bool) -> bool:
        if not is_last and monotonic() < self._progress_at:
            return False
        self._progress_at = monotonic() + _PROGRESS_S
        return True

    async def report_rest(self) -> None:
        peer = self._peer
        while True:
            await self._poked.wait()
            self._poked = trio.Event()
            with peer.lock:
                before = self._activity()
            signature = peer.calls.signature
            if signature is None or signature.name != m.RETURN:
                await trio.sleep(_REST_S)
            with peer.lock:
                if self._activity() != before:
                    self.poke()
                elif self._is_resting() and before != self._reported:
                    self._report(None)

    async def tick(self) -> None:
        peer = self._peer
        before: tuple[int, ...] = ()
        while True:
            await trio.sleep(_TICK_S)
            with peer.lock:
                self._catch_up_on_chores()
                before, previous = self._activity(), before
                if before != previous or (before == self._reported and self._reported_waits):
                    continue
                waits = self._waits()
                if waits is not None and not peer.active:
                    peer.joiner.stuck(waits)
                elif waits is not None or (self._is_resting() and before != self._reported):
                    self._report(waits)

    def _catch_up_on_chores(self) -> None:
        peer = self._peer
        peer.control.tick()
        if peer.calls.call is not None:
            peer.calls.call.flush()
        # Vps may have stopped being busy in a task that then ended, with no safe point after it.
        at_safe_point = any(each.at_safe_point for each in peer.waiting.sleepers.values())
        if at_safe_point and peer.attention and peer.calls.misuse is None:
            peer.settle(until_closed=True)

    def _activity(self) -> tuple[int, ...]:
        """Equal at two moments only if this peer did nothing between them."""
        peer = self._peer
        if not peer.active:
            return peer.waiting.events, peer.waiting.wakings
        router = peer.post.router
        traffic = sum(router.sent.values()), sum(router.received.values())
        return peer.waiting.events, peer.waiting.wakings, *traffic

    def _is_resting(self) -> bool:
        peer = self._peer
        calls = peer.calls
        if calls.resting_task not in peer.waiting.sleepers or not peer.waiting.is_calm:
            return False
        assert calls.signature is not None
        return calls.signature.name == m.RETURN or not (peer.pins or peer.mailbox.ready)

    def _report(self, waits: list[str] | None) -> None:
        peer = self._peer
        self._reported, self._reported_waits = self._activity(), waits is not None
        unread = len(peer.mailbox.ready) + len(peer.mailbox.parked)
        balance = peer.post.router.balance()
        call = peer.calls.result_log.length
        idle = m.Idle(call, balance, self._is_resting(), waits, unread, peer.has_received)
        peer.control.request(idle)

    def _waits(self) -> list[str] | None:
        """What the program's tasks wait for, if only another peer can make one go on."""
        peer = self._peer
        if peer.main_task is None or peer.is_stopping or not peer.waiting.is_calm:
            return None
        if peer.is_held:  # for a checkpoint, which ends by itself
            return None
        waits = []
        tasks = [peer.main_task]
        while tasks:
            task = tasks.pop()
            children = [child for each in task.child_nurseries for child in each.child_tasks]
            tasks += children
            sleeper = peer.waiting.sleepers.get(task)
            if sleeper is None:
                if not (children and _waits_for_children(task)):
                    return None
            elif sleeper.why is None or _has_deadline(task):
                return None
            elif why := sleeper.why if isinstance(sleeper.why, str) else sleeper.why():
                waits.append(why + _call_site(task))
        return sorted(waits) + (["is inside pinned()"] if peer.pins else [])


def _has_deadline(task: Any) -> bool:
    # Trio tells only a task itself, and another may have set the deadline since it fell asleep.
    return bool(task._cancel_status.effective_deadline() != math.inf)


def _waits_for_children(task: Task) -> bool:
    names = [frame.f_code.co_qualname for frame, _ in task.iter_await_frames()]
    return "NurseryManager.__aexit__" in names


def _call_site(task: Task) -> str:
    sites = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in task.iter_await_frames()
        if not frame.f_code.co_filename.startswith(LIBRARIES)
    ]
    return sites[-1] if sites else ""
