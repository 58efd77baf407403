"""What MPI's objects have in common.

As in mpi4py, a Python object is only a handle. `Datatype(other)` is a second handle on the same
`State`, the two compare equal, and `Free` makes the one that it is called on a null handle.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from operator import methodcaller
from typing import Any, ClassVar, Self, TypeVar
from weakref import WeakValueDictionary

from phoenix.mpi._objects.constants import KEYVAL_INVALID, MAX_OBJECT_NAME
from phoenix.mpi._objects.errors import ERR_ARG, ERR_KEYVAL, MPIError

H = TypeVar("H", bound="Handle")

_numbers = itertools.count(1)
_numbered: WeakValueDictionary[int, State] = WeakValueDictionary()
_predefined: dict[str, Handle] = {}


class State:
    """The object behind a handle."""

    name = ""
    constant = ""  # its name in the module, if it is predefined
    number = 0  # given when first asked for
    attributes: dict[int, Any] | None = None


class Handle:
    _ERROR: ClassVar[int] = ERR_ARG  # the class of error for a null handle
    _NULL: ClassVar[str] = ""  # the name of the null handle
    _state: Any = None

    def __new__(cls, other: Any = None, /, *_: Any, **__: Any) -> Self:
        handle = super().__new__(cls)
        if other is not None:
            if not isinstance(other, Handle) or other._NULL != cls._NULL:
                raise TypeError(f"expected {cls.__name__}, got {type(other).__name__}")
            handle._state = other._state
        return handle

    @classmethod
    def _around(cls, state: State | None) -> Self:
        handle = object.__new__(cls)
        handle._state = state
        return handle

    def _live(self) -> Any:
        if self._state is None:
            raise MPIError(self._ERROR, f"this {type(self).__name__} is null, or has been freed")
        return self._state

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Handle) and other._NULL == self._NULL:
            return self._state is other._state
        return NotImplemented

    def __bool__(self) -> bool:
        return self._state is not None

    def __repr__(self) -> str:
        constant = self._constant()
        return f"MPI.{constant}" if constant else f"<MPI.{type(self).__name__} {self.handle}>"

    def __reduce__(self) -> tuple[Any, ...]:
        constant = self._constant()
        if not constant:
            return self._recipe()
        if _predefined[constant] is self:
            return _constant, (constant,)
        return _constant, (constant, type(self))

    def _constant(self) -> str:
        return self._NULL if self._state is None else self._state.constant

    def _recipe(self) -> tuple[Any, ...]:
        raise ValueError(f"cannot serialize {type(self).__name__!r} instance")

    def Free(self) -> None:
        if self._live().constant:
            raise MPIError(self._ERROR, f"{self!r} is predefined, and cannot be freed")
        self._state = None

    def free(self) -> None:
        """`Free`, unless the handle is null or predefined."""
        if not self._constant():
            self.Free()

    def toint(self) -> int:
        state = self._state
        if state is not None and not state.number:
            state.number = next(_numbers)
            _numbered[state.number] = state
        return 0 if state is None else int(state.number)

    @classmethod
    def fromint(cls, arg: int, /) -> Self:
        return cls._around(_numbered.get(arg))

    @classmethod
    def fromhandle(cls, handle: int) -> Self:
        return cls.fromint(handle)

    @classmethod
    def f2py(cls, arg: int) -> Self:
        return cls.fromint(arg)

    py2f = toint
    handle = property(toint)


def through(getter: str, setter: str = "") -> Any:
    """A property that calls its methods by name, so that it follows a subclass's overrides."""

    def assign(self: Any, value: Any) -> None:
        getattr(self, setter)(value)

    return property(methodcaller(getter), assign if setter else None)


def predefine(handle: H, constant: str) -> H:
    """Make `handle` the module's `constant`, which is pickled by name."""
    if handle._state is not None:
        handle._state.constant = constant
        handle._state.name = f"MPI_{constant}"
    _predefined[constant] = handle
    return handle


def _constant(name: str, kind: type[Handle] | None = None) -> Handle:
    return _predefined[name] if kind is None else kind._around(_predefined[name]._state)


