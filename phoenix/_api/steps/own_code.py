"""Tells the program's own functions and classes from those of libraries, and looks inside them.

Nothing here runs the program's code, such as a property or a `__getattr__`. Types are therefore
tested with `is_a`, since `isinstance` asks the object for its `__class__`.
"""

import gc
import inspect
import sys
from collections import deque
from collections.abc import Iterable
from functools import cached_property, lru_cache, partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from phoenix._runtime.failure import installed_folders

_HOLDERS = dict, list, tuple, set, frozenset, deque, SimpleNamespace, partial, np.vectorize


def is_a(value: Any, *classes: type) -> bool:
    return issubclass(type(value), classes)


def own_function(value: Any) -> FunctionType | None:
    """The function behind `value`, unless that is a part of an installed package."""
    function = _function_behind(value)
    is_own = function and not function.__code__.co_filename.startswith(installed_folders())
    return function if is_own else None


@lru_cache(maxsize=1024)
def is_own_class(cls: type) -> bool:
    if str(cls.__module__).partition(".")[0] in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return not (file or "").startswith(installed_folders())


def own_methods(cls: type) -> dict[str, Any]:
    """The methods and properties, by name, that the program has defined for a class."""
    members = (each for base in cls.__mro__ if is_own_class(base) for each in vars(base).items())
    return {name: each for name, each in reversed(list(members)) if _function_behind(each)}


def held_by(value: Any) -> Iterable[Any]:
    """A container's items, an own object's attributes, or a function's defaults and original."""
    if function := _function_behind(value):
        original, owner = vars(function).get("__wrapped__"), bound_to(value)
        if owner is not None and type(original) is FunctionType:
            original = MethodType(original, owner)
        return original, function.__defaults__, function.__kwdefaults__
    cls: type = type(value)
    if is_a(value, *_HOLDERS) or (is_own_class(cls) and not is_a(value, type)):
        return [each for each in gc.get_referents(value) if each is not cls]
    return ()


def attribute(value: Any, name: str) -> Any:
    """`value.name`, or None. A property is returned as a method."""
    if is_a(value, ModuleType):
        return getattr(value, name, None)
    member = inspect.getattr_static(type(value), name, None)
    function = _function_behind(member)
    if function and value is not None and not is_a(member, staticmethod, classmethod):
        return MethodType(function, value)
    return inspect.getattr_static(value, name, None)


def bound_to(value: Any) -> Any:
    return value.__self__ if is_a(value, MethodType, BuiltinMethodType) else None


def packages_of(value: Any) -> set[str]:
    """The package that defines a module or a function, or those of a class and its bases."""
    if is_a(value, ModuleType):
        modules = [value.__name__]
    elif is_a(value, FunctionType, MethodType, BuiltinMethodType):
        modules = [getattr(value, "__module__", "")]
    else:
        bases = (value if is_a(value, type) else type(value)).__mro__
        modules = [base.__module__ for base in bases]
    return {str(module).partition(".")[0] for module in modules}


def _function_behind(value: Any) -> FunctionType | None:
    if is_a(value, property):
        value = value.fget
    elif is_a(value, cached_property):
        value = value.func
    elif is_a(value, MethodType, staticmethod, classmethod):
        value = value.__func__
    return value if type(value) is FunctionType else None
