"""Saves objects as one graph, in which whatever was shared is shared again when it is loaded.

A graph is a pickle, with the memory of its arrays and tensors out of band (see `array_views`).
Pickle itself keeps shared references and cycles. This module corrects the cases in which a plain
pickle would silently give something other than what was saved.
"""

import array
import dataclasses
import io
import pickle
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from types import CoroutineType, FunctionType, MethodType
from typing import Any, Protocol, TypeAlias

import numpy as np

from phoenix._codec import (
    array_views,
    local_definitions,
    pickling,
    subclasses,
    tensors,
    user_classes,
)
from phoenix._codec.array_views import Array, Region, View
from phoenix._codec.user_classes import UnsendableValue
from phoenix._tags import find_tagged, stored_as
from phoenix.errors import PhoenixError

# A graph as plain values: its pickle, regions, views, the regions that tensors lie in, and the
# out-of-band buffers of other libraries.
SavedGraph: TypeAlias = tuple[Any, ...]

# An array may be a view of one of these, which pickle saves by itself.
_BUFFER_OWNERS = (bytearray, array.array)
_PATH_CHARACTERS = 120


class GraphHooks(Protocol):
    """Lets the owner of a graph decide first how each object is pickled."""

    def reduce(self, value: Any) -> Any:
        """Return what `__reduce__` would, or None to leave the object to the usual rules."""

    def stand_in_for(self, value: Any) -> Any:
        """Return an object to pickle as the persistent id of `value`, or None. This sees all."""


class ObjectGraph:
    """Pickles `root` and all that it refers to. Raises UnsendableValue if that is not possible.

    The objects in `outside` are saved only by their keys, and `load` is given what to put in their
    places. They must not be built-in containers, which pickle saves without asking.

    `is_state` says that the graph will replace the original, as opposed to being a message.
    Whatever ties it to this process is then an error, instead of being cut.
    """

    def __init__(
        self,
        root: object,
        outside: Mapping[Hashable, object] = {},
        *,
        origin: object,
        is_state: bool = False,
        hooks: GraphHooks | None = None,
    ) -> None:
        """A refusal gives the path to the object at fault from `origin`, which the user knows."""
        make = _GraphPickler if hooks is None else partial(_HookedPickler, hooks)
        try:
            self._pickler = pickler = make(outside, is_state, set())
            pickler.save_root(root)
            owners = set(map(id, map(_owner_of, pickler.arrays))) - {id(None)}
            if owners and (saved_owners := owners & {*pickler.memo.copy(), *pickler.stood_in}):
                self._pickler = make(outside, is_state, saved_owners)
                self._pickler.save_root(root)
        except UnsendableValue as refusal:
            refusal.path = _path_to(refusal.value, origin)
            raise

    def reaches(self, values: Sequence[Any]) -> set[int]:
        """The ids of those `values` that are in the graph, or that share memory with part of it."""
        ids = set(map(id, values)) & self._pickler.memo.copy().keys()
        arrays = [value for value in values if type(value) is np.ndarray and id(value) not in ids]
        count, arrays = len(arrays), arrays + self._pickler.arrays
        for group, _, _ in array_views.overlapping(arrays) if 0 < count < len(arrays) else ():
            inside = [arrays[index] for index in group if index >= count]
            for candidate in (arrays[index] for index in group if index < count):
                if any(np.shares_memory(candidate, each) for each in inside):
                    ids.add(id(candidate))
        return ids

    def saved(self) -> SavedGraph:
        """Return the graph as a value that the codec can encode. It refers to the live arrays."""
        pickler = self._pickler
        regions, views = array_views.save(pickler.arrays)
        for_torch = sorted({views[index].region for index in pickler.tensors})
        buffers = [np.frombuffer(buffer.raw(), np.uint8) for buffer in pickler.buffers]
        data = pickler.file.getvalue()
        return data, [*map(tuple, regions)], [*map(tuple, views)], for_torch, buffers


