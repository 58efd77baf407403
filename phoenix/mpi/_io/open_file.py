"""`FileState`: one rank's side of an open file, with its view, its pointers and its accesses."""

from __future__ import annotations

import fcntl
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from phoenix.mpi._communicators.comm import Intracomm
from phoenix.mpi._communicators.data_movement import allgather_values
from phoenix.mpi._data.memory import NO_BYTES
from phoenix.mpi._data.typed_buffer import TypedBuffer
from phoenix.mpi._io import external32, runs, storage, two_phase
from phoenix.mpi._io.storage import as_mpi_errors
from phoenix.mpi._io.view import LARGEST_OFFSET, View
from phoenix.mpi._objects import constants, errors
from phoenix.mpi._objects.errors import MPIError
from phoenix.mpi._objects.handles import ERRORS_RETURN, State

CLOSED = -1

_ACCESS_FLAGS = {
    constants.MODE_RDONLY: os.O_RDONLY,
    constants.MODE_WRONLY: os.O_WRONLY,
    constants.MODE_RDWR: os.O_RDWR,
}
_ADVANCE, _ANSWER = range(2)  # the kinds of message about the shared pointer
# The system's locks belong to the process, so they do not keep its threads apart.
_atomic_access = threading.RLock()


class FileState(State):
    """The file behind a `File` handle. `comm` is a duplicate that only this file uses.

    Both pointers are positions in the view's data. Rank 0 keeps the shared one, and answers for it
    as the target of a window does, even while its program computes. Checkpoints store the
    attributes by name.
    """

    def __init__(self, comm: Intracomm, path: str = "", amode: int = 0) -> None:
        self.comm, self.context = comm, comm._context
        self.path, self.amode, self.descriptor = path, amode, CLOSED
        self.hints: dict[str, str] = {}
        self.errhandler = ERRORS_RETURN
        self.is_atomic = False
        self.view = View()
        self.pointer = self.shared_pointer = 0
        self.split_call: tuple[str, int] | None = None  # the name and count of one that has begun
        self._request_numbers = itertools.count()
        self._answers: dict[int, int] = {}
        self.context.driver.listen(self.context, self._on_message)

    # Opening and closing.

    def open(self) -> None:
        """Open the file on all ranks, or on none. Rank 0 goes first, since it may create it.

        It waits for all ranks to make the call, since one may still be deleting an earlier file.
        """
        try:
            end = self.on_rank_0(f"Open(amode={self.amode})", self._open_first)
            self.pointer = self.shared_pointer = end  # before any rank can return and ask for it
            self.together("Open()", self._open_after_first)
        except BaseException:
            with suppress(MPIError):
                self._close_descriptor()
            self.comm.Free()
            raise

    def _open_first(self) -> int:
        """Return where the pointers start."""
        flags = access_flags(self.amode)
        if self.amode & constants.MODE_CREATE:
            flags |= os.O_CREAT | (os.O_EXCL if self.amode & constants.MODE_EXCL else 0)
        with as_mpi_errors("open", self.path):
            self.descriptor = storage.current.open(self.path, flags)
        return self.size() if self.amode & constants.MODE_APPEND else 0

    def _open_after_first(self) -> None:
        if not self.context.rank:
            return
        open_file = partial(storage.current.open, self.path, access_flags(self.amode))
        with as_mpi_errors("open", self.path):
            with suppress(FileNotFoundError):
                self.descriptor = open_file()
                return
            # NFS remembers that a name was missing, until the folder is opened again.
            with suppress(OSError):
                os.close(os.open(os.path.dirname(self.path), os.O_RDONLY))
            try:
                self.descriptor = open_file()
            except FileNotFoundError:
                raise MPIError(
                    errors.ERR_NO_SUCH_FILE,
                    f"rank 0 has opened its file, but this rank finds no {self.path!r}; all ranks "
                    "must name one file on a shared file system, or each open its own on COMM_SELF",
                ) from None

    def close(self) -> None:
        try:
            self.together("Close()", self._close_descriptor)
            if self.amode & constants.MODE_DELETE_ON_CLOSE:
                self.together("Close(delete)", self._delete)
        finally:
            self.comm.Free()

    def _close_descriptor(self) -> None:
        descriptor, self.descriptor = self.descriptor, CLOSED
        if descriptor != CLOSED:
            with as_mpi_errors("close", self.path):
                os.close(descriptor)

    def _delete(self) -> None:
        if not self.context.rank:
            with as_mpi_errors("delete", self.path), suppress(FileNotFoundError):
                storage.current.delete(self.path)

    # Collective steps.

    def together(self, call: str, action: Callable[[], Any] = lambda: None) -> list[Any]:
        """Do `action` on each rank, and return all the results. If one rank fails, all raise.

        `call` must be the same on all ranks, so it can name the arguments that have to agree.
        """
        try:
            outcome = None, action()
        except MPIError as error:
            allgather_values(self.comm, f"File.{call}", (error.error_code, error.detail))
            raise
        outcomes = allgather_values(self.comm, f"File.{call}", outcome)
        for rank, (code, detail) in enumerate(outcomes):
            if code is not None:
                raise MPIError(code, f"on rank {rank}, {detail}")
        return [result for _, result in outcomes]

    def on_rank_0(self, call: str, action: Callable[[], Any]) -> Any:
        """Do `action` once, after all ranks have made the call and before any returns from it."""
        self.together(call)
        return self.together(call, lambda: None if self.context.rank else action())[0]

    # The size.

    def size(self) -> int:
        with as_mpi_errors("get the size of", self.path):
            return storage.current.size(self.descriptor)

    def resize(self, size: int) -> None:
        with as_mpi_errors("resize", self.path), storage.current.changing(self.descriptor, size):
            os.ftruncate(self.descriptor, size)

    def preallocate(self, size: int) -> None:
        if size:
            with (
                as_mpi_errors("allocate space for", self.path),
                storage.current.changing(self.descriptor, LARGEST_OFFSET),
            ):
                os.posix_fallocate(self.descriptor, 0, size)

    def sync(self) -> None:
        with as_mpi_errors("sync", self.path):
            os.fsync(self.descriptor)

    # The pointers. Each method returns the position at which an access of `nbytes` is to start.

    def advance(self, nbytes: int) -> int:
        position, self.pointer = self.pointer, self.pointer + nbytes
        return position

    def advance_shared(self, nbytes: int) -> int:
        driver, number = self.context.driver, next(self._request_numbers)
        if not self.context.rank:
            driver.engine.progress()  # or rank 0, which answers itself at once, would always win
        with driver.engine.entered():
            driver.send_active(self.context, 0, (_ADVANCE, number, nbytes))
        driver.engine.wait(lambda: number in self._answers, "for rank 0's shared file pointer")
        return self._answers.pop(number)

    def advance_in_order(self, nbytes: int) -> int:
        sizes: list[int] = self.together("ordered access", lambda: nbytes)
        first: int = self.together("ordered access", partial(self._take_shared, sum(sizes)))[0]
        return first + sum(sizes[: self.context.rank])

    def _take_shared(self, nbytes: int) -> int:
        position = self.shared_pointer
        if not self.context.rank:
            self.shared_pointer += nbytes
        return position

    def _on_message(self, source: int, message: tuple[int, int, int]) -> None:
        kind, number, value = message
        if kind == _ANSWER:
            self._answers[number] = value
        else:
            answer = _ANSWER, number, self._take_shared(value)
            self.context.driver.send_active(self.context, source, answer)

    # Reading and writing. Each method returns the number of bytes, for a `Status`.

    def read(self, position: int, items: TypedBuffer) -> int:
        view, nbytes = self.view, items.nbytes
        view.check_access(position, nbytes)
        if not nbytes:
            return 0
        direct = None if view.is_external else items.view
        packed = np.empty(nbytes, np.uint8).data if direct is None else direct
        low, high = view.bounds(position, nbytes)
        fill = partial(runs.read_runs, self.descriptor, view.runs(position, nbytes), packed)
        with as_mpi_errors("read", self.path), self._locked(fcntl.LOCK_SH, low, high):
            count = storage.current.read(self.descriptor, low, packed, fill)
        if direct is None:
            items.write(self._converted(packed[:count], items))
        return count

    def write(self, position: int, items: TypedBuffer) -> int:
        self.view.check_access(position, items.nbytes)
        self._write_alone(position, self._converted(items.read(), items))
        return items.nbytes

    def write_together(self, position: int, items: TypedBuffer) -> int:
        """Write as part of a collective. No rank returns before all the data is in the file."""
        view, data = self.view, self._converted(items.read(), items)

        def write_or_offer() -> tuple[int, ...] | None:
            view.check_access(position, len(data))
            offer = None if self.is_atomic else two_phase.offer_for(view, position, len(data))
            if offer is None:
                self._write_alone(position, data)
            return offer and tuple(offer)

        def write_offered() -> None:
            left = data if offered[self.context.rank] else NO_BYTES
            if (domains := two_phase.domains_for(offers, self.context.size)) is None:
                self._write_alone(position, left)
                return
            with as_mpi_errors("write", self.path):
                two_phase.write(self.comm, self.descriptor, domains, view, position, left)

        offered = self.together("Write_all()", write_or_offer)
        if offers := [two_phase.Offer(*each) for each in offered if each]:
            self.together("Write_all(end)", write_offered)
        return items.nbytes

    def _write_alone(self, position: int, data: memoryview) -> None:
        if not len(data):
            return
        low, high = self.view.bounds(position, len(data))
        # The lock comes last. `changing` may copy the file, and closing it drops a process's locks.
        with (
            as_mpi_errors("write", self.path),
            storage.current.changing(self.descriptor, low),
            self._locked(fcntl.LOCK_EX, low, high),
        ):
            runs.write_runs(self.descriptor, self.view.runs(position, len(data)), data)

    def _converted(self, packed: memoryview, items: TypedBuffer) -> memoryview:
        if not self.view.is_external:
            return packed
        return external32.converted(packed, items.datatype._state)

    @contextmanager
    def _locked(self, kind: int, low: int, high: int) -> Iterator[None]:
        """In atomic mode, keep conflicting accesses away from these bytes."""
        if not self.is_atomic:
            yield
            return
        with _atomic_access:
            fcntl.lockf(self.descriptor, kind, high - low, low)
            try:
                yield
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN, high - low, low)


def access_flags(amode: int) -> int:
    """Check an access mode, and return the system's flag for reading, writing or both."""
    flags = _ACCESS_FLAGS.get(amode & sum(_ACCESS_FLAGS))
    if flags is None:
        fault = "needs exactly one of MODE_RDONLY, MODE_WRONLY and MODE_RDWR"
    elif flags == os.O_RDONLY and amode & (constants.MODE_CREATE | constants.MODE_EXCL):
        fault = "cannot have MODE_CREATE or MODE_EXCL with MODE_RDONLY"
    elif flags == os.O_RDWR and amode & constants.MODE_SEQUENTIAL:
        fault = "cannot have MODE_SEQUENTIAL with MODE_RDWR"
    else:
        return flags
    raise MPIError(errors.ERR_AMODE, f"the access mode {amode} {fault}")


def file_of(context: Any) -> FileState | None:
    """The open file whose own communicator has this context, if there is one."""
    owner = getattr(context.active_handler, "__self__", None)
    return owner if isinstance(owner, FileState) and owner.descriptor != CLOSED else None
