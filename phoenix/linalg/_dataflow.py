"""The dataflow scheduler on which every distributed matrix operation runs.

An operation is written as a graph of small *tasks*. Each task belongs to a vp and names the
*inputs* that it needs. An input is a value that another task has sent to that vp under a key. A
task runs once all its inputs have arrived.

The whole state of a running operation is its supertiles, waiting tasks, inputs and counters, and
each of these belongs to a vp. Between any two tasks the scheduler can therefore hand a vp to
another peer, or save it in a checkpoint. The algorithms themselves have no code for either.

The vps of one peer share an input rather than copying it. So a task must not change an input that
has several readers, nor a value that it has sent. The exception is a value sent only to the task's
own vp, which is how a vp keeps state from one task to the next.

Checkpoints store the tags of actions, the arguments and priorities of tasks, and the keys of
inputs. None of them may change.
"""

import heapq
import time
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, ClassVar, TypeAlias, TypeVar

from phoenix._api.job_wide_calls import perform

# Imported early. The codec would otherwise import them at the first array, on the critical path.
from phoenix._runtime.work import Call, Signal, Work
from phoenix._space.vpset import VpSet
from phoenix.linalg._tiles import LocalTiles

# The code of a task: a method that takes a vp and the task's arguments. If it computes, it returns
# its number of flops, from which the runtime measures the peer's speed.
Action: TypeAlias = Callable[..., float | None]
Priority: TypeAlias = tuple[int, ...]

# A pseudo-vp for the longest-serving peer, where `once` runs. Its tasks and inputs never move.
SENIOR = -1

# Copying a supertile next to its neighbours pays off if it has at least this many updates to come.
_UPDATES_TO_REPAY = 8

_INPUT, _TASK, _COUNT = range(3)
# A message to a vp, as (kind, key, value). docs/design/checkpoint-format.md lists the three kinds.
_Item: TypeAlias = tuple[int, Any, Any]


_Method = TypeVar("_Method", bound=Action)


def task_action(tag: str) -> Callable[[_Method], _Method]:
    """Allow a method to be scheduled as a task. Checkpoints store `tag`, so never change it."""

    def mark(method: _Method) -> _Method:
        vars(method)["action_tag"] = tag
        return method

    return mark


@dataclass(slots=True)
class _DataflowTask:
    """A scheduled call of an action. It can run when no key of an input is `missing`."""

    priority: Priority
    action: str
    arguments: tuple[Any, ...]
    missing: set[Hashable]
    claim_key: tuple[str, int] | None  # (action, step), if a step is the only argument


