"""Follows a `steps` loop into the program's own functions that it may call.

Such a function can carry a value from one iteration to the next in a global variable, a default
argument, or the hidden generator behind `random.random()`. Any function that the loop can get at is
taken to be called, and so is any method whose name the followed code uses. The exception is a
function that is passed to Phoenix, as to `once`, since that does not run on every peer anyway.
"""

import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType, FunctionType, MethodType
from typing import Any

import numpy as np

from phoenix._api.steps import own_code
from phoenix._api.steps.anchors import is_random_generator
from phoenix._api.steps.liveness import first_call_in_loop, globals_and_mentions, mentioned_in_loop
from phoenix._api.steps.mentions import Mention
from phoenix._api.steps.own_code import bound_to, is_a
from phoenix._codec.encoder import PLAIN

# Methods with which SciPy and pandas draw from NumPy's global generator.
_DRAWING_METHODS = "rvs", "sample"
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

    locals: Mapping[str, Any]
    globals: dict[str, Any]

    def values_along(self, name: str) -> list[Any]:
        """What each prefix of a dotted name stands for, or None."""
        first, *attributes = name.split(".")
        values = [self.locals[first] if first in self.locals else self.globals.get(first)]
        for attribute in attributes:
            values.append(own_code.attribute(values[-1], attribute))
        return values

    def is_in_phoenix(self, name: str) -> bool:
        return any("phoenix" in own_code.packages_of(each) for each in self.values_along(name))


def reached_from(frame: FrameType, variables: Mapping[str, Any]) -> Reached:
    """Follow the calls of the loop that `frame` is running, whose variables are given."""
    search, scope = _Search(), _Scope(variables, frame.f_globals)
    search.add_mentions(mentioned_in_loop(frame.f_code, frame.f_lineno), scope)
    reached = search.finish()
    first_called = scope.values_along(first_call_in_loop(frame.f_code, frame.f_lineno))[-1]
    if first_called is getattr(sys.modules.get("torch"), "manual_seed", ...):
        reached.library_generators.pop(_OF_PYTORCH, None)
    return reached


class _Search:
    """Visits the values that a loop can get at, each once."""

    def __init__(self) -> None:
        self._reached = Reached()
        self._waiting: list[tuple[str, Any]] = []  # values, each with the name that led to it
        self._seen: dict[object, object] = {}
        self._classes: set[type] = set()  # whose first instance stands for the others
        self._used_attributes: set[str] = set()
        self._unused_methods: defaultdict[str, list[Any]] = defaultdict(list)  # by name

    def add_mentions(self, mentions: frozenset[Mention], scope: _Scope) -> None:
        used = {each.name for each in mentions if not any(map(scope.is_in_phoenix, each.receivers))}
        for name in sorted(used):
            self._waiting.append((name, scope.values_along(name)[-1]))
            for attribute in name.split(".")[1:]:
                self._used_attributes.add(attribute)
                self._waiting += [(name, each) for each in self._unused_methods.pop(attribute, ())]
                if attribute in _DRAWING_METHODS:
                    self._reached.library_generators[_OF_NUMPY] = bound_to(np.random.rand)

    def finish(self) -> Reached:
        while self._waiting:
            name, value = self._waiting.pop()
            # Each look-up makes a new bound method.
            key = (id(value.__func__), id(value.__self__)) if is_a(value, MethodType) else id(value)
            if key not in self._seen:
                self._seen[key] = value
                self._visit(name, value)
        return self._reached

    def _visit(self, name: str, value: Any) -> None:
        self._waiting += [
            (name, each) for each in own_code.held_by(value) if type(each) not in PLAIN
        ]
        if function := own_code.own_function(value):
            self._add_function(function, bound_to(value))
        elif is_random_generator(bound_to(value)):
            self._reached.objects[f"the generator of {name}"] = bound_to(value)
        elif callable(value) or type(value) not in self._classes:
            self._classes.add(type(value))
            self._add_methods(name, value)
            self._add_library_generators(value)

    def _add_function(self, function: FunctionType, owner: Any) -> None:
        code, defaults = function.__code__, (function.__defaults__, function.__kwdefaults__)
        if defaults != (None, None):
            self._reached.objects[f"a default argument of {code.co_name}"] = defaults
        names, mentions = globals_and_mentions(code)
        for name in names:
            label = f"{name} (a global of {code.co_name})"
            self._reached.globals[label] = function.__globals__, name
        self.add_mentions(mentions, _scope_of(function, owner))

    def _add_methods(self, name: str, value: Any) -> None:
        """Python calls special methods without their names, and a library's base class may too."""
        is_class = is_a(value, type)
        cls = value if is_class else type(value)
        bases = (base for base in cls.__mro__ if not own_code.is_own_class(base))
        packages = set[str]().union(*map(own_code.packages_of, bases))
        has_library_base = not sys.stdlib_module_names.issuperset(packages - {"phoenix"})
        for method_name, method in own_code.own_methods(cls).items():
            if not is_class:
                if method_name in ("__new__", "__init__", "__post_init__"):
                    continue
                method = own_code.attribute(value, method_name)
            is_special = method_name.endswith("__")
            if is_special or has_library_base or method_name in self._used_attributes:
                self._waiting.append((name, method))
            else:
                self._unused_methods[method_name].append(method)

    def _add_library_generators(self, value: Any) -> None:
        packages, generators = own_code.packages_of(value), self._reached.library_generators
        if "torch" in packages:
            generators[_OF_PYTORCH] = sys.modules["torch"].default_generator
        if "sklearn" in packages:
            generators[_OF_NUMPY] = bound_to(np.random.rand)


def _scope_of(function: FunctionType, owner: Any) -> _Scope:
    """Only `self` is known among a function's arguments. The others hide globals of their names."""
    code = function.__code__
    known: dict[str, Any] = dict.fromkeys(code.co_varnames)
    if owner is not None and code.co_argcount:
        known[code.co_varnames[0]] = owner
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            known[name] = cell.cell_contents
    return _Scope(known, function.__globals__)
