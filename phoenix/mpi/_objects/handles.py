"""The base classes of MPI's objects: handles, their state, and attribute caching.

As in mpi4py, a Python object is only a handle on a `State`. `Datatype(other)` makes a second handle
on the same state, and the two compare equal. `Free` turns only the handle that it is called on into
a null handle.
"""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable
from operator import methodcaller
from typing import Any, ClassVar, Self, TypeVar
from weakref import WeakValueDictionary

from phoenix.mpi._objects.constants import KEYVAL_INVALID, MAX_OBJECT_NAME
from phoenix.mpi._objects.conversions import as_count, as_int, checked_callable
from phoenix.mpi._objects.conversions import as_text as as_text
from phoenix.mpi._objects.errors import ERR_ARG, ERR_KEYVAL, ERR_OTHER, MPIError

H = TypeVar("H", bound="Handle")

# A real MPI must find these invalid, and would take a small number for one of its own handles.
_FIRST_NUMBER = 1 << 20
_handle_numbers = itertools.count(_FIRST_NUMBER)
_states_by_number: WeakValueDictionary[int, State] = WeakValueDictionary()
_predefined: dict[str, Handle] = {}


class State:
    """The object that a handle refers to. Each kind of handle has its own subclass."""

    name = ""
    constant = ""  # the name in `MPI`, such as "INT", if the object is predefined
    number = 0  # the integer form of the handle, assigned when first asked for
    attributes: dict[int, Any] | None = None


class Handle:
    """A reference to an MPI object. A null handle has None as its state."""

    _ERROR: ClassVar[int] = ERR_ARG  # the error class to raise when a null handle is used
    _NULL: ClassVar[str] = ""  # the name of the null handle
    _state: Any = None

    def __new__(cls, other: Any = None, /, *rest: Any, **keywords: Any) -> Self:
        if rest or keywords:
            # The argument may be given by name: `Datatype(datatype=...)`, `Op(op=...)` and so on.
            if other is None:
                other = keywords.pop(cls._NULL.removesuffix("_NULL").lower(), None)
            # Any further arguments are for the `__init__` of a subclass.
            if (rest or keywords) and cls.__init__ is object.__init__:
                raise TypeError(f"{cls.__name__}() takes only another {cls.__name__}")
        handle = super().__new__(cls)
        handle._state = None
        if other is not None:
            if not isinstance(other, Handle) or other._NULL != cls._NULL:
                raise TypeError(f"expected {cls.__name__}, got {type(other).__name__}")
            handle._state = other._state
        return handle

    @classmethod
    def _from_state(cls, state: State | None) -> Self:
        """Return a new handle on `state`, without calling the class's constructor."""
        handle = object.__new__(cls)
        handle._state = state
        return handle

    def _live_state(self) -> Any:
        """Return the state, or raise an MPI error if this is a null handle."""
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
            return self._reduce_by_value()
        if _predefined[constant] is self:
            return _constant, (constant,)
        return _constant, (constant, type(self))

    def _constant(self) -> str:
        """Return the name of the predefined object that this handle refers to, or "" if none."""
        return self._NULL if self._state is None else self._state.constant

    def _reduce_by_value(self) -> tuple[Any, ...]:
        """Implement `__reduce__` for an object that is not predefined. By default it refuses."""
        raise ValueError(f"cannot serialize {type(self).__name__!r} instance")

    def Free(self) -> None:
        if self._live_state().constant:
            raise MPIError(self._ERROR, f"{self!r} is predefined, and cannot be freed")
        self._state = None

    def free(self) -> None:
        """Call `Free`, unless the object is null or predefined.

        A second handle on a predefined object becomes null, and the object itself is left alone.
        """
        if not (constant := self._constant()):
            self.Free()
        elif _predefined[constant] is not self:
            self._state = None
            vars(self).pop("_context", None)  # which a communicator caches from its state

    def toint(self) -> int:
        state = self._state
        if state is not None and not state.number:
            state.number = next(_handle_numbers)
            _states_by_number[state.number] = state
        return 0 if state is None else int(state.number)

    @classmethod
    def fromint(cls, arg: int, /) -> Self:
        if 0 < (number := as_count(arg)) < _FIRST_NUMBER:
            number += _FIRST_NUMBER - 1  # a checkpoint of an earlier release counts from 1
        return cls._from_state(_states_by_number.get(number))

    @classmethod
    def fromhandle(cls, handle: int) -> Self:
        return cls.fromint(handle)

    @classmethod
    def f2py(cls, arg: int) -> Self:
        return cls.fromint(arg)

    py2f = toint
    handle = property(toint)


