"""Notices a variable that a `steps` loop carries from one iteration to the next.

A peer that jumps ahead would keep the value that such a variable had before the loop. A variable is
carried if the text of the loop may read its old value, and if that value has in fact changed. A
change to the loop's state does not count, even if the variable is another name for part of it.
"""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import BuiltinMethodType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from phoenix._api.steps.anchors import is_random_generator
from phoenix._api.steps.liveness import called_in_loop, live_at_top
from phoenix._api.steps.loop_state import LoopState
from phoenix._codec.deep_fingerprint import deep_fingerprint


class VariableWatch:
    """Compares the variables of the frame that runs a loop with what they were at its start."""

    def __init__(self, frame: FrameType, state: LoopState) -> None:
        self._frame, self._state = frame, state
        self._names = live_at_top(frame.f_code, frame.f_lineno)
        self._generators = dict(_global_generators(frame))
        self._at_start = self._digests()

    def carried(self) -> list[str]:
        return sorted({name for name, _ in self._digests().items() ^ self._at_start.items()})

    def _digests(self) -> dict[str, bytes]:
        stand_in_for = self._state.stand_ins().stand_in_for

        def stand_in_or_skip(part: Any) -> Any:
            # Trio's objects change all the time, and belong to this peer's tasks, not to the loop.
            return "trio" if type(part).__module__.startswith("trio") else stand_in_for(part)

        return {
            name: deep_fingerprint(value, stand_in_or_skip, self._hidden_parts)
            for name, value in (self._values() | self._generators).items()
        }

    def _values(self) -> dict[str, Any]:
        """A global function is left out, since a compiler such as numba changes it as it runs."""
        variables, module = self._frame.f_locals, self._frame.f_globals
        values = {
            name: variables[name] if name in variables else module[name]
            for name in self._names
            if name in variables or (name in module and not callable(module[name]))
        }
        if type(variables) is dict and variables is not module:
            variables.clear()  # before Python 3.13 it is a copy, which would keep the values alive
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


def _global_generators(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """The hidden generators that the loop draws from, as with `random.random()`, each by a name."""
    for called in called_in_loop(frame.f_code, frame.f_lineno):
        first, *attributes = called.split(".")
        value = frame.f_globals.get(first)
        for attribute in attributes:
            value = getattr(value, attribute, None) if isinstance(value, ModuleType) else None
        if isinstance(value, MethodType | BuiltinMethodType) and is_random_generator(
            value.__self__
        ):
            yield f"the generator of {called}", value.__self__
