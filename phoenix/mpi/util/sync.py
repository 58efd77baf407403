"""Phoenix's `mpi4py.util.sync`: counters, locks and conditions that the ranks share.

Making and freeing these objects is collective, except for `Sequential`. Each keeps a few integers
in a window on one rank, which answers one-sided operations while its program computes. A rank that
has to wait blocks in a receive, so it does not poll, and appears in a deadlock report.
"""

from __future__ import annotations

import operator
from array import array
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, Literal, Self, TypeVar

from phoenix._api.wrong_state import WrongStateError
from phoenix.mpi._communicators.comm import COMM_SELF, Intracomm
from phoenix.mpi._data.ops import NO_OP, REPLACE, SUM, Op
from phoenix.mpi._objects.constants import ANY_SOURCE, MODE_NOCHECK
from phoenix.mpi._objects.handles import checked_state
from phoenix.mpi._objects.info import INFO_NULL, Info
from phoenix.mpi._objects.status import Status
from phoenix.mpi._windows.window import Win

__all__ = ["Condition", "Counter", "Mutex", "Semaphore", "Sequential"]

T = TypeVar("T")

_NOBODY = -1
# The tags of the signals between ranks: "I am next after you", and "it is your turn".
_NEXT, _TURN = range(2)


class Sequential:
    """A block of code that the ranks run one after another, in the order of their ranks."""

    def __init__(self, comm: Intracomm, tag: int = 0) -> None:
        self.comm = comm
        self.tag = tag

    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, *exc: object) -> None:
        self.end()

    def begin(self) -> None:
        """Wait until the rank before this one has called `end`."""
        if self.comm.Is_inter():
            raise TypeError("Sequential needs an intracommunicator; Merge this one first")
        if (rank := self.comm.Get_rank()) > 0:
            self.comm.Recv(bytearray(), rank - 1, self.tag)

    def end(self) -> None:
        """Let the next rank begin."""
        if (rank := self.comm.Get_rank()) < self.comm.Get_size() - 1:
            self.comm.Send(b"", rank + 1, self.tag)


class _Cells:
    """An array on the root that every rank can update, and a private communicator for signals.

    The window stays in one passive epoch until it is freed. An atomic operation therefore takes one
    round trip, and has been carried out when it returns.
    """

    def __init__(
        self,
        owner: str,
        comm: Intracomm,
        info: Info,
        values: Iterable[Any],
        typecode: str = "q",
        root: int = 0,
    ) -> None:
        import_module("phoenix.mpi.MPI")  # which initializes MPI, if the program has not yet
        checked_state(comm, Intracomm, "comm")
        self._owner, self._typecode, self._root = owner, typecode, comm._rank(root)
        cells = array(typecode, values)
        memory = cells if comm.Get_rank() == self._root else None
        self._window = Win.Create(memory, cells.itemsize, info, comm)
        self._window.Lock_all(MODE_NOCHECK)
        self.comm = comm._dup(Intracomm)

    def __bool__(self) -> bool:
        return bool(self._window)

    def check_live(self) -> None:
        if not self:
            raise WrongStateError(f"this {self._owner} has been freed")

    def update(self, index: int, op: Op, operand: Any) -> Any:
        """Apply `op` to a cell atomically, and return the value that the cell had."""
        self.check_live()
        given, old = array(self._typecode, [operand]), array(self._typecode, [0])
        self._window.Fetch_and_op(given, old, self._root, index, op)
        return old[0]

    def replace_if(self, index: int, expected: int, new: int) -> bool:
        """Set a cell atomically if it holds `expected`, and return whether it did."""
        given, compare, old = (array(self._typecode, [value]) for value in (new, expected, 0))
        self._window.Compare_and_swap(given, compare, old, self._root, index)
        return bool(old[0] == expected)

    def read(self, count: int) -> list[int]:
        values = array(self._typecode, [0] * count)
        self._window.Get(values, self._root)
        self._window.Flush(self._root)
        return values.tolist()

    def write(self, values: list[int]) -> None:
        self._window.Put(array(self._typecode, values), self._root)
        self._window.Flush(self._root)

    def signal(self, rank: int, tag: int) -> None:
        self.comm.Send(b"", rank, tag)

    def await_signal(self, tag: int, source: int = ANY_SOURCE) -> int:
        """Wait for a signal, and return the rank that sent it."""
        status = Status()
        self.comm.Recv(bytearray(), source, tag, status)
        return status.source

    def free(self) -> None:
        if self:
            self._window.Unlock_all()
            self._window.Free()
            self.comm.Free()