def method_property(getter: str, setter: str = "") -> Any:
    """Return a property that calls the named methods, so that it follows a subclass's overrides."""

    def assign(self: Any, value: Any) -> None:
        getattr(self, setter)(value)

    return property(methodcaller(getter), assign if setter else None)


def predefine(handle: H, constant: str) -> H:
    """Register `handle` as the predefined object `MPI.<constant>`, which is pickled by name."""
    if handle._state is not None:
        handle._state.constant = constant
        handle._state.name = f"MPI_{constant}"
    _predefined[constant] = handle
    return handle


def predefined(constant: str) -> Handle:
    return _predefined[constant]


def _constant(name: str, kind: type[Handle] | None = None) -> Handle:
    """Unpickle a predefined handle, or a second handle of class `kind` on the same state.

    Pickles hold this function's name.
    """
    return _predefined[name] if kind is None else kind._from_state(_predefined[name]._state)


def checked_state(value: Any, kind: type[H], what: str) -> Any:
    """Return the state behind the argument called `what`, which must be a `kind` and not null."""
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be an MPI.{kind.__name__}, not {type(value).__name__}")
    return value._live_state()


def check_comm(comm: Any) -> None:
    """Check a `comm` argument, in code that the communicators import and so cannot name them."""
    if not isinstance(comm, Handle) or comm._NULL != "COMM_NULL":
        raise TypeError(f"comm must be an MPI.Comm, not {type(comm).__name__}")
    comm._live_state()


# For each keyval: the `_NULL` of the class that owns it, or "" once it is freed; the copy callback;
# and the delete callback.
_keyvals: dict[int, tuple[str, Any, Callable[..., Any] | None]] = {}
_FIRST_KEYVAL = 16  # lower numbers are left to the predefined keyvals


