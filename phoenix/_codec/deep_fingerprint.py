"""A digest of a value's whole content.

By it, a rank's journal knows a message that it repeats, and peers compare a `steps` loop's state.

The bytes of a pickle would not do, since they depend on which equal strings are the same object. So
each object is taken apart as pickle would do it, and its parts are hashed.
"""

import enum
import sys
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from phoenix._codec import encoder, tensors, user_classes
from phoenix._codec.fingerprint import fingerprint

_KNOWN_BY_NAME = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType, enum.Enum)


def deep_fingerprint(
    value: object,
    stand_in_for: Callable[[Any], Any] | None = None,
    parts_of: Callable[[Any], Iterable[Any] | None] | None = None,
) -> bytes:
    """As `fingerprint`, but covering what is inside the objects that only pickle can send.

    `stand_in_for` may return a plain value that is hashed in place of an object, or else None.
    `parts_of` may return the values that make up an object, or None to leave that to pickle.
    """
    if stand_in_for is None and encoder.is_plain(value):
        return fingerprint(value)
    digests: dict[int, tuple[object, bytes]] = {}  # holding each object keeps its id unique
    result: list[bytes] = []
    # This is a depth-first search without recursion, so that it reaches as deep as pickle does. An
    # entry has an object, its remaining parts, and the digests of its other parts.
    stack: list[tuple[Any, Iterator[Any], list[bytes]]] = [(None, iter([value]), result)]
    while not result:
        whole, remaining, parts = stack[-1]
        for part in remaining:
            if type(part) in encoder.PLAIN:
                parts.append(fingerprint(part))
            elif stand_in_for and (stand_in := stand_in_for(part)) is not None:
                parts.append(fingerprint(stand_in))
            elif id(part) in digests:
                parts.append(digests[id(part)][1])
            else:
                digests[id(part)] = part, b"a cycle"
                inside = parts_of(part) if parts_of else None
                inside = _inside(part) if inside is None else inside
                known = [fingerprint(part)] if inside is None else []
                stack.append((part, iter(inside or ()), known))
                break
        else:
            if parts is result:
                break
            stack.pop()
            if type(whole) in (set, frozenset, dict):
                parts.sort()
            digests[id(whole)] = whole, fingerprint((type(whole), *parts))
            stack[-1][2].append(digests[id(whole)][1])
    return result[0]


def _inside(value: Any) -> Iterable[Any] | None:
    """The values that make up an object, or None if `fingerprint` covers all of it."""
    cls, pandas = type(value), sys.modules.get("pandas")
    if cls in (list, tuple, set, frozenset):
        return None if encoder.PLAIN.issuperset(map(type, value)) else list(value)
    if cls is dict:
        return list(value.items())
    if cls is bytes or isinstance(value, _KNOWN_BY_NAME):
        return None
    if isinstance(value, np.ndarray):
        plain = np.asarray(value)
        elements = plain.tolist() if plain.dtype.hasobject else fingerprint(plain)
        return elements, user_classes.attributes(value)
    if tensors.is_tensor(value):
        return tensors.content_of(value)
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        # How pandas groups the columns in memory differs between equal tables.
        table = pandas.DataFrame(value)
        return table.index.to_numpy(), *[(name, each.to_numpy()) for name, each in table.items()]
    if (reduced := encoder.reduced(value)) is not None:
        return reduced[1]
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(recipe, str):
        return [recipe]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe[:5]]
