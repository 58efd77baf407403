"""Solves a general system: scales it, factors it, refines the solution, and warns.

With S = R A C, the system A x = b becomes S y = R b, and x = C y. In a transposed system R and C
change places.
"""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from phoenix.linalg import _condition as condition
from phoenix.linalg import _trust as trust
from phoenix.linalg._blas import Array
from phoenix.linalg._matrix import Matrix, invalidate, tiles_of
from phoenix.linalg._operands import as_matrix
from phoenix.linalg._solvers import columns
from phoenix.linalg._solvers import factors as lu
from phoenix.linalg._solvers.columns import Columns, log2_maxima, release
from phoenix.linalg._solvers.equilibration import Scaling, choose_scaling
from phoenix.linalg._solvers.factors import Factors
from phoenix.linalg._solvers.refinement import Refinement
from phoenix.linalg._tiles import SPARE_COLUMNS

# Scaling a solution back may magnify its error by this many bits before that is taken into account.
_HARMLESS_BITS = 4
_MOST_LOST_BITS = 1000

_REFINE = "solve(a, b) without overwrite_a refines its solution."
_USE_QR = "Refinement did not help; lstsq(a, b) is not affected by growth."


@dataclass(frozen=True)
class _Solution:
    """A solution of the scaled system, and what is known of its accuracy."""

    y: Columns
    factors: Factors
    precision: np.dtype[Any]  # the dtype whose epsilon is the backward error
    is_finite: bool
    probed_norm: float | None  # None if an earlier solve has checked the condition
    advice: str = ""  # what to do about the factors' growth, if that may have spoilt `y`


async def solve_by_factors(factors: Factors, b: Columns, trans: int) -> Columns:
    """Solve with factors that the program holds."""
    dtype = np.result_type(factors.dtype, b.dtype)
    solver = partial(_substituted, factors, trans=trans)
    return await _through_scaling(solver, b, dtype, _for_system(factors._exponents, trans))


async def solve_general(
    a: Matrix,
    b: Columns,
    trans: int,
    *,
    overwrite: bool,
    mixed: bool,
    remake: Callable[[], Awaitable[Matrix]] | None = None,
) -> Columns:
    """Factor `a` and solve. `remake` makes a new copy of an `a` that is overwritten."""
    dtype = np.result_type(a.dtype, np.finfo(b.dtype).dtype)
    single = np.dtype("F" if dtype.kind == "c" else "f")
    mixed = mixed and dtype != single
    scaling = await choose_scaling(tiles_of(a), single if mixed else dtype)
    with ExitStack() as temporaries:
        solver = _Solver(a, dtype, trans, scaling, overwrite, remake, temporaries)
        method = partial(solver.in_mixed_precision, single) if mixed else solver.in_full_precision
        result_dtype = np.result_type(dtype, b.dtype)
        return await _through_scaling(
            method, b, result_dtype, _for_system(scaling.exponents, trans)
        )


def _for_system(exponents: tuple[Array, Array] | None, trans: int) -> tuple[Array, Array] | None:
    """The exponents of the system's equations and of its unknowns."""
    return (exponents[1], exponents[0]) if exponents and trans else exponents


@dataclass(frozen=True)
class _Solver:
    """Factors `a` and solves the scaled system. The factors last as long as `temporaries`."""

    a: Matrix
    dtype: np.dtype[Any]
    trans: int
    scaling: Scaling
    overwrite: bool
    remake: Callable[[], Awaitable[Matrix]] | None
    temporaries: ExitStack

    async def in_mixed_precision(self, single: np.dtype[Any], b: Columns) -> _Solution:
        """Refine with single-precision factors, or else start again in full precision."""
        with suppress(np.linalg.LinAlgError):
            factors, _ = await lu.factor(self.a, single, self.scaling.exponents, overwrite=False)
            self.temporaries.callback(release, factors._matrix)
            if solution := await self._refined(self.a, factors, b):
                if self.overwrite:
                    invalidate(self.a, "overwritten by its LU factors").drop()
                return solution
            release(factors._matrix)
        return await self.in_full_precision(b)

    async def in_full_precision(self, b: Columns) -> _Solution:
        # A few right-hand sides, and the probe, fit in the spare columns of the factors. The
        # factorisation then does their forward substitution.
        rhs = None
        if (
            isinstance(b, np.ndarray)
            and b.shape[1] < SPARE_COLUMNS
            and np.can_cast(b.dtype, self.dtype)
            and not self.trans
        ):
            rhs = np.column_stack([b, condition.probe(len(b))])
        factors, rhs = await lu.factor(
            self.a, self.dtype, self.scaling.exponents, overwrite=self.overwrite, rhs=rhs
        )
        self.temporaries.callback(release, factors._matrix)
        advice = _REFINE if lu.has_grown_too_much(factors) else ""
        if lu.needs_refinement(factors) and (a := await self._original()) is not None:
            if solution := await self._refined(a, factors, b):
                return solution
            advice = _USE_QR
        if not rhs.size:
            return await _substituted(factors, b, self.trans, advice)
        y = await lu.sweep(factors, rhs, upper_only=True)
        y, probed_norm = y[:, :-1].copy(), condition.norm(y[:, -1])
        return _Solution(y, factors, self.dtype, bool(np.isfinite(y).all()), probed_norm, advice)

    async def _original(self) -> Matrix | None:
        """The matrix as it was before it was factored, if that can be had."""
        if self.overwrite and self.remake:
            self.temporaries.callback(release, a := await self.remake())
            return a
        return None if self.overwrite else self.a

    async def _refined(self, a: Matrix, factors: Factors, b: Columns) -> _Solution | None:
        exponents, largest = self.scaling
        with ExitStack() as copies:
            if exponents:
                scaled = await columns.scaled(a, *exponents, self.dtype)
                copies.callback(release, a := await as_matrix(scaled, "a"))
            if self.trans:
                copies.callback(release, a := await as_matrix(a.T, "a"))
            exponents = _for_system(exponents, self.trans)
            result = await Refinement(a, factors, self.trans, self.dtype, exponents, largest).solve(
                b
            )
        return result and _Solution(result[0], factors, self.dtype, True, result[1])