def checked(value: Any, kind: type[H], what: str) -> Any:
    """The state behind an argument."""
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be an MPI.{kind.__name__}, not {type(value).__name__}")
    return value._live()


_keyvals: dict[int, tuple[str, Any, Callable[..., Any] | None]] = {}
_keyval_numbers = itertools.count(16)  # past the predefined ones


class Attributes(Handle):
    """A handle with a name and cached attributes."""

    def Get_name(self) -> str:
        return f"MPI_{self._NULL}" if self._state is None else str(self._state.name)

    def Set_name(self, name: str) -> None:
        self._live().name = as_text(name)[: MAX_OBJECT_NAME - 1]

    name = through("Get_name", "Set_name")

    @classmethod
    def Create_keyval(
        cls, copy_fn: Any = None, delete_fn: Any = None, nopython: bool = False
    ) -> int:
        keyval = next(_keyval_numbers)
        _keyvals[keyval] = cls._NULL, copy_fn, delete_fn
        return keyval

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        # The callbacks stay, for attributes that are still set.
        _keyvals[keyval] = ("", *cls._callbacks(keyval))
        return KEYVAL_INVALID

    @classmethod
    def _callbacks(cls, keyval: int) -> tuple[Any, Callable[..., Any] | None]:
        if keyval not in _keyvals or _keyvals[keyval][0] != cls._NULL:
            raise MPIError(ERR_KEYVAL, f"{keyval} is not from {cls.__name__}.Create_keyval")
        return _keyvals[keyval][1:]

    def _predefined_attributes(self) -> dict[int, Any]:
        return {}

    def Get_attr(self, keyval: int) -> Any:
        attributes, predefined = self._live().attributes, self._predefined_attributes()
        if keyval in predefined:
            return predefined[keyval]
        self._callbacks(keyval)
        return attributes.get(keyval) if attributes else None

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        state = self._live()
        self._callbacks(keyval)
        self._drop_attribute(keyval)
        state.attributes = (state.attributes or {}) | {keyval: attrval}

    def Delete_attr(self, keyval: int) -> None:
        self._callbacks(keyval)
        self._drop_attribute(keyval)

    def _drop_attribute(self, keyval: int) -> None:
        attributes = self._live().attributes
        if attributes and keyval in attributes:
            if delete := _keyvals[keyval][2]:
                delete(self, keyval, attributes[keyval])
            del attributes[keyval]

    def _delete_attributes(self) -> None:
        for keyval in reversed(list(self._live().attributes or ())):
            self._drop_attribute(keyval)

    def _copy_attributes(self, new: Attributes) -> None:
        copied = {}
        for keyval, value in (self._live().attributes or {}).items():
            if copy := _keyvals[keyval][1]:
                copied[keyval] = value if copy is True else copy(self, keyval, value)
        new._state.attributes = {k: v for k, v in copied.items() if v is not NotImplemented}


def as_text(value: str | bytes) -> str:
    if not isinstance(value, str | bytes):
        raise TypeError(f"expected a string, not {type(value).__name__}")
    return value if isinstance(value, str) else value.decode()


class Errhandler(Handle):
    """What an error on a communicator or window leads to."""

    _NULL = "ERRHANDLER_NULL"

    @classmethod
    def _calling(cls, function: Callable[[Any, int], None] | None) -> Self:
        return cls._around(_Handler(function))

    def Free(self) -> None:
        self._live()
        if _predefined.get(self._state.constant) is not self:
            self._state = None


class _Handler(State):
    def __init__(self, function: Callable[[Any, int], None] | None) -> None:
        self.function = function


ERRHANDLER_NULL = predefine(Errhandler(), "ERRHANDLER_NULL")
ERRORS_RETURN = predefine(Errhandler._calling(None), "ERRORS_RETURN")
ERRORS_ARE_FATAL = predefine(Errhandler._calling(None), "ERRORS_ARE_FATAL")
ERRORS_ABORT = predefine(Errhandler._calling(None), "ERRORS_ABORT")

__all__ = ["ERRHANDLER_NULL", "ERRORS_ABORT", "ERRORS_ARE_FATAL", "ERRORS_RETURN", "Errhandler"]
