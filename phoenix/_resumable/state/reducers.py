"""Says how a snapshot pickles each kind of object, and has the functions that load them.

An anchor is saved with its path and its contents. Loading looks up the replay's object at that
path and refills it, or makes a new one if the replay has nothing like it there. Pickles name the
loading functions by their tags, so their arguments must never change.
"""

import array
import ctypes
import functools
import io
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from types import CellType, FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np

from phoenix._codec import local_definitions, subclasses, user_classes
from phoenix._codec.user_classes import UnsendableValue
from phoenix._resumable.files.rank_files import RankFiles
from phoenix._resumable.state import library_objects, mpi_files, mpi_state
from phoenix._resumable.state.anchors import (
    Anchors,
    OwnCode,
    all_attributes,
    is_allocation,
    is_simple,
    native_base,
)
from phoenix._tags import stored_as
from phoenix.errors import CheckpointError

_PLAIN_CONTAINERS = frozenset({list, dict, set, bytearray})
_C_DATA = (ctypes.Array, ctypes.Structure, ctypes.Union, ctypes._SimpleCData)
_IMMUTABLES = (tuple, int, float, complex, str, bytes)


@stored_as("phoenix.resumable:Unsaved")
class Unsaved:
    """Takes the place of an object that could not be saved, and that seemed not to be needed."""

    def __init__(self, description: str) -> None:
        self._description = description

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def __reduce__(self) -> tuple[Any, ...]:
        return Unsaved, (self._description,)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise CheckpointError(
            f"{self._description} was not saved in the checkpoint, and is used after the restore; "
            "assign it again before you use it"
        )

    __call__ = __iter__ = __next__ = __getitem__ = __len__ = __bool__ = __enter__ = _refuse


