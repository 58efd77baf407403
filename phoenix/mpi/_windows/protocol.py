"""The protocol between the ranks of a window, as one rank runs it both as origin and as target.

A message is (number, kind, *details). The number is 0 unless the origin wants an answer.

Messages between two ranks keep their order. A target executes each as it arrives, with the driver's
lock held, on whichever thread read it. So every operation is atomic, a target need not call MPI,
and an answer to operation n shows that all earlier ones are done too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from phoenix import _limits
from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._data.memory import NO_BYTES
from phoenix.mpi._objects.errors import MPIError
from phoenix.mpi._objects.handles import ERRORS_RETURN, Errhandler, State
from phoenix.mpi._windows.epochs import Epochs, TargetLock
from phoenix.mpi._windows.target import Exposure, Region, TargetRange, out_of_range, region_of

# The kinds of message. Those of the first line are operations, which a target executes and answers.
PUT, GET, ACCUMULATE, FETCH, SWAP, FLUSH, REGIONS = range(7)
LOCK, GRANT, UNLOCK, POST, COMPLETE, ANSWER, ERROR = range(7, 14)

_MESSAGE_BYTES = 512  # roughly the memory that a message takes besides its data


class WindowState(State):
    """The window behind a `Win` handle. `comm` is a duplicate that only this window uses."""

    def __init__(self, comm: CommBase, flavor: int, disp_units: list[int]) -> None:
        self.comm = comm
        self.context = context = comm._context
        self.engine = context.driver.engine
        self._send = partial(context.driver.send_active, context)
        self.flavor = flavor
        self.disp_units = disp_units
        self.memory = NO_BYTES
        self.shares: list[memoryview] = []  # every rank's memory, if it is shared
        self.hints: dict[str, str] = {}
        self.errhandler: Errhandler = ERRORS_RETURN
        self.exposure = Exposure(context.rank)
        self.epochs = Epochs()
        self.regions: list[list[Region]] = [[] for _ in disp_units]  # by rank, as last heard
        self._target_lock = TargetLock()
        self._grants: set[int] = set()
        # These four are by target. Operations are numbered from 1 for each target.
        self._issued: Counter[int] = Counter()
        self._asked: Counter[int] = Counter()  # the last operation that will be answered
        self._answered: Counter[int] = Counter()
        self._unanswered_bytes: Counter[int] = Counter()
        self._answer_handlers: dict[tuple[int, int], Callable[[Any], None]] = {}
        self._remote_errors: dict[int, MPIError] = {}

    # Saving, while no message is in flight. The counts of operations are the origin's alone, and
    # may start again from any value.

    def snapshot(self) -> dict[str, Any]:
        return {
            "memory": self.memory,
            "shares": [np.frombuffer(share, np.uint8) for share in self.shares if share],
            "epochs": self.epochs.snapshot(),
            "lock": self._target_lock.snapshot(),
            "grants": self._grants,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.epochs.restore(saved["epochs"])
        self._target_lock.restore(saved["lock"])
        self._grants = saved["grants"]
        if self.memory:
            self.memory, self.exposure = saved["memory"], Exposure(self.context.rank)
            self.exposure.attach(0, self.memory)

    # The origin's side. Callers do not hold the driver's lock.

    def check_range(self, target: int, place: TargetRange, may_have_grown: bool) -> None:
        """Raise unless `place` is exposed. A dynamic window asks its target before giving up."""
        if region_of(self.regions[target], *place[:2]) is not None:
            return
        if not may_have_grown:
            raise out_of_range(target, self.regions[target], *place[:2])
        self.wait(target, self.issue(target, (REGIONS,), self._region_setter(target)))
        self.check_range(target, place, False)

    def _region_setter(self, target: int) -> Callable[[Any], None]:
        return lambda regions: self.regions.__setitem__(target, regions)

    def issue(
        self,
        target: int,
        message: tuple[Any, ...],
        on_answer: Callable[[Any], None] | None = None,
        nbytes: int = 0,
    ) -> int:
        """Send an operation and return its number. It is answered only if `on_answer` is given.

        When too many bytes are unanswered this waits for the target, which bounds its memory.
        """
        with self.engine.entered():
            number = self._issued[target] = self._issued[target] + 1
            if on_answer is not None:
                self._answer_handlers[target, number], self._asked[target] = on_answer, number
            self._unanswered_bytes[target] += nbytes + _MESSAGE_BYTES
            self._send(target, (number if on_answer else 0, *message))
        if self._unanswered_bytes[target] > _limits.UNANSWERED_BYTES:
            self.flush([target])
        return number

    def send_control(self, target: int, *message: Any) -> None:
        self._send(target, (0, *message))

    def is_answered(self, target: int, number: int) -> bool:
        return self._answered[target] >= number

    def wait(self, target: int, number: int) -> None:
        self.engine.wait(lambda: self._answered[target] >= number, f"for rank {target} to answer")
        self.raise_remote_error(target)

    def raise_remote_error(self, target: int) -> None:
        """Raise the first error that `target` has reported since the last call, if any."""
        if error := self._remote_errors.pop(target, None):
            raise error

    def wait_until_executed(self, targets: Iterable[int] | None = None) -> None:
        """Wait until everything issued to these targets, or to any, has been executed."""
        with self.engine.entered():
            last = {t: self._issued[t] for t in (self._issued if targets is None else targets)}
            for target, number in last.items():
                self._unanswered_bytes[target] = 0
                if self._asked[target] < number:
                    self._asked[target] = number
                    self._send(target, (number, FLUSH))
        for target, number in last.items():
            if not self.is_answered(target, number):
                done = lambda t=target, n=number: self.is_answered(t, n)  # noqa: E731
                self.engine.wait(done, f"for rank {target} to answer")

    def flush(self, targets: Iterable[int] | None = None) -> None:
        self.wait_until_executed(targets)
        self.raise_remote_errors(targets)

    def flush_locally(self, targets: Iterable[int]) -> None:
        """Wait until the origin's buffers are free. Sent data was copied, so only answers count."""
        for target in targets:
            self.wait(target, self._asked[target])

    def raise_remote_errors(self, targets: Iterable[int] | None = None) -> None:
        for target in list(self._remote_errors) if targets is None else targets:
            self.raise_remote_error(target)

    def acquire(self, target: int, is_exclusive: bool) -> None:
        if target == self.context.rank:
            self.engine.progress()  # or a loop that locks its own window would never read
        self.send_control(target, LOCK, is_exclusive)
        self.engine.wait(lambda: target in self._grants, f"for the lock on rank {target}'s window")
        self._grants.remove(target)

    def release(self, targets: list[int]) -> None:
        """Unlock these targets. The unlock follows the operations, so one round trip does both."""
        with self.engine.entered():
            asked = [target for target in targets if self.epochs.unlock(target)]
            for target in asked:
                self.send_control(target, UNLOCK)
        self.flush(targets)

    def await_post(self, target: int) -> None:
        if not self.epochs.has_posted(target):
            self.engine.wait(lambda: self.epochs.has_posted(target), f"for rank {target} to Post")

    # Messages that arrive. These methods run with the driver's lock.

    def on_message(self, source: int, message: tuple[Any, ...]) -> None:
        number, kind, *details = message
        if kind == ANSWER:
            on_answer = self._answer_handlers.pop((source, number), None)
            if on_answer is not None and details[0] is not None:
                on_answer(details[0])
            self._answered[source] = number
        elif kind < LOCK:
            try:
                answer = self._execute(kind, *details)
            except MPIError as error:  # the memory was detached after the origin last heard
                answer = None
                self.send_control(source, ERROR, error.error_code, error.detail)
            if number:
                self._send(source, (number, ANSWER, answer))
        elif kind in (LOCK, UNLOCK):
            lock = self._target_lock
            for origin in lock.ask(source, *details) if kind == LOCK else lock.release(source):
                self.send_control(origin, GRANT)
        elif kind == GRANT:
            self._grants.add(source)
        elif kind == POST:
            self.epochs.on_post(source)
        elif kind == COMPLETE:
            self.epochs.on_complete(source)
        else:
            self._remote_errors.setdefault(source, MPIError(*details))
            self.regions[source] = []

    def _execute(self, kind: int, place: Any = None, *details: Any) -> Any:
        exposure = self.exposure
        if kind == PUT:
            return exposure.write(place, *details)
        if kind == ACCUMULATE:
            return exposure.accumulate(place, *details)
        if kind == FLUSH:
            return None
        if kind == REGIONS:
            return exposure.regions
        if kind == GET:
            return np.frombuffer(exposure.read(place), np.uint8)  # which is copied when it is sent
        before = bytes(exposure.read(place))
        if kind == FETCH:
            exposure.accumulate(place, *details)
        elif before == details[1]:
            exposure.write(place, details[0])
        return before
