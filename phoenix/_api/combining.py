"""Combines the values that one `P_send_many` has for the same vp, so that each vp gets one."""

from typing import Any

import numpy as np

from phoenix._codec.buffer_pool import allocate
from phoenix._transport.batch_frame import Array

# For each way of combining: its function, and the kinds of dtype that it takes.
_WAYS: dict[str, tuple[np.ufunc, str]] = {
    "sum": (np.add, "biufc"),
    "prod": (np.multiply, "biufc"),
    "min": (np.minimum, "biufmM"),
    "max": (np.maximum, "biufmM"),
}
# `reduceat` has a cost for each run of equal vps, so `at` is quicker for runs shorter than this.
_LONG_RUN = 8
_STRETCH_ROWS = 1 << 15


def combined(vps: Array, values: Array, way: object) -> tuple[Array, Array]:
    """Return the distinct vps, and for each of them the combination of its rows of `values`.

    Both arrays are new. The dtype is kept, except that a sum of booleans counts them. Raises
    OverflowError if a sum or a product of integers does not fit it.
    """
    if not isinstance(way, str) or way not in _WAYS:
        raise ValueError(f'combine must be "sum", "prod", "min", "max" or None, not {way!r:.60}')
    if values.dtype.kind not in _WAYS[way][1]:
        raise TypeError(
            f"combine={way!r} does not work on values of dtype {values.dtype}; convert them to "
            "numbers, or leave out combine and combine them as you receive them"
        )
    if values.dtype.kind == "b" and way == "sum":
        values = values.astype(np.int64)
    if not _is_sorted(vps):
        order, vps = _sorted(vps)
        values = values.take(order, 0)
    # Fresh memory costs several times more than the arithmetic. So the results go into pooled
    # buffers, and the rows are taken in stretches whose temporary arrays are small.
    distinct, results = _pooled_like(vps), _pooled_like(values)
    start = filled = 0
    while start < len(vps):
        last_vp = vps[min(start + _STRETCH_ROWS, len(vps)) - 1]
        end = int(vps.searchsorted(last_vp, "right"))
        some_vps, some_results = _combined_runs(vps[start:end], values[start:end], way)
        places = slice(filled, filled + len(some_vps))
        distinct[places], results[places] = some_vps, some_results
        start, filled = end, places.stop
    if 2 * filled < len(vps):  # a small result must not keep the large buffers from the pool
        return distinct[:filled].copy(), results[:filled].copy()
    return distinct[:filled], results[:filled]


def _pooled_like(array: Array) -> Array:
    return np.ndarray(array.shape, array.dtype, allocate(array.nbytes))


def _combined_runs(vps: Array, values: Array, way: str) -> tuple[Array, Array]:
    """Combine the rows of each run of equal vps. The results may have a wider dtype."""
    is_first = np.ones(len(vps), bool)
    np.not_equal(vps[1:], vps[:-1], out=is_first[1:])
    starts = np.flatnonzero(is_first)
    if len(starts) == len(vps):
        return vps, values
    if way in ("sum", "prod"):
        if values.dtype.kind in "iu":
            _check_overflow(vps, values, starts, way)
        elif values.dtype.kind in "fc":
            # In single precision, a running sum of ones would stop growing at 2**24.
            values = values.astype(np.promote_types(values.dtype, np.float64), copy=False)
    with np.errstate(invalid="ignore"):  # a NaN wins, as it does in the reductions
        return vps.take(starts), _reduced(_WAYS[way][0], values, is_first, starts)


def _is_sorted(vps: Array) -> bool:
    return bool((vps[1:] >= vps[:-1]).all())


def _sorted(vps: Array) -> tuple[Array, Array]:
    """Return the order that sorts `vps` stably, and the sorted vps.

    NumPy sorts numbers several times faster than it finds their order. So this sorts words that
    have the leading bits of a vp above its index. If the bits that were left out matter, a second
    sort finishes the job, and that one is quick on what is nearly in order.
    """
    index_bits = len(vps).bit_length()
    words = vps - vps.min()
    words >>= np.uint64(max(0, int(words.max()).bit_length() + index_bits - 64))
    words <<= np.uint64(index_bits)
    words |= np.arange(len(vps), dtype=np.uint64)
    words.sort()
    words &= np.uint64((1 << index_bits) - 1)
    order = words.view(np.int64)
    vps = vps.take(order)
    if _is_sorted(vps):
        return order, vps
    again = np.argsort(vps, kind="stable")
    return order.take(again), vps.take(again)


def _reduced(function: np.ufunc, values: Array, is_first: Array, starts: Array) -> Array:
    """Reduce each run of rows. `is_first` marks the rows that begin one; `starts` lists them."""
    if values.ndim > 1 or len(values) >= _LONG_RUN * len(starts):
        return function.reduceat(values, starts)
    results, later = values.take(starts), np.flatnonzero(~is_first)
    # A row's index, less the number of later rows up to and including it, is its run's number.
    function.at(results, later - np.arange(1, len(later) + 1), values.take(later))
    return results


def _check_overflow(vps: Array, values: Array, starts: Array, way: str) -> None:
    """Raise OverflowError if the sum or product of some run of integers does not fit their dtype.

    NumPy's integers wrap round, so a result that fits is right even if a step on the way did not.
    Floats give a bound on each result, and only doubtful runs are worked out with Python's ints.
    """
    limits, function = np.iinfo(values.dtype), _WAYS[way][0]
    rows = values.reshape(len(values), values[0].size)
    largest = max(int(rows.max(initial=0)), -int(rows.min(initial=0)))
    if way == "sum" and largest * len(rows) <= limits.max:
        return
    with np.errstate(over="ignore", invalid="ignore"):
        # A product that reaches infinity and then meets a zero gives NaN, which is not doubtful.
        bounds = function.reduceat(np.abs(rows.astype(np.float64)), starts)
    ends = np.append(starts[1:], len(rows))
    for run, column in np.argwhere(bounds > 0.999 * limits.max):
        # A product's bound is close to its size, and a huge one would take long to work out.
        if way == "sum" or bounds[run, column] < 2.0 * limits.max:
            items: Any = rows[starts[run] : ends[run], column].astype(object)
            if limits.min <= function.reduce(items) <= limits.max:
                continue
        raise OverflowError(
            f"the {way} of the values for vp {vps[starts[run]]} does not fit their dtype, "
            f"{values.dtype}; convert them to a wider dtype or to floats"
        )
