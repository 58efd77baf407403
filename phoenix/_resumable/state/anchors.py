"""Notes the objects that a loop begins with, so that a restore can refill them in place.

A replay's objects are not only in variables. `results.append(solve())` has the old list on Python's
stack, a `with` block has its manager, and a library's plan points at an array's memory. So a
restore must not replace them. At the top of its first iteration, a loop gives each object a *path*,
such as `solver.py:grid.cells[2]`. A replay that enters the loop finds its own objects at the same
paths. Those objects are the *anchors*.

The walk is bounded. An object that it misses, or that the loop makes, is restored as a new one.
"""

import argparse
import enum
import functools
import itertools
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Final

import numpy as np

from phoenix._codec import object_graph, user_classes
from phoenix._resumable.loops.tracker import LoopRun
from phoenix._resumable.state.variables import Scope

ATOMS: Final = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
_CONTAINERS = frozenset({list, dict, set, deque, defaultdict, OrderedDict})
_NOT_WALKED = (ModuleType, np.generic, enum.Enum, *weakref.ProxyTypes)
_IMMUTABLE_TYPE = 1 << 8  # a flag that only classes written in C have
_RECORDS = (SimpleNamespace, argparse.Namespace)

_MOST_ANCHORS = 20_000
_LONGEST_WALKED = 2_000  # of a longer container, only the items that a variable selects are anchors


@dataclass(slots=True)
class Reference:
    """One way to an object."""

    value: Any
    path: str
    scope: str  # the label of the scope at which the path starts
    variable: str  # the variable at which it starts
    name: str  # by which the program's code would use the object: the last variable or attribute

    @property
    def shown(self) -> str:
        return self.path.partition(":")[2]


class OwnCode:
    """Tells the program's own functions and classes from those of libraries."""

    def __init__(self, modules: Collection[dict[str, Any]]) -> None:
        self.namespaces = {id(namespace): namespace["__name__"] for namespace in modules}
        self.names = set(self.namespaces.values())

    def defines(self, value: object) -> bool:
        if type(value) is FunctionType:
            return id(value.__globals__) in self.namespaces
        return issubclass(type(value), type) and value.__module__ in self.names

    def is_record(self, value: object) -> bool:
        """Whether `value` is the program's own object, and is nothing but its attributes."""
        cls = type(value)
        return cls in _RECORDS or self.base_of(cls) is object

    def is_container(self, value: object) -> bool:
        """Whether `value` is a standard container, or of the program's own subclass of one."""
        cls = type(value)
        return cls in _CONTAINERS or cls is Counter or self.base_of(cls) in _CONTAINERS

    def base_of(self, cls: type) -> type | None:
        """The `native_base` of one of the program's classes. It is None for others, and enums."""
        is_own = cls.__module__ in self.names and not isinstance(cls, enum.EnumType)
        return native_base(cls) if is_own else None


@functools.lru_cache(maxsize=1024)
def native_base(cls: type) -> Any:
    """The nearest base that is written in C. An instance is one of those, with attributes."""
    return next(
        base
        for base in cls.__mro__
        if base.__flags__ & _IMMUTABLE_TYPE or type(vars(base).get("__new__")) is type(len)
    )


def all_attributes(value: object) -> dict[str, Any]:
    """An instance's attributes, with cached properties, which might not come out the same again."""
    return user_classes.attributes(value) | getattr(value, "__dict__", {})


def class_attributes(cls: type) -> dict[str, Any]:
    """The data that a class of the program holds. A metaclass of a library keeps its own."""
    if type(cls).__module__ not in ("builtins", "abc", cls.__module__):
        return {}
    return {
        name: value
        for name, value in vars(cls).items()
        if not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__"))
    }


