"""The portable data representation "external32", in which every number is big-endian.

Only types that have the same size there as in memory are converted, so that converting is just
reversing bytes, and a view means the same as in the native representation.
"""

import sys

import numpy as np

from phoenix.mpi._data.layout import DatatypeState, Integers
from phoenix.mpi._objects.errors import ERR_CONVERSION, MPIError

# The predefined types that have another size or format in external32, and what to use instead.
_OTHER_FORMS = {"LONG": "INT64_T", "UNSIGNED_LONG": "UINT64_T", "WCHAR": "UINT32_T"}
_LONG_DOUBLES = {"g": "DOUBLE", "G": "C_DOUBLE_COMPLEX"}  # by NumPy's type code


def check_type(datatype: DatatypeState) -> None:
    """Raise unless all the elements of a datatype can be converted."""
    for part in {part for part, _ in datatype.parts}:
        check_type(part)
    if datatype.dtype is not None and not datatype.parts:
        instead = _OTHER_FORMS.get(datatype.constant) or _LONG_DOUBLES.get(datatype.dtype.char)
        if instead:
            raise MPIError(
                ERR_CONVERSION,
                f"MPI.{datatype.constant} has another form in external32, to which phoenix.mpi "
                f"does not convert; use MPI.{instead}, as in [buf, MPI.{instead}]",
            )


def check_filetype(datatype: DatatypeState) -> None:
    """Also refuse padding for alignment, since external32 has none and the extent would differ."""
    check_type(datatype)
    layout = datatype.layout
    if not layout.is_resized and layout.lb + layout.extent > layout.runs.bounds[1]:
        text = "this filetype ends in padding, which external32 lacks; give its extent explicitly"
        raise MPIError(ERR_CONVERSION, f"{text} with Create_resized")


def converted(packed: memoryview, datatype: DatatypeState) -> memoryview:
    """Convert packed items to external32, or back. A last element that is cut short is dropped."""
    if sys.byteorder == "big" or not len(packed):
        return packed
    data = np.frombuffer(packed, np.uint8)
    if datatype.basic is not None and not datatype.basic.parts:
        width = _width(datatype.basic)
        return data[: len(data) - len(data) % width].view(f"u{width}").byteswap().data.cast("B")
    order = _byte_order(datatype)
    whole = len(data) - len(data) % len(order)
    rest = order[: len(data) - whole]
    rest = rest[np.logical_and.accumulate(rest < len(rest))]
    items = data[:whole].reshape(-1, len(order))[:, order]
    return np.concatenate([items.ravel(), data[whole + rest]]).data


def _width(basic: DatatypeState) -> int:
    """The size of each number in a predefined type, of which a complex type has two."""
    return basic.size // 2 if basic.family == "complex" else basic.size


def _byte_order(datatype: DatatypeState) -> Integers:
    """For each byte of a converted item, the byte of the packed item that it comes from."""
    if not datatype.parts:
        return np.arange(datatype.size).reshape(-1, _width(datatype))[:, ::-1].ravel()
    orders, start = [], 0
    for part, count in datatype.parts:
        orders.append(np.add.outer(start + np.arange(count) * part.size, _byte_order(part)).ravel())
        start += count * part.size
    return np.concatenate(orders)
