"""Lets a program wrap every operation, as PMPI does.

With no hook, a covered class has its own methods, and the functions on the path of a message pay
one test of `HOOKS`.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, TypeAlias, TypeVar, cast

from phoenix import _codec as codec
from phoenix._runtime.failure import LIBRARIES
from phoenix._tags import stored_as
from phoenix.errors import PhoenixError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Site: TypeAlias = tuple[str, int]

# Operations that these packages call are parts of their own.
_COMPOSERS = ("phoenix.linalg", "phoenix.mpi")
# Except from these functions, which only pass on a call of the program's.
PASSAGES: set[CodeType] = set()
_VALUE_NAMES = ("msg", "obj", "items", "x")


@stored_as("phoenix.runtime.hooks:Operation")
class Operation:
    """One call that a hook wraps.

    A hook may change `args` and `kwargs` before the call, and `result` after it.
    """

    __slots__ = ("_weigh", "args", "kwargs", "name", "owner", "rank", "result", "site")

    def __init__(
        self, kind: Kind, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
    ) -> None:
        self.name = kind.name  # "P_send", "once", "Comm.allreduce", "MPI.Comm.Send", ...
        self.args, self.kwargs = args, kwargs
        self.site = site  # the program's file and line
        self.owner = owner  # the object whose method this is, if any
        self.rank = kind.rank(owner) if kind.rank else None  # among all the ranks
        self.result: Any = None
        self._weigh = kind.weigh

    @property
    def bytes(self) -> int:
        """The size of what the caller gives; if it gives nothing, of what it has received."""
        return self._weigh(self) if self._weigh else 0

    def __repr__(self) -> str:
        return f"<Operation {self.name} at {self.site[0]}:{self.site[1]}>"


@dataclass(frozen=True)
class Kind:
    name: str
    weigh: Callable[[Operation], int] | None = None
    rank: Callable[[Any], int | None] | None = None


Hook: TypeAlias = Callable[[Operation], AbstractContextManager[object]]

HOOKS: list[Hook] = []
_covered: list[tuple[type, str, Any, Any]] = []  # class, attribute, its own method, the wrapped one


class _Thread(threading.local):
    passes = False  # the next call of an operation is the real one
    in_hook = False
    site: Site | None = None


_thread = _Thread()


@stored_as("phoenix.runtime.hooks:add_hook")
def add_hook(hook: Hook) -> Hook:
    """Run every later operation of this process inside `with hook(operation):`.

    Hooks nest, the first outermost. Returns `hook`, so that it can be a decorator.
    """
    if not callable(hook):
        raise TypeError(f"a hook is a function of an Operation, not {type(hook).__name__}")
    if inspect.isgeneratorfunction(hook) or inspect.iscoroutinefunction(hook):
        raise TypeError(
            "a hook must return a context manager; write it as a plain generator under "
            "@contextlib.contextmanager"
        )
    HOOKS.append(hook)
    _swap_methods()
    return hook


@stored_as("phoenix.runtime.hooks:remove_hook")
def remove_hook(hook: Hook) -> None:
    """Undo `add_hook`. Operations under way still finish inside the hook."""
    if hook not in HOOKS:
        raise ValueError(f"{hook!r} is not a hook; give the very object that add_hook was given")
    HOOKS.remove(hook)
    _swap_methods()


# For the runtime and the faces.


def cover(cls: type, kinds: Iterable[tuple[str, Kind]]) -> None:
    """Make operations of the named methods, blocking or async, that `cls` itself defines."""
    for attribute, kind in kinds:
        own = vars(cls)[attribute]
        if isinstance(own, classmethod):
            wrapped: Any = classmethod(_wrapped(own.__func__, kind, is_method=True))
        else:
            wrapped = _wrapped(own, kind, is_method=True)
        _covered.append((cls, attribute, own, wrapped))
    _swap_methods()


def operation(function: F) -> F:
    """Make an operation of an async function for which one more frame does not matter."""
    is_method = "." in function.__qualname__
    return cast(F, _wrapped(function, Kind(function.__qualname__), is_method))


def is_due() -> bool:
    """For a function that tests `HOOKS` itself: false when `around` calls it back."""
    if _thread.passes:
        _thread.passes = False
        return False
    return True


async def around(kind: Kind, function: Callable[..., Awaitable[T]], *args: Any) -> T:
    def call_back(*args: Any, **kwargs: Any) -> Awaitable[T]:
        coroutine = function(*args, **kwargs)
        _thread.passes = bool(HOOKS)
        return coroutine

    return cast(T, await _wrapped(call_back, kind, False, is_async=True)(*args))


def started_here(start: Callable[[], T]) -> T:
    """Run `start`, whose first operation is the program's though the library calls it."""
    _thread.site = _site(sys._getframe(1))
    try:
        return start()
    finally:
        _thread.site = None