def load(
    saved: SavedGraph,
    outside: Mapping[Hashable, object] = {},
    loads: Callable[[bytes, Any], Any] = pickling.loads,
    memory: Mapping[int, Array] = {},
) -> Any:
    """Rebuild the root of a graph. Its arrays use the memory of `saved`.

    `memory` has, by index, regions that the caller has already copied to a place of its own.
    """
    data, regions, views, for_torch, buffers = saved
    placed = {n: tensors.over(each) if n in for_torch else each for n, each in memory.items()}
    token = _loading.set(_Loader(regions, views, for_torch, outside, placed))
    try:
        return loads(data, buffers)
    finally:
        _loading.reset(token)


# Saving.


class _GraphPickler(pickling.TagPickler):
    def __init__(
        self, outside: Mapping[Hashable, object], is_state: bool, saved_owners: set[int]
    ) -> None:
        """`saved_owners` has the ids of the bytearrays and the like that are in the graph."""
        self.file = io.BytesIO()
        self.buffers: list[pickle.PickleBuffer] = []
        self.arrays: list[Array] = []
        self.tensors: list[int] = []  # indices into `arrays`
        self.stood_in: set[int] = set()  # the ids of the objects that were saved as stand-ins
        super().__init__(self.file, protocol=5, buffer_callback=self.buffers.append)
        self._outside = {id(value): key for key, value in outside.items()}
        self._is_state, self._saved_owners = is_state, saved_owners
        self._copied: list[Array] = []  # the arrays in state that NumPy pickles element by element
        self._latest: object = None  # if pickling fails, this is the object at fault

    def save_root(self, root: object) -> None:
        try:
            self.dump(root)
        except (UnsendableValue, PhoenixError, MemoryError):
            raise
        except RecursionError:
            advice = "it is part of a chain that is too long to pickle; keep the links in a list"
            raise UnsendableValue(self._latest, advice) from None
        except Exception as error:
            advice = f"pickle cannot take it ({error}); give its type to phoenix.register_type"
            raise UnsendableValue(self._latest, advice) from error
        # A field of plain numbers may lie in an array whose other fields hold objects.
        arrays = self._copied + self.arrays if self._copied else []
        for group, _, _ in array_views.overlapping(arrays):
            pairs = array_views.sharing_pairs(arrays, group)
            if min(group) < len(self._copied) and (pair := next(pairs, None)):
                advice = "it shares strings or objects with another array; copy one of them"
                raise UnsendableValue(arrays[pair[1]], advice)

    def reducer_override(self, value: Any) -> Any:
        self._latest = value
        cls = type(value)
        if id(value) in self._outside:
            return _outside_object, (self._outside[id(value)],)
        if cls in user_classes.registered_reducers:
            return _registered_instance, user_classes.registered_reducers[cls](value)
        if isinstance(value, np.ndarray):
            return self._reduce_array(value)
        if tensors.is_tensor(value) and tensors.is_ordinary(value):
            self.tensors.append(len(self.arrays))
            self.arrays.append(tensors.memory_of(value))
            return tensors.reduce_tensor(value, _tensor, self.tensors[-1], self._is_state)
        if cls is CoroutineType:
            raise UnsendableValue(value, f"put `await` before {value.__name__}(...)")
        if cls.__module__.partition(".")[0] == "trio":
            raise UnsendableValue(value, "it connects tasks of this peer; leave it out")
        for reduce in (super().reducer_override, *_REDUCERS):
            if (reduced := reduce(value)) is not NotImplemented:
                return reduced
        return NotImplemented

    def _reduce_array(self, value: Array) -> Any:
        cls = type(value)
        if cls is not np.ndarray:
            base = np.ma.MaskedArray if isinstance(value, np.ma.MaskedArray) else np.ndarray
            if isinstance(value, np.memmap) and value.filename:
                if self._is_state and value.mode in ("r+", "w+"):
                    raise UnsendableValue(value, "a copy would no longer write to its file")
            elif not subclasses.pickles_itself(cls, base):
                # NumPy's own pickle would drop the attributes of a subclass.
                plain = np.ndarray.view(value, np.ndarray)
                return np.ndarray.view, (plain, cls), *_state_of(value)
            return NotImplemented
        if value.dtype.hasobject or not value.nbytes:
            reduced = _reduce_view_of_objects(value) if self._is_state else NotImplemented
            if self._is_state and reduced is NotImplemented:
                self._copied.append(value)
            return reduced
        if self._saved_owners and id(owner := _owner_of(value)) in self._saved_owners:
            start = array_views.address_of(np.frombuffer(owner, np.uint8))
            offset = array_views.address_of(value) - start
            return np.ndarray, (value.shape, value.dtype, owner, offset, value.strides)
        self.arrays.append(value)
        return _array, (len(self.arrays) - 1, value.dtype, value.flags.writeable)


