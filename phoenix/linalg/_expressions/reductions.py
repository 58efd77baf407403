"""Sums, norms and diagonals. They read an elementwise expression without storing it."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from phoenix.linalg import _validation as validation
from phoenix.linalg._blas import Array
from phoenix.linalg._expressions.evaluation import Evaluation
from phoenix.linalg._expressions.graph import Node
from phoenix.linalg._expressions.kernel import Kernel
from phoenix.linalg._expressions.passes import ElementGather
from phoenix.linalg._tree_reduction import TreeReduction

_FROBENIUS = (None, "fro", "f")
# A sum of squares between this and its reciprocal has lost nothing, and so needs no scaling.
_SAFE_SQUARES = 1e200


@dataclass(frozen=True)
class _Reducer:
    """How to reduce vectors that arrive in parts. It works in double precision.

    `start` reduces each column of a piece to a state, which is an array whose last axis runs over
    the columns. `combine` merges the states of two parts, and `finish` gives the results.
    """

    start: Callable[[Array], Array]
    combine: Callable[[Array, Array], Array] = np.add
    finish: Callable[[Array], Array] = np.asarray


def _magnitudes(piece: Array) -> Array:
    magnitudes: Array = np.abs(piece.astype(np.result_type(piece.dtype, np.float64), copy=False))
    return magnitudes


def _vector_norm(order: float) -> _Reducer:
    if order == 0:
        return _Reducer(lambda piece: (piece != 0).sum(0, np.float64))
    if order == 1:
        return _Reducer(lambda piece: _magnitudes(piece).sum(0))
    extreme = np.maximum if order > 0 else np.minimum
    if math.isinf(order):
        return _Reducer(lambda piece: extreme.reduce(_magnitudes(piece)), extreme)

    # As in LAPACK's LASSQ, the state is a scale and the sum of the powers of `element / scale`. The
    # scale is the element with the largest power, so no power overflows, and one that underflows is
    # too small to matter.
    def powers(magnitudes: Array, scale: Array) -> Array:
        ratios: Array = magnitudes / scale
        if not (scale.all() and np.isfinite(scale).all()):
            ratios[magnitudes == scale] = 1
        ratios **= order
        return ratios

    def start(piece: Array) -> Array:
        magnitudes = _magnitudes(piece) if order != 2 or piece.dtype != np.float64 else piece
        if order == 2:
            squares = np.square(magnitudes).sum(0)
            if squares.min() > 1 / _SAFE_SQUARES and squares.max() < _SAFE_SQUARES:
                return np.array([np.ones_like(squares), squares])
            magnitudes = np.abs(magnitudes)
        scale = extreme.reduce(magnitudes)
        return np.array([scale, powers(magnitudes, scale).sum(0)])

    def combine(first: Array, second: Array) -> Array:
        scale = extreme(first[0], second[0])
        total = first[1] * powers(first[0], scale) + second[1] * powers(second[0], scale)
        return np.array([scale, total])

    return _Reducer(start, combine, lambda state: state[0] * state[1] ** (1 / order))


def _reduction(
    kernel: Kernel,
    axis: int | None,
    reducer: _Reducer,
    finish: Callable[[Array], Any],
    check_finite: bool = False,
) -> TreeReduction:
    """The operation that reduces `kernel` along `axis`. `finish` gets each group's results."""

    def term(vp: int) -> Array:
        states: dict[int, Array] = {}
        for down, across, piece in kernel.pieces(vp):
            if check_finite and not np.isfinite(piece).all():
                raise ValueError(
                    "a must not contain infs or NaNs; pass check_finite=False to allow them"
                )
            if axis is None:
                at, vectors = 0, piece.reshape(-1, 1, order="F")
            else:
                at, vectors = (down.start, piece.T) if axis else (across.start, piece)
            with np.errstate(all="ignore"):
                state = reducer.start(vectors)
            states[at] = combine(states[at], state) if at in states else state
        return np.concatenate(list(states.values()), axis=-1)

    def combine(first: Array, second: Array) -> Array:
        with np.errstate(all="ignore"):
            return reducer.combine(first, second)

    def report(state: Array) -> Any:
        with np.errstate(all="ignore"):
            return finish(reducer.finish(state))

    return TreeReduction(kernel.grid, axis, term, combine, report)