async def _substituted(
    factors: Factors, b: Columns, trans: int, advice: str | None = None
) -> _Solution:
    if advice is None:
        advice = _REFINE if lu.has_grown_too_much(factors) else ""
    if not b.shape[1]:
        return _Solution(b, factors, factors.dtype, True, None)
    name = tiles_of(factors._matrix).name
    is_first = trust.is_first_solve(name)
    y, is_finite, probed_norm = await lu.substitute(factors, b, trans, probe=is_first)
    if is_first:
        trust.note_solved(name)
    return _Solution(
        y, factors, factors.dtype, is_finite, probed_norm if is_first else None, advice
    )


async def _through_scaling(
    solver: Callable[[Columns], Awaitable[_Solution]],
    b: Columns,
    dtype: np.dtype[Any],
    exponents: tuple[Array, Array] | None,
) -> Columns:
    """Scale `b`, have `solver` solve the scaled system, scale the solution back, and warn."""
    if not exponents or not b.shape[1]:
        solution = await solver(b)
        x, is_finite, lost_bits = solution.y, solution.is_finite, 0
    else:
        of_equations, of_unknowns = exponents
        shifts = await _shifts_into_range(b, of_equations, dtype)
        with ExitStack() as copies:
            copies.callback(release, b := await columns.scaled(b, of_equations, -shifts, dtype))
            solution = await solver(b)
            copies.callback(release, solution.y)
            lost_bits = await _lost_bits(solution.y, of_unknowns)
            x = await columns.scaled(solution.y, of_unknowns, shifts, dtype)
        is_finite = bool((await log2_maxima(x) < np.inf).all())
    try:
        await _warn_if_inaccurate(solution, lost_bits)
        trust.warn_if_overflowed(dtype, is_finite=is_finite)
    except Exception:
        release(x)
        raise
    return x if isinstance(x, Matrix) else x.astype(dtype, copy=False)


async def _shifts_into_range(b: Columns, of_equations: Array, dtype: np.dtype[Any]) -> Array:
    """For each column of R b, the power of two to divide by so that a solve stays in range.

    A large column is shrunk no more than it must be, so that its small elements do not underflow.
    """
    found = await log2_maxima(b, of_equations)
    if (found == np.inf).any():
        raise ValueError(columns.NOT_FINITE)
    limits, exponents = np.finfo(dtype), columns.exponents_of(found)
    return np.asarray(exponents - exponents.clip(0, limits.maxexp - limits.nmant - 8))


async def _lost_bits(y: Columns, of_unknowns: Array) -> int:
    """By how many bits the relative error of x = C y may exceed that of `y`.

    The error is spread over all elements of `y`. So if C magnifies elements of `y` that are small,
    it magnifies mostly error.
    """
    before, after = await log2_maxima(y), await log2_maxima(y, of_unknowns)
    known = np.isfinite(before)
    lost = (before[known] + of_unknowns.max() - after[known]).max(initial=0)
    return int(min(lost, _MOST_LOST_BITS)) if lost > _HARMLESS_BITS else 0


async def _warn_if_inaccurate(solution: _Solution, lost_bits: int) -> None:
    factors, probed_norm = solution.factors, solution.probed_norm
    if solution.advice:
        # Such factors would spoil an estimate of the condition number too.
        lu.warn_of_growth(factors, solution.advice)
    elif probed_norm is not None or lost_bits:
        await trust.warn_if_singular(
            partial(lu.sweep, factors),
            factors.shape[0],
            solution.precision,
            factors._norm * 2.0**lost_bits,
            np.inf if probed_norm is None else probed_norm,
        )
