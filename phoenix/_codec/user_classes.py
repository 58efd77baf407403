"""Encodes instances of the program's own classes: dataclasses and registered types.

An instance is tagged with the name of its class. The receiver looks for that name among the classes
that it has already defined, so a message can never cause an import.
"""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from types import MemberDescriptorType
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from phoenix._tags import TAGGED, tag_of
from phoenix.errors import ProtocolError

# A reducer takes a value apart into a tag and sendable parts. The tag's builder puts it together.
Reducer: TypeAlias = Callable[[Any], tuple[str, Sequence[Any]]]
Builder: TypeAlias = Callable[[Any], Any]
# The names of the fields of each dataclass, by the name of the class.
FieldNames: TypeAlias = Mapping[str, Sequence[str]]

# The builder of each tag. A class's tag contains a colon, so it cannot clash with a built-in tag.
builders: dict[str, Builder] = {}

# The reducer of each type that was given to `register_type`.
registered_reducers: dict[type, Reducer] = {}

# The fields that dataclasses had in the checkpoint which this process has restored from disk.
restored_field_names: dict[str, Sequence[str]] = {}

_PROCESS_MARK = os.urandom(4).hex()
_registered: dict[type, Builder] = {}
_slots_by_class: WeakKeyDictionary[type, dict[str, MemberDescriptorType]] = WeakKeyDictionary()


class UnsendableValue(Exception):
    """Raised inside the encoder for a value that cannot be sent.

    Each enclosing container appends (itself, index of the part) to `trail` as the exception passes.
    An object graph sets `path` instead. `encode` turns either into a NotSendableError that says
    where the value is.
    """

    def __init__(self, value: object, advice: str) -> None:
        self.value = value
        self.advice = advice
        self.trail: list[tuple[Any, int]] = []
        self.path = ""


class NeedsPickle(UnsendableValue):
    """Raised for a value that has no plain encoding. `advice` is for when pickle is not allowed."""


class NestedTooDeeply(NeedsPickle):
    """Raised for a value that contains itself, or is nested more deeply than msgpack can pack."""


def class_name(cls: Any) -> str:
    """Return the name of a class or function in messages, digests and checkpoints.

    This is the name that `stored_as` gave it, if any, and otherwise `module:qualified name`.
    """
    module, name = str(cls.__module__), cls.__qualname__
    return (module.startswith("phoenix.") and tag_of(module, name)) or f"{module}:{name}"


def _class_in_module(name: str) -> type | None:
    """Find a class by its `stored_as` name, or by its path in a module that is already imported."""
    if isinstance(tagged := TAGGED.get(name), type):
        return tagged
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for step in path.split("."):
        # Read `__dict__` directly, because a module's `__getattr__` may import something.
        found = getattr(found, "__dict__", {}).get(step)
    return found if isinstance(found, type) else None


def find_class(name: str, base: type = object) -> type | None:
    """Find the subclass of `base` whose `class_name` is `name`, without importing anything.

    A class defined inside a function is found by searching all subclasses, and the newest one wins.
    """
    found = _class_in_module(name)
    if found is not None and issubclass(found, base):
        return found
    return next(classes_named(name, base), None)


def classes_named(name: str, base: type = object) -> Iterator[type]:
    """Yield every subclass of `base` whose `class_name` is `name`, newest first."""
    qualified_name = name.partition(":")[2]
    waiting, seen = [base], set()
    while waiting:
        cls = waiting.pop()
        if id(cls) not in seen:
            if cls.__qualname__ == qualified_name and class_name(cls) == name:
                yield cls
            seen.add(id(cls))
            waiting += type.__subclasses__(cls)


def _tag_of(cls: type) -> str:
    """The tag under which this process sends instances of `cls`."""
    name = class_name(cls)
    return name if _class_in_module(name) is cls else local_tag(cls)


def local_tag(cls: type) -> str:
    """The tag of a class that is not an attribute of its module.

    A function can define many classes with one name. The tag's suffix tells them apart in this
    process, and other processes ignore it.
    """
    return f"{class_name(cls)}#{_PROCESS_MARK}{id(cls):016x}"


def register(cls: type, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> Reducer:
    """Record how to rebuild instances of `cls`, and return a function that takes them apart."""

    def build(parts: Sequence[Any]) -> Any:
        (state,) = parts
        return decode(state)

    tag = _tag_of(cls)
    builders[tag] = _registered[cls] = build
    find_builder.cache_clear()
    registered_reducers[cls] = lambda value: (tag, (encode(value),))
    return registered_reducers[cls]


@functools.lru_cache(maxsize=1024)
def find_builder(tag: str) -> Builder:
    """Find the function that rebuilds instances of the class that `tag` names.

    This is for tags that are not in `builders`. Raises ProtocolError if there is no such class.
    """
    name = tag.partition("#")[0]
    if ":" not in name:
        raise ProtocolError(f"a message holds the unknown tag {tag!r:.80}")
    for known, build in reversed(list(_registered.items())):
        if class_name(known) == name:
            return build
    cls = find_class(name)
    if cls is None or not dataclasses.is_dataclass(cls):
        raise ProtocolError(
            f"a message holds a {name.replace(':', '.'):.200}, which is neither a dataclass nor a "
            "registered type on this peer; define or register it on every peer before it is sent"
        )
    codec = _DataclassCodec(cls)
    if complaint := moved_fields(name, restored_field_names.get(name, ()), codec.names):
        raise ProtocolError(f"the checkpoint {complaint}")
    return codec.build


def moved_fields(name: str, then: Sequence[str], now: Sequence[str]) -> str | None:
    """Complain of a checkpoint whose values would go into other fields of the dataclass `name`.

    A field may be renamed. Decoding itself refuses a value that has the wrong number of fields.
    """
    if not any(new != old and new in then for new, old in zip(now, then, strict=False)):
        return None
    return (
        f"was written when the dataclass {name.partition(':')[2]} had the fields {list(then)}, "
        f"and now it has {list(now)}; put them back in their earlier order"
    )


def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    if cls not in _slots_by_class:
        _slots_by_class[cls] = {
            name: member
            for base in reversed(cls.__mro__)
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType)
        }
    return _slots_by_class[cls]


