"""What a simulation must know of each of the LU's kernels: its cost, and the shape of its result.

A kernel's time depends on its shapes, and on which of its operands are row-major. So each such
*form* of a kernel is timed on a range of shapes, and gets a cost of its own.
"""

import itertools
import math
import mmap
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType

import cost_model
import numpy as np
from scipy.linalg import blas

from phoenix._limits import GIB, MIB
from phoenix.linalg._lu import kernels
from phoenix.linalg._tiles import _padded

GEMM, TRSM, GETRF, SWAPS, COPIES, SUMS = "GEMM", "TRSM", "GETRF", "row swaps", "copies", "norms"
KINDS = GEMM, TRSM, GETRF, SWAPS, COPIES, SUMS

# Every array of a run without arithmetic is a view of this, which is never written.
VOID = mmap.mmap(-1, GIB, flags=mmap.MAP_PRIVATE)

# As (rows, columns, tile size). The largest take some tens of milliseconds.
SHAPES = [
    *((32, 32, 32), (256, 256, 32), (1024, 1024, 32)),
    *((64, 64, 64), (256, 64, 64), (128, 1024, 64), (1024, 64, 64), (1024, 1024, 64)),
    *((128, 128, 128), (512, 512, 128), (4096, 128, 128), (2048, 1024, 128)),
    *((256, 256, 256), (512, 1024, 256), (4096, 256, 256), (2048, 1024, 256)),
    (1024, 512, 512),
]
# The timed operands are cut in turn from this much memory, so that they are not in a core's cache.
ARENA_BYTES = 48 * MIB


def blank(shape, like, order="C"):
    return np.ndarray(shape, like.dtype, VOID, order=order)


def is_blank(buffer):
    return np.may_share_memory(np.frombuffer(buffer, np.uint8), np.frombuffer(VOID, np.uint8))


def is_row_major(a):
    return a.shape[1] > 1 and a.strides[1] == a.itemsize and a.strides[0] > a.itemsize


def form_of(name, arguments):
    """The kernel's name, and a letter for the order of each matrix, as in "copy FC"."""
    first = [each[0] if isinstance(each, list) else each for each in arguments]
    matrices = [each for each in first if getattr(each, "ndim", 0) == 2]
    return f"{name} {''.join('FC'[is_row_major(each)] for each in matrices)}"


class Operands:
    """Makes the operands for timing a form of a kernel. Each matrix takes the next order."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self._arena = self.random.uniform(-0.5, 0.5, ARENA_BYTES // 8)
        self._used, self.orders = 0, iter("")

    def matrix(self, rows, columns, order=None):
        if (order or next(self.orders)) == "C":
            return self.matrix(columns, rows, "F").T
        length = _padded(rows, 8)
        start = self._used if self._used + length * columns <= len(self._arena) else 0
        self._used = start + length * columns
        return self._arena[start : self._used].reshape(columns, length).T[:rows]

    def recent(self, rows, columns, scale=1.0):
        """A matrix that has just been written, as a panel or a tile of U has."""
        values = self.random.uniform(-scale, scale, (rows, columns))
        return np.array(values, order=next(self.orders))

    def triangle(self, order):
        """Solving with this barely changes the arena."""
        lu = self.recent(order, order, 1e-6)
        np.fill_diagonal(lu, 1.0)
        return lu

    def parts(self, count, rows, columns):
        order = next(self.orders)
        return [self.matrix(rows, columns, order) for _ in range(count)]

    def rows(self, count, among):
        return self.random.permutation(among)[:count]


def random_swaps(random, count, among):
    """The swaps of partial pivoting in a random matrix, where every row is equally likely."""
    return random.integers(np.arange(count), among).astype(np.intc)


def _elements(rows, columns):
    return {"row": rows, "column": columns, "element": rows * columns}


def _product(c, a, _):
    """The terms after the first are for packing the two operands, and for passing over `c`."""
    (m, n), k = c.shape, a.shape[1]
    return {"mnk": m * n * k, "mk": m * k, "nk": n * k, "mn": m * n} if c.size else {}


def _solve(order, vectors):
    return {"kkn": order**2 * vectors, "kn": order * vectors, "kk": order**2, "k": order}


def _factor(a):
    m, k = max(a.shape), min(a.shape)
    return {"mkk": (m - k / 3) * k**2, "mk": m * k, "kk": k**2, "k": k}


def _scattered_rows(a, rows, *_, height=0):
    """Rows that are picked at random share a column's cache lines, if the column is short."""
    lines = max(height or len(a), 1) * a.itemsize / 64
    touched = -lines * math.expm1(-len(rows) / lines)
    return {**_elements(len(rows), a.shape[1]), "cache line": touched * a.shape[1]}


def _swaps_among_bands(top, others, partners):
    height = sum(map(len, others.values()))
    return {"band": len(others), **_scattered_rows(top, partners, height=height)}