class SnapshotReducer:
    """The `GraphHooks` of one snapshot."""

    def __init__(self, anchors: Anchors, own: OwnCode, files: RankFiles, entered: set[str]) -> None:
        """`entered` has the names of the program's modules that the loop began with."""
        self.alive = anchors.alive()
        self.paths = {id(value): path for path, value in self.alive.items()}
        self.rebuilt: dict[int, str] = {}  # the paths of the anchors that are left to the replay
        self.dropped: dict[int, str] = {}  # objects that become `Unsaved`, with a description
        # The program's classes may have `__getstate__` or `__reduce__`. Those are often written for
        # messages and leave out state, so they are used only if the attributes cannot be saved.
        self.uses_own_pickling = False
        self.has_ignored_own_pickling = False
        self._own, self._files, self._entered = own, files, entered
        self._stand_ins: dict[int, _Reduced] = {}
        self._singletons = library_objects.singletons(own)

    def stand_in_for(self, value: Any) -> Any:
        """Pickle saves built-in containers without asking how, so an anchor needs a stand-in."""
        if type(value) not in _PLAIN_CONTAINERS:
            return None
        key = id(value)
        if special := self._special(value):
            return _Reduced(special)
        if key not in self._stand_ins:
            if key in self._own.namespaces:
                reduced: Any = vars, (sys.modules[self._own.namespaces[key]],)
            elif key in self.paths:
                reduced = self._container(value, self.paths[key])
            else:
                return None
            self._stand_ins[key] = _Reduced(reduced)
        return self._stand_ins[key]

    def reduce(self, value: Any) -> Any:
        cls: Any = type(value)
        path = self.paths.get(id(value))
        if cls is _Reduced:
            return value.reduced
        if reduced := self._special(value):
            return reduced
        if cls in weakref.ProxyTypes:
            return library_objects.reduce_proxy(value)
        if cls is np.ndarray:
            is_refilled = path is not None and is_allocation(value)
            return (_allocation, (path, value.view())) if is_refilled else None
        if self._own.is_record(value):
            return _by_attributes(value, path) if path or self._takes_apart(cls) else None
        if self._own.defines(value):
            return self._definition(value, path)
        if self._own.is_container(value) or cls is array.array:
            is_wanted = path or (self._own.defines(cls) and self._takes_apart(cls))
            return self._container(value, path) if is_wanted else None
        if (base := self._own.base_of(cls)) in _IMMUTABLES and self._takes_apart(cls):
            arguments = cls, base, getattr(base, "__getnewargs__")(value), None  # noqa: B009
            state = all_attributes(value) or None
            return subclasses.instance, arguments, state, None, None, subclasses.set_attributes
        if reduced := library_objects.reduce_standard(value):
            return reduced
        if cls is CellType and path is not None:
            return _cell, (path,), *local_definitions.reduce(value)[2:]
        if issubclass(cls, _C_DATA):
            value.__reduce__()  # raises if it holds a pointer
            if path is None and not value._b_needsfree_:
                raise UnsendableValue(value, "it views other memory; make it before the loop")
            return path and (_c_data, (path, bytes(value)))
        if cls is memoryview:
            return _memory_view, (np.asarray(value),)
        if reduced := mpi_files.reduce(value) or mpi_state.reduce(value):
            return reduced
        if isinstance(value, io.IOBase) and (reference := self._files.reference_to(value)):
            return _file, (reference,)
        return None if isinstance(value, type | ModuleType) else self._library_object(value, path)

    def _special(self, value: Any) -> Any:
        if (path := self.rebuilt.get(id(value))) is not None:
            return _rebuilt, (path,)
        if (description := self.dropped.get(id(value))) is not None:
            return Unsaved, (description,)
        return None

    def _takes_apart(self, cls: type) -> bool:
        """Whether to save an instance that is no anchor as its attributes and items."""
        if cls in user_classes.registered_reducers:
            return False
        if (author := _author_of_pickling(cls)) is None:
            return True
        # An object with `__del__` may own something outside Python, which its pickling renews.
        if self.uses_own_pickling or not self._own.defines(author) or hasattr(cls, "__del__"):
            return False
        self.has_ignored_own_pickling = True
        return True

    def _container(self, value: Any, path: str | None) -> Any:
        """Take a container apart without calling any method that a subclass has overridden."""
        cls, base = type(value), native_base(value.__class__)
        if cls in (bytearray, array.array):
            return _buffer, (path, value[:])
        contents = list(base.items(value) if issubclass(base, dict) else base.__iter__(value))
        # None stands for the idiom `self.__dict__ = self`.
        attributes = None if getattr(value, "__dict__", None) is value else all_attributes(value)
        arguments = path, cls, value.maxlen if base is deque else None
        return _container, arguments, (contents, attributes), None, None, _refill_container

    def _definition(self, value: Any, path: str | None) -> Any:
        """Say how to pickle one of the program's own functions or classes."""
        if path is not None:
            return _definition, (path, value.__module__, value.__qualname__)
        if value.__module__ not in self._entered:
            return None  # loading will import its module, which the loop did
        if type(value) is FunctionType:
            return local_definitions.reduce_function(value)
        raise UnsendableValue(value, "define the class before the loop")

    def _library_object(self, value: Any, path: str | None) -> Any:
        cls: Any = type(value)
        if path is not None and library_objects.is_stateless(value):
            for each in library_objects.cached_results(value):
                if library_objects.is_random_generator(type(each)) and id(each) not in self.paths:
                    raise UnsendableValue(each, "keep it in a variable")
            self.rebuilt[id(value)] = path
            if isinstance(getattr(value, "n", None), int | float):  # a progress bar
                return _rebuilt, (path,), {"n": value.n}, None, None, subclasses.set_attributes
            return _rebuilt, (path,)
        is_plain = cls.__new__ is object.__new__ and not subclasses.pickles_itself(cls, object)
        is_plain = (
            is_plain and hasattr(value, "__dict__") and cls not in user_classes.registered_reducers
        )
        module, name = self._singletons.get(id(value), (None, ""))
        if module is not None and vars(module).get(name) is value and value is not getattr:
            is_standard = module.__name__.partition(".")[0] in sys.stdlib_module_names
            if is_standard or not (is_plain and path):
                return getattr, (module, name)
        if path is not None and cls is FunctionType and hasattr(value, "__wrapped__"):
            return _rebuilt, (path,)  # a library's decorator has wrapped a function
        if is_plain and (path is not None or hasattr(cls, "__getattr__")):
            return _by_attributes(value, path)
        if path is not None and (reduced := library_objects.reduce_with_state(value)):
            return _anchor_or_new, (path, cls, *reduced[:2]), *reduced[2:]
        if path is not None and cls in (io.StringIO, io.BytesIO) and not value.closed:
            return _instance, (path, cls), value.__getstate__()
        return None


def _by_attributes(value: object, path: str | None) -> Any:
    cls, attributes = type(value), all_attributes(value)
    arguments: tuple[Any, ...] = path, cls
    if cls.__hash__ not in (None, object.__hash__):
        # In a cycle, an object is put into a set or a dict before its attributes have been loaded.
        arguments += ({name: each for name, each in attributes.items() if is_simple(each)},)
    return _instance, arguments, attributes, None, None, _refill_instance


@functools.lru_cache(maxsize=1024)
def _author_of_pickling(cls: type) -> type | None:
    """The most basic class that says how to pickle `cls`, not counting Python's built-in ones."""
    base = native_base(cls)
    written = (each for each in cls.__mro__[::-1] if issubclass(each, base) and each is not Counter)
    return next((each for each in written if subclasses.pickles_itself(each, base)), None)


@dataclass
class _Reduced:
    """Pickles as `reduced` says."""

    reduced: tuple[Any, ...]


