"""Says which methods may be called only with a lock held, and checks that in the tests."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])

# The test suite sets this variable, and the peers that it starts inherit it.
_IS_CHECKED = bool(os.environ.get("_PHOENIX_CHECK_LOCKS"))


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
