"""Pickles what the program defines and plain pickle cannot name: local classes, and lambdas.

Every peer runs the same program, so a class that is defined inside a function is not sent. The
receiver looks for its own class of that name. A lambda or a nested function is sent as its code and
the variables that it has captured, and uses the receiver's globals.
"""

import dataclasses
import gc
import importlib
import importlib.util
import marshal
import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

import trio

from phoenix._codec import user_classes
from phoenix._tags import stored_as
from phoenix.errors import ProtocolError

_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__dict__"),
)
_SIMPLE = frozenset({type(None), bool, int, float, str})

# The local classes that this process has sent, or has found for others, by their tags.
_classes: WeakValueDictionary[str, type] = WeakValueDictionary()


def reduce(value: Any) -> Any:
    """Say how to pickle a class, function, cell, module or sentinel, or return NotImplemented."""
    cls = type(value)
    if isinstance(value, type):
        if value.__module__ == "builtins" or _is_importable(value):
            return NotImplemented
        _classes[tag := user_classes.local_tag(value)] = value
        return _local_class, (tag, _constants(value))
    if cls is FunctionType:
        return NotImplemented if _is_importable(value) else reduce_function(value)
    if cls is CellType:
        # A cell may hold the function that it belongs to, so it is made empty and filled later.
        try:
            return _empty_cell, (), {"cell_contents": value.cell_contents}, None, None, _set_all
        except ValueError:
            return _empty_cell, ()
    if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
        return importlib.import_module, (value.__name__,)
    if cls is object and (place := _place_of_sentinel(value)):
        return getattr, place
    return NotImplemented


def _is_importable(definition: Any) -> bool:
    found: object = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


# Classes.


@stored_as("phoenix.codec.graph:local_class")
def _local_class(tag: str, constants: dict[str, int]) -> type:
    """Find the receiver's class for a tag of `user_classes.local_tag`, and its `_constants`.

    A factory makes classes that have one name and differ in their constants. Constants may also
    differ between peers, so they only decide among the classes that the receiver has. They decide
    nothing if the function that defines the class is still running, as `main` is.
    """
    name, likeliest = tag.partition("#")[0], _likeliest_class(tag)
    own = _constants(likeliest)
    definer = likeliest.__qualname__.rpartition(".<locals>.")[0]
    if own == constants or any(f.f_code.co_qualname == definer for f in _frames_of_this_task()):
        return likeliest
    for cls in user_classes.classes_named(name):
        if _constants(cls) == constants:
            return cls
    if own.get("_fields") != constants.get("_fields"):
        raise ProtocolError(
            f"a value holds a {name.replace(':', '.'):.200} with other fields than this peer's "
            "class of that name; define the class once, at the top level of a module"
        )
    return likeliest


def _constants(cls: type) -> dict[str, int]:
    """Checksums of the simple values that a class holds, or that its methods have captured."""
    values = {name: value for name, value in vars(cls).items() if not name.startswith("_")}
    values["_fields"] = getattr(cls, "_fields", None)
    for method in vars(cls).values():
        if type(method) is FunctionType:
            cells = zip(method.__code__.co_freevars, method.__closure__ or (), strict=True)
            for name, cell in cells:
                with suppress(ValueError):  # the variable has no value yet
                    values[f"<{name}>"] = cell.cell_contents
    return {
        name: zlib.crc32(marshal.dumps(value, 2))  # later versions depend on object identity
        for name, value in values.items()
        if _SIMPLE.issuperset(map(type, value if type(value) is tuple else [value]))
    }


def _likeliest_class(tag: str) -> type:
    """Choose among the classes that have the name in `tag`.

    A process may have several classes of the name, since a recovery runs `main` again and simulated
    peers share a process. So a class in a variable of the receiving code is preferred.
    """
    name, known = tag.partition("#")[0], _classes.get(tag)
    visible: set[type] = {
        value
        for frame in _frames_of_this_task()
        for value in list(frame.f_locals.values())
        if issubclass(type(value), type) and user_classes.class_name(value) == name
    }
    if len(visible) == 1:
        return visible.pop()
    if known is not None:
        return known
    if len(list(user_classes.classes_named(name))) > 1:
        gc.collect()  # some may be left over from before a recovery
    found = list(user_classes.classes_named(name))
    if len(found) != 1 and not (found and dataclasses.is_dataclass(found[0])):
        raise ProtocolError(
            f"a value holds a {name.replace(':', '.'):.200}, and this peer has {len(found)} "
            "classes of that name; define the class once, at the top level of a module"
        )
    _classes[tag] = found[0]
    return found[0]


def _frames_of_this_task() -> Iterator[FrameType]:
    """Yield the frames of the running functions, and of the trio tasks that started this one."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name != "<module>" and frame.f_globals is not globals():
            yield frame
    if trio.lowlevel.in_trio_task():
        task = trio.lowlevel.current_task()
        while task.parent_nursery is not None:
            task = task.parent_nursery.parent_task
            yield from (frame for frame, _ in task.iter_await_frames())


# Functions.


def reduce_function(function: FunctionType) -> Any:
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    if module is None or vars(module) is not function.__globals__:
        return NotImplemented  # its globals are in no module, so pickle will refuse it
    code = importlib.util.MAGIC_NUMBER, marshal.dumps(function.__code__)
    arguments = function.__qualname__, *code, module, function.__closure__
    state = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    return _function, arguments, state, None, None, _set_all


@stored_as("phoenix.codec.graph:function")
def _function(
    name: str, magic: bytes, code: bytes, module: ModuleType, closure: tuple[CellType, ...] | None
) -> FunctionType:
    if magic != importlib.util.MAGIC_NUMBER:
        raise ProtocolError(
            f"a value holds the function {name}, as compiled by another version of Python; use "
            "the same version, or define the function with `def` at the top level of a module"
        )
    return FunctionType(marshal.loads(code), vars(module), closure=closure)


@stored_as("phoenix.codec.graph:empty_cell")
def _empty_cell() -> CellType:
    return CellType()


@stored_as("phoenix.codec.graph:set_all")
def _set_all(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


# Sentinels.


def _place_of_sentinel(sentinel: object) -> tuple[object, str] | None:
    """Find the module or class that holds a marker such as `DONE = object()`, and its name there.

    A copy of the marker would fail the program's `is DONE`.
    """
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    classes = (
        value
        for module in modules
        for value in list(vars(module).values())
        if issubclass(type(value), type) and value.__module__ == module.__name__
    )
    for holders in (modules, classes):
        for holder in holders:
            for name, value in list(vars(holder).items()):
                if value is sentinel:
                    return holder, name
    return None
