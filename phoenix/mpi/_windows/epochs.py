"""The rules for who may access a window, and when. There is no I/O here.

An *epoch* is a period in which access is allowed. MPI's synchronization calls open and close it.

- A target's lock has one exclusive holder, or any number of shared ones. It is granted in the
  order asked, so readers that poll cannot starve a writer.
- An origin may access a target for which it has called Lock or Start. While it has done neither for
  any target, it may access all of them, unless its last Fence said that no access would follow.
- Posts and completions are counted for each rank, since either may come an epoch early.
"""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from phoenix.mpi._objects.errors import ERR_RMA_SYNC, MPIError


class TargetLock:
    """The readers-writer lock of one target. Methods return the origins that have just got it."""

    def __init__(self) -> None:
        self.holders: set[int] = set()
        self._is_exclusive = False
        self._waiting: deque[tuple[int, bool]] = deque()

    def ask(self, origin: int, is_exclusive: bool) -> list[int]:
        self._waiting.append((origin, is_exclusive))
        return self._grant()

    def release(self, origin: int) -> list[int]:
        self.holders.remove(origin)
        return self._grant()

    def snapshot(self) -> tuple[Any, ...]:
        return self.holders, self._is_exclusive, self._waiting

    def restore(self, saved: tuple[Any, ...]) -> None:
        self.holders, self._is_exclusive, self._waiting = saved

    def _grant(self) -> list[int]:
        granted = []
        while self._waiting and not (self.holders and (self._is_exclusive or self._waiting[0][1])):
            origin, self._is_exclusive = self._waiting.popleft()
            self.holders.add(origin)
            granted.append(origin)
        return granted


class Epochs:
    """One rank's epochs on one window. A call that is out of order raises, and changes nothing."""

    def __init__(self) -> None:
        self.is_fenced = False
        self.has_locked_all = False
        self.locked: dict[int, bool] = {}  # by target, whether its lock was really asked for
        self.started: frozenset[int] | None = None
        self.posted: tuple[int, ...] | None = None
        # By rank: how many have arrived, less how many were expected. A negative count is a wait.
        self._posts: Counter[int] = Counter()
        self._completions: Counter[int] = Counter()

    def snapshot(self) -> tuple[Any, ...]:
        passive = self.has_locked_all, self.locked
        return self.is_fenced, *passive, self.started, self.posted, self._posts, self._completions

    def restore(self, saved: tuple[Any, ...]) -> None:
        self.is_fenced, self.has_locked_all, self.locked, *active = saved
        self.started, self.posted, self._posts, self._completions = active

    def check_access(self, target: int, call: str) -> None:
        if target in self.locked:
            return
        if self.started is None and not self.locked and self.is_fenced:
            return
        if self.started is None or target not in self.started:
            raise _out_of_order(
                f"{call} for rank {target} is outside an epoch; open one with Fence, Start or Lock"
            )

    def check_any_access(self, call: str) -> None:
        if not (self.locked or self.is_fenced or self.started is not None):
            raise _out_of_order(f"{call} is outside an epoch; open one with Lock or Lock_all")

    def fence(self, is_last: bool) -> None:
        if self.started is not None or self.posted is not None:
            raise _out_of_order("Fence was called after Start or Post; call Complete or Wait first")
        self.is_fenced = not is_last

    def lock(self, target: int, is_asked: bool) -> None:
        if target in self.locked or self.started is not None:
            raise _out_of_order(f"Lock of rank {target} was called inside an epoch")
        self.locked[target] = is_asked

    def check_unlock(self, target: int) -> None:
        if target not in self.locked or self.has_locked_all:
            raise _out_of_order(f"Unlock of rank {target} does not follow a Lock of it")

    def unlock(self, target: int) -> bool:
        """End the epoch on `target`, and say whether its lock was taken and so must be released."""
        self.has_locked_all = False
        return self.locked.pop(target)

    def lock_all(self, size: int, is_asked: bool) -> None:
        if self.locked or self.started is not None:
            raise _out_of_order("Lock_all was called inside an epoch")
        self.has_locked_all, self.locked = True, dict.fromkeys(range(size), is_asked)

    def check_unlock_all(self) -> None:
        if not self.has_locked_all:
            raise _out_of_order("Unlock_all does not follow Lock_all")

    def start(self, targets: Sequence[int]) -> None:
        if self.locked or self.started is not None:
            raise _out_of_order("Start was called inside an epoch")
        self.started = frozenset(targets)
        self._posts.subtract(targets)

    def on_post(self, target: int) -> None:
        self._posts[target] += 1

    def has_posted(self, target: int) -> bool:
        return self._posts[target] >= 0

    def to_complete(self) -> list[int]:
        if self.started is None:
            raise _out_of_order("Complete does not follow Start")
        return sorted(self.started)

    def complete(self) -> None:
        self.started = None

    def post(self, origins: Sequence[int]) -> None:
        if self.posted is not None:
            raise _out_of_order("Post was called twice; call Wait between them")
        self.posted = tuple(origins)
        self._completions.subtract(origins)

    def on_complete(self, origin: int) -> None:
        self._completions[origin] += 1

    def incomplete(self) -> list[int]:
        """The origins of the present Post that have not yet called Complete."""
        return [origin for origin in self.posted or () if self._completions[origin] < 0]

    def try_to_end_exposure(self) -> bool:
        if self.posted is None:
            raise _out_of_order("Wait or Test does not follow Post")
        if self.incomplete():
            return False
        self.posted = None
        return True


def _out_of_order(text: str) -> MPIError:
    return MPIError(ERR_RMA_SYNC, text)