def _bands_to_swap(operands, m, n, k):
    count = min(m // k, 8)
    bands = dict(enumerate(operands.parts(count, m // count, n)))
    partners = [divmod(row, m // count) for row in operands.rows(k, m).tolist()]
    return bands[0][:k], bands, partners


def _joined(parts):
    return {"part": len(parts), "element": sum(p.size for p in parts)} if len(parts) > 1 else {}


@dataclass(frozen=True)
class Model:
    kind: str
    terms: Callable  # of the kernel's arguments
    example: Callable  # makes arguments, from `Operands` and one of SHAPES
    result: Callable = lambda *_: None  # stands in for the kernel, without touching the matrix
    is_pooled: bool = False  # the result is in a buffer of the pool
    module: ModuleType = kernels


MODELS = {
    "subtract_product": Model(
        GEMM, _product, lambda o, m, n, k: (o.matrix(m, n), o.matrix(m, k), o.recent(k, n, 1e-6))
    ),
    "solve_lower_wide": Model(
        TRSM, lambda _, b: _solve(*b.shape), lambda o, m, n, k: (o.triangle(k), o.recent(k, n))
    ),
    "solve_lower_rows": Model(
        TRSM, lambda _, b: _solve(*b.shape), lambda o, m, n, k: (o.triangle(k), o.recent(k, n))
    ),
    "divide_by_upper": Model(
        TRSM, lambda b, _: _solve(*b.T.shape), lambda o, m, n, k: (o.matrix(m, k), o.triangle(k))
    ),
    # The simulation makes up the swaps, as it has the random numbers.
    "factor": Model(GETRF, _factor, lambda o, m, n, k: (o.recent(m, k),)),
    "swap_rows": Model(
        SWAPS, _scattered_rows, lambda o, m, n, k: (o.matrix(m, n), random_swaps(o.random, k, m))
    ),
    "swap_rows_with": Model(SWAPS, _swaps_among_bands, _bands_to_swap),
    "take_rows": Model(
        SWAPS,
        _scattered_rows,
        lambda o, m, n, k: (o.matrix(m, n), o.rows(k // 4, m)),
        lambda a, rows: blank((len(rows), a.shape[1]), a),
    ),
    "put_rows": Model(
        SWAPS,
        _scattered_rows,
        lambda o, m, n, k: (o.matrix(m, n), o.rows(k // 4, m), o.recent(k // 4, n)),
    ),
    "copy": Model(
        COPIES,
        lambda a, _: _elements(*a.shape),
        lambda o, m, n, k: (o.matrix(k, n), o.matrix(k, n)),
    ),
    "snapshot": Model(
        COPIES,
        lambda a: _elements(*a.shape),
        lambda o, m, n, k: (o.recent(m, k),),
        lambda a: blank(a.shape, a, "F"),
        is_pooled=True,
    ),
    "stack": Model(
        COPIES,
        lambda parts: {"part": len(parts), "element": sum(p.size for p in parts)},
        lambda o, m, n, k: (o.parts(max(n // k // 2, 1), max(m // 4, k), k),),
        lambda parts: blank((sum(map(len, parts)), parts[0].shape[1]), parts[0], "F"),
        is_pooled=True,
    ),
    "rows_side_by_side": Model(
        COPIES,
        _joined,
        lambda o, m, n, k: (o.parts(n // k, k, k),),
        lambda parts: blank((len(parts[0]), sum(p.shape[1] for p in parts)), parts[0]),
    ),
    "uninitialized_rows": Model(
        COPIES, lambda *_: {}, lambda o, m, n, k: ((k, n), o.matrix(k, k)), blank, is_pooled=True
    ),
    "column_sums": Model(
        SUMS,
        lambda a: {**_elements(*a.shape), "element of a short column": a.size * (len(a) < 384)},
        lambda o, m, n, k: (o.matrix(m, k),),
        lambda a: np.ones(a.shape[1]),
    ),
    "triangle_sums": Model(
        SUMS,
        lambda a: _elements(*a.shape),
        lambda o, m, n, k: (o.recent(k, k),),
        lambda a: np.ones(a.shape[1]),
    ),
    # Before an LU, this finds the largest element, to see whether the matrix needs scaling.
    "idamax": Model(
        SUMS,
        lambda a: {"element": a.size},
        lambda o, m, n, k: (o.matrix(m * k, 1, "F")[:, 0],),
        lambda _: 0,
        module=blas,
    ),
    "diagonal": Model(
        SUMS, lambda _: {}, lambda o, m, n, k: (o.matrix(k, k),), lambda a: np.ones(min(a.shape))
    ),
}


def check_that_all_are_modelled():
    if missing := set(kernels.__all__) - {*MODELS, "warm_buffer"}:
        raise LookupError(f"add the kernels {sorted(missing)} to MODELS, in {__file__}")


def terms_of(name, arguments):
    return {"call": 1, **MODELS[name].terms(*arguments)}


def measure(forms: Iterable[str], passes: int, shapes=SHAPES) -> dict[str, cost_model.Cost]:
    """Time each form on each shape. The passes spread a machine's drift over all of them."""
    operands, terms, seconds = Operands(), {}, {}
    for _, shape, form in itertools.product(range(passes), shapes, forms):
        name, orders = form.split(" ")
        kernel = getattr(MODELS[name].module, name)
        # A brief call is repeated, since the first also fetches its code and faults in its result.
        for _ in range(2):
            operands.orders = iter(orders)
            arguments = MODELS[name].example(operands, *shape)
            started = time.thread_time()
            kernel(*arguments)
            if (taken_s := time.thread_time() - started) > 4e-3:
                break
        terms[form, shape] = terms_of(name, arguments)
        seconds.setdefault((form, shape), []).append(taken_s)
    return {
        form: cost_model.fit(
            [(terms[form, shape], statistics.median(seconds[form, shape])) for shape in shapes]
        )
        for form in forms
    }