def walk(
    scopes: Sequence[Scope],
    stack: Sequence[LoopRun],
    own: OwnCode,
    *,
    skipped: Collection[str] = (),
    is_bounded: bool = True,
) -> Iterator[tuple[Reference, bool]]:
    """Yield every reference to an object, nearest first, and whether the walk stops at it.

    It goes into containers and the program's own objects, but not into those of libraries, nor
    below a name in `skipped`.
    """
    waiting: deque[Reference] = deque()
    for scope in scopes:
        for name, value in scope.read().items():
            waiting.append(Reference(value, f"{scope.label}:{name}", scope.label, name, name))
    subscripts = _subscripts([each.value for each in waiting]) if is_bounded else None
    for depth, run in enumerate(stack):
        label = f"loop#{depth}"
        for name, cell in run.cells.items():
            waiting.append(Reference(cell, f"{label}:{name}", label, name, name))
        for index, source in enumerate(run.iterator.sources if run.iterator else ()):
            waiting.append(Reference(source, f"{label}:<items {index}>", label, "", ""))
    seen: dict[int, bool] = {}
    kept = []  # so that no id is used again
    while waiting and not (is_bounded and len(seen) > _MOST_ANCHORS):
        each = waiting.popleft()
        value = each.value
        if type(value) in ATOMS or issubclass(type(value), _NOT_WALKED):
            continue
        if id(value) not in seen:
            parts = None if each.name in skipped else _parts(value, own, subscripts)
            seen[id(value)] = parts is None
            kept.append(value)
            for step, name, part in parts or ():
                if type(part) not in ATOMS:
                    path = each.path + step
                    waiting.append(
                        Reference(part, path, each.scope, each.variable, name or each.name)
                    )
        yield each, seen[id(value)]


def _subscripts(variables: list[Any]) -> list[Any]:
    """The values among `variables` that could select an item, as `i` does in `rows[i]`."""
    found = (each.item() if issubclass(type(each), np.number) else each for each in variables)
    return [each for each in found if is_simple(each)]


def is_simple(value: object) -> bool:
    """Whether `value` is a number, a string or the like, or a short tuple of those."""
    if type(value) is tuple:
        return len(value) <= _LONGEST_WALKED and all(map(is_simple, value))
    return type(value) in ATOMS or issubclass(type(value), np.number)


def _items(value: Any, subscripts: list[Any] | None) -> list[tuple[str, Any]]:
    """List a container's items with their steps. Of a long one, list those that are selected."""
    base = native_base(value.__class__)
    is_dict, length = issubclass(base, dict), base.__len__(value)
    if subscripts is None or length <= _LONGEST_WALKED:
        if not is_dict:
            return [(f"[{index}]", part) for index, part in enumerate(base.__iter__(value))]
        return [
            (f"[{key!r}]" if type(key) in ATOMS else f"[#{index}]", part)
            for index, (key, part) in enumerate(base.items(value))
        ]
    numbers = [each for each in subscripts if type(each) is int]
    if is_dict:
        keys = [*subscripts, *itertools.product(numbers, repeat=2)]
        keys = [key for key in keys if base.__contains__(value, key)]
    else:
        keys = [index for index in (*numbers, -1) if -length <= index < length]
    return [(f"[{key!r}]", base.__getitem__(value, key)) for key in keys]


def _parts(
    value: Any, own: OwnCode, subscripts: list[Any] | None
) -> list[tuple[str, str, Any]] | None:
    """List an object's parts, each with its step in a path and any name. None ends the walk.

    `subscripts` is None in a walk that has no bounds.
    """
    cls = type(value)
    if own.is_container(value) or issubclass(cls, tuple):
        if issubclass(cls, set) or id(value) in own.namespaces:
            return None
        parts = [(step, "", part) for step, part in _items(value, subscripts)]
        if own.defines(cls):
            parts += [(f".{name}", name, part) for name, part in all_attributes(value).items()]
            parts.append((".__class__", "", cls))
        return parts
    if cls.__module__ == "numpy.random._generator":
        return [(".bit_generator", "", value.bit_generator)]
    if own.is_record(value):
        # A library's base class may use an attribute that the program's code never names.
        is_named = cls in _RECORDS or all(map(own.defines, cls.__mro__[:-1]))
        held = all_attributes(value)
        named = [(f".{name}", name if is_named else "", part) for name, part in held.items()]
        return [(".__class__", "", cls), *named]
    if cls is FunctionType and (own.defines(value) or hasattr(value, "__wrapped__")):
        code = value.__code__
        defaults = zip(
            code.co_varnames[: code.co_argcount][::-1],
            (value.__defaults__ or ())[::-1],
            strict=False,
        )
        held = {**dict(defaults), **(value.__kwdefaults__ or {}), **vars(value)}
        held |= zip(code.co_freevars, value.__closure__ or (), strict=True)
        if not own.defines(value):
            held = {"__wrapped__": value.__wrapped__}
        return [(f".{name}", name, part) for name, part in held.items()]
    if own.defines(value):
        methods = {name: _function_of(each) for name, each in vars(value).items()}
        held = {name: each for name, each in methods.items() if each} | class_attributes(value)
        return [(f".{name}", name, part) for name, part in held.items()]
    if cls is CellType:
        try:
            return [(".cell_contents", "", value.cell_contents)]
        except ValueError:  # the variable has no value yet
            return []
    if cls is MethodType:
        return [(".__self__", "", value.__self__)]
    if cls is functools.partial:
        return [(f".{name}", "", getattr(value, name)) for name in ("func", "args", "keywords")]
    return None


