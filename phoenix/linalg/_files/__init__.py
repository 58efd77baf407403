"""Reads and writes matrix files, on one peer.

A file to be read is recognised by its content. A file to be written gets the format of its suffix.
"""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from phoenix._runtime.host.free_memory import local_memory_bytes
from phoenix._tags import stored_as
from phoenix.errors import MatrixFileError
from phoenix.linalg._files import delimited, harwell_boeing, matrix_market, npy
from phoenix.linalg._files.reader import (
    InputFile,
    MatrixReader,
    TextLines,
    open_bytes,
    reporting_damage,
)
from phoenix.linalg._files.writer import MatrixWriter, create_matrix

__all__ = [
    "MatrixFileError",
    "MatrixReader",
    "MatrixWriter",
    "create_matrix",
    "open_matrix",
    "read_array",
]

_ARCHIVE_MEMBER = re.compile(r"(.+\.npz(?:\.(?:gz|bz2|xz))?):(.+)", re.I)
_FOREIGN_FORMATS = {
    b"MATLAB ": "a MATLAB file",
    b"\x89HDF": "an HDF5 file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"version https://git-lfs": "a Git LFS pointer",
}


def open_matrix(path: str | os.PathLike[str], max_bytes: int | None = None) -> MatrixReader:
    """Open a matrix file for reading in stripes.

    The file is refused if its matrix would take over `max_bytes` when dense. A path such as
    `system.npz:A` names one array of an archive.
    """
    name, member = os.fspath(path), None
    if not os.path.exists(name) and (match := _ARCHIVE_MEMBER.fullmatch(name)):
        name, member = match.groups()
    file = InputFile(os.fspath(path), max_bytes)
    with contextlib.ExitStack() as cleanup, reporting_damage(file):
        stream = open_bytes(Path(name).expanduser(), cleanup)
        head = stream.read(512)
        stream.seek(0)
        if head.startswith(b"\x93NUMPY"):
            return npy.open_npy(file, stream, cleanup)
        if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return npy.open_npz(file, stream, cleanup, member)
        for magic, kind in _FOREIGN_FORMATS.items():
            if head.startswith(magic):
                raise file.error(f"this is {kind}; save the matrix as .npy, .mtx or .csv")
        if head[257:262] == b"ustar":
            raise file.error("this is a tar archive; unpack it and name the matrix's file")
        if name.lower().endswith((".npy", ".npz")):
            raise file.error("this does not start as NumPy's files do; check how it was written")
        text = TextLines(file, stream)
        if matrix_market.has_banner(text) or re.search(r"(?i)\.(mtx|mm)(\.(gz|bz2|xz))?$", name):
            return matrix_market.read(file, text)
        if harwell_boeing.has_header(text):
            return harwell_boeing.read(file, text)
        return delimited.read(file, text)


@stored_as("phoenix.linalg.files:read_array")
def read_array(path: str | os.PathLike[str]) -> NDArray[Any]:
    """Read a whole matrix file into a NumPy array, on this peer alone.

    A vector, or a table with a single row or column, gives a one-dimensional array.
    """
    with contextlib.closing(open_matrix(path, local_memory_bytes())) as reader:
        array = reader.read(slice(None), slice(None))
        return array.ravel() if reader.is_vector or reader.is_one_line else array