class Dataflow(Work):
    """One peer's part in a matrix operation: a priority scheduler of dataflow tasks.

    A subclass marks its actions with `task_action`, and schedules its first tasks in `start`.
    """

    # Poll for longer than usual before sleeping. Most waits are for a single task of another peer,
    # which takes a few milliseconds.
    spins = 8

    _tags: ClassVar[dict[str, str]] = {}  # of the actions, by method name
    _methods: ClassVar[dict[str, str]] = {}  # the names of the actions' methods, by tag

    def __init_subclass__(cls) -> None:
        own = {name: m.action_tag for name, m in vars(cls).items() if hasattr(m, "action_tag")}
        inherited = [base._tags for base in cls.__bases__ if issubclass(base, Dataflow)]
        cls._tags = {name: tag for tags in (*inherited, own) for name, tag in tags.items()}
        cls._methods = {tag: name for name, tag in cls._tags.items()}

    def __init__(self, output: LocalTiles | None = None) -> None:
        # The matrix that the operation creates, if any. It is freed if the operation fails.
        self.output = output
        self._tasks: defaultdict[int, dict[int, _DataflowTask]] = defaultdict(dict)
        self._inputs: defaultdict[int, dict[Hashable, Any]] = defaultdict(dict)
        self._counts: defaultdict[int, dict[Hashable, tuple[int, int]]] = defaultdict(dict)
        # A heap of (priority, serial number, vp). It may list tasks that were claimed or have moved
        # away.
        self._ready: list[tuple[Priority, int, int]] = []
        # The serial numbers of ready tasks whose only argument is a step, by (action, step) and vp.
        self._claimable: defaultdict[tuple[str, int], dict[int, int]] = defaultdict(dict)
        self._serials = count()
        self._outbox: list[tuple[Sequence[int], _Item]] = []
        self._has_ready = Signal()
        self._has_arrivals = False
        self._is_held = False

    async def perform(self, name: str, arguments: tuple[object, ...], reports: int) -> list[Any]:
        """Run the operation as a job-wide call, and return its `reports` results in key order."""
        try:
            return await perform(name, arguments, self, reports)
        except Exception:
            if self.output:
                self.output.drop()
            raise
        finally:
            # The call refers back to this object, and that cycle would keep whole matrices alive.
            vars(self).pop("call", None)

    def start(self, vps: VpSet) -> None:
        """Schedule the first tasks of `vps`, the vps that this peer holds when the call opens."""
        raise NotImplementedError

    def schedule(
        self,
        vp: int,
        priority: Priority,
        action: Action,
        *arguments: object,
        needs: Iterable[Hashable] = (),
    ) -> None:
        """Run `action(vp, *arguments)` once the inputs with the keys `needs` have reached `vp`.

        This peer must hold `vp`. Of the tasks that are ready, the lowest `priority` runs first.
        """
        self._apply(vp, (_TASK, self._tags[action.__name__], (priority, arguments, needs)))

    def schedule_remote(
        self, vp: int, priority: Priority, action: Action, *arguments: object
    ) -> None:
        """Schedule a task that needs no inputs, at a vp that any peer may hold."""
        self._outbox.append(
            ((vp,), (_TASK, self._tags[action.__name__], (priority, arguments, ())))
        )

    def send(self, vps: Sequence[int], key: Hashable, value: object) -> None:
        """Give `value` to each of `vps` as the input `key`. Remote vps share one broadcast."""
        self._outbox.append((vps, (_INPUT, key, value)))

    def count(self, vp: int, key: Hashable, amount: int, total: int) -> None:
        """Add `amount` to a counter at `vp`. When it reaches `total`, `vp` gets the input `key`."""
        self._outbox.append(((vp,), (_COUNT, key, (amount, total))))

    def read(self, vp: int, key: Hashable) -> Any:
        """Return an input of `vp`, and keep it for later tasks."""
        return self._inputs[vp][key]

    def take(self, vp: int, key: Hashable) -> Any:
        """Remove and return an input of `vp`. It is freed once all local readers take it."""
        return self._inputs[vp].pop(key)

    def claim(self, vps: Iterable[int], action: Action, step: int, most: int) -> list[int]:
        """Unschedule the ready task `action(vp, step)` of up to `most` of `vps`; return those vps.

        The caller does their work together with its own, in one wide BLAS call.
        """
        serials = self._claimable[self._tags[action.__name__], step]
        claimed = list(islice((vp for vp in vps if vp in serials), max(most, 0)))
        for vp in claimed:
            del self._tasks[vp][serials.pop(vp)]
        return claimed

    def ready(self, action: Action, step: int) -> Container[int]:
        """The vps at which the task `action(vp, step)` is ready, and so could be claimed."""
        return self._claimable[self._tags[action.__name__], step]

    def has_inputs(self, vp: int, keys: Iterable[Hashable]) -> bool:
        return all(key in self._inputs[vp] for key in keys)

    def by_holder(self, vps: Iterable[int]) -> dict[int, list[int]]:
        """Group `vps` by peer. The map may be stale, so use this only to shape messages."""
        groups: dict[int, list[int]] = {}
        holder = self.call.ownership.holder
        for vp in vps:
            groups.setdefault(holder(vp), []).append(vp)
        return groups

    def repack_after_move(self, tiles: LocalTiles, updates_left: Callable[[int], int]) -> None:
        """After a move, make supertiles adjacent in memory again where that repays the copy.

        `updates_left(j)` is the number of products that tile column `j` has yet to take part in.
        """
        if self._has_arrivals:
            self._has_arrivals = False
            for band in tiles.grid.vps:
                busy = [vp for j, vp in enumerate(band) if updates_left(j) >= _UPDATES_TO_REPAY]
                tiles.pack([vp for vp in busy if vp in tiles.entries])

    def begin(self, call: Call, vps: VpSet) -> None:
        if self.output:
            self.output.allocate(self.output.grid.supertiles_in(vps))
        self.start(vps)

    async def run(self) -> None:
        """Run ready tasks in order of priority until the runtime ends the call.

        Before each task the loop passes a safe point, where messages are delivered and vps may
        move. While a checkpoint is being taken (`_is_held`), no task starts.
        """
        while True:
            self._flush()
            if self._ready and not self._is_held:
                await self.call.safe_point()
            else:
                await self.call.wait(self._has_ready, self._describe_wait)
            if self._is_held:
                continue
            started = time.perf_counter()
            if flops := self._run_next():
                try:
                    await self.call.computed(flops, time.perf_counter() - started)
                finally:
                    # In a simulation `computed` sleeps, and a leaving peer may be stopped
                    # meanwhile. Its messages must still go out.
                    self._flush()
                if self._is_held:
                    self.call.rested()

    def _run_next(self) -> float | None:
        """Run the most urgent ready task that is still here, and return its flops."""
        while self._ready:
            _, serial, vp = heapq.heappop(self._ready)
            if task := self._tasks[vp].pop(serial, None):
                self._forget_claimable(vp, task)
                action: Action = getattr(self, self._methods[task.action])
                return action(vp, *task.arguments)
        return None

    def _describe_wait(self) -> str:
        """Say what this peer is waiting for, for a deadlock report."""
        for vp, tasks in self._tasks.items():
            for task in tasks.values():
                return f"{task.action} at vp {vp} waits for {sorted(map(str, task.missing))}"
        return "its part of a matrix operation waits for the other peers'"

    def _apply(self, vp: int, item: _Item) -> None:
        """Add a task, an input or a counter's increment to a vp that this peer holds."""
        kind, key, value = item
        if kind == _TASK:
            priority, arguments, needs = value
            inputs = self._inputs[vp]
            missing = {need for need in needs if need not in inputs}
            is_claimable = len(arguments) == 1 and type(arguments[0]) is int
            claim_key = (key, arguments[0]) if is_claimable else None
            task = _DataflowTask(priority, key, arguments, missing, claim_key)
            serial = next(self._serials)
            self._tasks[vp][serial] = task
            if not task.missing:
                self._make_ready(vp, serial, task)
        elif kind == _INPUT:
            self._inputs[vp][key] = value
            for serial, task in self._tasks[vp].items():
                if key in task.missing:
                    task.missing.remove(key)
                    if not task.missing:
                        self._make_ready(vp, serial, task)
        else:
            amount, total = value
            amount += self._counts[vp].pop(key, (0, total))[0]
            if amount == total:
                self._apply(vp, (_INPUT, key, None))
            else:
                self._counts[vp][key] = (amount, total)

    def _make_ready(self, vp: int, serial: int, task: _DataflowTask) -> None:
        heapq.heappush(self._ready, (task.priority, serial, vp))
        if task.claim_key:
            self._claimable[task.claim_key][vp] = serial
        self._has_ready.set()

    def _forget_claimable(self, vp: int, task: _DataflowTask) -> None:
        if task.claim_key:
            self._claimable[task.claim_key].pop(vp, None)

    def _flush(self) -> None:
        """Send the items that the last task put in the outbox.

        Items for local vps take effect at once. An item for the vps of several peers becomes a
        range broadcast. The others are bundled into one message for each peer. Messages leave in
        the order of their first items, so a task should send first what is most urgent.
        """
        if not self._outbox:
            return
        call, outbox, self._outbox = self.call, self._outbox, []
        held = call.held
        # By peer, or for a broadcast by a key of its own.
        bundles: dict[Hashable, list[tuple[list[int], _Item]]] = {}
        for vps, item in outbox:
            remote = []
            for vp in vps:
                if call.is_senior if vp == SENIOR else vp in held:
                    self._apply(vp, item)
                else:
                    remote.append(vp)
            if remote == [SENIOR]:
                call.post_to_senior([(SENIOR, item)])
            elif remote:
                holder, *others = self.by_holder(remote)
                bundles.setdefault(object() if others else holder, []).append((remote, item))
        for bundle in bundles.values():
            # The bundle is addressed to all its vps. If the ownership map is stale, the runtime
            # forwards it to each true holder, and `deliver` picks out that holder's items.
            readers = {vp for vps, _ in bundle for vp in vps}
            message = [
                (None if len(set(vps)) == len(readers) else vps, item) for vps, item in bundle
            ]
            call.post(VpSet.of(readers) if len(readers) > 1 else readers.pop(), message)

    def deliver(self, dest: int | VpSet, message: Any) -> None:
        """Apply a message from `_flush`. An item is for one vp, a list, or all of `dest`."""
        if isinstance(dest, int):
            readers = {dest}
        else:
            readers = {vp for lo, hi in dest.intervals() for vp in range(lo, hi)}
        for addressees, item in message:
            if isinstance(addressees, int):
                addressees = [addressees]
            for vp in readers if addressees is None else readers.intersection(addressees):
                self._apply(vp, item)

    def hold(self, on: bool) -> None:
        self._is_held = on
        self._has_ready.set()

    def is_at_rest(self) -> bool:
        return not self._outbox

    def snapshot(self) -> list[Any]:
        return self._items(VpSet.all())

    def export(self, vps: VpSet) -> list[Any]:
        items = self._items(vps)
        for vp, tasks in self._tasks.items():
            for task in tasks.values() if vp in vps else ():
                self._forget_claimable(vp, task)
        for table in (self._inputs, self._counts, self._tasks):
            for vp in [vp for vp in table if vp in vps]:
                del table[vp]
        return items

    def _items(self, vps: VpSet) -> list[Any]:
        """List the tasks, inputs and counters of `vps` as (vps, item), for a move or a checkpoint.

        An input that several vps share is listed once, so it is still shared after the move.
        """

        def entries(table: dict[int, dict[Any, Any]]) -> list[tuple[int, Any, Any]]:
            return [(vp, *pair) for vp in table if vp in vps for pair in table[vp].items()]

        shared: dict[tuple[Hashable, int], tuple[list[int], _Item]] = {}
        for vp, key, value in entries(self._inputs):
            shared.setdefault((key, id(value)), ([], (_INPUT, key, value)))[0].append(vp)
        items = list(shared.values())
        items += [([vp], (_COUNT, key, value)) for vp, key, value in entries(self._counts)]
        items += [
            ([vp], (_TASK, task.action, (task.priority, task.arguments, task.missing)))
            for vp, _, task in entries(self._tasks)
        ]
        return items

    def install(self, vps: VpSet, items: list[Any]) -> None:
        self._has_arrivals = True
        for readers, item in items:
            for vp in readers:
                self._apply(vp, item)
