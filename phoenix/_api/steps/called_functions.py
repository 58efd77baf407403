"""Follows the calls in a `steps` loop into the program's own functions.

Such a function can carry a value from one iteration to the next in a global variable, a default
argument, or the hidden generator behind `random.random()`. A function that is only passed on, as
to `once`, is not followed, since it does not run on every peer anyway.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import BuiltinMethodType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from phoenix._api.steps.anchors import is_random_generator
from phoenix._api.steps.liveness import called_in_loop, globals_and_calls
from phoenix._runtime.failure import installed_folders


@dataclass
class Reached:
    """What the calls in a loop may change. Each is listed under the name for a message."""

    objects: dict[str, Any] = field(default_factory=dict)  # generators, and default arguments
    globals: dict[str, tuple[dict[str, Any], str]] = field(default_factory=dict)  # where, and name


def reached_from(frame: FrameType, variables: Mapping[str, Any]) -> Reached:
    """Follow the calls of the loop that `frame` is running, whose variables are given."""
    reached, seen = Reached(), set()
    waiting = [(called_in_loop(frame.f_code, frame.f_lineno), variables, frame.f_globals)]
    while waiting:
        calls, own, module = waiting.pop()
        for called in sorted(calls):
            value = _resolve(called, own, module)
            owner = value.__self__ if isinstance(value, MethodType | BuiltinMethodType) else None
            if is_random_generator(owner):
                reached.objects[f"the generator of {called}"] = owner
            function = _own_function(value)
            if function is None or function in seen:
                continue
            seen.add(function)
            code, its_module = function.__code__, function.__globals__
            names, its_calls = globals_and_calls(code)
            defaults = function.__defaults__, function.__kwdefaults__
            if any(defaults):
                reached.objects[f"a default argument of {code.co_name}"] = defaults
            for name in names:
                reached.globals[f"{name} (a global of {code.co_name})"] = its_module, name
            # Only `self` is known among its arguments. The others hide globals of their names.
            arguments: dict[str, Any] = dict.fromkeys(code.co_varnames)
            if owner is not None and code.co_argcount:
                arguments[code.co_varnames[0]] = owner
            waiting.append((its_calls, arguments, its_module))
    return reached


def _resolve(called: str, own: Mapping[str, Any], module: dict[str, Any]) -> Any:
    """What a dotted name stands for, or None. This runs none of the program's properties."""
    first, *attributes = called.split(".")
    value = own[first] if first in own else module.get(first)
    for attribute in attributes:
        if isinstance(value, ModuleType):
            value = getattr(value, attribute, None)
        elif isinstance(method := inspect.getattr_static(type(value), attribute, 0), FunctionType):
            value = MethodType(method, value) if _own_function(method) else None
        else:
            value = inspect.getattr_static(value, attribute, None)
    return value


def _own_function(value: Any) -> FunctionType | None:
    """The function behind a method or a decorator, unless it is a part of an installed package."""
    function = value.__func__ if isinstance(value, MethodType | staticmethod) else value
    if isinstance(function, FunctionType):
        function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return None
    return None if function.__code__.co_filename.startswith(installed_folders()) else function
