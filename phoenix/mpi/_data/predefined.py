"""The predefined datatypes, and the type codes that stand for them."""

import numpy as np

from phoenix.mpi._data.datatypes import BY_CODE, BY_NAME, Datatype, Type
from phoenix.mpi._data.layout import Layout, Runs, joined
from phoenix.mpi._objects.handles import predefine

# By family, "NAME:NumPy's code" and then other names for the same. The first to have a code is
# the one that the code stands for.
_TYPES = {
    "integer": """
        SIGNED_CHAR:b SHORT:h:SIGNED_SHORT INT:i:SIGNED_INT LONG:l:SIGNED_LONG
        LONG_LONG:q:SIGNED_LONG_LONG UNSIGNED_CHAR:B UNSIGNED_SHORT:H UNSIGNED:I:UNSIGNED_INT
        UNSIGNED_LONG:L UNSIGNED_LONG_LONG:Q INT8_T:i1:SINT8_T INT16_T:i2:SINT16_T
        INT32_T:i4:SINT32_T INT64_T:i8:SINT64_T UINT8_T:u1 UINT16_T:u2 UINT32_T:u4 UINT64_T:u8
        INTEGER:i:F_INT INTEGER1:i1 INTEGER2:i2 INTEGER4:i4 INTEGER8:i8 BYTE:B CHAR:S1 CHARACTER:S1
    """,
    "address": "AINT:p OFFSET:i8 COUNT:n",
    "real": """
        FLOAT16_T:e FLOAT:f:FLOAT32_T DOUBLE:d:FLOAT64_T LONG_DOUBLE:g REAL:f:F_FLOAT
        DOUBLE_PRECISION:d:F_DOUBLE REAL4:f REAL8:d REAL16:g
    """,
    "complex": """
        C_FLOAT_COMPLEX:F:C_COMPLEX C_DOUBLE_COMPLEX:D C_LONG_DOUBLE_COMPLEX:G CXX_FLOAT_COMPLEX:F
        CXX_DOUBLE_COMPLEX:D CXX_LONG_DOUBLE_COMPLEX:G COMPLEX:F:F_COMPLEX:F_FLOAT_COMPLEX
        DOUBLE_COMPLEX:D:F_DOUBLE_COMPLEX COMPLEX8:F COMPLEX16:D COMPLEX32:G
    """,
    "logical": """
        C_BOOL:?:BOOL CXX_BOOL:? LOGICAL:i:F_BOOL LOGICAL1:? LOGICAL2:i2 LOGICAL4:i4 LOGICAL8:i8
    """,
    "opaque": "WCHAR:U1 PACKED:B",
}
_PAIRS = ("SHORT", "INT", "LONG", "FLOAT", "DOUBLE", "LONG_DOUBLE")
_ABSENT = ("BFLOAT16_T", "INTEGER16", "LOGICAL16", "REAL2", "COMPLEX4")
_OTHER_CODES = {
    "b1": "?", "f2": "e", "f4": "f", "f8": "d", "f16": "g", "c8": "F", "c16": "D", "c32": "G",
    "Zf": "F", "Zd": "D", "Zg": "G", "N": "L", "P": "L", "c": "S1", "a": "S1",
    "S": "S1", "s": "S1", "1s": "S1", "U": "U1", "u": "u2", "1u": "u2", "w": "U1", "1w": "U1",
    "M": "i8", "M8": "i8", "m": "i8", "m8": "i8",
}  # fmt: skip


def _define(name: str, state: Type, dtype: np.dtype[np.generic], family: str) -> Datatype:
    state.is_committed, state.dtype, state.family, state.basic = True, dtype, family, state
    BY_NAME[name] = predefine(Datatype._around(state), name)
    return BY_NAME[name]


def _define_all() -> None:
    for family, entries in _TYPES.items():
        for name, code, *aliases in (entry.split(":") for entry in entries.split()):
            dtype = np.dtype("p" if code == "n" else code)
            shape = Layout(Runs.of([0], [dtype.itemsize]), 0, dtype.itemsize, dtype.alignment)
            BY_CODE.setdefault(code, _define(name, Type(shape), dtype, family))
            BY_NAME.update(dict.fromkeys(aliases, BY_NAME[name]))
    index = BY_NAME["INT"]._state
    for name in _PAIRS:
        value = BY_NAME[name]._state
        shape = joined([value.layout, index.layout.shifted(max(value.size, index.size))]).padded()
        dtype = np.dtype([("value", value.dtype), ("index", index.dtype)])
        _define(f"{name}_INT", Type(shape, [(value, 1), (index, 1)]), dtype, "pair")
    BY_NAME["TWOINT"] = BY_NAME["INT_INT"]
    BY_NAME["TWOINT"].name = "MPI_2INT"
    BY_NAME["LONG_LONG"].name = "MPI_LONG_LONG_INT"
    BY_NAME["C_COMPLEX"].name = "MPI_C_COMPLEX"
    BY_NAME["DATATYPE_NULL"] = predefine(Datatype(), "DATATYPE_NULL")
    BY_NAME.update({name: Datatype() for name in _ABSENT})
    BY_CODE.update({code: BY_CODE[same] for code, same in _OTHER_CODES.items()})


_define_all()
globals().update(BY_NAME)
BYTE = BY_NAME["BYTE"]
DATATYPE_NULL = BY_NAME["DATATYPE_NULL"]
_typedict = BY_CODE  # private in mpi4py, and yet widely used

__all__ = ["_typedict"]
__all__ += list(BY_NAME)
