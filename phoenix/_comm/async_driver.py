"""The async driver, which connects the communicator core to trio and to a job-wide call.

It serves `Rank`. Many ranks share a peer, and each is addressed by a vp, so its messages follow it
when it moves. Every message is sent eagerly. Everything here runs on trio's thread, without a lock.

A message is a flat tuple, which the codec packs fastest. Its first field is its kind:

    (POINT_TO_POINT, context id, source, sequence number, tag, value)
    (COLLECTIVE, context id, *the fields of an `Envelope`, of which the last is the value)
    (CONTROL, ...) is for the ranks' scheduler, and never reaches the driver.

Sources are ranks of the message's own communicator.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any, Final, Protocol, TypeAlias
from weakref import WeakSet

import trio

from phoenix import _codec as codec
from phoenix._comm.collectives import cost_model
from phoenix._comm.collectives.channel import Envelope, new_envelope
from phoenix._comm.endpoint import Context, Endpoint
from phoenix._comm.groups import FEW_MEMBERS, Group, PackedMembers, unpack_members
from phoenix._comm.matching import Pattern, PostedProbe, Receive
from phoenix._comm.request import BaseRequest, CoroutineRequest, RunQueue, Wakeup
from phoenix._comm.spill_store import SpillStore
from phoenix._runtime.trio_compat import cancellation_check
from phoenix._runtime.work import Call, PostedFrame, Signal
from phoenix._space.vpset import SPACE, VpSet
from phoenix.errors import NotSendableError

RankMessage: TypeAlias = tuple[Any, ...]
POINT_TO_POINT: Final = 0
COLLECTIVE: Final = 1
CONTROL: Final = 2

WORLD: Final = ""  # the context id of the world communicator
ALL_RANKS: Final = -1  # as the destination that a `MessageLog` is told of

_SENDS_BETWEEN_YIELDS = 64

_Wait: TypeAlias = Callable[[Any, Callable[[], str]], Awaitable[None]]


class MessageLog(Protocol):
    """Records a rank's messages, so that its step can be replayed after a recovery."""

    def received(self, message: RankMessage) -> None: ...

    def is_repeat(self, dest: int, message: RankMessage) -> bool:
        """Record a message that is about to be sent to the world rank `dest`.

        Returns True if the rank had already sent it before a crash. It must then not be sent again.
        """

    def missed(self) -> None:
        """Note that the rank looked for a message that had not come, and went on without it."""


