"""A rank's endpoint, which holds the rank's state (a `Context`) for each of its communicators."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from phoenix._comm.collectives.channel import CollectiveLog, LogSummary, audit
from phoenix._comm.collectives.cost_model import NetworkModel
from phoenix._comm.matching import Matcher
from phoenix._comm.spill_store import SpillStore

Driver = TypeVar("Driver")
# Names a communicator in its messages. Every member derives the same id without asking the others.
ContextId = TypeVar("ContextId", str, int)

# For each communicator of one rank: its rank there, and a summary of the collectives it called.
Summaries: TypeAlias = dict[Any, tuple[int, LogSummary]]

_MEMBERS_IN_REPORT = 16


class Context(Generic[Driver, ContextId]):
    """One rank's state for one communicator: its matching queues and its log of collectives.

    A message can arrive before the rank has made the communicator. The context then exists but is
    not yet bound to its members, and it only keeps what arrives.

    An MPI intercommunicator has two contexts. The first carries its point-to-point messages, so its
    `members` and `size` are those of the remote group, while `rank` is in the local group. Its
    `joint` is an ordinary context of both groups, on which the collectives run.
    """

    # The C extension reads these, and finds slots sooner than other attributes.
    __slots__ = ("__dict__", "__weakref__", "collectives", "id", "matcher", "members", "rank")

    rank: int
    size: int
    network: NetworkModel  # what the collectives' cost model plans for
    is_world: bool
    # The API calls this with the error of any failed request on the communicator.
    error_handler: Callable[[Any], None] | None = None
    joint: Context[Driver, ContextId] | None = None
    is_joint = False  # whether this is the `joint` of another context
    local_members: Sequence[int]  # the same as `members`, except in an intercommunicator

    def __init__(
        self, driver: Driver, id: ContextId, matcher: Matcher, collectives: CollectiveLog
    ) -> None:
        self.driver = driver
        self.id: ContextId = id
        self.members: Sequence[int] = ()  # the world rank of each rank of the communicator
        self.matcher = matcher
        self.collectives = collectives
        self.active_handler: Callable[[int, Any], None] | None = None
        self._unhandled: list[tuple[int, Any]] = []

    def bind(
        self, members: Sequence[int], rank: int, network: NetworkModel, is_world: bool
    ) -> None:
        """Record the communicator's members and this rank's number, once the rank has made it."""
        self.members, self.rank, self.size = members, rank, len(members)
        self.network, self.is_world, self.local_members = network, is_world, members
        self.collectives.bind(rank)

    @cached_property
    def ranks(self) -> dict[int, int]:
        """The rank in this communicator of each member, by world rank."""
        return {member: rank for rank, member in enumerate(self.members)}

    @cached_property
    def where(self) -> str:
        """A phrase that names the communicator in a deadlock report. It is empty for the world."""
        if self.is_world:
            return ""
        shown = ", ".join(map(str, self.members[:_MEMBERS_IN_REPORT]))
        more = ", ..." if self.size > _MEMBERS_IN_REPORT else ""
        kind = "communicator of" if self.joint is None else "intercommunicator to"
        if self.is_joint:
            kind = "intercommunicator of"
        return f", on the {kind} world ranks [{shown}{more}]"

    def set_error_handler(self, handler: Callable[[Any], None] | None) -> None:
        self.error_handler = handler
        if self.joint is not None:
            self.joint.error_handler = handler

    # Active messages are not matched with receives. Each goes to a handler as soon as it arrives.

    def set_active_handler(self, handler: Callable[[int, Any], None]) -> None:
        """Call `handler(source, message)` for each active message, including those kept so far."""
        self.active_handler = handler
        kept, self._unhandled = self._unhandled, []
        for world_rank, message in kept:
            handler(self.ranks[world_rank], message)

    def deliver_active(self, world_rank: int, message: Any) -> None:
        if self.active_handler is None:
            self._unhandled.append((world_rank, message))
        else:
            self.active_handler(self.ranks[world_rank], message)


class Endpoint(Generic[Driver, ContextId]):
    """Everything that one rank has been sent and has not yet received, by communicator."""

    def __init__(self, driver: Driver, rank: int, spill_store: SpillStore) -> None:
        self.rank = rank  # in the world
        self.spill_store = spill_store
        self.contexts: dict[ContextId, Context[Driver, ContextId]] = {}
        self._driver = driver
        # The contexts of freed communicators, for as long as a request still refers to them.
        self._freed: Mapping[ContextId, Context[Driver, ContextId]] = {}

    def context(self, id: ContextId) -> Context[Driver, ContextId]:
        """Return this rank's state for the communicator `id`, creating it if there is none yet.

        A message may arrive for a communicator before the rank has made it, so either can be first.
        """
        context = self.contexts.get(id) or self._freed.get(id)
        if context is None:
            matcher, log = Matcher(self.spill_store), CollectiveLog(self.spill_store)
            context = self.contexts[id] = Context(self._driver, id, matcher, log)
        return context

    def free(self, context: Context[Driver, ContextId]) -> None:
        """Forget a freed communicator's state, unless a receive or a message still waits in it.

        The state lives on while any request refers to it. So operations that are under way still
        complete, and persistent ones can still be started.
        """
        if context.matcher.posted or context.matcher.count_unexpected():
            return
        if not isinstance(self._freed, WeakValueDictionary):  # most endpoints never need one
            self._freed = WeakValueDictionary()
        self._freed[context.id] = context
        self.contexts.pop(context.id, None)

    def count_unexpected(self) -> int:
        return sum(context.matcher.count_unexpected() for context in self.contexts.values())

    def balance(self) -> int:
        """Count the point-to-point messages that this rank has sent, less those it has received.

        The sum over all ranks is the number of messages that were never received.
        """
        return sum(context.matcher.balance() for context in self.contexts.values())

    def summaries(self) -> Summaries:
        """Summarise the collectives called on each communicator, for `audit_collectives`."""
        return {id: (log.rank, log.summary()) for id, log in self._logs().items()}

    def discard(self) -> None:
        """Free the messages that wait for a rank that has finished."""
        for context in self.contexts.values():
            context.matcher.discard()
        self.contexts.clear()

    # Moving and saving. docs/design/checkpoint-format.md gives the saved form.

    def export(self) -> tuple[Any, ...]:
        """Empty the endpoint and return its contents as a sendable value, for a rank that moves.

        Any messages on disk must have been evicted first.
        """
        matchers = {id: context.matcher.export() for id, context in self.contexts.items()}
        logs = {id: log.export() for id, log in self._logs().items()}
        self.contexts.clear()
        return self.rank, matchers, logs

    def snapshot(self) -> tuple[Any, ...]:
        """Return what `export` would, plus the messages on disk, leaving the endpoint unchanged."""
        matchers = {id: context.matcher.snapshot() for id, context in self.contexts.items()}
        return self.rank, matchers, {id: log.export() for id, log in self._logs().items()}

    def restore(self, saved: tuple[Any, ...]) -> None:
        """Fill a new endpoint from the result of `export` or `snapshot`."""
        _, matchers, logs = saved
        store = self.spill_store
        for id in matchers | logs:
            matcher = Matcher.restore(matchers[id], store) if id in matchers else Matcher(store)
            log = CollectiveLog.restore(logs[id], store) if id in logs else CollectiveLog(store)
            self.contexts[id] = Context(self._driver, id, matcher, log)

    # Restoring in place, for a rank of a resumable job whose replay has made its own contexts.

    def all_contexts(self) -> list[Context[Driver, ContextId]]:
        return list(self.contexts.values()) + list(self._freed.values())

    def keep_only(self, contexts: Iterable[Context[Driver, ContextId]]) -> None:
        """Drop every waiting message, and forget all other contexts."""
        for context in self.all_contexts():
            context.matcher.discard()
            for number in list(context.collectives.early):
                context.collectives.abandon(number)
        self.contexts, self._freed = {context.id: context for context in contexts}, {}

    def refill(self, context: Context[Driver, ContextId], matcher: Any, log: Any) -> None:
        """Give a context the results of `Matcher.snapshot` and `CollectiveLog.export`."""
        context.matcher = Matcher.restore(matcher, self.spill_store)
        explain_stray = context.collectives.explain_stray
        context.collectives = CollectiveLog.restore(log, self.spill_store)
        context.collectives.explain_stray = explain_stray

    def _logs(self) -> dict[ContextId, CollectiveLog]:
        logs = ((id, context.collectives) for id, context in self.contexts.items())
        return {id: log for id, log in logs if log.is_in_use}


def audit_collectives(ranks: Iterable[Summaries]) -> None:
    """Raise MismatchError unless, on each communicator, all ranks called the same collectives."""
    by_context: defaultdict[Any, dict[int, LogSummary]] = defaultdict(dict)
    for summaries in ranks:
        for id, (rank, summary) in summaries.items():
            by_context[id][rank] = summary
    for members in by_context.values():
        audit(members)
