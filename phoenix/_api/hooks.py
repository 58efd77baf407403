"""Hooks, which let a program wrap every Phoenix operation, as PMPI does for MPI.

The profiler and the tracer are built on hooks too. A job without hooks should not pay for them, so
there are three ways to make something an operation:

- `hook_methods` swaps wrapped methods into a class only while a hook is installed.
- The functions on the path of a message test `HOOKS` themselves, and only then use
  `call_with_hooks`.
- The `operation` decorator always adds a wrapper, and is for calls that are slow anyway.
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

# These packages build their operations out of other operations. Hooks see only the outer one.
_COMPOSITE_PACKAGES = ("phoenix.linalg", "phoenix.mpi")
# The exceptions: functions in those packages that merely forward one of the program's own calls.
FORWARDING_CODE: set[CodeType] = set()
# The keywords by which a program may pass an operation its payload.
_VALUE_NAMES = ("msg", "obj", "items", "x")


@stored_as("phoenix.runtime.hooks:Operation")
class Operation:
    """One call that a hook wraps.

    A hook may change `args` and `kwargs` before the call, and `result` after it.
    """

    __slots__ = ("_weigh", "args", "kwargs", "name", "owner", "rank", "result", "site")

    def __init__(
        self,
        kind: OperationKind,
        owner: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        site: Site,
    ) -> None:
        self.name = kind.name  # "P_send", "once", "Comm.allreduce", "MPI.Comm.Send", ...
        self.args, self.kwargs = args, kwargs
        self.site = site  # the program's file and line
        self.owner = owner  # the object whose method this is, if any
        self.rank = kind.rank(owner) if kind.rank else None  # the caller's rank in the world
        self.result: Any = None
        self._weigh = kind.weigh

    @property
    def bytes(self) -> int:
        """The size of the data that the call sends or, if it sends none, that it received."""
        return self._weigh(self) if self._weigh else 0

    def __repr__(self) -> str:
        return f"<Operation {self.name} at {self.site[0]}:{self.site[1]}>"


@dataclass(frozen=True)
class OperationKind:
    """Describes one kind of operation: its name, and how to find the size and rank of a call."""

    name: str
    weigh: Callable[[Operation], int] | None = None  # computes `Operation.bytes`
    rank: Callable[[Any], int | None] | None = None  # finds the rank, given the method's object


Hook: TypeAlias = Callable[[Operation], AbstractContextManager[object]]

HOOKS: list[Hook] = []
# For each method that hooks can wrap: its class, its name, the original and the wrapped version.
_hookable_methods: list[tuple[type, str, Any, Any]] = []


class _HookThreadState(threading.local):
    skip_next = False  # the next call is already inside the hooks, so must not be wrapped again
    in_hook = False  # a hook's own code is running
    site: Site | None = None  # the call site for the next operation, if it is known already


_thread = _HookThreadState()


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


# The rest is for Phoenix's own APIs, which use it to declare their operations.


def hook_methods(cls: type, kinds: Iterable[tuple[str, OperationKind]]) -> None:
    """Let hooks wrap the named methods of `cls`, which may be blocking or async.

    `cls` must define each method itself, and not inherit it.
    """
    for attribute, kind in kinds:
        original = vars(cls)[attribute]
        if isinstance(original, classmethod):
            wrapped: Any = classmethod(_wrapped(original.__func__, kind, is_method=True))
        else:
            wrapped = _wrapped(original, kind, is_method=True)
        _hookable_methods.append((cls, attribute, original, wrapped))
    _swap_methods()


def operation(function: F) -> F:
    """Decorate an async function so that hooks wrap it. This adds one frame to every call."""
    is_method = "." in function.__qualname__
    return cast(F, _wrapped(function, OperationKind(function.__qualname__), is_method))


def should_wrap() -> bool:
    """Return whether a function that found `HOOKS` non-empty should call `call_with_hooks`.

    `call_with_hooks` calls the same function again from inside the hooks. This returns False for
    that inner call, which then does the real work.
    """
    if _thread.skip_next:
        _thread.skip_next = False
        return False
    return True


async def call_with_hooks(
    kind: OperationKind, function: Callable[..., Awaitable[T]], *args: Any
) -> T:
    """Call `function(*args)` inside all the hooks. See `should_wrap` for how the two are used."""

    def call_back(*args: Any, **kwargs: Any) -> Awaitable[T]:
        coroutine = function(*args, **kwargs)
        _thread.skip_next = bool(HOOKS)
        return coroutine

    return cast(T, await _wrapped(call_back, kind, False, is_async=True)(*args))


def call_for_program(start: Callable[[], T]) -> T:
    """Call `start`, and attribute the first operation that it makes to the program's current line.

    This is for an operation that the program asks for, but that library code begins.
    """
    _thread.site = _site(sys._getframe(1))
    try:
        return start()
    finally:
        _thread.site = None


class HookedIterator:
    """Wraps an async iterator, such as `messages()`, so that each step is an operation."""

    def __init__(self, name: str, steps: AsyncIterator[Any]) -> None:
        # The lambda must not use `self`: that cycle would keep `steps` alive after its loop ends.
        self._next = _wrapped(
            lambda: anext(steps, None), OperationKind(name, size_of_received), False, True
        )

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        if (step := await self._next()) is None:
            raise StopAsyncIteration
        return step


def size_of(value: object) -> int:
    """Return the size in bytes of an array or buffer, or of any other value once it is encoded."""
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


def size_of_argument(place: int) -> Callable[[Operation], int]:
    """Return a function that measures an operation's payload, which is argument number `place`.

    The payload may also be passed by keyword. If there is none, the function measures the result.
    """

    def weigh(operation: Operation) -> int:
        named = (operation.kwargs.get(name) for name in _VALUE_NAMES)
        values = (*operation.args[place : place + 1], *named, operation.result)
        return size_of(next((value for value in values if value is not None), None))

    return weigh


def size_of_received(operation: Operation) -> int:
    """Measure the message in an operation's result, which is a `(vp, message)` pair."""
    return size_of(operation.result[1]) if isinstance(operation.result, tuple) else 0


