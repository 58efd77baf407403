"""A member's side of quiescence and deadlock detection: it tells the leader when it is idle.

A peer is *resting* when it waits for `messages()` or the whole job to end, and *blocked* when every
task of its program waits for another peer with no timeout. Either way it reports how many frames it
has sent and received. When those counts cancel, the leader asks every peer whether it has stayed
idle since (`_protocol/leader/quiescence.py`).
"""

from pathlib import Path

import trio
from trio.lowlevel import Task

from phoenix._locks import needs_lock
from phoenix._protocol import messages as m
from phoenix._protocol.member import Membership
from phoenix._runtime import trio_compat
from phoenix._runtime.call_tracker import CallTracker
from phoenix._runtime.delivery import Delivery
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.failure import LIBRARIES
from phoenix._runtime.migration import Migration
from phoenix._runtime.waiting import Waiting

# A peer that is merely between two messages of a stream is not worth reporting.
_REST_S = 0.001


class IdleReporter:
    """Watches this peer's tasks and traffic, and reports when both have stopped."""

    def __init__(
        self,
        membership: Membership,
        dispatcher: Dispatcher,
        waiting: Waiting,
        delivery: Delivery,
        calls: CallTracker,
        migration: Migration,
    ) -> None:
        self.has_received = False  # whether the program has ever had a message from `P_recv`
        self._lock = dispatcher.lock
        self._membership, self._dispatcher, self._waiting = membership, dispatcher, waiting
        self._delivery, self._calls, self._migration = delivery, calls, migration
        self._at_last_tick: tuple[int, ...] = ()  # these two are results of `_activity`
        self._at_last_report: tuple[int, ...] = ()
        self._reported_blocked = False
        dispatcher.on(m.IdleProbe, self._on_probe)

    def note_first_receive(self) -> None:
        self.has_received = True

    async def report_rest(self) -> None:
        """Run for ever, telling the leader when this peer goes idle in `messages()` or at exit.

        `tick` would report that too, but later, which would delay the end of the loop or the job.
        """
        while True:
            await self._waiting.wait_for_activity()
            with self._lock:
                before = self._activity()
            signature = self._calls.signature
            if signature is None or signature.name != m.RETURN:
                await trio.sleep(_REST_S)
            with self._lock:
                if self._activity() != before:
                    self._waiting.note_activity()
                elif self._is_resting() and before != self._at_last_report:
                    self._report(None)

    @needs_lock
    def tick(self, main_task: Task | None) -> list[str] | None:
        """Tell the leader that this peer is idle, if it has done nothing since the last tick.

        The program must also be blocked on other peers, or be waiting for `messages()` or the job
        to end. `main_task` is None when the program must not count as blocked. Returns None, except
        on a blocked peer that is still catching up: it has nobody to report to, so this returns
        what its tasks wait for.
        """
        activity, previous = self._activity(), self._at_last_tick
        self._at_last_tick = activity
        is_reported = activity == self._at_last_report
        if activity != previous or (is_reported and self._reported_blocked):
            return None
        waits = None if main_task is None else self._waits(main_task)
        if waits is not None and not self._membership.is_active:
            return waits
        if waits is not None or (self._is_resting() and not is_reported):
            self._report(waits)
        return None

    def _on_probe(self, _: int, probe: m.IdleProbe) -> None:
        is_unchanged = self._activity() == self._at_last_report
        if not is_unchanged:
            self._waiting.notify()  # forwarding wakes no task, and a new report needs one
        self._dispatcher.request(m.IdleProbeReply(probe.round, is_unchanged))

    def _activity(self) -> tuple[int, ...]:
        """Counters that are equal at two moments only if this peer did nothing between them."""
        waiting = self._waiting
        if not self._membership.is_active:
            return waiting.events, waiting.wakings
        router = self._delivery.router
        traffic = sum(router.sent.values()), sum(router.received.values())
        return waiting.events, waiting.wakings, *traffic

    def _is_resting(self) -> bool:
        waiting, signature = self._waiting, self._calls.signature
        if waiting.resting_task not in waiting.sleepers or not waiting.is_calm:
            return False
        assert signature is not None
        has_work = self._migration.pins or self._delivery.mailbox.ready
        return signature.name == m.RETURN or not has_work

    def _report(self, waits: list[str] | None) -> None:
        self._at_last_report, self._reported_blocked = self._activity(), waits is not None
        mailbox, call = self._delivery.mailbox, self._calls.result_log.length
        unread = mailbox.ready.messages + mailbox.parked.messages
        balance = self._delivery.router.balance()
        idle = m.IdleReport(call, balance, self._is_resting(), waits, unread, self.has_received)
        self._dispatcher.request(idle)

    def _waits(self, main_task: Task) -> list[str] | None:
        """Describe what each of the program's tasks waits for, for a deadlock report.

        Returns None if some task can go on without another peer.
        """
        blocked = self._waiting.blocked_tasks(main_task)
        if blocked is None or any(map(trio_compat.has_deadline, blocked)):
            return None
        texts = {task: why() if callable(why) else why for task, why in blocked.items()}
        waits = sorted(text + _call_site(task) for task, text in texts.items() if text)
        return waits + (["is inside pinned()"] if self._migration.pins else [])


def _call_site(task: Task) -> str:
    """The innermost line of the program's own code in which `task` waits."""
    sites = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in task.iter_await_frames()
        if not frame.f_code.co_filename.startswith(LIBRARIES)
    ]
    return sites[-1] if sites else ""
