"""`MPI.Info`: hints for MPI calls, as a mapping from strings to strings."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Self

from phoenix.mpi._objects import handles
from phoenix.mpi._objects.constants import MAX_INFO_KEY, MAX_INFO_VAL
from phoenix.mpi._objects.conversions import as_int, as_text
from phoenix.mpi._objects.errors import (
    ERR_ARG,
    ERR_INFO,
    ERR_INFO_KEY,
    ERR_INFO_NOKEY,
    ERR_INFO_VALUE,
    MPIError,
)
from phoenix.mpi._objects.handles import Handle, State, predefine


class _InfoState(State):
    def __init__(self) -> None:
        self.hints: dict[str, str] = {}


class Info(Handle):
    """A handle on a set of hints, with both MPI's methods and those of a dict."""

    _ERROR, _NULL = ERR_INFO, "INFO_NULL"

    @classmethod
    def Create(cls, items: Any = None) -> Self:
        info = cls._from_state(_InfoState())
        info.update(() if items is None else items)
        return info

    @classmethod
    def Create_env(cls, args: Sequence[str] | None = None) -> Self:
        command, *rest = args or [os.path.basename(sys.executable), *sys.argv]
        system = os.uname()
        hints = {"command": command, "argv": " ".join(rest), "host": system.nodename}
        hints |= {"arch": system.machine, "wdir": os.getcwd()}
        return cls.Create({key: text[:MAX_INFO_VAL] for key, text in hints.items() if text})

    def _reduce_by_value(self) -> tuple[Any, ...]:
        return type(self).Create, (self.items(),)

    @property
    def _hints(self) -> dict[str, str]:
        """The hints for the dict methods, which treat a null handle as empty."""
        return self._state.hints if self else {}

    def _key(self, key: str) -> str:
        """Check the key of a dict method. A null handle has no keys, so it checks none."""
        return _checked_key(key) if self else key

    def Dup(self) -> Self:
        return self.Create(self._live_state().hints)

    def Get(self, key: str) -> str | None:
        self._live_state()
        return self._hints.get(_checked_key(key))

    def Set(self, key: str, value: str) -> None:
        if not 0 < len(as_text(value)) <= MAX_INFO_VAL:
            raise MPIError(ERR_INFO_VALUE, f"a value has 1 to {MAX_INFO_VAL} characters")
        self._live_state().hints[_checked_key(key)] = as_text(value)

    def Delete(self, key: str) -> None:
        if self._live_state().hints.pop(_checked_key(key), None) is None:
            raise MPIError(ERR_INFO_NOKEY, f"there is no key {key!r}")

    def Get_nkeys(self) -> int:
        return len(self._live_state().hints)

    def Get_nthkey(self, n: int) -> str:
        if not 0 <= (n := as_int(n)) < self.Get_nkeys():
            raise MPIError(
                ERR_ARG if n < 0 else ERR_INFO_KEY, f"there is no key {n}, of {len(self)}"
            )
        return self.keys()[n]

    def __len__(self) -> int:
        return len(self._hints)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, key: str) -> bool:
        return self._key(key) in self._hints

    def __getitem__(self, key: str) -> str:
        return self._hints[self._key(key)]

    def __setitem__(self, key: str, value: str) -> None:
        if not self:
            raise KeyError(key)
        self.Set(key, value)

    def __delitem__(self, key: str) -> None:
        del self._hints[self._key(key)]

    def get(self, key: str, default: str | None = None) -> str | None:
        return self._hints.get(self._key(key), default)

    def keys(self) -> list[str]:
        return list(self._hints)

    def values(self) -> list[str]:
        return list(self._hints.values())

    def items(self) -> list[tuple[str, str]]:
        return list(self._hints.items())

    def update(self, items: Any = (), **kwds: str) -> None:
        if not self:
            raise KeyError("a null Info cannot be updated; make one with Info.Create")
        for key, value in dict(items, **kwds).items():
            self[key] = value

    def pop(self, key: str, *default: str) -> str:
        return self._hints.pop(self._key(key), *default)

    def popitem(self) -> tuple[str, str]:
        return self._hints.popitem()

    def copy(self) -> Self:
        return self.Dup() if self else self._from_state(None)

    def clear(self) -> None:
        self._hints.clear()


def _checked_key(key: str) -> str:
    if not 0 < len(as_text(key)) < MAX_INFO_KEY:
        raise MPIError(ERR_INFO_KEY, f"a key has 1 to {MAX_INFO_KEY - 1} characters, not {key!r}")
    return as_text(key)


def checked_hints(info: Info) -> dict[str, str]:
    """Return a copy of the hints in an `info` argument, which may be INFO_NULL."""
    if isinstance(info, Info) and not info:
        return {}
    return dict(handles.checked_state(info, Info, "info").hints)


INFO_NULL = predefine(Info(), "INFO_NULL")
INFO_ENV = predefine(Info.Create_env(), "INFO_ENV")

__all__ = ["INFO_ENV", "INFO_NULL", "Info"]
