"""`MPI.Exception`, and MPI's error codes, classes and strings, with Open MPI's numbers."""

from __future__ import annotations

import functools
from typing import Any

from phoenix.errors import UsageError
from phoenix.mpi._objects.conversions import as_int, as_text

SUCCESS, ERR_BUFFER, ERR_COUNT, ERR_TYPE, ERR_TAG, ERR_COMM, ERR_RANK, ERR_REQUEST = range(8)
ERR_ROOT, ERR_GROUP, ERR_OP, ERR_TOPOLOGY, ERR_DIMS, ERR_ARG, ERR_UNKNOWN = range(8, 15)
ERR_TRUNCATE, ERR_OTHER, ERR_INTERN, ERR_IN_STATUS, ERR_PENDING, ERR_ACCESS = range(15, 21)
ERR_AMODE, ERR_ASSERT, ERR_BAD_FILE, ERR_BASE, ERR_CONVERSION, ERR_DISP = range(21, 27)
ERR_DUP_DATAREP, ERR_FILE_EXISTS, ERR_FILE_IN_USE, ERR_FILE, ERR_INFO_KEY = range(27, 32)
ERR_INFO_NOKEY, ERR_INFO_VALUE, ERR_INFO, ERR_IO, ERR_KEYVAL, ERR_LOCKTYPE = range(32, 38)
ERR_NAME, ERR_NO_MEM, ERR_NOT_SAME, ERR_NO_SPACE, ERR_NO_SUCH_FILE, ERR_PORT = range(38, 44)
ERR_QUOTA, ERR_READ_ONLY, ERR_RMA_CONFLICT, ERR_RMA_SYNC, ERR_SERVICE, ERR_SIZE = range(44, 50)
ERR_SPAWN, ERR_UNSUPPORTED_DATAREP, ERR_UNSUPPORTED_OPERATION, ERR_WIN = range(50, 54)
ERR_RMA_RANGE, ERR_RMA_ATTACH, ERR_RMA_FLAVOR, ERR_RMA_SHARED = range(68, 72)
ERR_PROC_ABORTED, ERR_PROC_FAILED, ERR_PROC_FAILED_PENDING, ERR_REVOKED = range(74, 78)
ERR_SESSION, ERR_VALUE_TOO_LARGE = 78, 79
ERR_ABI = ERR_ERRHANDLER = ERR_LASTCODE = 92

_NAMES = {code: f"MPI_{name}" for name, code in globals().items() if name.startswith("ERR_")}
_MEANINGS = {
    ERR_BUFFER: "invalid buffer pointer",
    ERR_COUNT: "invalid count argument",
    ERR_TYPE: "invalid datatype",
    ERR_COMM: "invalid communicator",
    ERR_OP: "invalid reduce operation",
    ERR_TOPOLOGY: "invalid communicator topology",
    ERR_DIMS: "invalid topology dimension",
    ERR_ARG: "invalid argument of some other kind",
    ERR_UNKNOWN: "unknown error",
    ERR_TRUNCATE: "message truncated",
    ERR_OTHER: "known error not in list",
    ERR_INTERN: "internal error",
    ERR_IN_STATUS: "error code in status",
    ERR_PENDING: "pending request",
    ERR_DISP: "invalid displacement",
    ERR_NO_MEM: "out of memory",
    ERR_NOT_SAME: "objects are not identical",
    ERR_RMA_SYNC: "error executing rma sync",
    ERR_RMA_RANGE: "invalid RMA address range",
    ERR_UNSUPPORTED_OPERATION: "operation not supported",
    ERR_RMA_ATTACH: "could not attach RMA segment",
    ERR_RMA_FLAVOR: "invalid type of window",
    ERR_RMA_SHARED: "memory cannot be shared",
    ERR_INFO_NOKEY: "unknown key for given info object",
    ERR_WIN: "invalid window",
    ERR_ACCESS: "invalid access mode",
    ERR_AMODE: "invalid amode argument",
    ERR_BAD_FILE: "bad file",
    ERR_FILE_EXISTS: "file exists already",
    ERR_IO: "input/output error",
    ERR_NO_SPACE: "no space left on device",
    ERR_NO_SUCH_FILE: "no such file or directory",
    ERR_READ_ONLY: "file is read only",
    ERR_UNSUPPORTED_DATAREP: "data representation not supported",
}
_strings = {SUCCESS: "MPI_SUCCESS: no errors"} | {
    code: f"{name}: {_MEANINGS.get(code, 'invalid ' + name[8:].lower().replace('_', ' '))}"
    for code, name in _NAMES.items()
}
_classes = {code: code for code in _strings}


