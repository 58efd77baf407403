"""The file system as MPI-IO uses it, and the MPI error for each of the system's errors."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from phoenix.mpi._objects import errors
from phoenix.mpi._objects.errors import MPIError

# These are Open MPI's choices. Any other error is of the class ERR_IO.
_CLASSES = {
    errno.EACCES: errors.ERR_ACCESS,
    errno.EPERM: errors.ERR_ACCESS,
    errno.EDQUOT: errors.ERR_QUOTA,
    errno.EEXIST: errors.ERR_FILE_EXISTS,
    errno.EISDIR: errors.ERR_BAD_FILE,
    errno.ENAMETOOLONG: errors.ERR_BAD_FILE,
    errno.ENOENT: errors.ERR_NO_SUCH_FILE,
    errno.ENOSPC: errors.ERR_NO_SPACE,
    errno.ENOTDIR: errors.ERR_OTHER,
    errno.EROFS: errors.ERR_READ_ONLY,
    errno.ETXTBSY: errors.ERR_FILE_IN_USE,
}


class Storage:
    """The real file system. A resumable job installs a subclass that can undo and replay."""

    def absolute(self, path: str) -> str:
        return os.path.join(os.getcwd(), path) if path and not os.path.isabs(path) else path

    def open(self, path: str, flags: int) -> int:
        return os.open(path, flags, 0o666)

    def delete(self, path: str) -> None:
        os.unlink(path)

    def size(self, descriptor: int) -> int:
        return os.fstat(descriptor).st_size

    def read(self, descriptor: int, offset: int, into: memoryview, fill: Callable[[], int]) -> int:
        """Have `fill` read data that starts at `offset`, and return the number of bytes."""
        return fill()

    def changing(self, descriptor: int, offset: int) -> AbstractContextManager[None]:
        """Surrounds any change to a file, which leaves the bytes below `offset` as they are."""
        return nullcontext()


current = Storage()


def install(storage: Storage) -> None:
    global current
    current = storage


@contextmanager
def as_mpi_errors(action: str, path: str) -> Iterator[None]:
    """Turn an OSError into an MPI error that says what could not be done to which file."""
    try:
        yield
    except OSError as error:
        error_class = _CLASSES.get(error.errno or 0, errors.ERR_IO)
        raise MPIError(error_class, f"cannot {action} {path!r}: {error.strerror}") from None
