"""Finds the anchors of a loop's state, and reads and replaces the content of each in place.

An anchor is a built-in container, an array, a tensor, a random generator, or an instance of a class
that is written in Python. Any other object is replaced by a copy when the state is restored.
"""

import random
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from phoenix import _codec as codec
from phoenix._codec import tensors, user_classes
from phoenix._codec.encoder import PLAIN

# For classes whose instances only refer to data that is spread over the job: a function that
# returns the tag of a function that makes such an instance again, and the arguments for that.
LIBRARY_STAND_INS: dict[type, Callable[[Any], tuple[str, tuple[Any, ...]]]] = {}

_CONTAINERS = dict, list, set, deque, bytearray
_IMMUTABLE_TYPE_FLAG = 1 << 8  # which only classes that are written in C have


def find_anchors(state: object) -> dict[str, Any]:
    """Search breadth first, in an order that does not depend on that of any dict."""
    anchors, seen, waiting = {}, {id(state): state}, deque([("state", state)])
    while waiting:
        path, value = waiting.popleft()
        if can_refill(value):
            anchors[path] = value
        elif not isinstance(value, tuple):
            continue
        parts = [(step, part) for step, part in parts_of(value) if type(part) not in PLAIN]
        for step, part in sorted(parts, key=lambda pair: pair[0]):
            if id(part) not in seen:
                seen[id(part)] = part
                waiting.append((path + step, part))
    return anchors


def parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    """The values that an object holds, each with the step that leads to it, such as `.x`."""
    if isinstance(value, dict):
        for index, (key, part) in enumerate(value.items()):
            yield f"[{key!r}]" if codec.is_plain(key) else f"<value {index}>", part
    elif isinstance(value, list | tuple | deque):
        if not PLAIN.issuperset(map(type, value)):
            yield from ((f"[{index}]", part) for index, part in enumerate(value))
    elif _is_instance(value):
        held = _instance_state(value)
        if isinstance(held, dict):
            yield from ((f".{name}", part) for name, part in held.items())


def can_refill(value: Any) -> bool:
    cls = type(value)
    if cls in user_classes.registered_reducers or cls in LIBRARY_STAND_INS:
        return False
    is_array = cls is np.ndarray or (tensors.is_tensor(value) and tensors.is_ordinary(value))
    return (
        is_array
        or isinstance(value, _CONTAINERS)
        or is_random_generator(value)
        or _is_instance(value)
    )


def is_random_generator(value: Any) -> bool:
    is_numpys = type(value).__module__.startswith("numpy.random")
    return type(value) is random.Random or (
        is_numpys and isinstance(value, np.random.Generator | np.random.RandomState)
    )


def _is_instance(value: Any) -> bool:
    """Whether `value` is of a class written in Python, which pickle would fill in after making."""
    cls: Any = type(value)
    return cls is SimpleNamespace or (
        cls is not object
        and (cls.__reduce_ex__, cls.__reduce__) == (object.__reduce_ex__, object.__reduce__)
        and not any(base.__flags__ & _IMMUTABLE_TYPE_FLAG for base in cls.__mro__[:-1])
        and not user_classes.has_native_base(cls)
    )


# The content of an anchor.


def _has_own_state(value: Any) -> bool:
    cls: Any = type(value)
    return hasattr(cls, "__setstate__") or cls.__getstate__ is not object.__getstate__


def _instance_state(value: Any) -> Any:
    if type(value) is SimpleNamespace:
        return dict(vars(value))
    return value.__getstate__() if _has_own_state(value) else user_classes.attributes(value)


def content_of(anchor: Any) -> Any:
    """Return a new object with what `anchor` holds, sharing its parts. `refill` takes that."""
    if type(anchor) is np.ndarray:
        return anchor.view() if anchor.flags.writeable else None
    if tensors.is_tensor(anchor):
        return anchor.detach(), anchor.grad if anchor.is_leaf else None
    if isinstance(anchor, bytearray):
        return bytes(anchor), {}
    if isinstance(anchor, _CONTAINERS):
        items = list(anchor.items() if isinstance(anchor, dict) else anchor)
        return items, dict(getattr(anchor, "__dict__", {}))
    if type(anchor) is random.Random:
        return anchor.getstate()
    if not is_random_generator(anchor):
        return _instance_state(anchor)
    if isinstance(anchor, np.random.RandomState):
        return anchor.get_state(legacy=False)
    bits = anchor.bit_generator
    return bits.state, getattr(bits.seed_seq, "n_children_spawned", 0)


def refill(anchor: Any, content: Any) -> None:
    if type(anchor) is np.ndarray:
        if content is not None:
            anchor[...] = content
    elif tensors.is_tensor(anchor):
        anchor.detach().copy_(content[0])
        if anchor.is_leaf:
            anchor.grad = content[1]
    elif isinstance(anchor, _CONTAINERS):
        _refill_container(anchor, *content)
    elif type(anchor) is random.Random:
        anchor.setstate(content)
    elif not is_random_generator(anchor):
        if hasattr(type(anchor), "__setstate__"):
            anchor.__setstate__(content)
        else:
            _refill_attributes(anchor, content)
    elif isinstance(anchor, np.random.RandomState):
        anchor.set_state(content)
    else:
        bits = anchor.bit_generator
        bits.state, spawned = content
        if spawned:
            bits.seed_seq.spawn(spawned - bits.seed_seq.n_children_spawned)


def _refill_container(anchor: Any, items: Any, attributes: dict[str, Any]) -> None:
    """The loop may be iterating over `anchor`, so it is cleared only if its keys have changed."""
    if isinstance(anchor, dict):
        if not _has_keys(anchor, [key for key, _ in items]):
            anchor.clear()
        for key, item in items:
            anchor[key] = item
    elif isinstance(anchor, set):
        if anchor != set(items):
            anchor.clear()
            anchor.update(items)
    elif isinstance(anchor, deque) and len(anchor) == len(items):
        for index, item in enumerate(items):
            anchor[index] = item
    else:
        anchor.clear()
        anchor.extend(items)
    user_classes.set_attributes(anchor, attributes)


def _has_keys(anchor: dict[Any, Any], keys: list[Any]) -> bool:
    """Whether `anchor` has just these keys, in order. It goes by hashes, as tensors can be keys."""
    places = {key: place for place, key in enumerate(anchor) if key in anchor}  # none is stale
    return [places.get(key) for key in keys] == list(range(len(anchor)))


def _refill_attributes(anchor: Any, attributes: dict[str, Any]) -> None:
    if not _has_own_state(anchor):  # otherwise its author has chosen to leave the others out
        getattr(anchor, "__dict__", {}).clear()
        for slot in _instance_state(anchor):
            object.__delattr__(anchor, slot)
    user_classes.set_attributes(anchor, attributes)