@functools.total_ordering
class MPIError(UsageError, RuntimeError):
    """The class that programs know as `MPI.Exception`.

    It compares equal to its error code. Its text is MPI's error string, followed by `detail`, which
    says what happened.
    """

    def __init__(self, ierr: int = SUCCESS, detail: str = "") -> None:
        code = as_int(ierr)
        self._code = ERR_UNKNOWN if code < SUCCESS else code
        self.detail = detail
        super().__init__(self._code)

    def __str__(self) -> str:
        return f"{self.error_string}: {self.detail}" if self.detail else self.error_string

    def __repr__(self) -> str:
        return f"MPI.Exception({self._code})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._code, self.detail)

    def __int__(self) -> int:
        return self._code

    def __bool__(self) -> bool:
        return self._code != SUCCESS

    def __hash__(self) -> int:
        return hash(self._code)

    def __eq__(self, other: object) -> bool:
        return self._code == (other._code if isinstance(other, MPIError) else other)

    def __lt__(self, other: int | MPIError) -> bool:
        return self._code < (other._code if isinstance(other, MPIError) else other)

    def Get_error_code(self) -> int:
        return self._code

    def Get_error_class(self) -> int:
        return _classes.get(self._code, ERR_UNKNOWN)

    def Get_error_string(self) -> str:
        return _strings.get(self._code, _strings[ERR_UNKNOWN])

    error_code = property(Get_error_code)
    error_class = property(Get_error_class)
    error_string = property(Get_error_string)


class Unsupported(MPIError, NotImplementedError):
    """The error for a feature that is left out.

    mpi4py raises NotImplementedError for what its MPI library lacks, so programs may catch either
    base class.
    """


Exception = MPIError
MPIError.__name__ = MPIError.__qualname__ = "Exception"


def _rebuild(code: int, detail: str) -> MPIError:
    """Rebuild a pickled exception. Pickles hold this name."""
    return MPIError(code, detail)


def not_a_rank(rank: int, size: int, error_class: int = ERR_RANK) -> MPIError:
    text = f"{rank} is not a rank of this communicator, which has 0 to {size - 1}"
    return MPIError(error_class, text)


def unsupported(name: str) -> MPIError:
    return Unsupported(
        ERR_UNSUPPORTED_OPERATION,
        f"phoenix.mpi leaves out {name}; docs/reference/mpi.md lists what is supported",
    )


def last_used_code() -> int:
    return max(_classes)


def Get_error_class(errorcode: int) -> int:
    return _classes[_checked_code(errorcode)]


def Get_error_string(errorcode: int) -> str:
    return _strings[_checked_code(errorcode)]


def Add_error_class() -> int:
    code = last_used_code() + 1
    _classes[code], _strings[code] = code, ""
    return code


def Add_error_code(errorclass: int) -> int:
    code = last_used_code() + 1
    _classes[code], _strings[code] = _checked_code(errorclass), ""
    return code


def Add_error_string(errorcode: int, string: str) -> None:
    if _checked_code(errorcode) <= ERR_LASTCODE:
        raise MPIError(ERR_ARG, f"error code {errorcode} is predefined; use Add_error_code")
    _strings[int(errorcode)] = as_text(string)


def _checked_code(errorcode: int) -> int:
    if as_int(errorcode) not in _classes:
        raise MPIError(ERR_ARG, f"there is no error code {errorcode}")
    return int(errorcode)


__all__ = [
    "SUCCESS",
    "Add_error_class",
    "Add_error_code",
    "Add_error_string",
    "Exception",
    "Get_error_class",
    "Get_error_string",
]
__all__ += [name for name in dir() if name.startswith("ERR_")]