class _HookedPickler(_GraphPickler):
    def __init__(self, hooks: GraphHooks, *arguments: Any) -> None:
        self._reduce, self._stand_in_for = hooks.reduce, hooks.stand_in_for
        super().__init__(*arguments)

    def persistent_id(self, value: Any) -> Any:
        if (stand_in := self._stand_in_for(value)) is not None:
            self.stood_in.add(id(value))
        return stand_in

    def reducer_override(self, value: Any) -> Any:
        self._latest = value
        return self._reduce(value) or super().reducer_override(value)


def has_other_owner(view: Array) -> bool:
    """Whether an array's memory belongs to an object that pickle saves by itself."""
    return _owner_of(view) is not None


def _owner_of(view: Any) -> Any:
    """The bytearray or `array.array` whose memory an array uses, if there is one."""
    while isinstance(view, np.ndarray | memoryview):
        view = view.base if isinstance(view, np.ndarray) else view.obj
    return view if isinstance(view, _BUFFER_OWNERS) else None


def _reduce_view_of_objects(view: Array) -> Any:
    """Pickle a slice of an array of objects as a slice of that array, or return NotImplemented."""
    base = _outermost_base(view)
    if base is not view and view.size and view.dtype == base.dtype == object:
        start = (array_views.address_of(view) - array_views.address_of(base)) // base.itemsize
        if type(base) is np.ndarray and base.flags.forc:
            return _view_of_objects, (base, start, view.shape, view.strides)
    return NotImplemented


def _outermost_base(view: Array) -> Array:
    """The last array in the chain of bases, in which `as_strided` puts a link that is no array."""
    link: Any = view
    while (link := getattr(link, "base", None)) is not None:
        if isinstance(link, np.ndarray):
            view = link
    return view


def _state_of(value: object) -> tuple[Any, ...]:
    """The end of a result of `__reduce__` that restores `value`'s attributes directly."""
    return user_classes.attributes(value) or None, None, None, subclasses.set_attributes


def _reduce_dataclass(value: Any) -> Any:
    """Pickle a dataclass as the codec encodes it, which is without its cached properties."""
    cls = type(value)
    if not user_classes.is_plain_dataclass(cls) or subclasses.pickles_itself(cls, object):
        return NotImplemented
    return object.__new__, (cls,), *_state_of(value)


def _reduce_generator(value: Any) -> Any:
    """Pickle NumPy's generators with their seed sequences, which NumPy 1 leaves out."""
    cls, random = type(value), sys.modules.get("numpy.random")
    if random is None or not cls.__module__.startswith("numpy.random"):
        return NotImplemented
    if cls is random.Generator:
        return cls, (value.bit_generator,)
    if isinstance(value, random.BitGenerator) and type(value.seed_seq) is random.SeedSequence:
        return _bit_generator, (cls, value.seed_seq, value.state)
    return NotImplemented


