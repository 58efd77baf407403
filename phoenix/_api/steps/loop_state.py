"""Saves the state of a `steps` loop, and restores it in place.

The program may have other names for parts of its state, as after `x = state.x`. So the mutable
objects that the state holds when the loop begins are its *anchors*, each known by its path. Every
peer has the same ones. A snapshot holds the content of each anchor, in which an anchor appears only
as a *stand-in* with its path. Restoring refills this peer's own anchors, and makes all else anew.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from phoenix import _codec as codec
from phoenix._api.steps.anchors import (
    LIBRARY_STAND_INS,
    can_refill,
    content_of,
    find_anchors,
    parts_of,
    refill,
)
from phoenix._codec import array_views, object_graph, pickling, user_classes
from phoenix._codec.arrays import dtype_from_tree, dtype_tree
from phoenix._codec.deep_fingerprint import deep_fingerprint
from phoenix._codec.encoder import PLAIN, explained
from phoenix._codec.packed_value import pack, unpack
from phoenix._tags import find_tagged, stored_as
from phoenix.errors import NotSendableError

# A tuple of plain values: ("anchor", path), ("view", path, offset, shape, strides, dtype), or
# ("library", tag, arguments). Checkpoints store these.
StandIn: TypeAlias = tuple[Any, ...]


class LoopState:
    """The `state` of one run of a loop, with the anchors that it had at the start."""

    def __init__(self, state: object, where: str) -> None:
        if not can_refill(state):
            raise TypeError(
                "the state of steps is restored in place, so it must be a dict or an object with "
                f"attributes, and not {type(state).__name__}; write {{'x': x}}"
            )
        self._state, self._where = state, where
        found = find_anchors(state)
        self._anchors = {path: _reference_to(anchor) for path, anchor in found.items()}
        # A replay may be sent the content of any anchor. A member need not keep the unused alive.
        self._kept_for_replay = list(found.values())

    def stand_ins(self) -> "_StandIns":
        anchors = ((path, reference()) for path, reference in self._anchors.items())
        return _StandIns({path: anchor for path, anchor in anchors if anchor is not None})

    def save(self) -> bytes:
        """Encode the state. Raises NotSendableError if that is not possible."""
        self._kept_for_replay.clear()
        stand_ins = self.stand_ins()
        contents = {path: content_of(anchor) for path, anchor in stand_ins.anchors.items()}
        kinds = {path: _kind_of(anchor) for path, anchor in stand_ins.anchors.items()}
        stand_ins.contents = set(map(id, contents.values()))
        try:
            if not codec.is_pickle_allowed():
                return pack(("plain", kinds, _with_stand_ins(contents, stand_ins, set())))
            try:
                graph = object_graph.ObjectGraph(
                    contents, origin=self._state, is_state=True, hooks=stand_ins
                )
            except user_classes.UnsendableValue as refusal:
                raise explained(refusal) from refusal.__cause__
            return pack(("graph", kinds, graph.saved()))
        except NotSendableError as error:
            raise NotSendableError(
                f"the state of the steps loop at {self._where}: {error}"
            ) from None

    def restore(self, saved: bytes) -> str | None:
        """Give the state the content that `save` found. If it lacks an anchor, say which."""
        try:
            # An object's `__setstate__` or `__hash__` may read an anchor. Only the second time is
            # that anchor sure to have its new content.
            for _ in range(2):
                self._refill_anchors(saved)
        except _MissingAnchor as missing:
            return f"{missing} must hold an object of the same kind and shape as it did in the job"
        return None

    def _refill_anchors(self, saved: bytes) -> None:
        stand_ins = self.stand_ins()

        def loads(data: bytes, buffers: Any) -> Any:
            return pickling.loads(data, buffers, stand_ins.resolve)

        form, kinds, encoded = unpack(saved)
        if form == "plain":
            contents = _without_stand_ins(encoded, stand_ins)
        else:
            contents = object_graph.load(encoded, loads=loads)
        for path, content in reversed(contents.items()):  # as in pickle, parts before the whole
            anchor = stand_ins.resolve(("anchor", path))
            if kinds[path] != _kind_of(anchor):
                raise _MissingAnchor(path)
            refill(anchor, content)

    def digests(self) -> dict[str, bytes]:
        """A digest for each key or attribute of the state, which is equal on every peer."""
        parts = dict(parts_of(self._state)) or {"": self._state}
        library = _StandIns({}).stand_in_for
        return {f"state{step}": deep_fingerprint(part, library) for step, part in parts.items()}


class _MissingAnchor(Exception):
    """A snapshot has an anchor that this peer's state lacks. The argument is its path."""


