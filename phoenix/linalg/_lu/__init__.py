"""The distributed LU factorisation. docs/design/linalg.md gives the reasons for its design."""

from phoenix.linalg._lu.factorization import Filler, LUFactorization, Outcome

__all__ = ["Filler", "Outcome", "factorization_of"]

factorization_of = LUFactorization
