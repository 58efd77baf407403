"""What the readers of all formats share: their interface, their errors, and input streams.

The streams hide a file's compression, text encoding and line endings.
"""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import shutil
import tempfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phoenix import _limits
from phoenix.errors import MatrixFileError
from phoenix.linalg._validation import working_dtype

# A line's number, counted from 1, and its text.
Line: TypeAlias = tuple[int, str]

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_DOS_END_OF_FILE = "\x1a"


@dataclass(frozen=True)
class InputFile:
    """The name of the file being read, for errors, and the most memory that its matrix may take."""

    name: str
    max_bytes: int | None

    def error(self, problem: str, line: int | None = None) -> MatrixFileError:
        where = self.name if line is None else f"{self.name}, line {line}"
        return MatrixFileError(f"{where}: {problem}")

    def check_size(self, shape: tuple[int, int], dtype: Any, line: int | None = None) -> None:
        """Raise MatrixFileError if a dense matrix of this shape is empty or too large."""
        rows, columns = shape
        if min(shape) < 1:
            raise self.error(f"the matrix is empty ({rows} x {columns})", line)
        needed = rows * columns * np.dtype(dtype).itemsize
        available = np.iinfo(np.intp).max if self.max_bytes is None else self.max_bytes
        if needed > available:
            raise self.error(
                f"a dense {rows} x {columns} matrix of {np.dtype(dtype)} takes {_amount(needed)} "
                f"of memory, and there is room for {_amount(available)}",
                line,
            )


def _amount(size: int) -> str:
    return f"{size / _limits.GIB:,.1f} GiB" if size >= _limits.GIB else f"{size:,} bytes"


class MatrixReader(ABC):
    """An open matrix file, from which rectangles can be read. A vector counts as one column."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]  # real or complex, single or double, in this machine's byte order
    by_rows: bool  # whether stripes of whole rows, rather than of whole columns, are cheap
    is_vector = False
    is_one_line = False  # a table of one row, which is also how people type a vector

    def read(self, rows: slice, cols: slice) -> NDArray[Any]:
        """Return this rectangle of the matrix as a new array."""
        row_range, column_range = range(self.shape[0])[rows], range(self.shape[1])[cols]
        if row_range.step != 1 or column_range.step != 1:
            raise ValueError("a file is read in contiguous rectangles")
        return self._read(row_range, column_range)

    @abstractmethod
    def _read(self, rows: range, columns: range) -> NDArray[Any]: ...

    def close(self) -> None:  # noqa: B027 (only some sources keep their file open)
        pass


class DenseReader(MatrixReader):
    """Reads from a matrix that has been parsed into memory as a whole."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self.shape = (array.shape[0], array.shape[1])
        self.dtype = array.dtype
        self.by_rows = array.flags.c_contiguous

    def _read(self, rows: range, columns: range) -> NDArray[Any]:
        return self._array[rows.start : rows.stop, columns.start : columns.stop].copy("K")


class SparseReader(MatrixReader):
    """Reads from (row, column, value) triplets, making one dense rectangle at a time.

    Values that are listed for the same position are summed.
    """

    by_rows = False

    def __init__(
        self,
        shape: tuple[int, int],
        rows: NDArray[Any],
        columns: NDArray[Any],
        values: NDArray[Any],
    ) -> None:
        self.shape = shape
        self.dtype = working_dtype(values.dtype)
        order = np.argsort(columns, kind="stable")
        self._rows, self._columns = rows[order], columns[order]
        self._values = values[order].astype(self.dtype, copy=False)

    @classmethod
    def from_scipy(cls, matrix: Any) -> "SparseReader":
        entries = matrix.tocoo()
        rows, columns = entries.row.astype(np.intp), entries.col.astype(np.intp)
        return cls(matrix.shape, rows, columns, entries.data)

    def _read(self, rows: range, columns: range) -> NDArray[Any]:
        part = slice(*np.searchsorted(self._columns, (columns.start, columns.stop)))
        i, j = self._rows[part] - rows.start, self._columns[part] - columns.start
        inside = (i >= 0) & (i < len(rows))
        block = np.zeros((len(rows), len(columns)), self.dtype, order="F")
        np.add.at(block, (i[inside], j[inside]), self._values[part][inside])
        return block


def open_bytes(path: Path, cleanup: contextlib.ExitStack) -> IO[bytes]:
    """Open a file as a seekable stream of its decompressed bytes. `cleanup` will close it.

    A pipe is first copied to a temporary file.
    """
    stream: IO[bytes] = cleanup.enter_context(path.open("rb"))
    if not stream.seekable():
        pipe, stream = stream, cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(pipe, stream)
        stream.seek(0)
    head = stream.read(8)
    stream.seek(0)
    for magic, decompress in _DECOMPRESSORS.items():
        if head.startswith(magic):
            stream = cleanup.enter_context(decompress(stream))
    return stream


@contextlib.contextmanager
def reporting_damage(file: InputFile) -> Iterator[None]:
    """Turn the errors of a truncated or corrupt archive into MatrixFileError."""
    try:
        yield
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        # gzip and bz2 report bad data as an OSError without a number.
        if getattr(error, "errno", None) is not None:
            raise
        raise file.error(f"the file is cut short or damaged ({error})") from error


class TextLines:
    """The numbered lines of a text file, without blank ones. Each iteration starts from the top."""

    def __init__(self, file: InputFile, stream: IO[bytes]) -> None:
        self.file = file
        head = stream.read(4)
        stream.seek(0)
        # JSON's rule tells UTF-8, UTF-16 and UTF-32 apart, with or without a byte order mark. Only
        # titles, labels and comments can be in a legacy encoding, and those are discarded.
        self._text = io.TextIOWrapper(stream, json.detect_encoding(head), errors="replace")

    def __iter__(self) -> Iterator[Line]:
        self._text.seek(0)
        for number, line in enumerate(iter(self._text.readline, ""), 1):
            if "\0" in line:
                raise self.file.error(
                    "this is not text, nor a binary format that Phoenix reads (.npy, .npz)", number
                )
            line = line.rstrip("\n" + _DOS_END_OF_FILE).lstrip("\ufeff")
            if line and not line.isspace():
                yield number, line


def batches(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """Group lines into batches that are large enough for NumPy to parse quickly."""
    batch: list[Line] = []
    size = 0
    for line in lines:
        batch.append(line)
        size += len(line[1])
        if size >= _limits.TEXT_BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
