"""The picklers of a cluster: cloudpickle's, with changes that keep it from giving wrong answers.

cloudpickle sends what a notebook defines by value, and has one class for each such class in each
process, which every later pickle changes. Here a task gets classes of its own, and a class that
comes back in a result is only named.
"""

import functools
import marshal
import random
import sys
from collections.abc import Callable, MutableMapping
from contextvars import ContextVar
from importlib.util import MAGIC_NUMBER
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import cloudpickle

from phoenix.errors import ProtocolError

_CACHED_FUNCTION = type(functools.cache(abs))
_HELPER_MODULES = (__name__, cloudpickle.Pickler.__module__)


class _ReceivedClass(NamedTuple):
    key: str  # by which the client knows it
    recipe: tuple[Any, ...]  # the arguments from which it was made, while it was empty
    first_names: frozenset[str]  # the attributes that it had then


# While a peer unpickles: the classes that it may fill again, in place of making new ones.
REUSED_CLASSES: ContextVar[MutableMapping[str, type]] = ContextVar("phoenix classes")
_sent_classes: dict[str, type] = {}
_received_classes: WeakKeyDictionary[type, _ReceivedClass] = WeakKeyDictionary()


def own_class(key: str) -> type:
    """In the client, return the class that was sent under `key`."""
    return _sent_classes[key]


def key_of_class(cls: type) -> str | None:
    """On a peer, return the key of a class that came from the client."""
    return _received_classes[cls].key if cls in _received_classes else None


def _empty_class(key: str, identity: str, make: Callable[..., type], *recipe: Any) -> type:
    """Return a class for cloudpickle to fill: the one that `identity` had before, or a new one."""
    reused = REUSED_CLASSES.get({})
    cls = reused.get(identity)
    if cls is None or _received_classes[cls].recipe != recipe:
        cls = reused[identity] = make(*recipe)
        first_names = frozenset(vars(cls))
    else:
        first_names = _received_classes[cls].first_names
        for name in vars(cls).keys() - first_names:
            type.__delattr__(cls, name)
    _received_classes[cls] = _ReceivedClass(key, recipe, first_names)
    return cls


def _reduce_code(code: CodeType) -> tuple[Any, ...]:
    return _load_code, (MAGIC_NUMBER, marshal.dumps(code))


def _load_code(magic: bytes, data: bytes) -> Any:
    if magic != MAGIC_NUMBER:
        raise ProtocolError(
            f"a function was compiled by another version of Python than {sys.version.split()[0]}; "
            "use the same version on every peer as in the process that made the cluster"
        )
    return marshal.loads(data)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _global_generator(library: str) -> Any:
    if library == "random":
        return random.random.__self__  # type: ignore[attr-defined]
    import numpy.random

    return numpy.random.random.__self__  # type: ignore[attr-defined]


class _BasePickler(cloudpickle.Pickler):  # type: ignore[misc]
    # cloudpickle drops the file names of functions, which tracebacks need.
    dispatch_table = cloudpickle.Pickler.dispatch_table.new_child({CodeType: _reduce_code})

    def reducer_override(self, value: Any) -> Any:
        owner = value.__self__ if type(value) is MethodType else None
        if isinstance(owner, type) and getattr(owner, value.__name__, None) == value:
            return getattr, (owner, value.__name__)  # cloudpickle would copy a class method
        if type(value) is _CACHED_FUNCTION and (
            value.__module__ == "__main__" or "<locals>" in value.__qualname__
        ):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


class WorkPickler(_BasePickler):
    """For the client. `generators` lists the random generators that it has copied."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.generators: list[Any] = []

    def identity_of(self, cls: type, key: str) -> str:
        """Classes with one identity may be one class on a peer."""
        return key

    def reducer_override(self, value: Any) -> Any:
        if type(value) is FunctionType and value.__module__ in _HELPER_MODULES:
            return NotImplemented  # every function needs several of these, so this saves much time
        if isinstance(value, type):
            return self._reduce_class(value)
        # After `from random import random`, a copy would give every task the same numbers.
        numpy_random = sys.modules.get("numpy.random")
        if isinstance(value, random.Random):
            if value is _global_generator("random"):
                return _global_generator, ("random",)
            self.generators.append(value)
        elif numpy_random and isinstance(value, numpy_random.RandomState):
            if value is _global_generator("numpy"):
                return _global_generator, ("numpy",)
        elif numpy_random and isinstance(value, numpy_random.BitGenerator):
            self.generators.append(value)
        return super().reducer_override(value)

    def _reduce_class(self, cls: type) -> Any:
        reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) < 3:
            return reduced
        # The last argument but one is cloudpickle's own id for the class. None turns that off.
        make, (*recipe, _, extra), *state = reduced
        _sent_classes[key := f"{id(cls):x}"] = cls
        return _empty_class, (key, self.identity_of(cls, key), make, *recipe, None, extra), *state


class ResultPickler(_BasePickler):
    """For a peer. Sent back whole, the user's own class would get methods with stale globals."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and (key := key_of_class(value)):
            return own_class, (key,)
        return super().reducer_override(value)
