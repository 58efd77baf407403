"""The distributed LU factorisation. docs/design/linalg.md gives the reasons for its design."""

from phoenix.linalg._bindings import Array
from phoenix.linalg._lu.factorization import Filler, LUFactorization, Outcome
from phoenix.linalg._lu.first_release import CompatibleManyBandLU
from phoenix.linalg._lu.one_band import OneBandLU
from phoenix.linalg._tiles import LocalTiles

__all__ = ["Filler", "Outcome", "factorization_of"]


def factorization_of(
    source: LocalTiles, factors: LocalTiles, rhs: Array, fill: Filler | None = None
) -> LUFactorization:
    """Return the operation that suits the layout of `factors`."""
    kind = OneBandLU if factors.grid.bands == 1 else CompatibleManyBandLU
    return kind(source, factors, rhs, fill)
