"""The public classes `Matrix` and `Expression`, and the methods that they share.

They are in one file because each makes the other: the operators of a matrix give expressions, and
an awaited expression gives a matrix. `_expressions` has the operators, and computes expressions.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Generator
from contextlib import ExitStack
from functools import cache
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from phoenix._api import hooks
from phoenix._api.job_wide_calls import once
from phoenix._runtime.failure import never_a_success
from phoenix._tags import stored_as
from phoenix.errors import UsageError
from phoenix.linalg import _memory_check as capacity
from phoenix.linalg import _storage as storage
from phoenix.linalg import _validation as validation
from phoenix.linalg._blas import Array
from phoenix.linalg._copying import Loading, Saving
from phoenix.linalg._expressions import reductions
from phoenix.linalg._expressions.evaluation import Evaluation
from phoenix.linalg._expressions.graph import Node, flattened, unflattened
from phoenix.linalg._expressions.operators import Operators, is_operand, mark_used
from phoenix.linalg._expressions.reminders import Reminder
from phoenix.linalg._files import MatrixReader, open_matrix
from phoenix.linalg._from_function import Formula, evaluate, guarded, random_formula
from phoenix.linalg._layouts import Layout
from phoenix.linalg._storage import new_tiles as new_tiles
from phoenix.linalg._tiles import LocalTiles


@stored_as("phoenix.linalg.matrix:Operand")
class Operand(Operators["Expression"]):
    """A Matrix or an Expression."""

    def _expression(self, node: Node) -> Expression:
        return Expression(node)

    @hooks.operation
    async def sum(
        self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False
    ) -> Any:
        """The sum of all elements as a NumPy scalar, or the sums along `axis` as an array."""
        return await reductions.sum_of(self._as_node("the matrix"), axis, keepdims)

    @hooks.operation
    async def diagonal(self, offset: int = 0) -> Array:
        """The elements `a[i, i + offset]`, as a NumPy vector."""
        return await reductions.diagonal_of(self._as_node("the matrix"), offset)


@stored_as("phoenix.linalg.matrix:Matrix")
class Matrix(Operand):
    """A dense matrix whose tiles are spread over the job's peers.

    Create one with a class method. Every `async` method is a job-wide call.

    `block` is the side of a tile, and `layout` names how tiles are distributed. The defaults suit
    the matrix's size and the number of peers. Passing another matrix's `layout` sets both.
    """

    _invalid_because: str | None = None  # such as "freed", once the matrix may not be used

    def __init__(self, tiles: LocalTiles) -> None:
        if not isinstance(tiles, LocalTiles):
            raise TypeError(
                "make a Matrix with Matrix.load, .random, .from_numpy or .from_function"
            )
        self._tiles = tiles

    @property
    def shape(self) -> tuple[int, int]:
        return self._tiles.grid.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._tiles.dtype

    @property
    def block(self) -> int:
        return self._tiles.grid.block

    @property
    def layout(self) -> Layout:
        return Layout(self._tiles.grid.name, self.shape, self.block)

    def __repr__(self) -> str:
        rows, columns = self.shape
        state = self._invalid_because or f"block {self.block}, {self.layout.name}"
        return f"<Matrix {rows} x {columns} of {self.dtype}, {state}>"

    def _usable_tiles(self, what: str) -> LocalTiles:
        if self._invalid_because is not None:
            raise UsageError(f"{what} can no longer be used: it was {self._invalid_because}")
        return self._tiles

    def _as_node(self, what: str = "an operand") -> Node:
        self._usable_tiles(what)
        return Node("matrix", self.shape, self.dtype, (), self)

    def _refuse_update(self, other: object) -> NoReturn:
        mark_used(other)
        raise TypeError(
            "a Matrix cannot be changed in place; for `a += b` write `a = await (a + b)`, and "
            "likewise for the other operators"
        )

    # Python would rebind the name to an expression, and unlike in NumPy, other references to the
    # matrix would not see the change.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = _refuse_update
    __imod__ = __ipow__ = __imatmul__ = _refuse_update

    @classmethod
    @hooks.operation
    async def from_function(
        cls,
        shape: tuple[int, int],
        fn: Formula,
        *,
        block: int | None = None,
        layout: str | Layout = "auto",
        dtype: DTypeLike | None = None,
    ) -> Matrix:
        """Create a matrix whose elements are `fn(i, j)`, for index arrays shaped (m, 1) and (1, n).

        `fn` is called for many small parts of the matrix, on any peer, so its result must depend
        only on the indices. The default `dtype` is that of its values at the four corners.
        """
        shape = validation.checked_shape(shape)
        if not callable(fn):
            raise TypeError(f"fn must be a function of (i, j), not {type(fn).__name__}")
        if inspect.iscoroutinefunction(fn):
            raise TypeError("fn must be a plain function of (i, j), not an async one")
        corners = [np.unique([0, size - 1]) for size in shape]
        try:
            found = evaluate(fn, *corners).dtype
        except SystemExit as error:
            raise never_a_success(error, "from_function()") from None
        tiles = await new_tiles(shape, validation.checked_dtype(dtype, found), block, layout)
        return Matrix(await storage.fill(tiles, guarded(fn, found), "from_function", fn))

    @classmethod
    @hooks.operation
    async def random(
        cls,
        shape: tuple[int, int],
        seed: int = 0,
        *,
        block: int | None = None,
        layout: str | Layout = "auto",
        dtype: DTypeLike | None = None,
    ) -> Matrix:
        """Create a matrix of random values that are uniform in [-0.5, 0.5), as in HPL.

        Each value depends only on `seed` and its position, and not on the layout or the peers.
        """
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise ValueError(f"the seed must be an integer from 0 up, not {seed!r:.60}")
        dtype = validation.checked_dtype(dtype, np.dtype(float))
        tiles = await new_tiles(validation.checked_shape(shape), dtype, block, layout)
        return Matrix(
            await storage.fill(tiles, random_formula(int(seed), dtype), "random", int(seed))
        )

    @classmethod
    @hooks.operation
    async def from_numpy(
        cls,
        array: ArrayLike,
        *,
        block: int | None = None,
        layout: str | Layout = "auto",
        dtype: DTypeLike | None = None,
    ) -> Matrix:
        """Copy an array that is equal on every peer into a matrix. A vector becomes one column."""
        values = validation.as_columns(array, "the array")
        dtype = validation.checked_dtype(dtype, values.dtype)
        return Matrix(await storage.from_array(values, dtype, block, layout))

    @classmethod
    @hooks.operation
    async def load(
        cls,
        path: str | os.PathLike[str],
        *,
        block: int | None = None,
        layout: str | Layout = "auto",
        dtype: DTypeLike | None = None,
    ) -> Matrix:
        """Read a matrix from a file on the longest-serving peer, which is where `once` runs.

        docs/reference/matrix-files.md lists the formats.
        """
        name, room = os.fspath(path), await capacity.survey()
        with ExitStack() as files:
            # A text file is parsed only once, unless the peer that read its header leaves before
            # the transfer.
            @cache
            def opened() -> MatrixReader:
                source = open_matrix(name, room.spread_bytes)
                files.callback(source.close)
                return source

            @stored_as("phoenix.linalg.matrix:Matrix.load.<locals>.header")
            def header(_: str) -> tuple[tuple[int, int], str]:
                return opened().shape, opened().dtype.char

            def unchanged() -> MatrixReader:
                if header(name) != (shape, stored):
                    raise UsageError(f"{name} changed while it was being loaded")
                return opened()

            shape, stored = await once(header, name)
            dtype = validation.checked_dtype(dtype, np.dtype(stored))
            tiles = await new_tiles(shape, dtype, block, layout, room)
            await Loading(unchanged, tiles).perform("Matrix.load", (name, *tiles.parameters), 1)
        return cls(tiles)

    @hooks.operation
    async def save(self, path: str | os.PathLike[str]) -> None:
        """Write the matrix to a file on the longest-serving peer, which is where `once` runs.

        The name's suffix chooses the format. The file appears complete or not at all.
        """
        tiles, name = tiles_of(self), os.fspath(path)
        await Saving(tiles, name).perform("Matrix.save", (tiles.name, name), 1)

    @hooks.operation
    async def to_numpy(self) -> Array:
        """Return the whole matrix as a NumPy array, on every peer."""
        return await storage.to_array(tiles_of(self))

    @hooks.operation
    async def redistribute(
        self,
        layout: str | Layout | None = None,
        *,
        block: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> Matrix:
        """Return a copy with another layout, tile size or dtype. The rest stays the same."""
        source = tiles_of(self)
        target = await new_tiles(
            self.shape,
            validation.checked_dtype(dtype, self.dtype),
            self.block if block is None and not isinstance(layout, Layout) else block,
            self.layout.name if layout is None else layout,
        )
        await storage.redistribute(source, target)
        return Matrix(target)

    @hooks.operation
    async def free(self) -> None:
        """Free the matrix's memory on every peer at once. Freeing twice does nothing."""
        if self._invalid_because is None:
            await once(_agree_to_free, self._tiles.name)
            invalidate(self, "freed").drop()


