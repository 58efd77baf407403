"""Writes a matrix file in stripes, atomically.

The data goes to a temporary file, which is renamed when it is complete.
"""

import contextlib
import gzip
import os
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import DTypeLike, NDArray

from phoenix.errors import MatrixFileError

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": " "}
_SUFFIXES = (".npy", ".npz", ".mtx", *_DELIMITERS)


class MatrixWriter:
    """A matrix file that is being written. Finish with `commit` or `abort`.

    `write` takes stripes in order: of whole rows if `by_rows`, and otherwise of whole columns.
    """

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        name = Path(path.name.lower())
        is_compressed = name.suffix == ".gz"
        self._suffix = Path(name.stem).suffix if is_compressed else name.suffix
        if self._suffix not in _SUFFIXES:
            raise MatrixFileError(
                f"{path}: the name must end in one of {', '.join(_SUFFIXES)}, perhaps with .gz"
            )
        self.by_rows = self._suffix != ".mtx"
        self._shape = (shape[0], shape[1] if len(shape) > 1 else 1)
        self._dtype = dtype
        self._written = 0
        self._path = Path(os.path.realpath(path))  # replace a link's target, not the link
        self._partial = self._path.with_name(f".{path.name[:80]}.{os.urandom(4).hex()}.partial")
        self._wrappers = contextlib.ExitStack()
        try:
            self._file = self._partial.open("xb")
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        self._stream: IO[bytes] | gzip.GzipFile = self._file
        with self._aborted_on_error():
            if is_compressed:
                self._stream = gzip.GzipFile("", "wb", 6, self._file, mtime=0)
                self._wrappers.enter_context(self._stream)
            self._write_header(shape)

    def _write_header(self, shape: tuple[int, ...]) -> None:
        if self._suffix == ".npz":
            target: Any = self._stream
            if isinstance(target, gzip.GzipFile):
                # GzipFile claims to be seekable but cannot go back. Given an object without `seek`,
                # zipfile only appends.
                target = SimpleNamespace(write=target.write, flush=target.flush)
            archive = self._wrappers.enter_context(zipfile.ZipFile(target, "w"))
            member = archive.open("arr_0.npy", "w", force_zip64=True)
            self._stream = self._wrappers.enter_context(member)
        if self._suffix in (".npy", ".npz"):
            header = {"descr": self._dtype.str, "fortran_order": False, "shape": shape}
            npy_format.write_array_header_1_0(self._stream, header)
        elif self._suffix == ".mtx":
            field = "complex" if self._dtype.kind == "c" else "real"
            banner = f"%%MatrixMarket matrix array {field} general"
            self._stream.write(f"{banner}\n{self._shape[0]} {self._shape[1]}\n".encode())

    def write(self, rows: slice, cols: slice, block: NDArray[Any]) -> None:
        spans = range(self._shape[0])[rows], range(self._shape[1])[cols]
        along, across = spans if self.by_rows else spans[::-1]
        with self._aborted_on_error():
            if along.start != self._written or len(across) != self._shape[self.by_rows]:
                raise ValueError(f"expected the whole stripe that starts at {self._written}")
            if block.shape != tuple(map(len, spans)):
                raise ValueError(f"a block of shape {block.shape} does not fill {spans}")
            lines = block if self.by_rows else block.T
            lines = lines.astype(self._dtype, order="C", casting="same_kind", copy=False)
            if self._suffix in (".npy", ".npz"):
                self._stream.write(lines.reshape(-1).view(np.uint8).data)
            else:
                for line in lines:
                    self._stream.write(self._format_line(line.tolist()).encode() + b"\n")
            self._written += len(along)

    def _format_line(self, numbers: list[Any]) -> str:
        """Format a row or column as text, with the fewest digits that read back exactly."""
        is_complex = self._dtype.kind == "c"
        if self._suffix == ".mtx":
            return "\n".join(f"{x.real} {x.imag}" if is_complex else str(x) for x in numbers)
        cells = (f"{x.real}{x.imag:+}j" if is_complex else str(x) for x in numbers)
        return _DELIMITERS[self._suffix].join(cells)

    def commit(self) -> None:
        """Sync the complete file to disk, and give it its real name."""
        with self._aborted_on_error():
            if self._written != (total := self._shape[not self.by_rows]):
                raise ValueError(f"only {self._written} of {total} rows or columns were written")
            self._wrappers.close()
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(self._path, self._partial)
            os.replace(self._partial, self._path)

    def abort(self) -> None:
        """Remove the temporary file, leaving any older file alone. Does nothing after `commit`."""
        for close in (self._wrappers.close, self._file.close):
            with contextlib.suppress(OSError):  # a full disk fails the last flush too
                close()
        self._partial.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _aborted_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort()
            raise


def create_matrix(
    path: str | os.PathLike[str], shape: tuple[int, ...], dtype: DTypeLike
) -> MatrixWriter:
    """Start writing a file in the format of its suffix. For a vector, `shape` has one element."""
    return MatrixWriter(Path(path).expanduser(), tuple(map(int, shape)), np.dtype(dtype))
