"""Phoenix's `mpi4py.typing`: names for annotations. Importing it does not initialize MPI."""

from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias

from phoenix.mpi._data.datatypes import Datatype
from phoenix.mpi._data.memory import BottomType, InPlaceType


class SupportsBuffer(Protocol):
    """An object that exports its memory by Python's buffer protocol."""

    def __buffer__(self, flags: int, /) -> memoryview: ...


class SupportsDLPack(Protocol):
    """An object that exports its memory by DLPack."""

    def __dlpack__(self, *, stream: Any = None) -> object: ...

    def __dlpack_device__(self) -> tuple[int, int]: ...


class SupportsCAI(Protocol):
    """An object that exports its memory by the CUDA Array Interface."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


Aint: TypeAlias = SupportsIndex
Count: TypeAlias = SupportsIndex
Displ: TypeAlias = SupportsIndex
Offset: TypeAlias = SupportsIndex
Buffer: TypeAlias = SupportsBuffer | SupportsDLPack | SupportsCAI
Bottom: TypeAlias = BottomType | None
InPlace: TypeAlias = InPlaceType | None
TypeSpec: TypeAlias = Datatype | str
BufSpec: TypeAlias = Buffer | Sequence[Any]
BufSpecB: TypeAlias = BufSpec
BufSpecV: TypeAlias = BufSpec
BufSpecW: TypeAlias = Sequence[Any]
TargetSpec: TypeAlias = Displ | Sequence[Any]

__all__ = [
    "Aint", "Bottom", "BufSpec", "BufSpecB", "BufSpecV", "BufSpecW", "Buffer", "Count", "Displ",
    "InPlace", "Offset", "SupportsBuffer", "SupportsCAI", "SupportsDLPack", "TargetSpec",
    "TypeSpec",
]  # fmt: skip
