"""Values of the program's own classes: dataclasses, registered types and pickles.

A class travels as its name. The receiver looks for it among the classes that it has already
defined, so a message can never cause an import.
"""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import MemberDescriptorType
from typing import Any, TypeAlias

from phoenix._codec import pickling
from phoenix._tags import TAGGED, tag_of
from phoenix.errors import ProtocolError

# A reducer takes a value apart into a tag and sendable parts. That tag's builder undoes it.
Reducer: TypeAlias = Callable[[Any], tuple[str, Sequence[Any]]]
Builder: TypeAlias = Callable[[Any], Any]

# By tag. A class's tag holds a colon, so it cannot clash with a built-in one.
builders: dict[str, Builder] = {}

_PROCESS_MARK = os.urandom(4).hex()
_registered: dict[type, Builder] = {}
_pickle_allowed = False


class Refusal(Exception):
    """A value cannot be sent. On its way up it collects (container, index of the part) pairs."""

    def __init__(self, value: object, advice: str) -> None:
        self.value = value
        self.advice = advice
        self.trail: list[tuple[Any, int]] = []


def class_name(cls: Any) -> str:
    """The name of a class or function in messages, digests and checkpoints.

    This is its stable tag if it has one, and otherwise `module:qualified name`.
    """
    module, name = str(cls.__module__), cls.__qualname__
    return (module.startswith("phoenix.") and tag_of(module, name)) or f"{module}:{name}"


def _class_in_module(name: str) -> type | None:
    if isinstance(tagged := TAGGED.get(name), type):
        return tagged
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for step in path.split("."):
        # Not getattr, which a module may answer by importing.
        found = getattr(found, "__dict__", {}).get(step)
    return found if isinstance(found, type) else None


def find_class(name: str, base: type = object) -> type | None:
    """The subclass of `base` with this `class_name`; the newest, if a function defines it."""
    found = _class_in_module(name)
    if found is not None and issubclass(found, base):
        return found
    qualified_name = name.partition(":")[2]
    waiting, seen = [base], set()
    while waiting:
        cls = waiting.pop()
        if cls.__qualname__ == qualified_name and class_name(cls) == name:
            return cls
        if id(cls) not in seen:
            seen.add(id(cls))
            waiting += type.__subclasses__(cls)
    return None


def _tag_of(cls: type) -> str:
    name = class_name(cls)
    if _class_in_module(name) is cls:
        return name
    # A function may define many classes of one name. The mark tells them apart in this process.
    return f"{name}#{_PROCESS_MARK}{id(cls):016x}"


def register(cls: type, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> Reducer:
    def build(parts: Sequence[Any]) -> Any:
        (state,) = parts
        return decode(state)

    tag = _tag_of(cls)
    builders[tag] = _registered[cls] = build
    find_builder.cache_clear()
    return lambda value: (tag, (encode(value),))


@functools.lru_cache(maxsize=1024)
def find_builder(tag: str) -> Builder:
    """The builder of a class that this process has not sent under this tag."""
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
    return _Layout(cls).build


def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


def attributes(value: object) -> dict[str, Any]:
    """What a dataclass instance holds, fields or not, apart from caches."""
    cls = type(value)
    held = {name: getattr(value, name) for name in _slots(cls) if hasattr(value, name)}
    for name, item in getattr(value, "__dict__", {}).items():
        is_cache = isinstance(getattr(cls, name, None), functools.cached_property)
        if not is_cache and name != "__orig_class__":
            held[name] = item
    return held


class _Layout:
    """Takes one dataclass apart and rebuilds it, without running `__init__` or `__post_init__`.

    The parts are the fields' values. An instance that holds more or less than its fields has one
    part more: the fields are all None, and a dict of its attributes follows.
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
            return value
        for name, item in held:
            if name in self.slots:
                self.slots[name].__set__(value, item)
            else:
                value.__dict__[name] = item
        return value


def dataclass_reducer(cls: type) -> Reducer | None:
    if not dataclasses.is_dataclass(cls):
        return None
    # A base written in C, such as list or Exception, has state that the fields do not show.
    if any(
        base is not object and "__new__" in vars(base) and _is_native(base) for base in cls.__mro__
    ):
        return None
    layout = _Layout(cls)
    builders[layout.tag] = layout.build
    return layout.reduce


def _is_native(cls: type) -> bool:
    return not isinstance(vars(cls)["__new__"], staticmethod)


def allow_pickle(allowed: bool) -> None:
    """Whether this process pickles what it cannot otherwise send, and loads pickles."""
    global _pickle_allowed
    _pickle_allowed = allowed


def pickled(value: object, advice: str) -> bytes:
    """The last resort for `value`. `advice` says what to do if pickle is not allowed."""
    if not _pickle_allowed:
        raise Refusal(value, f"{advice}, or run with --allow-pickle")
    try:
        return pickling.dumps(value)
    except Exception as error:
        raise Refusal(value, f"pickle cannot take it either ({error})") from error


def unpickled(parts: Sequence[bytes]) -> Any:
    if not _pickle_allowed:
        raise ProtocolError("a message holds a pickle; give every launcher --allow-pickle, or none")
    return pickling.loads(parts[0])