def _swap_methods() -> None:
    """Install the wrapped methods if there are any hooks, and the originals if there are none."""
    for cls, attribute, original, wrapped in _hookable_methods:
        setattr(cls, attribute, wrapped if HOOKS else original)


def _wrapped(
    function: Callable[..., Any], kind: OperationKind, is_method: bool, is_async: bool = False
) -> Callable[..., Any]:
    """Return a version of `function` that runs inside the hooks.

    The wrapper calls `function` directly if there are no hooks, if a hook is the caller, or if the
    call is only one step of a larger operation.
    """
    skip = int(is_method)

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _ActiveHooks | None:
        if not HOOKS or _thread.in_hook:
            return None
        caller = sys._getframe(2)
        if caller.f_code in FORWARDING_CODE:
            caller = sys._getframe(3)
        site, _thread.site = _thread.site, None
        if site is None and (caller.f_globals.get("__package__") or "").startswith(
            _COMPOSITE_PACKAGES
        ):
            return None
        owner = args[0] if is_method else None
        return _ActiveHooks(Operation(kind, owner, args[skip:], kwargs, site or _site(caller)))

    def blocking(*args: Any, **kwargs: Any) -> Any:
        if (active := begin(args, kwargs)) is None:
            return function(*args, **kwargs)
        with active as call:
            call.result = function(*args[:skip], *call.args, **call.kwargs)
        return call.result

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        if (active := begin(args, kwargs)) is None:
            return await function(*args, **kwargs)
        with active as call:
            call.result = await function(*args[:skip], *call.args, **call.kwargs)
        return call.result

    if is_async:
        return awaited
    return functools.wraps(function)(awaited if inspect.iscoroutinefunction(function) else blocking)


class _ActiveHooks:
    """A context manager that enters and exits all the hooks around one operation.

    Operations that a hook itself calls are not wrapped, or the hook would recurse for ever.
    """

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
        """Exit the hooks, but never swallow an exception: the runtime must see cancellations."""
        _thread.in_hook = True
        try:
            self._entered.__exit__(*raised)
        finally:
            _thread.in_hook = False


def _site(frame: FrameType | None) -> Site:
    """Return the file and line of the program's innermost frame, or `("", 0)` if it has none."""
    # Stop at trio's frames. Reaching them means that the operation was started as a task of its
    # own, and the only frame of the program beyond them is its call of phoenix.run.
    while frame is not None and not frame.f_code.co_filename.startswith(LIBRARIES[1]):
        if not frame.f_code.co_filename.startswith(LIBRARIES):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return "", 0
