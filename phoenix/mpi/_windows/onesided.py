"""One rank's end of a window's traffic.

Messages between two ranks keep their order, and a target carries out each as it arrives, under
the engine's lock, on whichever thread read it. So every operation is atomic, a target need not
call MPI, and an answer to operation n shows that all before it are done.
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
from phoenix.mpi._objects.handles import State
from phoenix.mpi._windows.epochs import Epochs, Lock
from phoenix.mpi._windows.exposure import Exposure, Place, Region, outside, region_of

PUT, GET, ACCUMULATE, FETCH, SWAP, FLUSH, REGIONS = range(7)
LOCK, GRANT, UNLOCK, POST, COMPLETE, ANSWER, REFUSAL = range(7, 14)

_MESSAGE_BYTES = 512  # what one costs beside its data


class Window(State):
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
        self.exposure = Exposure(context.rank)
        self.epochs = Epochs()
        self.regions: list[list[Region]] = [[] for _ in disp_units]  # as last heard
        self._lock = Lock()
        self._grants: set[int] = set()
        self._issued: Counter[int] = Counter()
        self._asked: Counter[int] = Counter()  # the last operation that will be answered
        self._answered: Counter[int] = Counter()
        self._unanswered_bytes: Counter[int] = Counter()
        self._takers: dict[tuple[int, int], Callable[[Any], None]] = {}
        self._refusals: dict[int, MPIError] = {}

    # The origin. These are called without the lock.

    def check_range(self, target: int, place: Place, may_have_grown: bool) -> None:
        if region_of(self.regions[target], *place[:2]) is not None:
            return
        if not may_have_grown:
            raise outside(target, self.regions[target], *place[:2])
        self.wait(target, self.issue(target, (REGIONS,), self._hearing(target)))
        self.check_range(target, place, False)

    def _hearing(self, target: int) -> Callable[[Any], None]:
        return lambda regions: self.regions.__setitem__(target, regions)

    def issue(
        self,
        target: int,
        message: tuple[Any, ...],
        taker: Callable[[Any], None] | None = None,
        nbytes: int = 0,
    ) -> int:
        """Number an operation and send it. With a `taker` it is answered."""
        with self.engine.entered():
            number = self._issued[target] = self._issued[target] + 1
            if taker is not None:
                self._takers[target, number], self._asked[target] = taker, number
            self._unanswered_bytes[target] += nbytes + _MESSAGE_BYTES
            self._send(target, (number if taker else 0, *message))
        if self._unanswered_bytes[target] > _limits.UNANSWERED_BYTES:
            self.flush([target])
        return number

    def tell(self, target: int, *message: Any) -> None:
        self._send(target, (0, *message))

    def is_answered(self, target: int, number: int) -> bool:
        return self._answered[target] >= number

    def wait(self, target: int, number: int) -> None:
        self.engine.wait(lambda: self._answered[target] >= number, f"for rank {target} to answer")
        self.raise_refusal(target)

    def raise_refusal(self, target: int) -> None:
        if error := self._refusals.pop(target, None):
            raise error

    def settle(self, targets: Iterable[int] | None = None) -> None:
        """Wait until everything issued to these targets, or to any, has been carried out."""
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
        self.settle(targets)
        self.raise_refusals(targets)

    def flush_locally(self, targets: Iterable[int]) -> None:
        """What is sent was copied, so only answers are outstanding."""
        for target in targets:
            self.wait(target, self._asked[target])

    def raise_refusals(self, targets: Iterable[int] | None = None) -> None:
        for target in list(self._refusals) if targets is None else targets:
            self.raise_refusal(target)

    def acquire(self, target: int, is_exclusive: bool) -> None:
        if target == self.context.rank:
            self.engine.progress()  # or a loop that locks its own window would never read
        self.tell(target, LOCK, is_exclusive)
        self.engine.wait(lambda: target in self._grants, f"for the lock on rank {target}'s window")
        self._grants.remove(target)

    def release(self, targets: list[int]) -> None:
        """The lock goes behind the operations, so that one round trip serves for both."""
        with self.engine.entered():
            asked = [target for target in targets if self.epochs.unlock(target)]
            for target in asked:
                self.tell(target, UNLOCK)
        self.flush(targets)

    def await_post(self, target: int) -> None:
        if not self.epochs.has_posted(target):
            self.engine.wait(lambda: self.epochs.has_posted(target), f"for rank {target} to Post")

    # Both ends. These run with the lock.

    def on_message(self, source: int, message: tuple[Any, ...]) -> None:
        number, kind, *details = message
        if kind == ANSWER:
            taker = self._takers.pop((source, number), None)
            if taker is not None and details[0] is not None:
                taker(details[0])
            self._answered[source] = number
        elif kind < LOCK:
            try:
                answer = self._carry_out(kind, *details)
            except MPIError as error:  # the memory was detached after the origin last heard
                answer = None
                self.tell(source, REFUSAL, error.error_code, error.detail)
            if number:
                self._send(source, (number, ANSWER, answer))
        elif kind in (LOCK, UNLOCK):
            lock = self._lock
            for origin in lock.ask(source, *details) if kind == LOCK else lock.release(source):
                self.tell(origin, GRANT)
        elif kind == GRANT:
            self._grants.add(source)
        elif kind == POST:
            self.epochs.on_post(source)
        elif kind == COMPLETE:
            self.epochs.on_complete(source)
        else:
            self._refusals.setdefault(source, MPIError(*details))
            self.regions[source] = []

    def _carry_out(self, kind: int, place: Any = None, *details: Any) -> Any:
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
