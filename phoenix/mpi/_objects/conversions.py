"""Converts arguments to integers and strings as mpi4py converts them for C, with its errors."""

from typing import Any


def as_int(value: Any) -> int:
    """Convert an argument that is a C `int` in MPI, such as a rank, a keyval or an error code."""
    return _integer(value, 32)


def as_count(value: Any) -> int:
    """Convert an argument that is a size, an address or a count in MPI, and so has 64 bits."""
    return _integer(value, 64)


def _integer(value: Any, bits: int) -> int:
    # mpi4py accepts anything that has `__int__`, so programs that pass `n / 2` work there.
    if not (hasattr(value, "__index__") or hasattr(value, "__int__")):
        raise TypeError(f"an integer is required, not {type(value).__name__}")
    number = int(value)
    if not -(1 << bits - 1) <= number < 1 << bits - 1:
        raise OverflowError(f"{number} is too large for MPI, which has {bits} bits for it")
    return number


def as_text(value: str | bytes) -> str:
    if not isinstance(value, str | bytes):
        raise TypeError(f"expected a string, not {type(value).__name__}")
    text = value if isinstance(value, str) else value.decode()
    if "\0" in text:
        raise ValueError(f"MPI's strings cannot hold a null character, as {text!r} does")
    return text


def checked_callable(function: Any, what: str) -> Any:
    """Refuse a callback when it is given, since it may first be called far from that line."""
    if not callable(function):
        raise TypeError(f"{what} must be callable, not {type(function).__name__}")
    return function
