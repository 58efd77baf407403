"""Reads and writes the variables of the program's own modules and running functions."""

import ctypes
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

# The names that Python and the marked loops put into a namespace.
_NOT_THE_PROGRAMS = re.compile(
    r"__(name|qualname|module|doc|file|path|cached|package|spec|loader|builtins|class\w*"
    r"|\w*annotat\w+|firstlineno|warningregistry|phoenix\w*)__"
)


@dataclass
class Scope:
    """The globals of one module, or the local variables of one frame."""

    label: str  # the module's file, or the function's name and its depth; a replay has the same
    namespace: dict[str, Any]  # the module's globals
    frame: FrameType | None = None

    def read(self) -> dict[str, Any]:
        source = self.namespace if self.frame is None else self.frame.f_locals
        variables = {name: value for name, value in source.items() if _is_variable(name)}
        self._forget_copy(source)
        return variables

    def write(self, variables: Mapping[str, Any]) -> None:
        target = self.namespace if self.frame is None else self.frame.f_locals
        target.update(variables)
        if self.frame is not None and sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.frame), ctypes.c_int(0))
        self._forget_copy(target)

    def _forget_copy(self, copy: dict[str, Any]) -> None:
        """Before Python 3.13, `f_locals` is a copy, which would keep the old values alive."""
        if self.frame is None or sys.version_info >= (3, 13) or sys.gettrace() is not None:
            return
        if (code := self.frame.f_code).co_flags & inspect.CO_OPTIMIZED:
            # Any other name was put there by `exec`, and is kept nowhere else.
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                copy.pop(name, None)


def _is_variable(name: object) -> bool:
    """Leave out names such as `__file__`, and `.0`, which is a comprehension's iterator."""
    return isinstance(name, str) and name.isidentifier() and not _NOT_THE_PROGRAMS.fullmatch(name)


def scopes_of(modules: Mapping[str, dict[str, Any]], innermost: FrameType) -> list[Scope]:
    """List the program's scopes: its frames from the innermost outwards, and then its modules."""
    frames = list(_own_frames(modules, innermost))
    return [
        *(
            Scope(f"{frame.f_code.co_qualname}#{len(frames) - index}", frame.f_globals, frame)
            for index, frame in enumerate(frames)
        ),
        *(Scope(file, namespace) for file, namespace in modules.items()),
    ]


def _own_frames(
    modules: Mapping[str, dict[str, Any]], frame: FrameType | None
) -> Iterator[FrameType]:
    own = set(map(id, modules.values()))
    while frame is not None:
        if id(frame.f_globals) in own and frame.f_code.co_name != "<module>":
            yield frame
        frame = frame.f_back
