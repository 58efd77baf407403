"""The objects of Python and of libraries that a snapshot cannot leave to their own pickling.

Some would fail, and some would come back without part of their state. Each `reduce_` function
returns what `__reduce__` would, or None for an object that is not of its kinds.
"""

import ast
import contextlib
import functools
import gc
import io
import itertools
import operator
import random
import sys
import weakref
from collections import deque, namedtuple
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from phoenix._codec import object_graph, user_classes
from phoenix._resumable.state.anchors import OwnCode
from phoenix._tags import stored_as

# The method of `dict` that gives each kind of view, and each kind of iterator that yields values.
_DICT_VIEWS = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}
_DICT_ITERATORS = {type(iter(getattr({}, name)())): name for name in ("values", "items")}
# Objects that have no state which matters to a result, by the modules and names of their classes.
# The replay's own copy of one is always good enough.
_STATELESS = {
    *("_thread.lock", "_thread.RLock", "logging.Handler", "argparse.ArgumentParser"),
    *("argparse._ActionsContainer", "argparse.Action", "_csv.writer"),
    *("csv.DictWriter", "functools._lru_cache_wrapper", "ctypes.CDLL", "_ctypes.CFuncPtr"),
    *("numba.core.dispatcher._DispatcherBase", "numba.np.ufunc.dufunc.DUFunc", "numpy.ufunc"),
    *("numba.np.ufunc.gufunc.GUFunc", "tqdm.std.tqdm", "rich.progress.Progress"),
    *("rich.console.Console", "contextlib.ExitStack", "weakref.finalize"),
    *("_struct.Struct", "builtins.SuperLU", "tempfile.TemporaryDirectory"),
    "tempfile._TemporaryFileWrapper",
}
_COMPRESSED_FILES = {"gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile"}


def reduce_standard(value: Any) -> Any:
    """Say how to pickle the kinds of object for which pickle would fail, or make a loose copy."""
    cls = type(value)
    if cls in _DICT_VIEWS:
        return getattr(dict, _DICT_VIEWS[cls]), (gc.get_referents(value)[0],)
    if cls in _DICT_ITERATORS and (left := operator.length_hint(value)):
        return _dict_iterator, (gc.get_referents(value)[0], _DICT_ITERATORS[cls], left)
    if cls is itertools.count and sys.version_info >= (3, 14):  # which no longer pickles it
        return cls, ast.literal_eval(f"({repr(value)[len('count(') : -1]},)")
    # A dead weak reference is loaded as one to an empty set, which then dies too.
    if cls is weakref.ref and value.__callback__ is None:
        return weakref.ref, (set() if value() is None else value(),)
    if cls is type and value.__module__.startswith("pandas.") and value.__bases__ == (tuple,):
        # `itertuples` makes a new class at each call, so the replay may have none or several.
        return functools.partial(namedtuple, rename=True), (value.__name__, value._fields)
    if cls.__name__ == "CallbackRegistry" and cls.__module__ == "matplotlib.cbook":
        return _reduce_callbacks(value)
    return None


def _reduce_callbacks(registry: Any) -> Any:
    """Keep the ties between Matplotlib's artists, such as that from an image to its colour bar."""
    make, arguments, state, *_ = registry.__reduce_ex__(5)
    for signal, references in registry.callbacks.items():
        for number, reference in references.items():
            module = type(getattr(method := reference(), "__self__", None)).__module__
            if module.startswith("matplotlib.") and "backend" not in module:
                state["callbacks"][signal][number] = method
    return make, arguments, state


def reduce_proxy(proxy: Any) -> Any:
    try:
        return weakref.proxy, (proxy.__repr__.__self__,)
    except ReferenceError:
        return weakref.proxy, (set(),)


