"""Phoenix's `mpi4py.util.dtlib`, which converts between NumPy dtypes and MPI datatypes."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from phoenix.mpi._data.datatypes import Datatype
from phoenix.mpi._objects.errors import unsupported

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
    return item.Dup() if count == 1 else item.Create_contiguous(count)


def to_numpy_dtype(datatype: Datatype) -> np.dtype[Any]:
    """Return a dtype with the layout of `datatype`, by retracing how that was constructed."""
    if not datatype:
        raise ValueError("a null datatype has no NumPy dtype")
    old, combiner, given = datatype.decode()
    if combiner == "NAMED":
        return np.dtype(_aligned(datatype._state.dtype))
    if combiner == "STRUCT":
        items = tuple(map(to_numpy_dtype, given["datatypes"]))
        return _fields(items, given["blocklengths"], given["displacements"], datatype)
    item = to_numpy_dtype(old)
    if combiner == "DUP":
        return item
    if combiner == "CONTIGUOUS":
        count = given["count"]
        is_text = item.kind in "SU" and old.typechar != "V"
        return np.dtype(f"{item.kind}{count}" if is_text else (item, (count,)))
    if combiner == "SUBARRAY" and given["sizes"] == given["subsizes"]:
        return np.dtype((item, tuple(given["sizes"][:: -1 if given["order"] else 1])))
    if combiner == "RESIZED" and item.fields is None:
        return _fields([item], [1], [0], datatype)
    if combiner == "RESIZED":
        items, offsets = zip(*(field[:2] for field in (item.fields or {}).values()), strict=True)
        return _fields(items, [1] * len(items), offsets, datatype)
    if combiner in ("SUBARRAY", "DARRAY"):
        raise unsupported("to_numpy_dtype for a part of an array")
    places = given.get("displacements")
    if places is None:
        places = [index * given["stride"] for index in range(given["count"])]
    lengths = given.get("blocklengths") or [given.get("blocklength")] * len(places)
    unit = 1 if combiner.startswith("H") else old.extent
    return _fields([item] * len(places), lengths, [at * unit for at in places], datatype)


def _aligned(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Add C's padding to the dtype of a value-index pair, which the datatype records as packed."""
    return np.dtype([("", dtype[0]), ("", dtype[1])], align=True) if dtype.names else dtype


def _fields(items: Any, lengths: Any, offsets: Any, datatype: Datatype) -> np.dtype[Any]:
    """Build a structured dtype with `lengths[i]` of `items[i]` at each byte offset."""
    if datatype.lb < 0 or datatype.ub < datatype.true_ub:
        raise ValueError(f"{datatype!r} reaches outside its extent, as no NumPy dtype can")
    formats = [item if n == 1 else (item, (n,)) for item, n in zip(items, lengths, strict=True)]
    names = [f"f{index}" for index in range(len(formats))]
    layout = {"names": names, "formats": formats, "offsets": offsets, "itemsize": datatype.ub}
    return np.dtype(layout)  # type: ignore[call-overload, no-any-return]