class Demultiplexer:
    """Passes the messages that reach this peer to the drivers of the ranks that live here."""

    def __init__(
        self,
        homes: Sequence[int],
        ranks_in: Callable[[VpSet], list[int]],
        peers: int,
        cost_parameters: str,
        hosts: Sequence[int] = (),
        splits_at_root: bool = False,
    ) -> None:
        """`homes` has each rank's vp, and `ranks_in` finds the ranks whose vps are in a set.

        `peers`, `cost_parameters` and `hosts` are for the cost model, and must be equal on every
        peer. `hosts` has the host on which each rank began, or is empty if that does not matter.
        `splits_at_root` allows the algorithm and the saved forms that suit large communicators.
        """
        self.homes = homes
        self.size = len(homes)
        self.drivers: dict[int, AsyncDriver] = {}  # by vp
        self.groups: dict[str, Group] = {}  # by context id, for all communicators but the world
        self.splits_at_root = splits_at_root
        self.spill_store = SpillStore()
        self.run_queue = RunQueue()
        self._ranks_in = ranks_in
        self._peers = peers
        self._cost_parameters = cost_parameters
        self._hosts = hosts
        self.world_network = self.network_of(range(self.size))

    def attach(self, driver: AsyncDriver) -> None:
        self.drivers[driver.home] = driver

    def detach(self, driver: AsyncDriver) -> None:
        del self.drivers[driver.home]

    def group(self, id: str, packed: PackedMembers | memoryview) -> Group:
        """Return the group of the communicator `id`. Only the first call here reads `packed`."""
        group = self.groups.get(id)
        if group is None:
            members = unpack_members(packed)
            group = self.groups[id] = Group(members, self.network_of(members), self.splits_at_root)
        return group

    def network_of(self, members: Sequence[int]) -> cost_model.NetworkModel:
        """Return the network model by which a communicator of `members` chooses algorithms.

        The model counts the peers that would hold these world ranks if the peers that began
        `run_ranks` had equal shares, and has the hosts on which the ranks began. It therefore stays
        the same when ranks move.
        """
        peers = {self.homes[member] * self._peers // SPACE for member in members}
        hosts = [self._hosts[member] for member in members] if self._hosts else []
        return cost_model.network(len(peers), self._cost_parameters, hosts)

    def deliver(self, dest: int | VpSet, message: RankMessage) -> None:
        """Pass `message` to the rank at the vp `dest`, or to each rank in a set of vps.

        The caller must not use the message afterwards. A message for a finished rank is dropped.
        """
        if isinstance(dest, int):
            driver = self.drivers.get(dest)
            if driver is not None:
                driver.deliver(message)
        else:
            homes = [self.homes[rank] for rank in self._ranks_in(dest)]
            for home in homes:
                if home in self.drivers:
                    self.drivers[home].deliver(message if home == homes[-1] else _copied(message))
        if self.run_queue.ready:
            self.run_queue.run()


class AsyncDriver:
    """Sends and waits for one rank while it is on this peer, and keeps its open requests."""

    def __init__(
        self, call: Call, demultiplexer: Demultiplexer, rank: int, on_miss: Callable[[], None]
    ) -> None:
        """`on_miss` is called when the rank polls for a message in vain, or cancels a wait."""
        self.call = call
        self.demultiplexer = demultiplexer
        self.rank = rank
        self.home = demultiplexer.homes[rank]
        self.endpoint: Endpoint[AsyncDriver, str] = Endpoint(self, rank, demultiplexer.spill_store)
        self.task = TaskCaller(call, self.missed)
        self.message_log: MessageLog | None = None
        # Requests that are running, or that have failed unseen, in the order started.
        self.unsettled: dict[BaseRequest, None] = {}
        # The program's handles on requests whose outcome it has not yet seen. The set is weak,
        # because a handle that the program has dropped can never be waited for.
        self.uncollected: WeakSet[Any] = WeakSet()
        self._on_miss = on_miss
        self._posted: set[PostedFrame] = set()
        self._may_post = True

    def open(self, id: str = WORLD, members: PackedMembers | memoryview = b"") -> AsyncCommunicator:
        """Return the rank's communicator with this id, setting up its state if it is new.

        `members` has the communicator's world ranks, and is not needed for the world itself.
        """
        demultiplexer, context = self.demultiplexer, self.endpoint.context(id)
        if id == WORLD:
            context.bind(range(demultiplexer.size), self.rank, demultiplexer.world_network, True)
        else:
            group = demultiplexer.group(id, members)
            context.bind(group.members, group.rank_of(self.rank), group.network, False)
        return AsyncCommunicator(context, self.task)

    # Messages.

    def deliver(self, message: RankMessage) -> None:
        if self.message_log is not None:
            self.message_log.received(message)
        kind, id = message[0], message[1]
        context = self.endpoint.contexts.get(id) or self.endpoint.context(id)
        if kind == POINT_TO_POINT:
            _, _, source, sequence, tag, value = message
            context.matcher.deliver(source, sequence, tag, value)
        else:
            context.collectives.deliver(new_envelope(message[2:]))

    def evict_spilled(self) -> Iterator[RankMessage]:
        """Remove and yield the waiting messages that may be on disk, before the rank moves.

        `Endpoint.export` cannot carry them, so the caller must send them to the rank again.
        """
        contexts = self.endpoint.contexts
        for id, context in contexts.items():
            yield from ((POINT_TO_POINT, id, *each) for each in context.matcher.evict_spilled())
        for id, context in contexts.items():
            yield from ((COLLECTIVE, id, *each) for each in context.collectives.evict_early())

    def set_message_log(self, message_log: MessageLog | None) -> None:
        self.message_log = message_log

    def missed(self) -> None:
        """Note that the rank polled for a message in vain, or cancelled a wait for one."""
        if self.message_log is not None:
            self.message_log.missed()
        self._on_miss()

    # Posted buffers.

    def post_receive(self, like: RankMessage, is_to_all: bool) -> PostedFrame | None:
        """Post the arrays of `like` for a message that is otherwise equal to it, if that is safe.

        A rank in a collective cannot move, and can be saved only by its journal. So as long as it
        has no journal, only the rank itself can see a half-written array.
        """
        if self.message_log is not None or not self._may_post:
            return None
        # A broadcast that is also for other ranks may be forwarded, and so must not match.
        posted = self.call.post_receive(VpSet.of([self.home]) if is_to_all else self.home, like)
        self._posted.add(posted)
        return posted

    def withdraw_receive(self, posted: PostedFrame, is_delivered: bool) -> None:
        if posted in self._posted:
            self.call.withdraw_receive(posted, is_delivered=is_delivered)
            self._posted.remove(posted)

    def stop_posting(self) -> None:
        """Withdraw every posted buffer, and post no more, because the rank's task has ended.

        A collective that was begun by `Comm.start` is not cancelled with the task.
        """
        self._may_post = False
        for posted in list(self._posted):
            self.withdraw_receive(posted, False)

    # Requests.

    @property
    def has_open_requests(self) -> bool:
        return bool(self.unsettled or self.uncollected)

    async def wait_for(self, request: BaseRequest) -> None:
        """Block the calling task until `request` is done."""
        if isinstance(request, StartedRequest) and not request.done:
            signal = Signal()
            request.waiters.append(signal)
            try:
                await self.task.wait(signal, request.why)
            finally:
                request.waiters.remove(signal)

    def collect(self, request: BaseRequest) -> Any:
        """Return a finished request's value, or raise its error and mark that error as seen."""
        if request.error is not None:
            self.unsettled.pop(request, None)
            raise request.error
        return request.value

    async def settle(self) -> None:
        """Wait for the rank's running requests, and raise any error that it has not yet seen.

        This is called when the rank ends, because other ranks may depend on those requests.
        """
        for request in list(self.unsettled):
            await self.wait_for(request)
            self.collect(request)


class TaskCaller:
    """Sends and waits for an operation that the rank's own task awaits.

    It adds up the time spent in doing so, which load balancing must not count as computing.
    """

    can_be_cancelled = True
    new_wakeup = Signal

    def __init__(self, call: Call, missed: Callable[[], None]) -> None:
        self.waited_s = 0.0
        self.may_be_cancelled = cancellation_check()
        self._call = call
        self._missed = missed

    async def wait(self, signal: Signal, why: Callable[[], str]) -> None:
        started = perf_counter()
        try:
            await self._call.wait(signal, why)
        except trio.Cancelled:
            self._missed()
            raise
        finally:
            self.waited_s += perf_counter() - started

    async def send(self, dest: int | VpSet, message: RankMessage) -> None:
        """Send `message` before yielding to any task. On return, its arrays may be changed."""
        started = perf_counter()
        await self._call.send(dest, message)
        self.waited_s += perf_counter() - started

    async def let_others_run(self) -> None:
        """Yield to other tasks, so that a loop of sends or polls cannot starve the peer."""
        started = perf_counter()
        try:
            await self._call.safe_point()
        except trio.Cancelled:
            self._missed()
            raise
        self.waited_s += perf_counter() - started


class StartedRequest(CoroutineRequest):
    """An operation begun by `Comm.start`. It sends and waits in place of a `TaskCaller`.

    Unlike a task, it runs up to its first wait inside `start`. So operations take effect in the
    order started, and their first messages travel while the rank computes.
    """

    can_be_cancelled = False

    def __init__(self, context: Context[AsyncDriver, str], wants_status: bool) -> None:
        """`wants_status` is `Comm.recv`'s `status`, kept so that a saved receive can restart."""
        self.context = context
        self.wants_status = wants_status
        self.waiters: list[Wakeup] = []
        self._driver = context.driver
        self._run_queue = context.driver.demultiplexer.run_queue

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        """Run `coroutine` up to its first wait. If it fails before that, raise its error here."""
        self._coroutine = coroutine
        self._driver.unsettled[self] = None
        self.set()
        self._run_queue.run()
        if self.error is not None:
            self._driver.collect(self)

    async def send(self, dest: int | VpSet, message: RankMessage) -> None:
        self._driver.call.post(dest, _copied(message))

    def may_be_cancelled(self) -> bool:
        return False

    async def let_others_run(self) -> None:
        pass

    def _finish(self) -> None:
        self.done, self._why = True, str  # `_why` is in a reference cycle with the value
        if self.error is None:
            del self._driver.unsettled[self]
        for waiter in self.waiters:
            waiter.set()


class AsyncCommunicator:
    """The operations of one communicator, for one caller: the rank's task, or a started request.

    The communicator's state is all in its `Context`, so this object can be made again at any time.
    Collectives send and wait through it, as their `Carrier`. Callers have checked ranks and tags.
    """

    def __init__(
        self, context: Context[AsyncDriver, str], caller: TaskCaller | StartedRequest
    ) -> None:
        self.context = context
        self.caller = caller
        self.driver = context.driver
        self.rank, self.size, self.network = context.rank, context.size, context.network
        self.new_wakeup: Callable[[], Wakeup] = caller.new_wakeup
        self.wait: _Wait = caller.wait
        if not context.is_world:
            self.wait = partial(_wait_naming_members, caller.wait, context.members)

    async def send(self, value: Any, dest: int, tag: int) -> None:
        """Send a message. If this raises, even for a cancellation, nothing has been sent."""
        context = self.context
        sent = context.matcher.sent
        is_turn_over = sent.get(dest, 0) % _SENDS_BETWEEN_YIELDS == _SENDS_BETWEEN_YIELDS - 1
        if is_turn_over or self.caller.may_be_cancelled():
            await self.caller.let_others_run()
        sequence = sent.get(dest, 0)
        sent[dest] = sequence + 1
        message = POINT_TO_POINT, context.id, self.rank, sequence, tag, value
        try:
            await self._route(dest, message, False)
        except Exception as error:
            # Nothing was sent, and a gap in the numbers would hold back every later message.
            sent[dest] = sequence
            if isinstance(error, NotSendableError):
                raise _refusal(value) from None
            raise

    async def receive(self, source: Pattern, tag: Pattern) -> tuple[Any, Pattern, Pattern]:
        """Wait for a matching message, and return its value, source and tag."""
        matcher = self.context.matcher
        found = matcher.find(source, tag, True)
        if found is None:
            # A cancelled task must leave its message in the queue, so a task only posts a probe.
            kind = PostedProbe if self.caller.can_be_cancelled else Receive
            posted = kind(source, tag, self.new_wakeup())
            matcher.posted.append(posted)
            try:
                while found is None:
                    await self.wait(posted.wakeup, lambda: self._describe_wait(source, tag))
                    if posted.done:
                        return posted.value, posted.source, posted.tag
                    found = matcher.find(source, tag, True)
            finally:
                if not posted.done:
                    matcher.posted.remove(posted)
        return found.value, found.source, found.tag

    async def probe(self, source: Pattern, tag: Pattern) -> tuple[int, int]:
        """Wait for a matching message, and return its source and tag without taking it."""
        matcher = self.context.matcher
        found = matcher.find(source, tag, False)
        if found is None:
            posted = PostedProbe(source, tag, self.new_wakeup())
            matcher.posted.append(posted)
            try:
                while found is None:
                    await self.wait(posted.wakeup, lambda: self._describe_wait(source, tag))
                    # A started probe reports its message even if a later receive has taken it.
                    if posted.first is not None and not self.caller.can_be_cancelled:
                        return posted.first
                    found = matcher.find(source, tag, False)
            finally:
                matcher.posted.remove(posted)
        return found.source, found.tag

    async def poll(self, source: Pattern, tag: Pattern) -> tuple[int, int] | None:
        """As `probe`, but return None at once if no matching message has come."""
        await self.caller.let_others_run()
        found = self.context.matcher.find(source, tag, False)
        if found is None:
            self.driver.missed()
            return None
        return found.source, found.tag

    def transmit(self, dest: int, envelope: Envelope, give: bool) -> Awaitable[None]:
        return self._route(dest, (COLLECTIVE, self.context.id, *envelope), give)

    async def transmit_to_all(self, envelope: Envelope) -> None:
        driver, message = self.driver, (COLLECTIVE, self.context.id, *envelope)
        if driver.message_log is not None and driver.message_log.is_repeat(ALL_RANKS, message):
            return
        homes, members = driver.demultiplexer.homes, self.context.members
        others = VpSet.of(homes[member] for member in members if member != driver.rank)
        await self.caller.send(others, message)

    def post_receive(self, like: Envelope, is_to_all: bool) -> PostedFrame | None:
        demultiplexer = self.driver.demultiplexer
        if demultiplexer.homes[self.context.members[like.source]] in demultiplexer.drivers:
            return None  # the message will not pass through the transport
        return self.driver.post_receive((COLLECTIVE, self.context.id, *like), is_to_all)

    def withdraw_receive(self, posted: PostedFrame, is_delivered: bool) -> None:
        self.driver.withdraw_receive(posted, is_delivered)

    async def _route(self, dest: int, message: RankMessage, give: bool) -> None:
        """Deliver directly to a rank on this peer, and send to any other through its vp.

        With `give`, the sender never touches the value again, so it need not be copied.
        """
        driver, world_rank = self.driver, self.context.members[dest]
        if driver.message_log is not None and driver.message_log.is_repeat(world_rank, message):
            return
        demultiplexer = driver.demultiplexer
        home = demultiplexer.homes[world_rank]
        if home in demultiplexer.drivers:
            demultiplexer.deliver(home, message if give else _copied(message))
        elif give:
            driver.call.post(home, message)
        else:
            await self.caller.send(home, message)

    def _describe_wait(self, source: Pattern, tag: Pattern) -> str:
        return f"rank {self.rank} waits {self.context.matcher.describe_wait(source, tag)}"


def _wait_naming_members(
    wait: _Wait, members: Sequence[int], wakeup: Any, why: Callable[[], str]
) -> Awaitable[None]:
    """Call `wait`, adding the communicator's world ranks to its text for a deadlock report."""
    return wait(wakeup, lambda: f"{why()} (in the communicator of world ranks {_listed(members)})")


def _listed(members: Sequence[int]) -> str:
    more = ", ..." if len(members) > FEW_MEMBERS else ""
    return f"[{', '.join(map(str, members[:FEW_MEMBERS]))}{more}]"


def _copied(message: RankMessage) -> RankMessage:
    """Return `message` with a copy of its value, which is its only mutable field."""
    return (*message[:-1], codec.copy(message[-1]))


def _refusal(value: Any) -> NotSendableError:
    """Return an error that says why `value` cannot be sent.

    The value is encoded again by itself, so that the error does not mention the tuple around it.
    """
    try:
        codec.encode(value)
    except NotSendableError as error:
        return error
    return NotSendableError(f"a {type(value).__name__} is too large or too deep to be sent")
