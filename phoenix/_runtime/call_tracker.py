"""One peer's progress through the job-wide calls: where it is in `main`, and what it has finished.

A peer *enters* a call when its program reaches it. The leader *opens* the call when every peer has
entered, and *closes* it when the results are complete. The program then *finishes* the call by
taking its outcome from the result log.
"""

from phoenix._locks import needs_lock
from phoenix._protocol import messages as m
from phoenix._protocol.held_vps import BETWEEN, ENTERED, OPEN, call_at, is_open, place_of
from phoenix._protocol.member import Membership
from phoenix._runtime.delivery import Mailbox
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.waiting import Waiting
from phoenix._runtime.work import Call
from phoenix._storage.result_log import ResultLog
from phoenix.errors import UsageError


class CallTracker:
    """Follows the program through its job-wide calls, and keeps their outcomes."""

    def __init__(
        self,
        result_log: ResultLog,
        membership: Membership,
        dispatcher: Dispatcher,
        waiting: Waiting,
        mailbox: Mailbox,
    ) -> None:
        self.result_log = result_log
        self.finished = 0  # calls whose result the program has
        self.place = 0  # in `main`, as `_protocol/held_vps.py` numbers places
        self.signature: m.Signature | None = None  # of the call that the program is in
        self.senior: int | None = None  # set when the leader has opened that call
        self.call: Call | None = None  # set while this peer does its part
        self.misuse: UsageError | None = None  # raised at the program's next use of the job
        self._early_snapshots: list[m.LoopSnapshot] = []  # taken while `is_ahead`
        self._lock = dispatcher.lock
        self._membership, self._dispatcher = membership, dispatcher
        self._waiting, self._mailbox = waiting, mailbox
        dispatcher.on(m.CallOpened, lambda _, opened: self.note_opened(opened.senior))
        dispatcher.on(m.CallClosed, self._on_closed)

    @property
    def is_closed(self) -> bool:
        """Whether the result log has the outcome of the program's current or next call."""
        return self.result_log.length > self.finished

    @property
    def is_ahead(self) -> bool:
        """Whether the program has broken out of a `messages()` that the job has not yet closed."""
        return self.result_log.length < self.finished

    async def enter(self, signature: m.Signature) -> None:
        """Record that the program has reached the job-wide call `signature`.

        If the program left a `messages()` loop early, this first waits for the leader to end it.
        """
        if self.misuse is not None:
            raise self.misuse
        if self.signature is not None:
            raise UsageError(
                f"{signature} began inside or alongside {self.signature}; job-wide calls must come "
                "one after another, so finish that one first"
            )
        self.signature = signature
        try:
            why = "has left messages(), and waits for the other peers to reach it"
            await self._waiting.until(lambda: not self.is_ahead, why, safe=self.is_ahead)
        except BaseException:
            self.signature = None
            raise
        self.place = place_of(self.finished, ENTERED)

    @needs_lock
    def note_opened(self, senior: int | None) -> None:
        self.senior = senior
        self._waiting.request_safe_point()

    @needs_lock
    def open(self, call: Call) -> None:
        """Record that this peer starts its part of the job-wide call that the leader opened."""
        self.place = place_of(self.finished, OPEN)
        self.call = call
        self._waiting.request_safe_point()
        if self.is_closed:
            call.stop()

    @needs_lock
    def may_move(self) -> bool:
        """Return whether vps may move to or from this peer now.

        A move needs `place`, this peer's position in `main`, to be up to date. It is stale between
        the leader opening or closing a job-wide call and `main` hearing of that. The exception is a
        `messages()` that closes while the program waits elsewhere, in the loop's body or after it.
        No `Work` is running then, so this method advances `place` itself.
        """
        if self.result_log.length > call_at(self.place):
            if self.signature and not (self.is_closed and self.signature.name == m.MESSAGES):
                return False
            self.place = place_of(self.result_log.length, BETWEEN)
        return self.senior is None or is_open(self.place)

    @needs_lock
    def end_work(self) -> None:
        """Forget the finished `Call`, so that its `Work` gets no vps that arrive later."""
        self.call = None

    @needs_lock
    def finish(self) -> m.Outcome:
        """Return the outcome of the program's current job-wide call, and move past that call."""
        outcome = self.result_log[self.finished]
        self._next_phase(drop_messages=outcome.cut_short)
        self.place = place_of(self.finished, BETWEEN)
        return outcome

    @needs_lock
    def add_snapshot(self, snapshot: m.LoopSnapshot) -> None:
        """Add a snapshot of a `steps` loop to the result log, once that has got as far."""
        if self.is_ahead:
            self._early_snapshots.append(snapshot)
        else:
            self.result_log.add_snapshot(snapshot)
            self.compact_log()

    @needs_lock
    def compact_log(self) -> None:
        """Drop the results that no replay will need."""
        self.result_log.compact(self._membership.replicas.calls.values())

    @needs_lock
    def jump_to(self, snapshot: m.LoopSnapshot) -> None:
        """In a replay, count all the calls before `snapshot` as finished."""
        self.finished, self.place = snapshot.call, place_of(snapshot.call, BETWEEN)
        self._mailbox.skip_to(snapshot.call, snapshot.first_live_phase)

    def cut_short(self) -> None:
        """Move past a `messages()` loop that the program left early, and tell the leader.

        This peer does not wait for the others to leave the loop.
        """
        with self._lock:
            if not self.is_closed:
                self._dispatcher.request(m.CallCutShort(self.finished))
            self._next_phase(drop_messages=True)

    def abandon(self) -> None:
        """Record that the program has cancelled a job-wide call, which is a usage error.

        The error is raised only at the program's next use of the job, since the cancellation may be
        just the effect of another task's error.
        """
        self.misuse = UsageError(
            f"{self.signature} was cancelled on this peer; a job-wide call must run to its end on "
            "every peer, so put timeouts inside it"
        )
        self.call = None
        self._waiting.request_safe_point()

    def _on_closed(self, _: int, closed: m.CallClosed) -> None:
        self.result_log.append(closed.outcome)
        while self._early_snapshots:
            self.add_snapshot(self._early_snapshots.pop(0))
        if self.call is not None:
            self._waiting.on_trio_thread(self.call.stop)
        self._waiting.request_safe_point()
        if closed.outcome.signature.name == m.RETURN:
            self._dispatcher.apply(self._membership.finish())

    def _next_phase(self, *, drop_messages: bool) -> None:
        self.finished += 1
        self.signature = self.senior = None
        self._waiting.set_resting_task(None)
        self._mailbox.advance(drop_earlier=drop_messages)
        self._waiting.request_safe_point()
