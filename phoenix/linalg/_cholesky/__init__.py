"""The distributed Cholesky factorisation. docs/design/cholesky.md gives the reasons for it."""

from phoenix.linalg._cholesky.solvers import (
    cho_factor,
    cho_solve,
    cholesky,
    solve_positive_definite,
)

__all__ = ["cho_factor", "cho_solve", "cholesky", "solve_positive_definite"]
