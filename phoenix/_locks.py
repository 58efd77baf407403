"""Makes the locks that messages pass through, and checks in the tests that they are held."""

import os
from collections.abc import Callable
from functools import wraps
from threading import RLock
from typing import Any, TypeVar, cast

from phoenix import _native

if _native.IS_COMPILED:
    from phoenix._native._datapath import Lock

Method = TypeVar("Method", bound=Callable[..., Any])

# The test suite sets this variable, and the peers that it starts inherit it.
_IS_CHECKED = bool(os.environ.get("_PHOENIX_CHECK_LOCKS"))


def new_lock() -> RLock:
    """Return a re-entrant lock that the C extension can take too. `acquire` has no arguments."""
    return cast(RLock, Lock()) if _native.IS_COMPILED else RLock()


def is_held(lock: Any) -> bool:
    """Whether the calling thread holds this `RLock`. `threading.Condition` asks in the same way."""
    return bool(lock._is_owned())


def needs_lock(method: Method) -> Method:
    """Mark a method whose caller must hold the object's `_lock`.

    Outside the tests the method is returned unchanged, so the mark costs nothing.
    """
    if not _IS_CHECKED:
        return method

    @wraps(method)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_held(self._lock):
            raise AssertionError(f"{method.__qualname__} was called without its lock")
        return method(self, *args, **kwargs)

    return cast(Method, checked)
