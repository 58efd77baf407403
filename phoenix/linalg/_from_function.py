"""Fills a new matrix from a function of its indices. Each peer computes its own supertiles."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from phoenix._space.vpset import VpSet
from phoenix.linalg._blas import Array
from phoenix.linalg._dataflow import Dataflow, task_action
from phoenix.linalg._tiles import LocalTiles
from phoenix.linalg._validation import converted, numbers

Formula: TypeAlias = Callable[[Array, Array], ArrayLike]

# A formula is asked for about this many elements at a time, so its temporaries stay in cache.
_ELEMENTS = 1 << 15


def evaluate(formula: Formula, rows: Array, columns: Array) -> Array:
    """Call `formula` for these rows and columns, and broadcast its result to their full shape."""
    try:
        result = formula(rows[:, None].copy(), columns[None, :])
    except ValueError as error:
        if "truth value of an array" in str(error):
            error.add_note(
                "fn is given arrays of indices; use np.where for a choice, or else "
                "np.vectorize(fn, otypes=[float]), which is slow"
            )
        raise
    values = numbers(result, "the result of fn")
    try:
        return np.broadcast_to(values, (len(rows), len(columns)))
    except ValueError:
        raise ValueError(
            f"fn got indices shaped ({len(rows)}, 1) and (1, {len(columns)}), "
            f"but returned shape {values.shape}"
        ) from None


def guarded(formula: Formula, found: np.dtype[Any]) -> Formula:
    """Protect a formula whose dtype is that of its first result, as with `np.vectorize`.

    Such a formula would drop the fractions of every part that happens to begin with an int. `found`
    is its dtype when it begins with element (0, 0).
    """

    def checked(i: Array, j: Array) -> Array:
        rows, columns = i[:, 0], j[0]
        values = evaluate(formula, rows, columns)
        if _is_whole(values.dtype) == _is_whole(found):
            return values
        from_the_corner = evaluate(formula, np.r_[0, rows], np.r_[0, columns])[1:, 1:]
        if _is_whole(values.dtype):
            return from_the_corner
        if _is_whole(from_the_corner.dtype) and (from_the_corner != values).any():
            raise TypeError(
                f"fn gives {found} or {values.dtype}, depending on the first element that it is "
                "asked for, and so loses fractions; give np.vectorize `otypes=[float]`"
            )
        return values

    return checked


def _is_whole(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu"


class Fill(Dataflow):
    """Evaluates a formula into every supertile, each of which reports when it is full."""

    def __init__(self, tiles: LocalTiles, formula: Formula) -> None:
        super().__init__(tiles)
        self.tiles, self.formula = tiles, formula

    def start(self, vps: VpSet) -> None:
        for vp in self.tiles.grid.supertiles_in(vps):
            self.schedule(vp, self.tiles.grid.supertiles[vp], self.fill)

    @task_action("fill")
    def fill(self, vp: int) -> None:
        grid, supertile = self.tiles.grid, self.tiles[vp]
        band, j = grid.supertiles[vp]
        columns = j * grid.block + np.arange(grid.width(j))
        step = max(1, _ELEMENTS // len(supertile))
        for at in range(0, len(columns), step):
            values = evaluate(self.formula, grid.rows[band], columns[at : at + step])
            supertile[:, at : at + step] = converted(values, supertile.dtype)
        self.call.report(vp, None)


def random_formula(seed: int, dtype: np.dtype[Any]) -> Formula:
    """Return a formula for random elements that are uniform in [-0.5, 0.5).

    The generator is counter-based: an element is a hash of the seed and its position, so it does
    not depend on the layout or on the peer that computes it.
    """
    real_key, imaginary_key = np.random.SeedSequence(seed).generate_state(2, np.uint64)

    def formula(i: Array, j: Array) -> Array:
        real = _uniform(real_key, i, j)
        return real + 1j * _uniform(imaginary_key, i, j) if dtype.kind == "c" else real

    return formula


def _uniform(key: np.uint64, i: Array, j: Array) -> Array:
    """The output of SplitMix64 at position `j * 2**32 + i` of the stream that `key` seeds."""
    word = np.uint64
    gamma = word(0x9E3779B97F4A7C15)
    bits = (j.T.astype(word) << word(32)) * gamma + (i.T.astype(word) * gamma + key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> word(shift)
        bits *= word(factor)
    bits ^= bits >> word(31)
    values: Array = (bits.view(np.int64) >> 11) * 2.0**-53
    return values.T
