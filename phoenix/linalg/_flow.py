"""Message-driven work on cells, which can move between any two tasks.

All that an algorithm knows in mid-run is in its cells, its *tasks* and its *letters*, each of which
belongs to a vp. A task runs when the letters that it needs have reached its vp. So the algorithms
never see a move: this class packs up whatever belongs to the vps that go.

Letters are shared, not copied, between the vps of a peer. Nobody may change one that has several
readers, and a sender may not change what it has sent.
"""

import heapq
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, ClassVar, TypeAlias, TypeVar

# The codec would load these at the first array, which is on the path that every peer waits for.
from phoenix._runtime.work import Call, Signal, Work, perform
from phoenix._space.vpset import VpSet
from phoenix.linalg._tiles import Tiles

# A method that takes a vp and a task's arguments, and returns the flops that it did, if any.
Action: TypeAlias = Callable[..., float | None]
Priority: TypeAlias = tuple[int, ...]

# Stands for a vp at the peer where `once` runs. What belongs to it never moves.
SENIOR = -1

_UPDATES_TO_REPAY = 8

_LETTER, _TASK, _COUNT = range(3)
# What to do, and with what: (kind, key, value).
_Item: TypeAlias = tuple[int, Any, Any]


_Method = TypeVar("_Method", bound=Action)


def task_action(tag: str) -> Callable[[_Method], _Method]:
    """Allow a method to be scheduled as a task. Checkpoints store `tag`, so never change it."""

    def mark(method: _Method) -> _Method:
        vars(method)["action_tag"] = tag
        return method

    return mark


@dataclass(slots=True)
class _Task:
    priority: Priority
    action: str
    arguments: tuple[Any, ...]
    missing: set[Hashable]


