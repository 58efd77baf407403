"""Warns of a result that cannot be trusted. Every kind of solve shares these checks."""

import sys
import warnings
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import numpy as np
from scipy.linalg import LinAlgWarning

from phoenix._api.store import store_names
from phoenix._runtime.current import current
from phoenix._runtime.failure import LIBRARIES
from phoenix.linalg import _condition as condition
from phoenix.linalg._blas import Array

# Solves for the columns of an array: with the matrix, or with its adjoint if the flag is set.
Solver: TypeAlias = Callable[[Array, bool], Awaitable[Array]]


def warn(message: str) -> None:
    """Issue a LinAlgWarning that points at the program's own line, rather than at a library's."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, LinAlgWarning, stacklevel=level)


def warn_if_overflowed(dtype: np.dtype[Any], *, is_finite: bool) -> None:
    if not is_finite:
        warn(f"The solution overflowed {dtype} and holds infs or NaNs: scale the system.")


def is_first_solve(name: str) -> bool:
    """Whether `note_solved` has yet to be called for the factors in the store `name`."""
    return name not in current("a solve").loops.notes


def note_solved(name: str) -> None:
    """Record that the factors in the store `name` have been checked for conditioning.

    The first solve makes other job-wide calls than the rest. So the names are kept where a peer
    gets them even if it jumps over that solve, in a `steps` loop.
    """
    names = current("a solve").loops.notes
    names.intersection_update(store_names())
    names.add(name)


async def warn_if_singular(
    solve: Solver, size: int, dtype: np.dtype[Any], norm: float, probed_norm: float = np.inf
) -> None:
    """Warn if a matrix whose 1-norm is `norm` is singular to the precision of `dtype`.

    Estimating the condition number takes several solves. They are skipped if `probed_norm`, the
    1-norm of the solution for `condition.probe`, shows that the matrix is far from singular. Both
    norms must be job-wide results.
    """
    eps = float(np.finfo(dtype).eps)
    if norm * probed_norm * eps < condition.PROBE_MARGIN:
        return
    rcond = 1 / (norm * await condition.inverse_norm(solve, size, dtype))
    if not rcond >= eps:
        warn(f"Ill-conditioned matrix (rcond={rcond:.6g}): result may not be accurate.")
