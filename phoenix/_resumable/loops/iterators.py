"""The position of a `for` loop, and how a replay's loop is moved to it.

Most iterators can be pickled, and the restored one then takes the place of the replay's. Progress
bars cannot, nor can some of `itertools`. For those the items are counted, and the replay's own
iterator is advanced as far. That is right only if it draws on the same sequences, so they are saved
and compared.
"""

import gc
import itertools
import operator
import sys
from collections import deque
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

import numpy as np

from phoenix.errors import CheckpointError

_SEQUENCES = (range, list, tuple, str, bytes, dict, deque, np.ndarray)
_SIMPLE_ITERATORS = {type(iter(each)) for each in (range(1), [1], (1,), np.empty(1))}
_VIEWS = {type(each) for each in ({1: 1}.keys(), {1: 1}.values(), {1: 1}.items())}
# For each progress bar: the variable of its generator that leads to what it wraps.
_PROGRESS_BARS = {"tqdm": "self", "rich": "sequence"}
_INDEXERS = (np.ndindex, np.ndenumerate, np.flatiter)


class LoopIterator:
    """Wraps the iterator of one run of a `for` loop. The loop itself iterates over `items`."""

    def __init__(self, iterable: Any, *, is_replaying: bool) -> None:
        self.sources: list[Any] = []  # the sequences under an iterator whose items are counted
        self.obstacle = ""  # what it draws on, if its position cannot be saved
        self._iterator: Iterator[Any] = iter(iterable)
        self._count: Iterator[int] | None = None
        self._is_replaying = is_replaying
        if type(self._iterator) not in _SIMPLE_ITERATORS:
            self._inspect()
        self.items = itertools.chain.from_iterable(self._runs()) if is_replaying else self._iterator

    def save(self) -> tuple[Any, ...] | None:
        """Return the position, for the object graph. It is None if it cannot be saved."""
        if self.obstacle:
            return None
        return (self._iterator,) if self._count is None else (self._counted(), self.sources)

    def restore(self, saved: tuple[Any, ...] | None, where: object) -> None:
        """Move to a saved position, after the graph has been loaded."""
        if saved is not None and len(saved) == 1:
            [self._iterator] = saved
        elif saved is not None:
            count, sources = saved
            is_same = len(sources) == len(self.sources) and all(
                map(_is_same, sources, self.sources)
            )
            if not is_same or self._count is None or count < self._counted():
                raise CheckpointError(
                    f"the loop at {where} runs over other items than it did before the checkpoint"
                )
            deque(itertools.islice(self._iterator, count - self._counted()), maxlen=0)

    def end_replay(self) -> None:
        self._is_replaying = False

    def _counted(self) -> int:
        return sys.maxsize - operator.length_hint(self._count)

    def _runs(self) -> Iterator[Any]:
        """Yield the items one by one while the iterator may yet be replaced, and then the rest."""
        while self._is_replaying:
            if not (run := list(itertools.islice(self._iterator, 1))):
                return
            yield run
        yield self._iterator

    def _inspect(self) -> None:
        """Look at everything that the iterator draws on, and decide how to save it."""
        needs_count, impure = False, ""
        waiting: list[Any] = [self._iterator]
        while waiting:
            part = waiting.pop()
            cls = type(part)
            if isinstance(part, GeneratorType):
                if (wrapped := _wrapped_by_progress_bar(part)) is None:
                    self.obstacle = f"the generator {part.__qualname__}"
                    return
                needs_count = True
                waiting.append(wrapped)
            elif cls in _SIMPLE_ITERATORS:
                self.sources += part.__reduce__()[1]
            elif isinstance(part, _SEQUENCES):
                self.sources.append(part)
            elif isinstance(part, _INDEXERS):
                needs_count = True
            elif cls in _VIEWS or (
                cls.__module__ in ("builtins", "itertools") and isinstance(part, Iterator)
            ):
                needs_count |= cls.__module__ == "itertools" and (
                    sys.version_info >= (3, 14) or cls.__name__ in ("pairwise", "batched")
                )
                for each in gc.get_referents(part):
                    is_bundle = type(each) is tuple and any(isinstance(x, Iterator) for x in each)
                    if not isinstance(each, type):
                        waiting += each if is_bundle else [each]
            elif not isinstance(part, int | float | None):
                impure = f"a {cls.__name__}"
        if not needs_count:
            self.sources = []
        elif impure:
            self.obstacle = impure
        else:
            self._count = itertools.repeat(1, sys.maxsize)
            self._iterator = itertools.compress(self._iterator, self._count)


def _wrapped_by_progress_bar(generator: Any) -> Any:
    frame = generator.gi_frame
    package = frame.f_globals.get("__name__", "").partition(".")[0] if frame else ""
    value = frame.f_locals.get(_PROGRESS_BARS[package]) if package in _PROGRESS_BARS else None
    return getattr(value, "iterable", None) if package == "tqdm" else value


def _is_same(saved: Any, live: Any) -> bool:
    """Whether a restored sequence is the replay's own, restored in place, or is equal to it."""
    if saved is live:
        return True
    if isinstance(saved, tuple | list) and type(saved) is type(live):
        return len(saved) == len(live) and all(map(_is_same, saved, live))
    if isinstance(saved, np.ndarray):
        return bool(np.array_equal(saved, live))
    return bool(saved == live)
