"""`Comm`: a rank's communicator. It checks arguments, and leaves the rest to the async driver."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar, final

import numpy as np

from phoenix import _codec as codec
from phoenix._api import hooks
from phoenix._comm import collectives, grids
from phoenix._comm.async_driver import AsyncCommunicator, StartedRequest
from phoenix._comm.collectives import Op
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.groups import FEW_MEMBERS
from phoenix._comm.matching import ANY, Pattern
from phoenix._ranks import split
from phoenix._ranks.request import Request
from phoenix._tags import stored_as
from phoenix.errors import UsageError

T = TypeVar("T")

_VALUE_NAMES = {"obj", "items", "x"}


@stored_as("phoenix.ranks.comm:Comm")
@final
class Comm:
    """A group of ranks, as one of them sees it.

    Values are anything sendable, and every receiver gets a copy of its own. All the ranks of a
    communicator call its collectives in the same order. `algorithm` is "auto" or a name, and `out`
    is an array to put the result in. `op` is "sum", "prod", "min", "max", a `Reduction`, or an
    associative function of two values, which is applied in rank order.
    """

    __slots__ = ("_core",)

    def __init__(self, core: AsyncCommunicator) -> None:
        self._core = core

    @property
    def rank(self) -> int:
        """This rank's number, from 0 to `size` - 1."""
        return self._core.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._core.size

    def __repr__(self) -> str:
        return f"<Comm: rank {self.rank} of {self.size}>"

    def dims(self, shape: int | Sequence[int]) -> tuple[int, ...]:
        """Return the sides of a balanced grid of all the ranks, such as (4, 3) for 12 ranks.

        `shape` is the number of axes, or else the sides, with 0 for each that is to be chosen.
        """
        if np.iterable(shape):
            given = _sides(shape, "shape")
        elif (axes := _integer(shape, "the number of axes")) < 1:
            raise ValueError(f"a grid has at least one axis, not {axes}")
        else:
            given = [0] * axes
        if (sides := grids.balanced(self.size, given)) is None:
            raise ValueError(f"{self.size} ranks cannot make a grid of {tuple(given)}")
        return tuple(sides)

    def coords(self, dims: Sequence[int], rank: int | None = None) -> tuple[int, ...]:
        """Return the place of this rank, or of `rank`, in the grid `dims`, in row-major order."""
        rank = self.rank if rank is None else self._rank(rank, "rank")
        return tuple(grids.coords(self._grid(dims), rank))

    def shift(
        self,
        dims: Sequence[int] | None = None,
        axis: int = 0,
        by: int = 1,
        *,
        periodic: bool = False,
    ) -> tuple[int | None, int | None]:
        """Return the ranks that are `by` places before and after this one, along `axis` of a grid.

        Without `dims`, the ranks form a line. Past an edge there is None, unless it is `periodic`.
        """
        sides = [self.size] if dims is None else self._grid(dims)
        axis, by = _integer(axis, "axis"), _integer(by, "by")
        if not -len(sides) <= axis < len(sides):
            raise ValueError(f"a grid of {tuple(sides)} has no axis {axis}")
        if periodic not in (True, False):  # a list with a flag for each axis would count as true
            raise TypeError(f"periodic is True or False, for this one axis, not {periodic!r:.60}")
        before, after = (
            grids.shifted(sides, self.rank, axis % len(sides), steps, periodic)
            for steps in (-by, by)
        )
        return before, after

    async def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        """Send `obj`, without waiting for the receive. On return the caller may change it."""
        await self._core.send(obj, self._rank(dest, "dest"), _tag(tag))

    async def recv(self, source: Pattern = ANY, tag: Pattern = ANY, status: bool = False) -> Any:
        """Await the first matching message. Return it, or `(obj, source, tag)` if `status`."""
        received = await self._core.receive(*self._pattern(source, tag))
        return received if status else received[0]

    async def sendrecv(
        self, obj: Any, dest: int | None, source: Pattern | None, tag: int = 0
    ) -> Any:
        """Send to `dest`, then receive from `source` and return the value.

        If `dest` is None, nothing is sent. If `source` is None, the result is None.
        """
        tag = _tag(tag)
        if source is not None and source is not ANY:
            source = self._rank(source, "source")
        if dest is not None:
            await self._core.send(obj, self._rank(dest, "dest"), tag)
        return None if source is None else (await self._core.receive(source, tag))[0]

    async def probe(
        self, source: Pattern = ANY, tag: Pattern = ANY, wait: bool = True
    ) -> tuple[int, int] | None:
        """Return `(source, tag)` of the message that `recv` would take, without taking it.

        If `wait` is False and no such message has come, return None at once.
        """
        source, tag = self._pattern(source, tag)
        return await (self._core.probe(source, tag) if wait else self._core.poll(source, tag))

    async def barrier(self, *, algorithm: str = "auto") -> None:
        """Wait until every rank has called this."""
        await collectives.barrier(self._channel(), algorithm)

    async def bcast(
        self, obj: Any = None, root: int = 0, *, algorithm: str = "auto", out: Any = None
    ) -> Any:
        """Return the root's `obj` on every rank."""
        return await collectives.bcast(self._channel(), obj, root, algorithm, out)

    async def scatter(
        self, items: Any = None, root: int = 0, *, algorithm: str = "auto", out: Any = None
    ) -> Any:
        """Return `items[self.rank]` of the root, which gives one item for each rank."""
        return await collectives.scatter(self._channel(), items, root, algorithm, out)

    async def gather(
        self, obj: Any, root: int = 0, *, algorithm: str = "auto", out: Any = None
    ) -> Any:
        """Return a list of every rank's `obj` at the root, and None on the other ranks."""
        return await collectives.gather(self._channel(), obj, root, algorithm, out)

    async def allgather(self, obj: Any, *, algorithm: str = "auto", out: Any = None) -> Any:
        """Return a list of every rank's `obj`, on every rank."""
        return await collectives.allgather(self._channel(), obj, algorithm, out)

    async def alltoall(self, items: Any, *, algorithm: str = "auto", out: Any = None) -> Any:
        """Send `items[r]` to each rank r, and return a list of what each rank sent to this one."""
        return await collectives.alltoall(self._channel(), items, algorithm, out)

    async def reduce(
        self, x: Any, op: Op = "sum", root: int = 0, *, algorithm: str = "auto", out: Any = None
    ) -> Any:
        """Combine every rank's `x` with `op`. The root gets the result, and the others None."""
        return await collectives.reduce(self._channel(), x, op, root, algorithm, out)

    async def allreduce(
        self, x: Any, op: Op = "sum", *, algorithm: str = "auto", out: Any = None
    ) -> Any:
        """Combine every rank's `x` with `op`, and return the result on every rank."""
        return await collectives.allreduce(self._channel(), x, op, algorithm, out)

    async def reduce_scatter(
        self, x: Any, op: Op = "sum", *, algorithm: str = "auto", out: Any = None
    ) -> Any:
        """Combine every rank's `x` with `op`, and return this rank's part of the result."""
        return await collectives.reduce_scatter(self._channel(), x, op, algorithm, out)

    async def scan(
        self, x: Any, op: Op = "sum", *, algorithm: str = "auto", out: Any = None
    ) -> Any:
        """Combine the `x` of the ranks up to and including this one, and return the result."""
        return await collectives.scan(self._channel(), x, op, algorithm, out)

    async def exscan(
        self, x: Any, op: Op = "sum", *, algorithm: str = "auto", out: Any = None
    ) -> Any:
        """Combine the `x` of the ranks before this one. Rank 0 gets None."""
        return await collectives.exscan(self._channel(), x, op, algorithm, out)

    async def split(self, color: Any, key: Any = 0) -> Any:
        """Return a `Comm` of the ranks that gave an equal `color`, ordered by `key`, then by rank.

        A rank whose color is None gets None.
        """
        core, channel = self._core, self._channel()
        is_large = core.size > FEW_MEMBERS and core.driver.demultiplexer.splits_at_root
        algorithm = split.through_root if is_large else split.by_allgather
        group = await algorithm(channel, core.context.members, color, key)
        if group is None:
            return None
        first, members = group
        return Comm(core.driver.open(f"{core.context.id}/{channel.number}.{first}", members))

    def start(
        self, operation: Callable[..., Awaitable[T]], *args: Any, **kwargs: Any
    ) -> Request[T]:
        """Begin `operation(*args, **kwargs)` without waiting, as in `comm.start(comm.recv, 0)`.

        It takes effect now, with the value as it is now. Leave `out` alone until it is done.
        """
        if isinstance(operation, functools.partial):
            return self.start(operation.func, *operation.args, *args, **operation.keywords | kwargs)
        comm = getattr(operation, "__self__", None)
        if not isinstance(comm, Comm) or not inspect.iscoroutinefunction(operation):
            if inspect.iscoroutine(operation):
                operation.close()
            raise UsageError(
                f"start takes a method of a Comm and then its arguments, not {operation!r}; "
                "write comm.start(comm.allreduce, x)"
            )
        method = getattr(Comm, operation.__name__)
        if method not in (Comm.send, Comm.sendrecv, Comm.recv, Comm.probe):
            # A collective may not read its value until after a wait, so the value is copied now.
            args = (*map(codec.copy, args[:1]), *args[1:])
            kwargs |= {name: codec.copy(kwargs[name]) for name in kwargs.keys() & _VALUE_NAMES}
        begin = functools.partial(comm._start, method, args, kwargs)
        request: Request[T] = hooks.call_for_program(begin) if hooks.HOOKS else begin()
        return request

    def _start(
        self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Request[Any]:
        """Begin `method` in the background, and return a `Request` for it.

        The method runs on a second `Comm` for the same communicator, whose waits suspend only the
        request and not the rank's task.
        """
        context = self._core.context
        wants_status = method is Comm.recv and kwargs.get("status", len(args) > 2 and args[2])
        operation = StartedRequest(context, wants_status)
        operation.start(method(Comm(AsyncCommunicator(context, operation)), *args, **kwargs))
        request: Request[Any] = Request(operation, context.driver)
        context.driver.uncollected.add(request)
        return request

    def _channel(self) -> Channel:
        return Channel(self._core, self._core.context.collectives, None, self._core)

    def _rank(self, value: Any, what: str) -> int:
        rank = value if type(value) is int else _integer(value, what)
        if 0 <= rank < self._core.size:
            return rank
        raise ValueError(
            f"{what} {rank} is not a rank of this communicator, which has 0 to {self.size - 1}"
        )

    def _grid(self, dims: Any) -> list[int]:
        sides = _sides(dims, "dims")
        if min(sides, default=1) < 1 or math.prod(sides) != self.size:
            raise ValueError(
                f"{tuple(sides)} is not a grid of {self.size} ranks; comm.dims makes one that is"
            )
        return sides

    def _pattern(self, source: Pattern, tag: Pattern) -> tuple[Pattern, Pattern]:
        return (
            source if source is ANY else self._rank(source, "source"),
            tag if tag is ANY else _tag(tag),
        )


def _cover(weigh: Callable[[hooks.Operation], int] | None, names: str) -> None:
    """Let `phoenix.add_hook` wrap the methods in `names`. `weigh` returns a call's bytes."""

    def world_rank(comm: Comm) -> int:
        return comm._core.driver.rank

    hooks.hook_methods(
        Comm, [(n, hooks.OperationKind(f"Comm.{n}", weigh, world_rank)) for n in names.split()]
    )


_cover(None, "probe barrier split")
_cover(lambda call: hooks.size_of(call.result), "recv")
_cover(hooks.size_of_argument(0), "send sendrecv bcast scatter gather allgather alltoall")
_cover(hooks.size_of_argument(0), "reduce allreduce reduce_scatter scan exscan")


def _sides(values: Any, what: str) -> list[int]:
    if not np.iterable(values):
        raise TypeError(f"{what} must be the sides of a grid, such as (4, 3), not {values!r:.60}")
    return [_integer(side, "a side of a grid") for side in values]


def _tag(value: Any) -> int:
    tag = value if type(value) is int else _integer(value, "a tag")
    if tag < 0:
        raise ValueError(f"a tag must be 0 or more, not {tag}; phoenix.ANY receives any tag")
    return tag


def _integer(value: Any, what: str) -> int:
    if not isinstance(value, bool):
        try:
            return int(operator.index(value))
        except TypeError:
            pass
    raise TypeError(f"{what} must be an integer, not {value!r:.60}")
