"""The operators, attributes and NumPy protocols that a matrix and an expression have in common."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from numbers import Number
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy.sparse import issparse

from phoenix._tags import stored_as
from phoenix.linalg import _validation as validation
from phoenix.linalg._expressions import building
from phoenix.linalg._expressions.array_products import checked_factor
from phoenix.linalg._expressions.graph import Function, Node
from phoenix.linalg._expressions.pending_array import PendingArray

# This stands for `Expression`, which is defined together with `Matrix`, in a module above this one.
E = TypeVar("E")

# What to write in place of a NumPy function that would need the whole matrix on one peer.
_INSTEAD_OF = {
    "sum": "`await a.sum()`",
    "mean": "`await a.sum() / a.size`",
    "trace": "`(await a.diagonal()).sum()`",
    "diag": "`await a.diagonal()`",
    "dot": "`await (a @ b)`",
    "clip": "`np.minimum(np.maximum(a, low), high)`",
} | {
    name: f"`await phoenix.linalg.{name}(...)`"
    for name in ("cholesky", "diagonal", "inv", "lstsq", "norm", "qr", "slogdet", "solve")
}
# These NumPy functions only read attributes that a matrix has too.
_READING_ATTRIBUTES = {
    *(np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj),
    *(np.real, np.imag, np.transpose),
}


def is_operand(value: object) -> bool:
    """Whether to accept `value`, or to explain why not. Any other object gets its own turn."""
    is_known = isinstance(value, Operators | Number | list | tuple) or hasattr(value, "__array__")
    return is_known or inspect.iscoroutine(value) or issparse(value)


def _advice(instead: str | None) -> str:
    cure = "`await a.to_numpy()` collects it as an array"
    return f"write {instead}, or else {cure}" if instead else cure


def _unary(callee: np.ufunc) -> Callable[[Operators[E]], E]:
    return lambda self: self._apply(Function(callee), self)


def _binary(callee: np.ufunc | str, reflected: bool = False) -> Callable[[Operators[E], Any], E]:
    def method(self: Operators[E], other: Any) -> Any:
        if not is_operand(other):
            self._mark_used()
            return NotImplemented
        return self._apply(Function(callee), *((other, self) if reflected else (self, other)))

    return method


@stored_as("phoenix.linalg.expressions:Operators")
class Operators(Generic[E]):
    """Builds expressions. Nothing here computes anything or makes a job-wide call."""

    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def _as_node(self, what: str = "an operand") -> Node:
        """The graph of this object, which counts as a use of it. `what` names it in an error."""
        raise NotImplementedError

    def _mark_used(self) -> None:
        """Note that the program has not forgotten this object."""

    def _expression(self, node: Node) -> E:
        raise NotImplementedError

    def _refuse(self, use: str, instead: str | None = None) -> NoReturn:
        self._mark_used()
        raise TypeError(f"{self!r} is spread over the job, so {use}; {_advice(instead)}")

    def _apply(self, function: Function, *operands: Any) -> E:
        mark_used(*operands)
        nodes = [
            each._as_node() if isinstance(each, Operators) else building.from_values(each)
            for each in operands
        ]
        return self._expression(building.elementwise(function, *nodes))

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def T(self) -> E:
        return self._expression(building.transpose(self._as_node()))

    def transpose(self, axes: None = None) -> E:
        """The transpose, like `.T`."""
        if axes is not None:
            self._mark_used()
            raise TypeError("a matrix has only two axes to exchange; write `a.T`")
        return self.T

    @property
    def real(self) -> E:
        return self._apply(Function("real"), self)

    @property
    def imag(self) -> E:
        return self._apply(Function("imag"), self)

    def conj(self) -> E:
        """The complex conjugate of each element."""
        node = self._as_node()
        return (
            self._apply(Function(np.conj), self)
            if node.dtype.kind == "c"
            else self._expression(node)
        )

    conjugate = conj

    def astype(self, dtype: DTypeLike) -> E:
        """The elements converted to one of the four dtypes of a matrix."""
        node = self._as_node()
        wanted = validation.checked_dtype(np.dtype(dtype), node.dtype)
        if node.dtype.kind == "c" and wanted.kind != "c":
            raise TypeError(f"{wanted} cannot hold imaginary parts; write `a.real.astype(...)`")
        return self._expression(building.cast(node, wanted))

    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __add__, __radd__ = _binary(np.add), _binary(np.add, reflected=True)
    __sub__, __rsub__ = _binary(np.subtract), _binary(np.subtract, reflected=True)
    __mul__, __rmul__ = _binary(np.multiply), _binary(np.multiply, reflected=True)
    __truediv__, __rtruediv__ = _binary(np.divide), _binary(np.divide, reflected=True)
    __floordiv__ = _binary(np.floor_divide)
    __rfloordiv__ = _binary(np.floor_divide, reflected=True)
    __mod__, __rmod__ = _binary(np.remainder), _binary(np.remainder, reflected=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", reflected=True)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __and__ = __rand__ = _binary(np.bitwise_and)
    __or__ = __ror__ = _binary(np.bitwise_or)
    __xor__ = __rxor__ = _binary(np.bitwise_xor)

    @overload
    def __matmul__(self, other: Operators[E]) -> E: ...  # type: ignore[overload-overlap]
    @overload
    def __matmul__(self, other: ArrayLike) -> PendingArray: ...
    def __matmul__(self, other: Any) -> Any:
        mark_used(self, other)
        if isinstance(other, Operators):
            return self._expression(building.product(self._as_node("a"), other._as_node("b")))
        return self._times_array(other, "right")

    def __rmatmul__(self, other: ArrayLike) -> PendingArray:
        product: PendingArray = self._times_array(other, "left")
        return product

    def _times_array(self, values: Any, side: str) -> Any:
        node = self._as_node()
        if not is_operand(values):
            return NotImplemented
        array = checked_factor(node, values, on_left=side == "left")
        return PendingArray(node, side, array.copy("K"))

    @overload
    def __getitem__(self, key: slice | tuple[slice, slice]) -> E: ...
    @overload
    def __getitem__(
        self, key: int | tuple[int, int | slice] | tuple[slice, int]
    ) -> PendingArray: ...
    def __getitem__(self, key: Any) -> Any:
        mark_used(*key if isinstance(key, tuple) else [key])
        node, is_integer = building.indexed(self._as_node(), key)
        return (
            PendingArray(node, "index", is_integer) if any(is_integer) else self._expression(node)
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        mark_used(*inputs, *options.get("out", ()), options.get("where"))
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if "out" in options:
            raise TypeError(
                f"{name} of a matrix cannot write to `out`, nor to an array by `+=` or the like; "
                "await the result, which is a new matrix"
            )
        if ufunc is np.matmul and method == "__call__" and not options:
            left, right = inputs
            return left @ right if isinstance(left, Operators) else right.__rmatmul__(left)
        if method != "__call__" or ufunc.signature is not None:
            instead = _INSTEAD_OF["sum"] if name == "add.reduce" else None
            self._refuse(f"NumPy's {name} cannot read it", instead)
        dtype = options.pop("dtype", None)
        if options:
            raise TypeError(f"{name} of a matrix takes only the keyword dtype, not {min(options)}")
        code = None if dtype is None else np.dtype(dtype).str
        if ufunc.nout == 1:
            return self._apply(Function(ufunc, code), *inputs)
        outputs = tuple(self._apply(Function(ufunc, code, i), *inputs) for i in range(ufunc.nout))
        mark_used(*outputs)  # The program may want only one of them.
        return outputs

    def __array_function__(
        self, function: Any, types: object, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        mark_used(*arguments, *options.values())
        if function is np.where and len(arguments) == 3:
            return self._apply(Function("where"), *arguments)
        if function in _READING_ATTRIBUTES:
            return function._implementation(*arguments, **options)
        name = function.__name__
        self._refuse(f"NumPy's {name} cannot read it", _INSTEAD_OF.get(name))

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            if name.startswith("_") or not hasattr(np.ndarray, name):
                return object.__getattribute__(self, name)
            advice = _advice(_INSTEAD_OF.get(name))
            raise AttributeError(f"a matrix is not an array, and has no {name!r}; {advice}")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        self._refuse("NumPy cannot read it")

    def __iter__(self) -> NoReturn:
        self._refuse("a loop cannot read it", "`await a[i]` for one row")

    def __float__(self) -> NoReturn:
        self._refuse("it is not a number", "`await a[i, j]` for one element")

    __complex__ = __int__ = __float__

    def __setitem__(self, key: object, value: object) -> NoReturn:
        mark_used(self, key, value)
        raise TypeError(
            "the elements of a matrix cannot be assigned; make a new matrix, as in "
            "`a = await np.where(mask, value, a)`"
        )


def mark_used(*values: object) -> None:
    """Make sure that none of the expressions among `values` warns that it was never awaited."""
    for value in values:
        if isinstance(value, Operators):
            value._mark_used()
