"""`MPI.Status`, which describes a message that was received or probed."""

from __future__ import annotations

from typing import Any, Self

from phoenix.mpi._data.datatypes import BYTE, Datatype
from phoenix.mpi._objects.constants import ANY_SOURCE, ANY_TAG, UNDEFINED
from phoenix.mpi._objects.conversions import as_count, as_int
from phoenix.mpi._objects.errors import ERR_COUNT, SUCCESS, MPIError
from phoenix.mpi._objects.handles import checked_state

__all__ = ["Status"]


class Status:
    """The source, tag and size of a message, and whether its request failed or was cancelled."""

    source: int
    tag: int
    error: int
    count: int  # in bytes
    cancelled: bool

    def __new__(cls, status: Status | None = None, *_: Any, **__: Any) -> Self:
        self = super().__new__(cls)
        self.error = SUCCESS
        self._fill()
        if status is not None:
            self.__setstate__(checked_status(status).__getstate__())
        return self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Status):
            return NotImplemented
        return self.__getstate__() == other.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def Get_source(self) -> int:
        return self.source

    def Set_source(self, source: int) -> None:
        self.source = as_int(source)

    def Get_tag(self) -> int:
        return self.tag

    def Set_tag(self, tag: int) -> None:
        self.tag = as_int(tag)

    def Get_error(self) -> int:
        return self.error

    def Set_error(self, error: int) -> None:
        self.error = as_int(error)

    def Get_count(self, datatype: Datatype = BYTE) -> int:
        """Return the number of items received, or UNDEFINED if the last one is incomplete."""
        size: int = checked_state(datatype, Datatype, "datatype").size
        if not size:
            return 0
        return UNDEFINED if self.count % size else self.count // size

    def Get_elements(self, datatype: Datatype) -> int:
        checked_state(datatype, Datatype, "datatype")
        elements: int = datatype._elements(self.count)
        return elements

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        """Set the size to that of `count` basic elements, which may end partway through an item."""
        if (count := as_count(count)) < 0:
            raise MPIError(ERR_COUNT, f"the count of elements is {count}")
        size = checked_state(datatype, Datatype, "datatype").size
        whole, rest = divmod(count, datatype._elements(size)) if size else (0, 0)
        self.count = whole * size + next(
            part for part in range(size + 1) if datatype._elements(part) == rest
        )

    def Is_cancelled(self) -> bool:
        return self.cancelled

    def Set_cancelled(self, flag: bool) -> None:
        self.cancelled = bool(flag)

    def _fill(
        self,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        count: int = 0,
        is_cancelled: bool = False,
    ) -> None:
        self.source, self.tag, self.count, self.cancelled = source, tag, count, is_cancelled


def checked_status(status: Any) -> Status:
    if not isinstance(status, Status):
        raise TypeError(f"status must be an MPI.Status or None, not {type(status).__name__}")
    return status
