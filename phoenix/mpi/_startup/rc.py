"""The options in `mpi4py.rc`, and the functions that mpi4py offers outside its `MPI` module."""

import os
from typing import Any, NoReturn

_DEFAULTS = {
    "initialize": True,
    "threads": True,
    "thread_level": "multiple",
    "finalize": None,
    "fast_reduce": True,
    "recv_mprobe": True,
    "irecv_bufsz": 32768,
    "errors": "exception",
}
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "y", "1"), True),
    **dict.fromkeys(("false", "no", "off", "n", "0"), False),
}


class Rc:
    """The options that `MPI` reads when it is imported.

    The environment variable `MPI4PY_RC_<NAME>` overrides the option of that name.
    """

    def __init__(self, **options: Any) -> None:
        self(**options)

    def __call__(self, **options: Any) -> None:
        for name, value in options.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name not in _DEFAULTS:
            raise AttributeError(f"mpi4py.rc has no option {name!r}")
        return _DEFAULTS[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _DEFAULTS:
            raise TypeError(f"mpi4py.rc has no option {name!r}; it has {', '.join(_DEFAULTS)}")
        vars(self)[name] = value

    def __repr__(self) -> str:
        return f"<mpi4py.rc {vars(self)}>"


rc = Rc()


def option(name: str) -> Any:
    """Return an option's value, after applying its environment variable to `rc`."""
    text = os.environ.get(f"MPI4PY_RC_{name.upper()}", "").lower()
    if text:
        setattr(rc, name, _BOOLEANS.get(text, text))
    return getattr(rc, name)


def get_config() -> dict[str, str]:
    """Return the MPI library's build settings, which are empty because there is no such library."""
    return {}


def get_include() -> NoReturn:
    from phoenix.mpi._objects.errors import unsupported

    raise unsupported("mpi4py.get_include (the C interface)")


def profile(name: str, *, path: object = None) -> NoReturn:
    from phoenix.mpi._objects.errors import unsupported

    raise unsupported("mpi4py.profile (use phoenix-run --profile)")