def reduce_table(value: Any) -> Any:
    """Pickle a copy of a pandas table that shares memory only until one of the sharers is written.

    That is pandas's copy-on-write. Its record of the sharers is not pickled, so if the memory were
    still shared after loading, a write to one table would change the others.
    """
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, pandas.DataFrame | pandas.Series):
        return NotImplemented
    is_lazy = int(pandas.__version__.split(".")[0]) > 2 or pandas.options.mode.copy_on_write is True
    if is_lazy and any(block.refs.has_reference() for block in value._mgr.blocks):
        return value.copy().__reduce_ex__(5)
    return NotImplemented


_REDUCERS = (
    local_definitions.reduce,
    _reduce_dataclass,
    _reduce_generator,
    reduce_table,
    tensors.reduce_optimizer,
    subclasses.reduce,
)


def _path_to(target: object, root: object) -> str:
    """Say where `target` is in `root`, as in `[2].model.lock`. Returns "" if it is not found."""
    waiting, seen = deque([(root, "")]), {id(root): root}
    while waiting:
        value, path = waiting.popleft()
        if value is target:
            return path if len(path) <= _PATH_CHARACTERS else path[:_PATH_CHARACTERS] + "..."
        for step, part in _named_parts(value):
            if id(part) not in seen:
                seen[id(part)] = part
                waiting.append((part, path + step))
    return ""


def _named_parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r:.40}]".replace("\n", " "), part) for key, part in value.items())
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    elif isinstance(value, MethodType):
        yield ".__self__", value.__self__
    elif isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if cell != type(cell)():
                yield f"<its variable {name}>", cell.cell_contents
    if not isinstance(value, type | type(sys) | FunctionType | MethodType):
        yield from ((f".{name}", part) for name, part in user_classes.attributes(value).items())


# Loading. Pickles name the functions below by their tags, so their arguments must never change.


@dataclasses.dataclass
class _Loader:
    """Makes the memory of the graph that is being loaded, each region on its first use."""

    regions: list[tuple[Any, ...]]
    views: list[tuple[Any, ...]]
    for_torch: list[int]
    outside: Mapping[Hashable, object]
    memory: dict[int, Any]

    def locate(self, index: int) -> tuple[Any, View]:
        """Return a view, and its region's bytes: as a tensor if any tensor lies there."""
        view = View(*self.views[index])
        if view.region not in self.memory:
            place = tensors.storage_for if view.region in self.for_torch else array_views.aligned
            self.memory[view.region] = place(Region(*self.regions[view.region]))
        return self.memory[view.region], view


_loading: ContextVar[_Loader] = ContextVar("phoenix graph")


@stored_as("phoenix.codec.graph:array")
def _array(index: int, dtype: np.dtype[Any], is_writable: bool) -> Array:
    data, view = _loading.get().locate(index)
    loaded: Array = np.ndarray(view.shape, dtype, np.asarray(data), view.offset, view.strides)
    loaded.flags.writeable = is_writable
    return loaded


@stored_as("phoenix.codec.graph:tensor")
def _tensor(index: int, *properties: Any) -> Any:
    return tensors.tensor_on(*_loading.get().locate(index), *properties)


@stored_as("phoenix.codec.graph:view_of_objects")
def _view_of_objects(
    base: Array, start: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Array:
    return np.lib.stride_tricks.as_strided(base.ravel("K")[start:], shape, strides)


@stored_as("phoenix.codec.graph:bit_generator")
def _bit_generator(cls: Any, seeds: Any, state: Any) -> Any:
    bits = cls(seeds)
    bits.state = state
    return bits


@stored_as("phoenix.codec.graph:outside_object")
def _outside_object(key: Hashable) -> object:
    return _loading.get().outside[key]


@stored_as("phoenix.codec.graph:registered_instance")
def _registered_instance(tag: str, parts: Sequence[Any]) -> Any:
    if tag.startswith("phoenix.") and tag not in user_classes.builders:
        find_tagged(tag)  # imports the module that registers the type
    return (user_classes.builders.get(tag) or user_classes.find_builder(tag))(parts)
