"""Notices a variable that a `steps` loop carries from one iteration to the next.

A peer that jumps ahead would keep the value that such a variable had before the loop. A variable is
carried if the text of the loop may read its old value, and if that value has in fact changed. A
change to the loop's state does not count, even if the variable is another name for part of it.
"""

import io
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, FrameType, FunctionType, GeneratorType, MethodType
from typing import Any

from phoenix._api.steps import own_code
from phoenix._api.steps.called_functions import reached_from
from phoenix._api.steps.liveness import live_at_top
from phoenix._api.steps.loop_state import LoopState
from phoenix._api.steps.own_code import is_a
from phoenix._codec.deep_fingerprint import deep_fingerprint


class VariableWatch:
    """Compares the variables of the frame that runs a loop with what they were at its start."""

    def __init__(self, frame: FrameType, state: LoopState, *, shares_process: bool) -> None:
        """If the peer `shares_process` with others, their set-up changes libraries' generators."""
        self._frame, self._state = frame, state
        self._names = live_at_top(frame.f_code, frame.f_lineno)
        self._reached = reached_from(frame, self._variables())
        if not shares_process:
            self._reached.objects |= self._reached.library_generators
        self._at_start = self._digests()

    def carried(self) -> list[str]:
        return sorted({name for name, _ in self._digests().items() ^ self._at_start.items()})

    def _digests(self) -> dict[str, bytes]:
        stand_in_for = self._state.stand_ins().stand_in_for

        def stand_in_or_skip(part: Any) -> Any:
            if type(part) in weakref.ProxyTypes:
                return "a weak reference"  # whose object may have gone
            # Trio's objects change all the time, and belong to this peer's tasks, not to the loop.
            return "trio" if type(part).__module__.startswith("trio") else stand_in_for(part)

        return {
            name: deep_fingerprint(value, stand_in_or_skip, self._hidden_parts)
            for name, value in (self._values() | self._reached.objects).items()
        }

    def _variables(self) -> dict[str, Any]:
        """A copy of the frame's own variables."""
        variables = self._frame.f_locals
        copy = dict(variables)
        if type(variables) is dict and variables is not self._frame.f_globals:
            variables.clear()  # before Python 3.13 it is a copy, which would keep the values alive
        return copy

    def _values(self) -> dict[str, Any]:
        variables, module = self._variables(), self._frame.f_globals
        values = {name: variables[name] for name in self._names if name in variables}
        places = {name: (module, name) for name in self._names - values.keys()}
        for label, (its_module, name) in self._reached.globals.items():
            if its_module is not module or name not in places:
                places[label] = its_module, name
        for label, (its_module, name) in places.items():
            if name in its_module:
                values[label] = _watched_part(its_module[name])
        return values

    def _hidden_parts(self, value: Any) -> Iterable[Any] | None:
        """What may change in a callback, a generator or a file, although no pickle shows it."""
        if isinstance(value, MethodType | BuiltinMethodType):
            return value.__name__, value.__self__
        if isinstance(value, GeneratorType):
            frame = value.gi_frame
            return (frame.f_lasti, dict(frame.f_locals)) if frame else ()
        if isinstance(value, io.IOBase):
            with suppress(OSError, ValueError):  # it is closed, or has no position to tell
                return [value.tell()] if value.readable() else ["output"]
            return ()
        # The variables of the loop's own inner functions are watched one by one.
        own_prefix = f"{self._frame.f_code.co_qualname}.<locals>."
        if isinstance(value, FunctionType) and not value.__qualname__.startswith(own_prefix):
            parts = [value.__qualname__]
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # it is empty
                    parts.append(cell.cell_contents)
            return parts
        return None


def _watched_part(value: Any) -> Any:
    """What may carry a value in a global variable.

    A library's function is left out, since a compiler such as numba changes it as it runs.
    """
    if is_a(value, type):
        members = vars(value).items()
        data = {name: each for name, each in members if not (name.endswith("_") or callable(each))}
        return data if own_code.is_own_class(value) else None
    cls: type = type(value)
    is_own = own_code.own_function(value) or own_code.is_own_class(cls)
    holds_data = is_a(value, partial) or is_a(own_code.bound_to(value), list, dict, set, deque)
    return value if is_own or holds_data or not callable(value) else None