class Counter:
    """A counter like `itertools.count`, which gives each of its values to only one rank."""

    def __init__(
        self,
        start: int = 0,
        step: int = 1,
        *,
        typecode: str = "i",
        comm: Intracomm = COMM_SELF,
        info: Info = INFO_NULL,
        root: int = 0,
    ) -> None:
        self._step = step
        self._cells = _Cells("Counter", comm, info, [start], typecode, root)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        return self.next()

    def next(self, incr: int | None = None) -> int:
        """Return the counter's value, and add `incr` to it, or else the step."""
        value: int = self._cells.update(0, SUM, self._step if incr is None else incr)
        return value

    def free(self) -> None:
        self._cells.free()


class Mutex:
    """A lock that one rank holds at a time. Ranks get it in the order in which they asked.

    This is the queue lock of Mellor-Crummey and Scott. The one shared cell names the last rank in
    the queue. A rank joins by swapping its own number in, and tells the rank that it displaced,
    which hands the lock straight on when it has finished.
    """

    def __init__(
        self, *, recursive: bool = False, comm: Intracomm = COMM_SELF, info: Info = INFO_NULL
    ) -> None:
        self._is_recursive = bool(recursive)
        self._count = 0
        self._cells = _Cells("Mutex", comm, info, [_NOBODY])

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *exc: object) -> None:
        self.release()

    def acquire(self, blocking: bool = True) -> bool:
        """Take the mutex and return True. Unless `blocking`, return False if a rank holds it."""
        if self.locked():
            if not self._is_recursive:
                raise WrongStateError("this rank holds the Mutex already, and it is not recursive")
            self._count += 1
            return True
        cells, rank = self._cells, self._cells.comm.Get_rank()
        if not blocking:
            if not cells.replace_if(0, _NOBODY, rank):
                return False
        elif (last := cells.update(0, REPLACE, rank)) != _NOBODY:
            cells.signal(last, _NEXT)
            cells.await_signal(_TURN, last)
        self._count = 1
        return True

    def release(self) -> None:
        if not self.locked():
            raise WrongStateError("this rank cannot release a Mutex that it does not hold")
        self._count -= 1
        cells = self._cells
        if not self._count and not cells.replace_if(0, cells.comm.Get_rank(), _NOBODY):
            # A rank has joined the queue, so its signal has come or is about to.
            cells.signal(cells.await_signal(_NEXT), _TURN)

    def locked(self) -> bool:
        """Return whether this rank holds the mutex."""
        return self.count() > 0

    def count(self) -> int:
        """Return how many times this rank has acquired the mutex and not yet released it."""
        self._cells.check_live()
        return self._count

    def free(self) -> None:
        self._release_fully()
        self._cells.free()

    def _release_fully(self) -> int:
        """Release the mutex if this rank holds it, and return the count that it had."""
        if count := self._count:
            self._count = 1
            self.release()
        return count


class _Waiters:
    """A queue of ranks that wait to be woken. Only the holder of `mutex` may change it.

    The cells hold the length of the queue, and then its ranks.
    """

    def __init__(self, owner: str, mutex: Mutex, info: Info) -> None:
        mutex._cells.check_live()
        comm = mutex._cells.comm
        self._mutex = mutex
        self._capacity = comm.Get_size()
        self.cells = _Cells(owner, comm, info, [0] * (1 + self._capacity))

    def wait(self) -> None:
        """Join the queue, release the mutex, and block until a rank wakes this one."""
        place = self.cells.update(0, SUM, 1)
        self.cells.update(1 + place, REPLACE, self.cells.comm.Get_rank())
        self._mutex._release_fully()
        self.cells.await_signal(_TURN)

    def wake(self, most: int) -> int:
        """Wake up to `most` ranks, starting with the one that came first. Return how many."""
        length, *ranks = self.cells.read(1 + self._capacity)
        if (count := min(length, most)) <= 0:
            return 0
        self.cells.write([length - count, *ranks[count:length]])
        for rank in ranks[:count]:
            self.cells.signal(rank, _TURN)
        return count


