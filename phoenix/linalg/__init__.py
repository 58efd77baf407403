"""Distributed dense matrices, with LU factorisation, linear solves and products.

The tiles of a matrix live at vps, so they move between peers as the job grows and shrinks, even in
the middle of an operation. docs/design/linalg.md explains the design.
"""

from phoenix.linalg._files import MatrixFileError, read_array
from phoenix.linalg._layouts import LAYOUTS, Layout
from phoenix.linalg._matrix import Matrix
from phoenix.linalg._products import hpl_residual, matmul
from phoenix.linalg._solvers import Factors, lu_factor, lu_solve, solve

__all__ = [
    "LAYOUTS",
    "Factors",
    "Layout",
    "Matrix",
    "MatrixFileError",
    "hpl_residual",
    "lu_factor",
    "lu_solve",
    "matmul",
    "read_array",
    "solve",
]