def attributes(value: object) -> dict[str, Any]:
    """Return all of an instance's attributes, from its slots and its dict, except cached values."""
    cls = type(value)
    held = {name: getattr(value, name) for name in _slots(cls) if hasattr(value, name)}
    for name, item in getattr(value, "__dict__", {}).items():
        is_cache = isinstance(getattr(cls, name, None), functools.cached_property)
        if not is_cache and name != "__orig_class__":
            held[name] = item
    return held


def set_attributes(value: object, held: Mapping[str, Any]) -> None:
    """Undo `attributes`, without running any code of the instance's class."""
    slots = _slots(type(value))
    for name, item in held.items():
        if name in slots:
            slots[name].__set__(value, item)
        else:
            value.__dict__[name] = item


class _DataclassCodec:
    """Takes instances of one dataclass apart, and rebuilds them without running `__init__`.

    Normally the parts are the values of the fields, in order. If an instance's attributes are not
    exactly its fields, every field's part is None, and one more part holds a dict of the
    attributes.
    """

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.tag = _tag_of(cls)
        self.names = names = tuple(field.name for field in dataclasses.fields(cls))
        self.slots = _slots(cls)
        has_dict = cls.__dictoffset__ != 0
        self.only_dict = has_dict and not self.slots
        self.only_slots = not has_dict and self.slots.keys() == set(names) and len(names) > 1
        self.get_fields = attrgetter(*names) if self.only_slots else None
        self.setters = [
            (i, self.slots[name].__set__) for i, name in enumerate(names) if self.only_slots
        ]

    def reduce(self, value: Any) -> tuple[str, Sequence[Any]]:
        if self.get_fields is not None:
            try:
                return self.tag, self.get_fields(value)
            except AttributeError:
                pass
        elif self.only_dict and tuple(value.__dict__) == self.names:
            return self.tag, tuple(value.__dict__.values())
        held = attributes(value)
        if held.keys() == set(self.names):
            return self.tag, [held[name] for name in self.names]
        return self.tag, [*[None] * len(self.names), held]

    def build(self, parts: Sequence[Any]) -> Any:
        value: Any = object.__new__(self.cls)
        if len(parts) == len(self.names):
            if self.only_slots:
                for index, set_field in self.setters:
                    set_field(value, parts[index])
                return value
            held = zip(self.names, parts)  # noqa: B905 (the keyword costs 0.1 us)
        elif len(parts) == len(self.names) + 1 and type(parts[-1]) is dict:
            held = parts[-1].items()  # type: ignore[assignment]
        else:
            raise ProtocolError(
                f"a message holds a {self.cls.__qualname__} of {len(parts)} fields and this peer's "
                f"has {len(self.names)}; run the same program on every peer"
            )
        if self.only_dict:
            value.__dict__.update(held)
        else:
            set_attributes(value, dict(held))
        return value


def dataclass_reducer(cls: type) -> Reducer | None:
    """Return a function that takes instances of the dataclass `cls` apart for encoding.

    Returns None unless `is_plain_dataclass(cls)`.
    """
    if not is_plain_dataclass(cls):
        return None
    codec = _DataclassCodec(cls)
    builders[codec.tag] = codec.build
    return codec.reduce


def is_plain_dataclass(cls: type) -> bool:
    """Whether `cls` is a dataclass whose instances are nothing but their attributes.

    A base written in C, such as list or Exception, has state that the attributes do not show.
    """
    return dataclasses.is_dataclass(cls) and not has_native_base(cls)


def has_native_base(cls: type) -> bool:
    """Whether a class that is written in C, other than `object`, makes the instances of `cls`."""
    return any(
        base is not object and "__new__" in vars(base) and _is_native(base) for base in cls.__mro__
    )


def _is_native(cls: type) -> bool:
    """Whether the `__new__` that `cls` defines is written in C."""
    return not isinstance(vars(cls)["__new__"], staticmethod)


def known_field_names() -> FieldNames:
    """Return the fields of the dataclasses that the script defines or this process has encoded."""
    owners = [getattr(build, "__self__", None) for build in list(builders.values())]
    classes = [owner.cls for owner in owners if isinstance(owner, _DataclassCodec)]
    classes += [each for each in list(vars(sys.modules["__main__"]).values()) if type(each) is type]
    return {
        class_name(cls): [field.name for field in dataclasses.fields(cls)]
        for cls in classes
        if dataclasses.is_dataclass(cls) and not cls.__module__.startswith("phoenix.")
    }


def present_field_names(name: str) -> list[str] | None:
    """Return the names of the fields of the dataclass `name`, if this process has defined it."""
    cls = find_class(name)
    if cls is None or not dataclasses.is_dataclass(cls):
        return None
    return [field.name for field in dataclasses.fields(cls)]