# Loading.


@dataclass
class Replay:
    """What the loading functions need of the process that a snapshot is loaded into."""

    anchors: Anchors
    files: RankFiles


loading_into: ContextVar[Replay] = ContextVar("phoenix replay")


def _anchor(path: str | None, cls: type, make: Callable[[], Any]) -> Any:
    found = loading_into.get().anchors.get(path)
    return found if type(found) is cls else make()


@stored_as("phoenix.resumable:instance")
def _instance(path: str | None, cls: type, early: Mapping[str, Any] = {}) -> Any:
    """Find or make an instance. `early` has the attributes that its hash may need."""
    value = _anchor(path, cls, lambda: native_base(cls).__new__(cls))
    if early:
        user_classes.set_attributes(value, early)
    return value


@stored_as("phoenix.resumable:anchor_or_new")
def _anchor_or_new(path: str, cls: type, make: Any, arguments: tuple[Any, ...]) -> Any:
    found = _anchor(path, cls, lambda: make(*arguments))
    # NumPy's Generator has no state but its bit generator, which is an anchor too.
    is_another = hasattr(cls, "bit_generator") and found.bit_generator is not arguments[0]
    return make(*arguments) if is_another else found


@stored_as("phoenix.resumable:refill_instance")
def _refill_instance(value: object, attributes: dict[str, Any]) -> None:
    if type(value).__dictoffset__:
        vars(value).clear()
    user_classes.set_attributes(value, attributes)


@stored_as("phoenix.resumable:container")
def _container(path: str | None, cls: type, maxlen: int | None) -> Any:
    found = _instance(path, cls)
    if isinstance(found, deque) and found.maxlen != maxlen:
        deque.__init__(found, (), maxlen)
    return found


@stored_as("phoenix.resumable:refill_container")
def _refill_container(value: Any, state: tuple[list[Any], dict[str, Any] | None]) -> None:
    """Refill a container. A loop may be iterating over it, so its keys stay if they can."""
    (contents, attributes), base = state, native_base(value.__class__)
    if attributes is None:
        object.__setattr__(value, "__dict__", value)
    else:
        _refill_instance(value, attributes)
    if issubclass(base, dict):
        keys = [key for key, _ in contents]
        # A key that has been refilled may have another hash than when the replay put it in.
        if list(base.keys(value)) != keys or not all(map(base.keys(value).__contains__, keys)):
            base.clear(value)
        for key, item in contents:
            base.__setitem__(value, key, item)
    elif base is not set or set(contents) != value:
        base.clear(value)
        (set.update if base is set else base.extend)(value, contents)


@stored_as("phoenix.resumable:buffer")
def _buffer(path: str, saved: Any) -> Any:
    """Refill a bytearray or an `array.array`."""
    found = _anchor(path, type(saved), lambda: saved)
    try:
        found[:] = saved
    except (BufferError, TypeError):  # a view holds it at another length, or its items differ
        return saved
    return found


@stored_as("phoenix.resumable:c_data")
def _c_data(path: str, data: bytes) -> Any:
    """Refill an object of `ctypes`, whose memory a C library or an array may share."""
    found = loading_into.get().anchors.get(path)
    if not isinstance(found, _C_DATA) or ctypes.sizeof(found) != len(data):
        raise CheckpointError(f"`{path.partition(':')[2]}` has another type or size than it had")
    ctypes.memmove(ctypes.addressof(found), data, len(data))
    return found


@stored_as("phoenix.resumable:allocation")
def _allocation(path: str, view: Any) -> Any:
    """Return the replay's own array if its memory has been refilled, as `view` then shows."""
    found = _anchor(path, np.ndarray, lambda: view)
    return found if found.__array_interface__ == view.__array_interface__ else view


@stored_as("phoenix.resumable:cell")
def _cell(path: str) -> Any:
    return _anchor(path, CellType, CellType)


@stored_as("phoenix.resumable:rebuilt")
def _rebuilt(path: str) -> Any:
    found = loading_into.get().anchors.get(path)
    return Unsaved(path.partition(":")[2]) if found is None else found


@stored_as("phoenix.resumable:definition")
def _definition(path: str, module: str, name: str) -> Any:
    """Find the replay's function or class. A program that has been changed may have moved it."""
    found = loading_into.get().anchors.get(path)
    if getattr(found, "__qualname__", None) == name:
        return found
    try:
        return functools.reduce(getattr, name.split("."), import_module(module))
    except AttributeError:
        return Unsaved(name)


@stored_as("phoenix.resumable:file")
def _file(reference: Any) -> Any:
    return loading_into.get().files.resolve(reference)


@stored_as("phoenix.resumable:memory_view")
def _memory_view(array: Any) -> Any:
    return array.data
