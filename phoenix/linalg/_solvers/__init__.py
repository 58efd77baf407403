"""Solves, inverses and determinants by LU. docs/design/solving.md explains the design."""

from phoenix.linalg._solvers.determinant import slogdet
from phoenix.linalg._solvers.factors import Factors
from phoenix.linalg._solvers.functions import inv, lu_factor, lu_solve, solve

__all__ = ["Factors", "inv", "lu_factor", "lu_solve", "slogdet", "solve"]
