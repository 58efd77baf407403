"""Turns the matrix arguments of an operation, which may be expressions, into matrices."""

from phoenix.linalg._matrix import Matrix, tiles_of


def is_distributed(value: object) -> bool:
    """Whether `value` is a Matrix or an expression, as opposed to an array on every peer."""
    return isinstance(value, Matrix)


async def as_matrix(value: object, what: str) -> Matrix:
    """Return a Matrix as it is, with no job-wide call, or compute an expression."""
    tiles_of(value, what)  # type: ignore[arg-type]
    assert isinstance(value, Matrix)
    return value
