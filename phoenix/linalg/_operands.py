"""Turns the matrix arguments of an operation, which may be expressions, into matrices."""

from phoenix.linalg._expressions.operators import mark_used
from phoenix.linalg._matrix import Matrix, Operand, computed, node_of


def is_distributed(value: object) -> bool:
    """Whether `value` is a Matrix or an expression, as opposed to an array on every peer."""
    mark_used(value)
    return isinstance(value, Operand)


async def as_matrix(value: object, what: str) -> Matrix:
    """Return a Matrix as it is, with no job-wide call, or compute an expression.

    The result of an expression is always new, so the caller may overwrite or drop it.
    """
    node = node_of(value, what)
    return value if isinstance(value, Matrix) else await computed(node)