class _StandIns:
    """Turns objects into stand-ins and back. These are also the hooks for an object graph."""

    def __init__(self, anchors: dict[str, Any]) -> None:
        self.anchors = anchors
        self.contents: set[int] = set()  # the ids of the anchors' contents, while those are saved
        self._paths = {id(anchor): path for path, anchor in anchors.items()}
        # The paths of the anchors that are contiguous arrays, by the id of their memory.
        self._arrays: dict[int, list[str]] = {}
        for path, anchor in anchors.items():
            if type(anchor) is np.ndarray and anchor.flags.forc and not anchor.dtype.hasobject:
                self._arrays.setdefault(id(_memory_of(anchor)), []).append(path)

    def reduce(self, value: Any) -> None:
        return None

    def stand_in_for(self, value: Any) -> StandIn | None:
        if (path := self._paths.get(id(value))) is not None:
            return "anchor", path
        if (describe := LIBRARY_STAND_INS.get(type(value))) is not None:
            return "library", *describe(value)
        if type(value) is np.ndarray and value.size and id(value) not in self.contents:
            for path in self._arrays.get(id(_memory_of(value)), ()):
                if (offset := _offset_in(self.anchors[path], value)) is not None:
                    return "view", path, offset, value.shape, value.strides, dtype_tree(value.dtype)
        return None

    def resolve(self, stand_in: StandIn) -> Any:
        kind, name, *details = stand_in
        if kind == "library":
            return find_tagged(name)(*details[0])
        if name not in self.anchors:
            raise _MissingAnchor(name)
        if kind == "anchor":
            return self.anchors[name]
        offset, shape, strides, dtype = details
        return np.ndarray(
            shape, dtype_from_tree(dtype), self.anchors[name].ravel("K"), offset, strides
        )


def _reference_to(anchor: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(anchor)
    except TypeError:  # a built-in container
        return lambda: anchor


def _kind_of(anchor: Any) -> str:
    """Describe an anchor, so that its content is never put into another sort of object."""
    is_array = type(anchor) is np.ndarray
    return f"{anchor.dtype}{anchor.shape}" if is_array else type(anchor).__qualname__


def _memory_of(array: Any) -> Any:
    return array if array.base is None else array.base


def _offset_in(anchor: Any, view: Any) -> int | None:
    """Where `view` begins in the memory of the contiguous array `anchor`, if it lies within."""
    offset = array_views.address_of(view) - array_views.address_of(anchor)
    spans = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
    lowest = offset + sum(span for span in spans if span < 0)
    end = offset + sum(span for span in spans if span > 0) + view.itemsize
    return offset if lowest >= 0 and end <= anchor.nbytes else None


# Under --no-pickle.


@stored_as("phoenix.runtime.steps:StandIn")
@dataclass(frozen=True)
class _PlainStandIn:
    parts: StandIn


def _with_stand_ins(value: Any, stand_ins: _StandIns, seen: set[int]) -> Any:
    """Copy the built-in containers in `value`, with stand-ins where an object graph has them.

    `seen` has the ids of the mutable objects so far. Plain encoding would make two of a shared one.
    """
    if type(value) in PLAIN:
        return value
    if (stand_in := stand_ins.stand_in_for(value)) is not None:
        return _PlainStandIn(stand_in)
    if type(value).__hash__ is None:
        if id(value) in seen:
            raise NotSendableError(
                f"it holds one {type(value).__name__} in two places, and a jump would part them; "
                "copy it, or run without --no-pickle"
            )
        seen.add(id(value))
    return _map_parts(value, lambda part: _with_stand_ins(part, stand_ins, seen))


def _without_stand_ins(value: Any, stand_ins: _StandIns) -> Any:
    if type(value) is _PlainStandIn:
        return stand_ins.resolve(value.parts)
    return _map_parts(value, lambda part: _without_stand_ins(part, stand_ins))


def _map_parts(value: Any, convert: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: convert(part) for key, part in value.items()}
    return type(value)(map(convert, value)) if type(value) in (list, tuple) else value
