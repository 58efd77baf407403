"""QR factorisation and least squares, by TSQR. docs/design/qr.md explains the design."""

from phoenix.linalg._qr.factorization import qr
from phoenix.linalg._qr.least_squares import lstsq

__all__ = ["lstsq", "qr"]