class Condition:
    """A condition variable like `threading.Condition`, whose waiters are ranks.

    If a `mutex` is given, the condition uses that mutex's communicator and does not free the mutex.
    """

    def __init__(
        self,
        mutex: Mutex | None = None,
        *,
        recursive: bool = True,
        comm: Intracomm = COMM_SELF,
        info: Info = INFO_NULL,
    ) -> None:
        if mutex is not None and not isinstance(mutex, Mutex):
            raise TypeError(f"mutex must be a Mutex or None, not {type(mutex).__name__}")
        self._owns_mutex = mutex is None
        self._mutex = Mutex(recursive=recursive, comm=comm, info=info) if mutex is None else mutex
        self._waiters = _Waiters("Condition", self._mutex, info)

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *exc: object) -> None:
        self.release()

    def acquire(self, blocking: bool = True) -> bool:
        self._waiters.cells.check_live()
        return self._mutex.acquire(blocking)

    def release(self) -> None:
        self._waiters.cells.check_live()
        self._mutex.release()

    def locked(self) -> bool:
        self._waiters.cells.check_live()
        return self._mutex.locked()

    def wait(self) -> Literal[True]:
        """Release the mutex, wait to be notified, and hold the mutex again as often as before."""
        self._check_held("wait")
        count = self._mutex.count()
        self._waiters.wait()
        for _ in range(count):
            self._mutex.acquire()
        return True

    def wait_for(self, predicate: Callable[[], T]) -> T:
        """Wait until `predicate` returns a true value, and return that value."""
        while not (result := predicate()):
            self.wait()
        return result

    def notify(self, n: int = 1) -> int:
        """Wake up to `n` waiting ranks, and return how many were woken."""
        self._check_held("notify")
        return self._waiters.wake(operator.index(n))

    def notify_all(self) -> int:
        self._check_held("notify_all")
        return self._waiters.wake(self._waiters.cells.comm.Get_size())

    def free(self) -> None:
        if self._waiters.cells:
            self._mutex._release_fully()
            self._waiters.cells.free()
            if self._owns_mutex:
                self._mutex.free()

    def _check_held(self, call: str) -> None:
        if not self.locked():
            raise WrongStateError(
                f"a rank must hold the Condition to call {call}; acquire it first"
            )


class Semaphore:
    """A semaphore like `threading.Semaphore`, or like `BoundedSemaphore` if it is `bounded`.

    A release hands its units straight to the ranks that have waited longest, so none can starve.
    """

    def __init__(
        self,
        value: int = 1,
        *,
        bounded: bool = True,
        comm: Intracomm = COMM_SELF,
        info: Info = INFO_NULL,
    ) -> None:
        if (value := operator.index(value)) < 0:
            raise ValueError(f"a Semaphore starts at 0 or more, not at {value}")
        self._bound = value if bounded else None
        self._units = _Cells("Semaphore", comm, info, [value])
        self._mutex = Mutex(comm=comm, info=info)
        self._waiters = _Waiters("Semaphore", self._mutex, info)

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *exc: object) -> None:
        self.release()

    def acquire(self, blocking: bool = True) -> bool:
        """Take a unit and return True. Unless `blocking`, return False if there is none."""
        self._units.check_live()
        self._mutex.acquire()
        if is_available := bool(self._units.update(0, NO_OP, 0)):
            self._units.update(0, SUM, -1)
        elif blocking:
            self._waiters.wait()  # which releases the mutex
            return True
        self._mutex.release()
        return is_available

    def release(self, n: int = 1) -> None:
        """Give back `n` units."""
        self._units.check_live()
        if (n := operator.index(n)) < 1:
            raise ValueError(f"a Semaphore is released by 1 or more, not by {n}")
        with self._mutex:
            if self._bound is not None and self._units.update(0, NO_OP, 0) + n > self._bound:
                raise ValueError(
                    f"releasing {n} would take this Semaphore above its initial value of "
                    f"{self._bound}; to allow that, make it with bounded=False"
                )
            if left := n - self._waiters.wake(n):
                self._units.update(0, SUM, left)

    def free(self) -> None:
        self._units.free()
        self._waiters.cells.free()
        self._mutex.free()