class Flow(Work):
    """Subclasses schedule their first tasks in `start`."""

    spins = 8  # most waits are for one task of another peer, which takes a few milliseconds

    _tags: ClassVar[dict[str, str]] = {}  # of the actions, by method name
    _methods: ClassVar[dict[str, str]] = {}  # the names of the actions' methods, by tag

    def __init_subclass__(cls) -> None:
        own = {name: m.action_tag for name, m in vars(cls).items() if hasattr(m, "action_tag")}
        cls._tags = cls._tags | own
        cls._methods = {tag: name for name, tag in cls._tags.items()}

    def __init__(self, output: Tiles | None = None) -> None:
        self.output = output  # a matrix that the call makes
        self._tasks: defaultdict[int, dict[int, _Task]] = defaultdict(dict)
        self._letters: defaultdict[int, dict[Hashable, Any]] = defaultdict(dict)
        self._counts: defaultdict[int, dict[Hashable, tuple[int, int]]] = defaultdict(dict)
        self._ready: list[tuple[Priority, int, int]] = []  # may name tasks that are gone
        self._serials = count()
        self._outbox: list[tuple[Sequence[int], _Item]] = []
        self._has_ready = Signal()
        self._has_arrivals = False
        self._is_held = False

    async def perform(self, name: str, arguments: tuple[object, ...], reports: int) -> list[Any]:
        try:
            return await perform(name, arguments, self, reports)
        except Exception:
            if self.output:
                self.output.drop()
            raise
        finally:
            # The call refers back to this, and such a cycle would keep whole matrices alive.
            vars(self).pop("call", None)

    def start(self, vps: VpSet) -> None:
        raise NotImplementedError

    def schedule(
        self,
        vp: int,
        priority: Priority,
        action: Action,
        *arguments: object,
        needs: Iterable[Hashable] = (),
    ) -> None:
        """Run `action(vp, *arguments)` once `vp`, which is held here, has the letters `needs`.

        Of the tasks that can run, the one with the lowest priority goes first.
        """
        self._apply(vp, (_TASK, self._tags[action.__name__], (priority, arguments, needs)))

    def ask(self, vp: int, priority: Priority, action: Action, *arguments: object) -> None:
        """Schedule a task at a vp that may be held anywhere."""
        self._outbox.append(
            ((vp,), (_TASK, self._tags[action.__name__], (priority, arguments, ())))
        )

    def send(self, vps: Sequence[int], key: Hashable, value: object) -> None:
        """Give each of `vps` a letter. Several make a range broadcast."""
        self._outbox.append((vps, (_LETTER, key, value)))

    def count(self, vp: int, key: Hashable, amount: int, total: int) -> None:
        """Add to a count, which becomes the letter `key` at `vp` when it reaches `total`."""
        self._outbox.append(((vp,), (_COUNT, key, (amount, total))))

    def read(self, vp: int, key: Hashable) -> Any:
        return self._letters[vp][key]

    def take(self, vp: int, key: Hashable) -> Any:
        """Read a letter for the last time. It is freed when all its readers here have."""
        return self._letters[vp].pop(key)

    def claim(self, vps: Iterable[int], action: Action, step: int, most: int) -> list[int]:
        """Take over the ready tasks `action(vp, step)` of up to `most` of `vps`, to run as one."""
        claimed: list[int] = []
        wanted = (self._tags[action.__name__], (step,))
        for vp in vps:
            if len(claimed) >= most:
                break
            for serial, task in self._tasks.get(vp, {}).items():
                if not task.missing and task.action == wanted[0] and task.arguments == wanted[1]:
                    del self._tasks[vp][serial]
                    claimed.append(vp)
                    break
        return claimed

    def pack_arrivals(self, tiles: Tiles, updates_left: Callable[[int], int]) -> None:
        """After a move, set cells side by side again where wider products will repay the copy."""
        if self._has_arrivals:
            self._has_arrivals = False
            for band in tiles.grid.vps:
                busy = [vp for j, vp in enumerate(band) if updates_left(j) >= _UPDATES_TO_REPAY]
                tiles.pack([vp for vp in busy if vp in tiles.entries])

    def begin(self, call: Call, vps: VpSet) -> None:
        if self.output:
            self.output.allocate(self.output.grid.cells_in(vps))
        self.start(vps)

    async def run(self) -> None:
        while True:
            self._flush()
            if self._ready and not self._is_held:
                await self.call.safe_point()
            else:
                await self.call.wait(self._has_ready, self._why)
            if self._is_held:
                continue
            started = time.perf_counter()
            if flops := self._run_next():
                try:
                    await self.call.computed(flops, time.perf_counter() - started)
                finally:
                    self._flush()  # a simulated leaver may be stopped while that time passes
                if self._is_held:
                    self.call.rested()

    def _run_next(self) -> float | None:
        while self._ready:
            _, serial, vp = heapq.heappop(self._ready)
            if task := self._tasks[vp].pop(serial, None):
                action: Action = getattr(self, self._methods[task.action])
                return action(vp, *task.arguments)
        return None

    def _why(self) -> str:
        for vp, tasks in self._tasks.items():
            for task in tasks.values():
                return f"{task.action} at vp {vp} waits for {sorted(map(str, task.missing))}"
        return "its part of a matrix operation waits for the other peers'"

    def _apply(self, vp: int, item: _Item) -> None:
        kind, key, value = item
        if kind == _TASK:
            priority, arguments, needs = value
            letters = self._letters[vp]
            task = _Task(priority, key, arguments, {need for need in needs if need not in letters})
            serial = next(self._serials)
            self._tasks[vp][serial] = task
            if not task.missing:
                self._make_ready(vp, serial, task)
        elif kind == _LETTER:
            self._letters[vp][key] = value
            for serial, task in self._tasks[vp].items():
                if key in task.missing:
                    task.missing.remove(key)
                    if not task.missing:
                        self._make_ready(vp, serial, task)
        else:
            amount, total = value
            amount += self._counts[vp].pop(key, (0, total))[0]
            if amount == total:
                self._apply(vp, (_LETTER, key, None))
            else:
                self._counts[vp][key] = (amount, total)

    def _make_ready(self, vp: int, serial: int, task: _Task) -> None:
        heapq.heappush(self._ready, (task.priority, serial, vp))
        self._has_ready.set()

    def _flush(self) -> None:
        """Send what the last task wrote. Single items for one peer share a message."""
        if not self._outbox:
            return
        call, outbox, self._outbox = self.call, self._outbox, []
        held, ownership = call.held, call.ownership
        bundles: dict[int, list[tuple[int, _Item]]] = {}
        for vps, item in outbox:
            remote = []
            for vp in vps:
                if call.is_senior if vp == SENIOR else vp in held:
                    self._apply(vp, item)
                else:
                    remote.append(vp)
            if len(remote) > 1:
                call.post(VpSet.of(remote), [(None, item)])
            elif remote == [SENIOR]:
                call.post_to_senior([(SENIOR, item)])
            elif remote:
                bundles.setdefault(ownership.holder(remote[0]), []).append((remote[0], item))
        for bundle in bundles.values():
            # If the map was stale, the broadcast divides and each holder picks out its own.
            readers = {vp for vp, _ in bundle}
            call.post(VpSet.of(readers) if len(readers) > 1 else readers.pop(), bundle)

    def deliver(self, dest: int | VpSet, message: Any) -> None:
        if isinstance(dest, int):
            readers = {dest}
        else:
            readers = {vp for lo, hi in dest.intervals() for vp in range(lo, hi)}
        for addressee, item in message:
            if addressee is None:
                for vp in readers:
                    self._apply(vp, item)
            elif addressee in readers:
                self._apply(addressee, item)

    def hold(self, on: bool) -> None:
        self._is_held = on
        self._has_ready.set()

    def is_at_rest(self) -> bool:
        return not self._outbox

    def snapshot(self) -> list[Any]:
        return self._items(VpSet.all())

    def export(self, vps: VpSet) -> list[Any]:
        items = self._items(vps)
        for table in (self._letters, self._counts, self._tasks):
            for vp in [vp for vp in table if vp in vps]:
                del table[vp]
        return items

    def _items(self, vps: VpSet) -> list[Any]:
        """Pairs of vps and an item for each, as docs/design/checkpoint-format.md lists them."""

        def entries(table: dict[int, dict[Any, Any]]) -> list[tuple[int, Any, Any]]:
            return [(vp, *pair) for vp in table if vp in vps for pair in table[vp].items()]

        shared: dict[tuple[Hashable, int], tuple[list[int], _Item]] = {}
        for vp, key, value in entries(self._letters):
            shared.setdefault((key, id(value)), ([], (_LETTER, key, value)))[0].append(vp)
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