class Steps:
    """An async iterator, each step of which is an operation."""

    def __init__(self, name: str, steps: AsyncIterator[Any]) -> None:
        # Not through `self`: a cycle would keep `steps` alive after its loop is left.
        self._next = _wrapped(lambda: anext(steps, None), Kind(name, received_pair), False, True)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        if (step := await self._next()) is None:
            raise StopAsyncIteration
        return step


def size_of(value: object) -> int:
    """The bytes of an array or buffer, or else those of the encoded value."""
    if value is None:
        return 0
    if isinstance(size := getattr(value, "nbytes", None), int):
        return size
    if isinstance(value, bytes | bytearray):
        return len(value)
    try:
        body, buffers = codec.encode(value)
    except PhoenixError:
        return 0
    return len(body) + sum(map(len, buffers))


def given(place: int) -> Callable[[Operation], int]:
    """Weighs an operation by the value among its arguments, or without one by its result."""

    def weigh(operation: Operation) -> int:
        named = (operation.kwargs.get(name) for name in _VALUE_NAMES)
        values = (*operation.args[place : place + 1], *named, operation.result)
        return size_of(next((value for value in values if value is not None), None))

    return weigh


def received_pair(operation: Operation) -> int:
    return size_of(operation.result[1]) if isinstance(operation.result, tuple) else 0


def _swap_methods() -> None:
    for cls, attribute, own, wrapped in _covered:
        setattr(cls, attribute, wrapped if HOOKS else own)


def _wrapped(
    function: Callable[..., Any], kind: Kind, is_method: bool, is_async: bool = False
) -> Callable[..., Any]:
    skip = int(is_method)

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Wrapping | None:
        if not HOOKS or _thread.in_hook:
            return None
        caller = sys._getframe(2)
        if caller.f_code in PASSAGES:
            caller = sys._getframe(3)
        site, _thread.site = _thread.site, None
        if site is None and (caller.f_globals.get("__package__") or "").startswith(_COMPOSERS):
            return None
        owner = args[0] if is_method else None
        return _Wrapping(Operation(kind, owner, args[skip:], kwargs, site or _site(caller)))

    def blocking(*args: Any, **kwargs: Any) -> Any:
        if (wrapping := begin(args, kwargs)) is None:
            return function(*args, **kwargs)
        with wrapping as call:
            call.result = function(*args[:skip], *call.args, **call.kwargs)
        return call.result

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        if (wrapping := begin(args, kwargs)) is None:
            return await function(*args, **kwargs)
        with wrapping as call:
            call.result = await function(*args[:skip], *call.args, **call.kwargs)
        return call.result

    if is_async:
        return awaited
    return functools.wraps(function)(awaited if inspect.iscoroutinefunction(function) else blocking)


class _Wrapping:
    """All the hooks, around one operation. Operations that a hook itself calls are not wrapped."""

    __slots__ = ("_entered", "_operation")

    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    def __enter__(self) -> Operation:
        _thread.in_hook = True
        try:
            with ExitStack() as stack:
                for hook in tuple(HOOKS):
                    manager = hook(self._operation)
                    if not hasattr(manager, "__enter__"):
                        raise TypeError(
                            f"the hook {getattr(hook, '__qualname__', hook)} returned "
                            f"{type(manager).__name__}, not a context manager; make it yield "
                            "once, and put @contextlib.contextmanager on it"
                        )
                    stack.enter_context(manager)
                self._entered = stack.pop_all()
        finally:
            _thread.in_hook = False
        return self._operation

    def __exit__(self, *raised: Any) -> None:
        """Never swallows an exception: the runtime relies on seeing its cancellations."""
        _thread.in_hook = True
        try:
            self._entered.__exit__(*raised)
        finally:
            _thread.in_hook = False


def _site(frame: FrameType | None) -> Site:
    # Past trio lies only the call of phoenix.run: the operation is a task of its own.
    while frame is not None and not frame.f_code.co_filename.startswith(LIBRARIES[1]):
        if not frame.f_code.co_filename.startswith(LIBRARIES):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return "", 0
