"""One peer's way through the job-wide calls: where it is in `main`, and what it has finished."""

from __future__ import annotations

from typing import TYPE_CHECKING

from phoenix._protocol import messages as m
from phoenix._protocol.holdings import BETWEEN, ENTERED, OPEN, is_open, place_of
from phoenix._storage.result_log import ResultLog
from phoenix.errors import JoinError, UsageError

if TYPE_CHECKING:
    from trio.lowlevel import Task

    from phoenix._runtime.peer import Peer
    from phoenix._runtime.work import Call


class Calls:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self.result_log = ResultLog()
        self.finished = 0  # calls whose result the program has
        self.place = 0
        self.signature: m.Signature | None = None  # of the call that the program is in
        self.senior: int | None = None  # set when the lead has opened that call
        self.call: Call | None = None  # set while this peer does its part
        self.resting_task: Task | None = None  # waits for a quiet call to end
        self.misuse: UsageError | None = None

    @property
    def is_closed(self) -> bool:
        """Whether the record has the outcome of the program's next or present call."""
        return self.result_log.length > self.finished

    @property
    def is_ahead(self) -> bool:
        """Whether the program has left a messages() that the job has not yet closed."""
        return self.result_log.length < self.finished

    async def enter(self, signature: m.Signature) -> None:
        """On return, this peer is a member that has entered, or the record has the outcome."""
        peer = self._peer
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
            await peer.waiting.until(lambda: not self.is_ahead, why, safe=self.is_ahead)
        except BaseException:
            self.signature = None
            raise
        self.place = place_of(self.finished, ENTERED)
        if not peer.active:
            try:
                await peer.joiner.catch_up(signature)
            except BaseException:
                self.abandon()
                raise
        with peer.lock:
            if peer.active:
                peer.attention = True
                peer.control.request(m.Entered(self.finished, signature))
                return
            recorded = self.result_log[self.finished].signature
        if not recorded.matches(signature):
            error = JoinError(
                f"this peer cannot catch up: its job-wide call {self.finished + 1} is {signature}, "
                f"and the job's was {recorded}; branch around job-wide calls only on the "
                "program's arguments and on job-wide results"
            )
            peer.fail(error)
            raise error

    def open(self, call: Call) -> None:
        with self._peer.lock:
            self._peer.take_arrivals()
            self.place = place_of(self.finished, OPEN)
            self.call = call
            self._peer.alert()

    def closed(self, outcome: m.Outcome) -> None:
        self.result_log.append(outcome)
        if (call := self.call) is not None:
            self._peer.waiting.on_trio_thread(call.stop)

    def may_move(self) -> bool:
        """Whether `place` is true. It is not while the program has yet to hear the lead's word."""
        if self.result_log.length > self.place // 3:
            if self.signature and not (self.is_closed and self.signature.name == m.MESSAGES):
                return False
            # A messages() has ended while the program waits elsewhere: in its body, or after it.
            self.place = place_of(self.result_log.length, BETWEEN)
        return self.senior is None or is_open(self.place)

    def finish(self) -> m.Outcome:
        peer = self._peer
        with peer.lock:
            outcome = self.result_log[self.finished]
            self.call = None
            peer.take_arrivals()
            self._step(outcome.cut_short)
            self.place = place_of(self.finished, BETWEEN)
            return outcome

    def cut_short(self) -> None:
        """The program has left messages() early, and goes on without waiting for the others."""
        with self._peer.lock:
            if not self.is_closed:
                self._peer.control.request(m.CutShort(self.finished))
            self._step(drop_messages=True)

    def abandon(self) -> None:
        # Raised later, since the cancellation may only be the effect of another task's error.
        self.misuse = UsageError(
            f"{self.signature} was cancelled on this peer; a job-wide call must run to its end on "
            "every peer, so put timeouts inside it"
        )
        self.call = None
        self._peer.alert()

    def _step(self, drop_messages: bool) -> None:
        self.finished += 1
        self.signature = self.senior = self.resting_task = None
        self._peer.mailbox.advance(drop_earlier=drop_messages)
        self._peer.alert()
