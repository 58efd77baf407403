"""Matrices in files. Readers go by a file's content, and writers by its name."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from phoenix._tags import stored_as
from phoenix.errors import MatrixFileError
from phoenix.linalg._files import binary, market, table
from phoenix.linalg._files.sink import Sink, create_matrix
from phoenix.linalg._files.source import Origin, Source, local_memory_bytes
from phoenix.linalg._files.streams import Text, damage_reported, open_bytes

__all__ = ["MatrixFileError", "Sink", "Source", "create_matrix", "open_matrix", "read_array"]

_ARCHIVE_MEMBER = re.compile(r"(.+\.npz(?:\.(?:gz|bz2|xz))?):(.+)", re.I)
_FOREIGN_FORMATS = {
    b"MATLAB ": "a MATLAB file",
    b"\x89HDF": "an HDF5 file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"version https://git-lfs": "a Git LFS pointer",
}


def open_matrix(path: str | os.PathLike[str], max_bytes: int | None = None) -> Source:
    """Open a matrix for reading in stripes, unless it would take over `max_bytes` as a dense one.

    `system.npz:A` names one array of an archive.
    """
    name, member = os.fspath(path), None
    if not os.path.exists(name) and (match := _ARCHIVE_MEMBER.fullmatch(name)):
        name, member = match.groups()
    origin = Origin(os.fspath(path), max_bytes)
    with contextlib.ExitStack() as files, damage_reported(origin):
        stream = open_bytes(Path(name).expanduser(), files)
        head = stream.read(512)
        stream.seek(0)
        if head.startswith(b"\x93NUMPY"):
            return binary.open_npy(origin, stream, files)
        if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return binary.open_npz(origin, stream, files, member)
        for magic, kind in _FOREIGN_FORMATS.items():
            if head.startswith(magic):
                raise origin.error(f"this is {kind}; save the matrix as .npy, .mtx or .csv")
        if head[257:262] == b"ustar":
            raise origin.error("this is a tar archive; unpack it and name the matrix's file")
        if name.lower().endswith((".npy", ".npz")):
            raise origin.error("this does not start as NumPy's files do; check how it was written")
        text = Text(origin, stream)
        if market.has_banner(text) or re.search(r"(?i)\.(mtx|mm)(\.(gz|bz2|xz))?$", name):
            return market.read(origin, text)
        return table.read(origin, text)


@stored_as("phoenix.linalg.files:read_array")
def read_array(path: str | os.PathLike[str]) -> NDArray[Any]:
    """The whole of a file. A vector, or a table of one row or column, has one dimension."""
    with contextlib.closing(open_matrix(path, local_memory_bytes())) as source:
        array = source.read(slice(None), slice(None))
        return array.ravel() if source.is_vector or source.is_one_line else array
