"""The options in `mpi4py.rc`, and the functions that mpi4py offers outside its `MPI` module."""

import os
import warnings
from typing import Any, NoReturn

_FLAG = (True, False, "yes", "no")
# The values that each option may have. `irecv_bufsz`, which is not here, may be any size.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "initialize": _FLAG,
    "threads": _FLAG,
    "thread_level": ("single", "funneled", "serialized", "multiple"),
    "finalize": (*_FLAG, None),
    "fast_reduce": _FLAG,
    "recv_mprobe": _FLAG,
    "errors": ("exception", "default", "fatal", "abort"),
}
_NAMES = (*_CHOICES, "irecv_bufsz")
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "y", "1"), True),
    **dict.fromkeys(("false", "no", "off", "n", "0"), False),
}


class Rc:
    """The options that `MPI` reads when it is imported.

    The environment variable `MPI4PY_RC_<NAME>` overrides the option of that name.
    """

    initialize: bool = True
    threads: bool = True
    thread_level: str = "multiple"
    finalize: bool | None = None
    fast_reduce: bool = True
    recv_mprobe: bool = True
    irecv_bufsz: int = 32768
    errors: str = "exception"

    def __init__(self, **options: Any) -> None:
        self(**options)

    def __call__(self, **options: Any) -> None:
        for name, value in options.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _NAMES:
            raise TypeError(f"mpi4py.rc has no option {name!r}; it has {', '.join(_NAMES)}")
        vars(self)[name] = value

    def __repr__(self) -> str:
        return "<mpi4py.rc>"


rc = Rc()


def read_environment() -> None:
    """Apply the environment variables to `rc`, and warn about each option that has a bad value."""
    for name in _NAMES:
        if text := os.environ.get(f"MPI4PY_RC_{name.upper()}", "").lower():
            is_size = name not in _CHOICES and text.isdecimal()
            setattr(rc, name, int(text) if is_size else _BOOLEANS.get(text, text))
        if not _is_valid(name, value := getattr(rc, name)):
            choices = ", ".join(map(repr, _CHOICES.get(name, ())))
            wanted = f"one of {choices}" if choices else "a number of bytes"
            text = f"mpi4py.rc.{name} is {value!r}; it should be {wanted}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)


def option(name: str) -> Any:
    """Return an option's value, or its default if the value is not valid."""
    value = getattr(rc, name)
    return value if _is_valid(name, value) else getattr(Rc, name)


def _is_valid(name: str, value: Any) -> bool:
    return value in _CHOICES[name] if name in _CHOICES else isinstance(value, int) and value >= 0


def get_config() -> dict[str, str]:
    """Return the MPI library's build settings, which are empty because there is no such library."""
    return {}


def get_include() -> NoReturn:
    from phoenix.mpi._objects.errors import unsupported

    raise unsupported("mpi4py.get_include (the C interface)")


def profile(name: str, *, path: object = None) -> NoReturn:
    from phoenix.mpi._objects.errors import unsupported

    raise unsupported("mpi4py.profile (use phoenix-run --profile)")
