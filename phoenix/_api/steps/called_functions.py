"""Follows a `steps` loop into the program's own functions that it may call.

Such a function can carry a value from one iteration to the next in a global variable, a default
argument, or the hidden generator behind `random.random()`. Any function that the loop can get at is
taken to be called. The exception is one that is passed to Phoenix, as to `once`, since that does
not run on every peer anyway.
"""

import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import (
    BuiltinMethodType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from phoenix._api.steps.anchors import is_random_generator
from phoenix._api.steps.liveness import first_call_in_loop, globals_and_mentions, mentioned_in_loop
from phoenix._api.steps.mentions import Mention
from phoenix._codec import user_classes
from phoenix._codec.encoder import PLAIN
from phoenix._runtime.failure import installed_folders

# Methods with which SciPy and pandas draw from NumPy's global generator.
_DRAWING_METHODS = ".rvs", ".sample"
_OF_NUMPY, _OF_PYTORCH = "NumPy's global generator", "PyTorch's global generator"


@dataclass
class Reached:
    """What the calls in a loop may change. Each is listed under the name for a message."""

    objects: dict[str, Any] = field(default_factory=dict)  # generators, and default arguments
    globals: dict[str, tuple[dict[str, Any], str]] = field(default_factory=dict)  # where, and name
    library_generators: dict[str, Any] = field(default_factory=dict)  # which a library may use


@dataclass
class _Scope:
    """The variables of a function, as far as they are known before it runs."""

    own: Mapping[str, Any]
    module: dict[str, Any]

    def values_along(self, name: str) -> list[Any]:
        """What each prefix of a dotted name stands for, or None. This runs no properties."""
        first, *attributes = name.split(".")
        values = [self.own[first] if first in self.own else self.module.get(first)]
        for attribute in attributes:
            values.append(_attribute(values[-1], attribute))
        return values

    def value_of(self, name: str) -> Any:
        return self.values_along(name)[-1]

    def is_in_phoenix(self, name: str) -> bool:
        return any("phoenix" in _packages_of(value) for value in self.values_along(name))


def reached_from(frame: FrameType, variables: Mapping[str, Any]) -> Reached:
    """Follow the calls of the loop that `frame` is running, whose variables are given."""
    reached, loop_scope = Reached(), _Scope(variables, frame.f_globals)
    seen: dict[object, object] = {}
    waiting = [(mentioned_in_loop(frame.f_code, frame.f_lineno), loop_scope)]
    while waiting:
        mentions, scope = waiting.pop()
        for name in _names_used_on_every_peer(mentions, scope):
            if name.endswith(_DRAWING_METHODS):
                reached.library_generators[_OF_NUMPY] = _bound_to(np.random.rand)
            for value in _reachable_from(scope.value_of(name), seen):
                reached.library_generators |= _library_generators(value)
                if is_random_generator(_bound_to(value)):
                    reached.objects[f"the generator of {name}"] = _bound_to(value)
                if function := _own_function(value):
                    its_mentions = _add_variables_of(function, reached)
                    waiting.append((its_mentions, _scope_of(function, _bound_to(value))))
    first_called = loop_scope.value_of(first_call_in_loop(frame.f_code, frame.f_lineno))
    if first_called is getattr(sys.modules.get("torch"), "manual_seed", ...):
        reached.library_generators.pop(_OF_PYTORCH, None)
    return reached


def _names_used_on_every_peer(mentions: Iterable[Mention], scope: _Scope) -> list[str]:
    used = (each.name for each in mentions if not any(map(scope.is_in_phoenix, each.receivers)))
    return sorted(set(used))


def _add_variables_of(function: FunctionType, reached: Reached) -> frozenset[Mention]:
    """Add a function's globals and default arguments to `reached`. Return what it mentions."""
    code, defaults = function.__code__, (function.__defaults__, function.__kwdefaults__)
    if any(defaults):
        reached.objects[f"a default argument of {code.co_name}"] = defaults
    names, mentions = globals_and_mentions(code)
    for name in names:
        reached.globals[f"{name} (a global of {code.co_name})"] = function.__globals__, name
    return mentions


def _library_generators(value: Any) -> dict[str, Any]:
    """The global random generators that the library of `value` draws from."""
    packages = _packages_of(value)
    if "torch" in packages:
        return {_OF_PYTORCH: sys.modules["torch"].default_generator}
    return {_OF_NUMPY: _bound_to(np.random.rand)} if "sklearn" in packages else {}


def _reachable_from(root: Any, seen: dict[object, object]) -> Iterator[Any]:
    """`root` and all that it holds, except for what is in `seen`, to which the rest is added."""
    waiting = [root]
    while waiting:
        value = waiting.pop()
        # Each look-up makes a new bound method. One object stands for all those of its class.
        is_bound = isinstance(value, MethodType)
        key = (id(value.__func__), type(value.__self__)) if is_bound else id(value)
        if type(value) not in PLAIN and key not in seen:
            seen[key] = value
            yield value
            waiting += _held_by(value)


def _held_by(value: Any) -> Iterable[Any]:
    """The items of a container, or the methods and attributes of one of the program's objects."""
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, list | tuple | set | frozenset | deque):
        return () if PLAIN.issuperset(map(type, value)) else value
    if function := _own_function(value):
        return function.__defaults__, function.__kwdefaults__
    if isinstance(value, ModuleType | FunctionType) or "phoenix" in _packages_of(value):
        return ()
    if isinstance(value, type):
        return [method for _, method in _own_methods(value)]
    cls: type = type(value)
    methods = _own_methods(cls)
    # An object that exists already will not be initialised again.
    bound = [_attribute(value, name) for name, _ in methods if name != "__init__"]
    has_own_attributes = methods or isinstance(value, SimpleNamespace)
    return [*bound, *user_classes.attributes(value).values()] if has_own_attributes else ()


