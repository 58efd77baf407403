"""Phoenix's `mpi4py.util.dtlib`, which converts between NumPy dtypes and MPI datatypes."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from phoenix.mpi._data.datatypes import Datatype

__all__ = ["from_numpy_dtype", "to_numpy_dtype"]


def from_numpy_dtype(dtype: DTypeLike) -> Datatype:
    """Return a new datatype with the layout of `dtype`. The caller commits and frees it."""
    dtype = np.dtype(dtype)
    if dtype.hasobject or not dtype.isnative:
        raise ValueError(f"MPI has no datatype for {dtype}, which holds objects or swapped bytes")
    if dtype.fields is not None:
        fields = [dtype.fields[name] for name in dtype.names or ()]
        types = [from_numpy_dtype(field[0]) for field in fields]
        struct = Datatype.Create_struct([1] * len(fields), [field[1] for field in fields], types)
        return struct.Create_resized(0, dtype.itemsize)
    if dtype.subdtype is not None:
        item, shape = from_numpy_dtype(dtype.subdtype[0]), dtype.subdtype[1]
        if len(shape) == 1:
            return item.Create_contiguous(shape[0])
        return item.Create_subarray(shape, shape, [0] * len(shape))
    item = Datatype.fromcode("B" if dtype.kind == "V" else dtype.char)
    count = dtype.itemsize // item.size
    return item.Dup() if count == 1 else item.Create_contiguous(count).Commit()


def to_numpy_dtype(datatype: Datatype) -> np.dtype[Any]:
    """Return a dtype with the layout of `datatype`, by retracing how that was constructed."""
    if not isinstance(datatype, Datatype):
        raise TypeError(f"datatype must be an MPI.Datatype, not {type(datatype).__name__}")
    if not datatype:
        raise ValueError("a null datatype has no NumPy dtype")
    old, combiner, given = datatype.decode()
    if combiner == "NAMED":
        return _predefined(datatype._state.dtype)
    if combiner == "DUP":
        return to_numpy_dtype(old)
    if combiner == "CONTIGUOUS":
        return np.dtype((to_numpy_dtype(old), (given["count"],)))
    if combiner == "SUBARRAY" and given["sizes"] == given["subsizes"]:
        shape = given["sizes"][:: -1 if given["order"] else 1]
        return np.dtype((to_numpy_dtype(old), tuple(shape)))
    return _record(_fields_of(datatype), datatype)


def _predefined(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.names:  # a value-index pair, which the datatype records without C's padding
        return np.dtype([("", dtype[0]), ("", dtype[1])], align=True)
    return np.dtype("c") if dtype.kind == "S" else dtype


def _fields_of(datatype: Datatype) -> list[tuple[Any, int]]:
    """Return the format and the byte offset of each field of the record for `datatype`."""
    old, combiner, given = datatype.decode()
    if combiner == "STRUCT":
        items = map(to_numpy_dtype, given["datatypes"])
        blocks = zip(items, given["blocklengths"], given["displacements"], strict=True)
        return [(item if length == 1 else (item, (length,)), at) for item, length, at in blocks]
    if combiner == "RESIZED":
        # A struct's own extent does not matter here, and may be one that no dtype can have.
        if old.decode()[1] == "STRUCT":
            return _fields_of(old)
        item = to_numpy_dtype(old)
        if item.fields is None:
            return [(item, 0)]
        return [(field[0], field[1]) for field in item.fields.values()]
    if combiner in ("SUBARRAY", "DARRAY"):
        raise ValueError(f"{datatype!r} is a part of an array, and so has no NumPy dtype")
    places = given.get("displacements")
    if places is None:
        places = [index * given["stride"] for index in range(given["count"])]
    lengths = given.get("blocklengths") or [given.get("blocklength")] * len(places)
    item, unit = to_numpy_dtype(old), 1 if combiner.startswith("H") else old.extent
    return [((item, (length,)), at * unit) for length, at in zip(lengths, places, strict=True)]


def _record(fields: list[tuple[Any, int]], datatype: Datatype) -> np.dtype[Any]:
    """Build a structured dtype, which is marked as aligned if a C compiler could have made it."""
    if datatype.lb < 0 or datatype.ub < datatype.true_ub:
        raise ValueError(f"{datatype!r} reaches outside its extent, as no NumPy dtype can")
    layout: Any = {
        "names": [f"f{index}" for index in range(len(fields))],
        "formats": [format for format, _ in fields],
        "offsets": [offset for _, offset in fields],
        "itemsize": datatype.ub,
    }
    plain: np.dtype[Any] = np.dtype(layout)
    items = [plain[index].base for index in range(len(fields))]
    if all(item.isalignedstruct for item in items if item.names is not None):
        with contextlib.suppress(ValueError):  # an offset or the size is not aligned
            return np.dtype(layout, align=True)  # type: ignore[no-any-return]
    return plain