class Attributes(Handle):
    """A handle that has a name, and supports MPI's attribute caching.

    A program stores its own values on the object under keys (keyvals), each of which has callbacks
    that run when the object is duplicated or the value is deleted.
    """

    def Get_name(self) -> str:
        return f"MPI_{self._NULL}" if self._state is None else str(self._state.name)

    def Set_name(self, name: str) -> None:
        self._live_state().name = as_text(name)[: MAX_OBJECT_NAME - 1]

    name = method_property("Get_name", "Set_name")

    @classmethod
    def Create_keyval(
        cls, copy_fn: Any = None, delete_fn: Any = None, nopython: bool = False
    ) -> int:
        keyval, entry = _FIRST_KEYVAL, (cls._NULL, copy_fn, delete_fn)
        while _keyvals.setdefault(keyval, entry) is not entry:  # atomic, so safe among threads
            keyval = _FIRST_KEYVAL + len(_keyvals)
        return keyval

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        # The callbacks are kept, because attributes that are still set will need them.
        keyval = as_int(keyval)
        _keyvals[keyval] = ("", *cls._callbacks(keyval))
        return KEYVAL_INVALID

    @classmethod
    def _callbacks(cls, keyval: int) -> tuple[Any, Callable[..., Any] | None]:
        if keyval not in _keyvals or _keyvals[keyval][0] != cls._NULL:
            raise MPIError(ERR_KEYVAL, f"{keyval} is not from {cls.__name__}.Create_keyval")
        return _keyvals[keyval][1:]

    def _predefined_attributes(self) -> dict[int, Any]:
        return {}

    def _checked_keyval(self, keyval: int) -> int:
        """Check a keyval. One that has been freed stays valid for an attribute that is set."""
        if (keyval := as_int(keyval)) not in (self._live_state().attributes or ()):
            self._callbacks(keyval)
        return keyval

    def Get_attr(self, keyval: int) -> Any:
        attributes, predefined = self._live_state().attributes, self._predefined_attributes()
        if as_int(keyval) in predefined:
            return predefined[int(keyval)]
        return (attributes or {}).get(self._checked_keyval(keyval))

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        state, keyval = self._live_state(), as_int(keyval)
        self._callbacks(keyval)
        self._discard_attribute(keyval)
        state.attributes = (state.attributes or {}) | {keyval: attrval}

    def Delete_attr(self, keyval: int) -> None:
        self._drop_attribute(self._checked_keyval(keyval))

    def _drop_attribute(self, keyval: int) -> None:
        """Remove an attribute if it is set, even if its delete callback raises."""
        state = self._live_state()
        if keyval in (state.attributes or ()):
            try:
                if delete := _keyvals[keyval][2]:
                    self._call_back("delete", delete, keyval, state.attributes[keyval])
            finally:
                state.attributes.pop(keyval, None)

    def _discard_attribute(self, keyval: int) -> None:
        """Remove an attribute for a call that, as in mpi4py, only prints a callback's error."""
        try:
            self._drop_attribute(keyval)
        except MPIError:
            traceback.print_exc()

    def _delete_attributes(self) -> None:
        for keyval in reversed(list(self._live_state().attributes or ())):
            self._discard_attribute(keyval)

    def _call_back(self, kind: str, callback: Callable[..., Any], keyval: int, value: Any) -> Any:
        """Run a keyval's callback. MPI sees only an error code, so a failure is an MPI error."""
        try:
            return callback(self, keyval, value)
        except MPIError:
            raise
        except Exception as error:
            text = f"the {kind} callback of keyval {keyval} raised {error!r}"
            raise MPIError(ERR_OTHER, text) from error

    def _copy_attributes(self, new: Attributes) -> None:
        """Give a duplicate the attributes that their copy callbacks pass on.

        As in mpi4py, a callback of True copies the value as it is, and a result of NotImplemented
        drops it.
        """
        copied = {}
        for keyval, value in list((self._live_state().attributes or {}).items()):
            if copy := _keyvals[keyval][1]:
                copied[keyval] = (
                    value if copy is True else self._call_back("copy", copy, keyval, value)
                )
        new._state.attributes = {k: v for k, v in copied.items() if v is not NotImplemented}


class Errhandler(Handle):
    """A handle on an error handler, which is called when a communicator or window call fails."""

    _NULL = "ERRHANDLER_NULL"

    @classmethod
    def _calling(cls, function: Callable[[Any, int], None]) -> Self:
        return cls._from_state(_ErrhandlerState(checked_callable(function, "errhandler_fn")))

    def Free(self) -> None:
        self._live_state()
        if _predefined.get(self._state.constant) is not self:
            self._state = None


class _ErrhandlerState(State):
    """A handler's function, which is None for the predefined handlers."""

    def __init__(self, function: Callable[[Any, int], None] | None) -> None:
        self.function = function


ERRHANDLER_NULL = predefine(Errhandler(), "ERRHANDLER_NULL")
ERRORS_RETURN = predefine(Errhandler._from_state(_ErrhandlerState(None)), "ERRORS_RETURN")
ERRORS_ARE_FATAL = predefine(Errhandler._from_state(_ErrhandlerState(None)), "ERRORS_ARE_FATAL")
ERRORS_ABORT = predefine(Errhandler._from_state(_ErrhandlerState(None)), "ERRORS_ABORT")

__all__ = ["ERRHANDLER_NULL", "ERRORS_ABORT", "ERRORS_ARE_FATAL", "ERRORS_RETURN", "Errhandler"]
