"""Distributed dense matrices, with factorisations, solves, products and elementwise arithmetic.

The tiles of a matrix live at vps, so they move between peers as the job grows and shrinks, even in
the middle of an operation. docs/design/linalg.md explains the design.
"""

from phoenix.linalg._cholesky import cho_factor, cho_solve, cholesky
from phoenix.linalg._expressions.pending_array import PendingArray
from phoenix.linalg._files import MatrixFileError, read_array
from phoenix.linalg._layouts import LAYOUTS, Layout
from phoenix.linalg._matrix import Expression, Matrix
from phoenix.linalg._matrix_functions import diagonal, eye, norm
from phoenix.linalg._matrix_functions import sum as sum
from phoenix.linalg._products import hpl_residual, matmul
from phoenix.linalg._qr import lstsq, qr
from phoenix.linalg._solvers import Factors, inv, lu_factor, lu_solve, slogdet, solve
from phoenix.linalg._triangular import solve_triangular

# `sum` is public too. It is left out so that a star import does not hide the built-in function.
__all__ = [
    "LAYOUTS",
    "Expression",
    "Factors",
    "Layout",
    "Matrix",
    "MatrixFileError",
    "PendingArray",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "diagonal",
    "eye",
    "hpl_residual",
    "inv",
    "lstsq",
    "lu_factor",
    "lu_solve",
    "matmul",
    "norm",
    "qr",
    "read_array",
    "slogdet",
    "solve",
    "solve_triangular",
]