@stored_as("phoenix.linalg.matrix:_agree_to_free")
def _agree_to_free(name: str) -> None:
    """Do nothing. Passing this to `once` makes a peer that skips `free` get a MismatchError."""


@stored_as("phoenix.linalg.expressions:Expression")
class Expression(Operand):
    """A matrix that is yet to be computed, such as `2 * a + b.T`.

    Awaiting it is a job-wide call that gives a new Matrix, each time. Any operation that takes a
    Matrix also takes an expression.
    """

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise TypeError("make an Expression with the operators of a Matrix, as in `2 * a`")
        self._node = node
        self._reminder = Reminder(
            f"a {node.shape[0]} x {node.shape[1]} matrix expression was never awaited, so it was "
            "not computed; write `c = await (a + b)`, or pass it to an operation"
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self._node.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the Matrix that awaiting gives."""
        return validation.working_dtype(self._node.dtype)

    def __repr__(self) -> str:
        return f"<Expression {self.shape[0]} x {self.shape[1]} of {self.dtype}, not yet awaited>"

    def _mark_used(self) -> None:
        self._reminder.dismiss()

    def _as_node(self, what: str = "an operand") -> Node:
        self._mark_used()
        return self._node

    def __await__(self) -> Generator[Any, None, Matrix]:
        return self.compute().__await__()

    @hooks.operation
    async def compute(self) -> Matrix:
        """Compute the expression, as `await` does."""
        return await computed(self._as_node())

    @hooks.operation
    async def to_numpy(self) -> Array:
        """Compute the expression, and return it as a NumPy array on every peer."""
        with Evaluation() as evaluation:
            return await evaluation.array(self._as_node())

    @hooks.operation
    async def save(self, path: str | os.PathLike[str]) -> None:
        """Compute the expression, and write it to a file as `Matrix.save` does."""
        with Evaluation() as evaluation:
            await Matrix(evaluation.adopt(await evaluation.result(self._as_node()))).save(path)

    @hooks.operation
    async def redistribute(
        self,
        layout: str | Layout | None = None,
        *,
        block: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> Matrix:
        """Compute the expression, and return it with another layout, tile size or dtype."""
        with Evaluation() as evaluation:
            matrix = Matrix(evaluation.adopt(await evaluation.result(self._as_node())))
            return await matrix.redistribute(layout, block=block, dtype=dtype)

    def _refuse_storage(self) -> NoReturn:
        raise AttributeError(
            "an expression has no block, layout or free; `await` it to get a Matrix, which does"
        )

    block = layout = free = property(_refuse_storage)

    def __bool__(self) -> NoReturn:
        self._refuse("it has no truth value", "`await (a > 0).sum()` to count the true elements")

    def __eq__(self, other: object) -> bool:
        """Refuse a comparison that is surely meant elementwise, since a Matrix's is by identity."""
        if other is self or not is_operand(other):
            return other is self
        mark_used(other)
        self._refuse("`==` and `!=` do not compare its elements", "`np.equal(a, b)`")

    __hash__ = object.__hash__

    def __getstate__(self) -> dict[str, Any]:
        return {"graph": flattened(self._as_node())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._node, self._reminder = unflattened(state["graph"]), Reminder(None)


async def computed(node: Node) -> Matrix:
    """Compute the graph of an expression into a new Matrix."""
    with Evaluation() as evaluation:
        return Matrix(await evaluation.result(node))


def node_of(operand: object, what: str) -> Node:
    """Return the graph of a Matrix or an expression, and refuse anything else."""
    if not isinstance(operand, Operand):
        _refuse_as_matrix(operand, what)
    return operand._as_node(what)


def tiles_of(matrix: Matrix, what: str = "the matrix") -> LocalTiles:
    """Return the local storage of `matrix`, after checking that it is a Matrix and still usable."""
    if not isinstance(matrix, Matrix):
        _refuse_as_matrix(matrix, what)
    return matrix._usable_tiles(what)


def _refuse_as_matrix(value: object, what: str) -> NoReturn:
    validation.refuse_unawaited(value, what)
    advice = ""
    if isinstance(value, Expression):
        value._mark_used()
        advice = "; put `await` before it"
    elif isinstance(value, list | tuple) or hasattr(value, "ndim"):
        advice = "; make one with `await Matrix.from_numpy(array)`"
    raise TypeError(f"{what} must be a Matrix, not {type(value).__name__}{advice}")


def invalidate(matrix: Matrix, reason: str) -> LocalTiles:
    """Take the storage away from `matrix`. Any later use raises an error that gives `reason`."""
    matrix._invalid_because = reason
    return matrix._tiles