def _function_of(member: Any) -> Any:
    function = (
        getattr(member, "__func__", member)
        if isinstance(member, staticmethod | classmethod)
        else member
    )
    return function if type(function) is FunctionType else None


@dataclass(eq=False)
class _StrongReference:
    """Stands for a weak reference to an object that cannot have one, such as a list."""

    value: object

    def __call__(self) -> object:
        return self.value


# By the object's id. All runs of loops share an object's holder, so it has only one reference here.
_holders: weakref.WeakValueDictionary[int, _StrongReference] = weakref.WeakValueDictionary()


def release_garbage() -> None:
    """Let go of the anchors to which nothing but their holders refers any more."""
    for key, holder in list(_holders.items()):
        if sys.getrefcount(holder.value) == 2:  # the holder's reference, and the argument
            del _holders[key]
            holder.value = None


class Anchors:
    """The objects that one run of a loop began with, by path.

    Its references are weak, since a program counts on its garbage being freed. Only a replay holds
    the objects, until it has jumped.
    """

    def __init__(self, references: Iterator[tuple[Reference, bool]], *, hold: bool) -> None:
        self._weak: dict[str, Callable[[], Any]] = {}
        self._strong: dict[str, Any] = {}
        self._held: list[Any] = []
        self.names: dict[str, set[str]] = defaultdict(set)  # by path, all the names of its object
        paths: dict[int, str] = {}
        for each, _ in references:
            value = each.value
            if isinstance(value, tuple | MethodType):
                continue
            if id(value) not in paths:
                paths[id(value)] = each.path
                self._add(each.path, value, hold)
                if isinstance(value, np.ndarray) and (base := outermost_array(value)) is not None:
                    if id(base) not in paths:
                        paths[id(base)] = f"{each.path}.base"
                        self._add(f"{each.path}.base", base, hold)
                    self.names[paths[id(base)]].add(each.name)
            self.names[paths[id(value)]].add(each.name)

    def keep(self, path: str, value: object) -> None:
        """Add an anchor that no variable leads to."""
        self._strong[path] = value

    def get(self, path: str | None) -> Any:
        """The object at `path`, or None."""
        weak = self._weak.get(path or "")
        return self._strong.get(path or "") if weak is None else weak()

    def alive(self) -> dict[str, Any]:
        found = {path: weak() for path, weak in self._weak.items()}
        return {path: value for path, value in found.items() if value is not None} | self._strong

    def let_go(self) -> None:
        self._held = []

    def _add(self, path: str, value: object, hold: bool) -> None:
        try:
            self._weak[path] = weakref.ref(value)
        except TypeError:
            self._weak[path] = _holders.setdefault(id(value), _StrongReference(value))
        if hold:
            self._held.append(value)


def is_allocation(value: Any) -> bool:
    """Whether `value` is an array whose memory a restore can refill."""
    if type(value) is not np.ndarray or value.dtype.hasobject or not value.nbytes:
        return False
    is_whole = not isinstance(value.base, np.ndarray) and value.flags.forc
    return bool(is_whole and value.flags.writeable and not object_graph.has_other_owner(value))


def outermost_array(view: Any) -> Any:
    """The array that has all the memory which `view` is part of, or None if it is `view` itself."""
    found, link = None, view.base
    while link is not None:
        if type(link) is np.ndarray:
            found = link
        link = link.obj if isinstance(link, memoryview) else getattr(link, "base", None)
    return found