def _checked_axes(axis: Any) -> tuple[int, ...]:
    """The axes that `axis` names, counted from 0. None names both."""
    if axis is None:
        return 0, 1
    axes = [validation.integer(each, "axis") for each in (axis if type(axis) is tuple else [axis])]
    for each in axes:
        if not -2 <= each < 2:
            raise np.exceptions.AxisError(each, 2)
    if not axes or len({each % 2 for each in axes}) < len(axes):
        raise ValueError(f"axis must name one axis or both, each of them once, not {axis}")
    return tuple(each % 2 for each in axes)


def _shaped(results: Array, axes: tuple[int, ...], keepdims: bool) -> Any:
    if keepdims:
        return results.reshape((-1, 1) if axes == (1,) else (1, -1))
    return results[0] if len(axes) == 2 else results


async def _reduce(
    node: Node,
    axes: tuple[int, ...],
    reducer: _Reducer,
    dtype: np.dtype[Any],
    call: tuple[str, object],
    *,
    check_finite: bool = False,
    pick: Callable[[Any], Any] | None = None,
) -> Array:
    """Reduce `node` along `axes`, in a job-wide call with the name and the argument in `call`.

    With `pick`, only the result that it picks is returned, and the rest stay out of the result log.
    """

    def finish(results: Array) -> Array:
        return (np.array([pick(results)]) if pick else results).astype(dtype)

    with Evaluation() as evaluation:
        kernel, transposed = await evaluation.kernel_of(node)
        axis = None if len(axes) == 2 else axes[0] ^ transposed
        flow = _reduction(kernel, axis, reducer, finish, check_finite)
        name, arguments = call[0], (kernel.signature, call[1], axis, check_finite)
        if pick:
            return finish(np.concatenate(await flow.by_group(name, arguments)))
        return await flow.total(name, arguments)


async def sum_of(node: Node, axis: Any, keepdims: bool) -> Any:
    axes, dtype = _checked_axes(axis), validation.working_dtype(node.dtype)
    reducer = _Reducer(lambda piece: piece.sum(0, np.result_type(dtype, np.float64)))
    return _shaped(await _reduce(node, axes, reducer, dtype, ("sum", None)), axes, keepdims)


async def norm_of(node: Node, order: Any, axis: Any, keepdims: bool, check_finite: bool) -> Any:
    axes = along = _checked_axes(axis)
    is_number = isinstance(order, numbers.Real) and not math.isnan(order)
    if not is_number and not (order is None or isinstance(order, str)):
        raise ValueError(f"Invalid norm order {order!r:.60}; pass a number or 'fro'")
    pick, power = None, 2.0
    if len(axes) == 1:
        if isinstance(order, str):
            raise ValueError(f"Invalid norm order {order!r} for vectors; pass a number")
        power = 2.0 if order is None else float(order)
    elif order in (1, -1, math.inf, -math.inf):
        along, power = (axes[math.isinf(order)],), 1.0
        pick = np.max if order > 0 else np.min
    elif order not in (*_FROBENIUS, 2, -2, "nuc"):
        raise ValueError(
            f"Invalid norm order {order!r} for matrices; pass 'fro', 1, -1, inf or -inf"
        )
    elif order not in _FROBENIUS and min(node.shape) > 1:
        # A single row or column has one singular value, which is its Frobenius norm.
        raise NotImplementedError(
            f"the norm with ord={order!r} needs singular values, and phoenix.linalg has no SVD; "
            "use ord='fro', 1 or inf, or give `await a.to_numpy()` to scipy.linalg.norm"
        )
    dtype = np.finfo(validation.working_dtype(node.dtype)).dtype
    call = ("norm", (power, pick and pick.__name__))
    results = await _reduce(
        node, along, _vector_norm(power), dtype, call, check_finite=bool(check_finite), pick=pick
    )
    return _shaped(results, axes, keepdims)


async def diagonal_of(node: Node, offset: Any) -> Array:
    offset, dtype = validation.integer(offset, "offset"), validation.working_dtype(node.dtype)
    with Evaluation() as evaluation:
        value = await evaluation.value_of(node)
        if value.window.transposed:
            offset = -offset
        rows = value.window.rows[max(-offset, 0) :]
        columns = value.window.columns[max(offset, 0) :]
        if not (length := min(len(rows), len(columns))):
            return np.empty(0, dtype)
        flow = ElementGather(value.kernel(), rows[:length], columns[:length])
        return validation.converted(await flow.collect("diagonal"), dtype)