@lru_cache(maxsize=1024)
def _own_methods(cls: type) -> list[tuple[str, Any]]:
    members = (member for base in cls.__mro__ for member in vars(base).items())
    return [(name, each) for name, each in members if _own_function(each)]


def _scope_of(function: FunctionType, owner: Any) -> _Scope:
    """Only `self` is known among a function's arguments. The others hide globals of their names."""
    code = function.__code__
    own: dict[str, Any] = dict.fromkeys(code.co_varnames)
    if owner is not None and code.co_argcount:
        own[code.co_varnames[0]] = owner
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            own[name] = cell.cell_contents
    return _Scope(own, function.__globals__)


def _attribute(value: Any, name: str) -> Any:
    if isinstance(value, ModuleType):
        return getattr(value, name, None)
    if isinstance(method := inspect.getattr_static(type(value), name, None), FunctionType):
        return MethodType(method, value)
    return inspect.getattr_static(value, name, None)


def _bound_to(value: Any) -> Any:
    return value.__self__ if isinstance(value, MethodType | BuiltinMethodType) else None


def _packages_of(value: Any) -> set[str]:
    """The package that defines a module or a function, or those of a class and its bases."""
    if isinstance(value, ModuleType):
        modules = [value.__name__]
    elif isinstance(value, FunctionType | MethodType | BuiltinMethodType):
        modules = [getattr(value, "__module__", "")]
    else:
        bases = (value if isinstance(value, type) else type(value)).__mro__
        modules = [base.__module__ for base in bases]
    return {str(module).partition(".")[0] for module in modules}


def _own_function(value: Any) -> FunctionType | None:
    """The function behind a method or a decorator, unless it is a part of an installed package."""
    if isinstance(value, property):
        value = value.fget
    if isinstance(value, MethodType | staticmethod | classmethod):
        value = value.__func__
    if isinstance(value, FunctionType):
        value = inspect.unwrap(value)
    if not isinstance(value, FunctionType):
        return None
    return None if value.__code__.co_filename.startswith(installed_folders()) else value
