"""Decides which of a cluster's tasks goes to which peer, and which must run again. It does no I/O.

Tasks wait here, where they can be cancelled and where a joiner can have them. A peer is sent as
many as it is expected to finish in `BUDGET_S`, going by earlier tasks of the same function. So
short tasks travel in batches, and a long or unknown one goes alone to an idle peer. If a task that
seemed short turns out to be long, idle peers steal those behind it.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

BUDGET_S = 0.02
LOSSES_TO_FAIL = 3
_OVERHEAD_S = 0.00004  # of each task
_BYTES_PER_S = 1e9
# A function's expected time rises to that of a slower task at once, and otherwise falls by this.
_DECAY = 0.8
_REMEMBERED_FUNCTIONS = 1024


@dataclass(eq=False, slots=True)
class Task:
    number: int
    name: str  # of its function
    size_bytes: int
    content: Any  # the scheduler does not look at this
    has_started: bool = False  # it has been sent, so it can no longer be cancelled
    is_suspect: bool = False  # it was on a peer that died, so it must run alone
    losses: int = 0  # how many peers have died while they were surely running it
    cost_s: float = 0.0  # what it adds to the load of the peer that has it
    sent_in: tuple[int, int] = (-1, 0)  # the peer that it was sent to, and the number of the batch
    peer: int = -1  # where it is now, as far as is known


@dataclass
class _PeerLoad:
    tasks: set[int] = field(default_factory=set)
    load_s: float = 0.0
    batches: int = 0  # that it has been sent
    long_task: int | None = None


class Scheduler:
    """Holds every task that has not ended: each is either waiting here, or sent."""

    def __init__(self, start: Callable[[Task], bool]) -> None:
        """`start` is called before a task is first sent, and returns False if it is cancelled."""
        self.waiting: deque[Task] = deque()
        self.sent: dict[int, Task] = {}
        self._start = start
        self._loads: dict[int, _PeerLoad] = {}
        self._expected_s: dict[str, float] = {}  # by function

    def count_on(self, peer: int) -> int:
        return len(self._load_of(peer).tasks)

    def count_batch(self, peer: int) -> int:
        """Note that a batch is about to be sent to `peer`, and return its number, from 1."""
        load = self._load_of(peer)
        load.batches += 1
        return load.batches

    def dispatch(self, peers: Iterable[int], before: float) -> dict[int, list[Task]]:
        """Return a batch for each of `peers` that has room, of tasks numbered below `before`."""
        batches: dict[int, list[Task]] = {}
        loads = {peer: self._load_of(peer) for peer in peers}
        # A peer is topped up only when half of its tasks are done, which keeps the batches large.
        loads = {peer: load for peer, load in loads.items() if load.load_s <= BUDGET_S / 2}
        waiting = self.waiting
        while waiting and loads and (task := waiting[0]).number < before:
            peer = min(loads, key=lambda peer: loads[peer].load_s)
            load, cost_s = loads[peer], self._cost_s(task)
            if load.tasks and load.load_s + cost_s > BUDGET_S:
                break
            waiting.popleft()
            if not (task.has_started or self._start(task)):
                continue
            if peer not in batches:
                batches[peer] = []
                self.count_batch(peer)
            task.has_started, task.cost_s, task.sent_in = True, cost_s, (peer, load.batches)
            self.sent[task.number] = task
            self._place(task, peer)
            batches[peer].append(task)
        return batches

    def note_end(self, number: int, seconds: float) -> Task | None:
        """Remove and return a task that has ended, or return None if it was given up before."""
        if (task := self._withdraw(number)) is not None:
            expected = self._expected_s
            expected[task.name] = max(seconds, _DECAY * expected.pop(task.name, 0.0))
            if len(expected) > _REMEMBERED_FUNCTIONS:
                del expected[next(iter(expected))]
        return task

    def note_long(self, peer: int, number: int) -> None:
        if (task := self.sent.get(number)) is not None:
            self._unplace(task)
            task.cost_s = BUDGET_S
            self._place(task, peer)
            self._loads[peer].long_task = number

    def note_taken(self, peer: int, numbers: Iterable[int]) -> None:
        for task in filter(None, map(self.sent.get, numbers)):
            self._unplace(task)
            self._place(task, peer)

    def requeue(self, numbers: Iterable[int]) -> None:
        """Put sent tasks back at the front, in their first order."""
        tasks = filter(None, map(self._withdraw, sorted(numbers, reverse=True)))
        self.waiting.extendleft(tasks)

    def note_leaver(self, peer: int, accepted_batches: int) -> None:
        """Take back the tasks of the batches that reached `peer` after it had begun to leave."""
        self.requeue(
            task.number
            for task in self.sent.values()
            if task.sent_in[0] == peer and task.sent_in[1] > accepted_batches
        )

    def note_loss(self, peer: int, most_losses: int = LOSSES_TO_FAIL) -> Task | None:
        """Note that `peer` has died. Remove and return its task, if that has killed too many.

        The peer's tasks stay sent, since some may have been stolen. `note_recovery` sorts that out.
        """
        load = self._load_of(peer)
        for number in load.tasks:
            self.sent[number].is_suspect = True
        running = next(iter(load.tasks)) if len(load.tasks) == 1 else load.long_task
        if running is None or running not in load.tasks:
            return None
        self.sent[running].losses += 1
        return self._withdraw(running) if self.sent[running].losses >= most_losses else None

    def note_recovery(self, running: dict[int, int]) -> None:
        """Take back every sent task, except those that the survivors are `running`.

        A recovery empties the peers' queues. `running` gives the peer of each task.
        """
        self.requeue(self.sent.keys() - running.keys())
        for number, peer in running.items():
            self.note_long(peer, number)

    def note_new_job(self) -> None:
        self.note_recovery({})
        self._loads.clear()

    def remove(self, is_meant: Callable[[Task], bool]) -> list[Task]:
        """Remove and return some tasks, whether they are waiting or sent."""
        removed = [task for task in (*self.waiting, *self.sent.values()) if is_meant(task)]
        kept = [task for task in self.waiting if not is_meant(task)]
        self.waiting.clear()
        self.waiting.extend(kept)
        for task in removed:
            self._withdraw(task.number)
        return removed

    def _cost_s(self, task: Task) -> float:
        expected_s = BUDGET_S if task.is_suspect else self._expected_s.get(task.name, BUDGET_S)
        return min(expected_s + _OVERHEAD_S + task.size_bytes / _BYTES_PER_S, BUDGET_S)

    def _load_of(self, peer: int) -> _PeerLoad:
        if peer not in self._loads:
            self._loads[peer] = _PeerLoad()
        return self._loads[peer]

    def _place(self, task: Task, peer: int) -> None:
        task.peer, load = peer, self._load_of(peer)
        load.tasks.add(task.number)
        load.load_s += task.cost_s

    def _unplace(self, task: Task) -> None:
        load = self._loads[task.peer]
        load.tasks.remove(task.number)
        load.load_s = load.load_s - task.cost_s if load.tasks else 0.0

    def _withdraw(self, number: int) -> Task | None:
        if (task := self.sent.pop(number, None)) is not None:
            self._unplace(task)
        return task