def reduce_with_state(value: Any) -> Any:
    """Reduce a random generator, table or figure, whose `__setstate__` can refill a live one."""
    cls = type(value)
    if cls is random.Random or (cls.__module__.startswith("numpy.") and is_random_generator(cls)):
        # NumPy 1 leaves out the seed sequence, which `spawn` changes.
        is_whole = cls is random.Random or not np.__version__.startswith("1.")
        return value.__reduce__() if is_whole else None
    if (pandas := sys.modules.get("pandas")) and cls in (pandas.DataFrame, pandas.Series):
        reduced = object_graph.reduce_table(value)
        return value.__reduce_ex__(5) if reduced is NotImplemented else reduced
    if user_classes.class_name(cls) == "matplotlib.figure:Figure":
        return *value.__reduce_ex__(5)[:3], None, None, _refill_figure
    return None


def is_random_generator(cls: type) -> bool:
    names = ("Generator", "BitGenerator", "RandomState")
    module = sys.modules.get("numpy.random")
    return issubclass(cls, (random.Random, *(getattr(module, name) for name in names if module)))


def cached_results(function: object) -> list[Any]:
    """List, among other things, what `functools.lru_cache` holds for `function`."""
    held = gc.get_referents(function) if hasattr(type(function), "cache_info") else []
    return [*held, *(value for each in held if type(each) is dict for value in each.values())]


def is_stateless(value: Any) -> bool:
    if type(value).__module__ == "_csv" and hasattr(value, "line_num"):
        # A reader's position is that of its file, which is saved. Other sources are not.
        return any(isinstance(each, io.TextIOWrapper) for each in gc.get_referents(value))
    if isinstance(value, np.memmap):
        return value.mode == "r" and value.filename is not None
    cls: Any = type(value.__self__ if type(value) is BuiltinFunctionType else value)
    return _is_stateless_class(cls)


def is_stream_writer(value: Any) -> bool:
    """Whether `value` is writing a compressed file or an archive, so cannot be rebuilt."""
    if isinstance(value, io.TextIOWrapper | io.BufferedWriter):
        with contextlib.suppress(ValueError):  # it has been detached
            return is_stream_writer(value.buffer if isinstance(value, io.TextIOBase) else value.raw)
    names = {f"{base.__module__}.{base.__name__}" for base in type(value).__mro__}
    if "zipfile.ZipFile" in names:
        return value.fp is not None and value.mode != "r"
    if "tarfile.TarFile" in names:
        return not value.closed and value.mode != "r"
    return bool(names & _COMPRESSED_FILES) and not value.closed and value.writable()


@functools.cache
def _is_stateless_class(cls: type) -> bool:
    return any(f"{base.__module__}.{base.__name__}" in _STATELESS for base in cls.__mro__)


def singletons(own: OwnCode) -> dict[int, tuple[ModuleType, str]]:
    """Find the objects that libraries keep in their modules, of which there must stay only one.

    `from random import random` gives a method of such an object. A copy would have its own seed.
    """
    return _singletons_now(len(sys.modules), frozenset(own.names))


@functools.lru_cache(maxsize=1)
def _singletons_now(count: int, own: frozenset[str]) -> dict[int, tuple[ModuleType, str]]:
    found: dict[int, tuple[ModuleType, str]] = {}
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and module.__name__ == name and name not in own:
            for attribute, value in list(vars(module).items()):
                cls = type(value)
                is_builtin = cls is BuiltinFunctionType and value.__self__ is module
                if not (is_builtin or cls is FunctionType or issubclass(cls, np.ndarray)):
                    found.setdefault(id(value), (module, attribute))
    return found


# Loading. Pickles name these functions by their tags, so their arguments must never change.


@stored_as("phoenix.resumable:dict_iterator")
def _dict_iterator(source: dict[Any, Any], view: str, left: int) -> Any:
    iterator = iter(getattr(dict, view)(source))
    deque(itertools.islice(iterator, max(dict.__len__(source) - left, 0)), maxlen=0)
    return iterator


@stored_as("phoenix.resumable:refill_figure")
def _refill_figure(figure: Any, state: dict[str, Any]) -> None:
    """Refill a figure. It keeps its canvas, and so its number and its place in pyplot."""
    if canvas := vars(figure).get("canvas"):
        state.pop("_restore_to_pylab", None)
    figure.__setstate__(state)
    if canvas:
        figure.set_canvas(canvas)
