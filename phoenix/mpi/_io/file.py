"""`MPI.File`: opening, views, pointers, and every form of reading and writing.

A non-blocking access is carried out by the call that starts it, and so is a split collective.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from phoenix._comm.request import FinishedRequest
from phoenix.mpi._communicators.comm import Intracomm
from phoenix.mpi._communicators.request import HasStatus, Request
from phoenix.mpi._data.buffer_arguments import parse_buffer
from phoenix.mpi._data.datatypes import BYTE, Datatype
from phoenix.mpi._data.typed_buffer import TypedBuffer
from phoenix.mpi._io import external32, storage
from phoenix.mpi._io.open_file import CLOSED, FileState, access_flags
from phoenix.mpi._io.view import LARGEST_OFFSET, View
from phoenix.mpi._objects import constants, error_handlers, errors
from phoenix.mpi._objects.constants import MODE_RDONLY, MODE_WRONLY, SEEK_SET
from phoenix.mpi._objects.conversions import as_int
from phoenix.mpi._objects.errors import MPIError
from phoenix.mpi._objects.groups import Group
from phoenix.mpi._objects.handles import (
    ERRORS_RETURN,
    Errhandler,
    Handle,
    as_text,
    checked_state,
    method_property,
    predefine,
)
from phoenix.mpi._objects.info import INFO_NULL, Info, checked_hints
from phoenix.mpi._objects.status import Status, checked_status

__all__ = ["FILE_NULL", "File"]

# Gives the position at which an access of so many bytes starts, and moves any pointer past it.
Start = Callable[[FileState, int], int]

_INDIVIDUAL: Start = FileState.advance
_SHARED: Start = FileState.advance_shared
_ORDERED: Start = FileState.advance_in_order


class FinishedAccess(FinishedRequest, HasStatus):
    """The request of a non-blocking read or write of `nbytes`."""

    def __init__(self, nbytes: int) -> None:
        super().__init__()
        self.nbytes = nbytes

    def fill_status(self, status: Status) -> None:
        status._fill(count=self.nbytes)


class File(Handle):
    """A file that the ranks of a communicator have opened together."""

    _ERROR, _NULL = errors.ERR_FILE, "FILE_NULL"
    _errhandler = ERRORS_RETURN

    def __new__(cls, file: Any = None, *_: Any, **__: Any) -> Self:
        self = super().__new__(cls, file)
        if self:
            error_handlers.set_errhandler(self, self._state.errhandler)
        return self

    def _live_state(self) -> FileState:
        state: FileState | None = self._state
        if state is None or state.descriptor == CLOSED:
            raise MPIError(errors.ERR_FILE, "this File is null, or has been closed")
        return state

    # The file as a whole.

    @classmethod
    def Open(
        cls, comm: Intracomm, filename: Any, amode: int = MODE_RDONLY, info: Info = INFO_NULL
    ) -> Self:
        with _reported_by_default_handler():
            checked_state(comm, Intracomm, "comm")
            path, amode, hints = _path(filename), as_int(amode), checked_hints(info)
            access_flags(amode)
            state = FileState(comm._dup(Intracomm), path, amode)
            state.open()
        state.hints = hints
        file = cls._from_state(state)
        File.Set_errhandler(file, Intracomm._first_errhandler or FILE_NULL._errhandler)
        return file

    def Close(self) -> None:
        state = self._live_state()
        self._state = None
        state.close()

    def Free(self) -> None:
        self.Close()

    @classmethod
    def Delete(cls, filename: Any, info: Info = INFO_NULL) -> None:
        with _reported_by_default_handler():
            path = _path(filename)
            checked_hints(info)
            with storage.as_mpi_errors("delete", path):
                storage.current.delete(path)

    def Get_size(self) -> int:
        return self._live_state().size()

    def Set_size(self, size: int) -> None:
        state, size = self._writable(errors.ERR_OTHER), _checked_size(size)
        state.on_rank_0(f"Set_size({size})", lambda: state.resize(size))

    def Preallocate(self, size: int) -> None:
        state, size = self._writable(), _checked_size(size)
        state.on_rank_0(f"Preallocate({size})", lambda: state.preallocate(size))

    def Sync(self) -> None:
        state = self._writable(errors.ERR_ACCESS)
        state.together("Sync()", state.sync)

    def Get_amode(self) -> int:
        return self._live_state().amode

    def Get_group(self) -> Group:
        return self._live_state().comm.Get_group()

    def Get_info(self) -> Info:
        """Hints change nothing here, but are kept."""
        return Info.Create(self._live_state().hints)

    def Set_info(self, info: Info) -> None:
        self._live_state().hints.update(checked_hints(info))

    def Get_atomicity(self) -> bool:
        return self._live_state().is_atomic

    def Set_atomicity(self, flag: bool) -> None:
        state = self._live_state()
        state.together(f"Set_atomicity({bool(flag)})")
        state.is_atomic = bool(flag)

    size, amode = method_property("Get_size"), method_property("Get_amode")
    group, info = method_property("Get_group"), method_property("Get_info", "Set_info")
    group_size = property(lambda self: self._live_state().context.size)
    group_rank = property(lambda self: self._live_state().context.rank)
    atomicity = method_property("Get_atomicity", "Set_atomicity")

    # Error handlers. That of FILE_NULL serves `Open` and `Delete`.

    @classmethod
    def Create_errhandler(cls, errhandler_fn: Callable[[Any, int], None]) -> Errhandler:
        return Errhandler._calling(errhandler_fn)

    def Get_errhandler(self) -> Errhandler:
        return Errhandler(self._live_state().errhandler if self else FILE_NULL._errhandler)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        error_handlers.set_errhandler(self if self else FILE_NULL, errhandler)
        if self:
            self._live_state().errhandler = self._errhandler

    def Call_errhandler(self, errorcode: int) -> None:
        error_handlers.report(self if self else FILE_NULL, MPIError(errorcode))

    # Views.

    def Set_view(
        self,
        disp: int = 0,
        etype: Datatype = BYTE,
        filetype: Datatype | None = None,
        datarep: str = "native",
        info: Info = INFO_NULL,
    ) -> None:
        state, disp, datarep = self._live_state(), _offset(disp), as_text(datarep)
        filetype = etype if filetype is None else filetype
        checked_state(etype, Datatype, "etype")
        checked_state(filetype, Datatype, "filetype")
        hints = checked_hints(info)
        is_current = disp == constants.DISPLACEMENT_CURRENT
        if is_current and not state.amode & constants.MODE_SEQUENTIAL:
            text = "DISPLACEMENT_CURRENT is only for a file that is open with MODE_SEQUENTIAL"
            raise MPIError(errors.ERR_DISP, text)
        view = View(0 if is_current else disp, etype, filetype, datarep)

        def rewind() -> int:
            position, state.shared_pointer = state.shared_pointer, 0
            return position

        shared = state.on_rank_0("Set_view()", rewind)
        if is_current:
            view = View(state.view.offset_of(shared), etype, filetype, datarep)
        state.view, state.pointer = view, 0
        state.hints.update(hints)

    def Get_view(self) -> tuple[int, Datatype, Datatype, str]:
        disp, etype, filetype, datarep = self._live_state().view.arguments()
        return disp, _for_the_caller(etype), _for_the_caller(filetype), datarep

    def Get_type_extent(self, datatype: Datatype) -> int:
        view, described = self._live_state().view, checked_state(datatype, Datatype, "datatype")
        if view.is_external:
            external32.check_filetype(described)
        return int(described.extent)

    def Get_byte_offset(self, offset: int) -> int:
        view, offset = self._live_state().view, _offset(offset)
        if offset < 0:
            raise MPIError(errors.ERR_ARG, f"the offset {offset} is before the start of the view")
        return view.offset_of(offset * view.unit)

    # Pointers.

    def Seek(self, offset: int, whence: int = SEEK_SET) -> None:
        state = self._live_state()
        state.pointer = _sought(state, state.pointer, _offset(offset), as_int(whence))

    def Get_position(self) -> int:
        state = self._live_state()
        return state.pointer // state.view.unit

    def Seek_shared(self, offset: int, whence: int = SEEK_SET) -> None:
        state, offset, whence = self._live_state(), _offset(offset), as_int(whence)

        def seek() -> None:
            state.shared_pointer = _sought(state, state.shared_pointer, offset, whence)

        state.on_rank_0(f"Seek_shared({offset}, {whence})", seek)

    def Get_position_shared(self) -> int:
        state = self._live_state()
        return state.advance_shared(0) // state.view.unit

    # Blocking accesses. A collective read needs nothing from the other ranks.

    def Read_at(self, offset: int, buf: Any, status: Status | None = None) -> None:
        self._read(_at(offset), buf, status)

    def Write_at(self, offset: int, buf: Any, status: Status | None = None) -> None:
        self._write(_at(offset), buf, status)

    def Read_at_all(self, offset: int, buf: Any, status: Status | None = None) -> None:
        self._read(_at(offset), buf, status)

    def Write_at_all(self, offset: int, buf: Any, status: Status | None = None) -> None:
        self._write(_at(offset), buf, status, is_collective=True)

    def Read(self, buf: Any, status: Status | None = None) -> None:
        self._read(_INDIVIDUAL, buf, status)

    def Write(self, buf: Any, status: Status | None = None) -> None:
        self._write(_INDIVIDUAL, buf, status)

    def Read_all(self, buf: Any, status: Status | None = None) -> None:
        self._read(_INDIVIDUAL, buf, status)

    def Write_all(self, buf: Any, status: Status | None = None) -> None:
        self._write(_INDIVIDUAL, buf, status, is_collective=True)

    def Read_shared(self, buf: Any, status: Status | None = None) -> None:
        self._read(_SHARED, buf, status)

    def Write_shared(self, buf: Any, status: Status | None = None) -> None:
        self._write(_SHARED, buf, status)

    def Read_ordered(self, buf: Any, status: Status | None = None) -> None:
        self._read(_ORDERED, buf, status)

    def Write_ordered(self, buf: Any, status: Status | None = None) -> None:
        self._write(_ORDERED, buf, status, is_collective=True)

    # Non-blocking accesses. These may not wait for other ranks, so each rank writes by itself.

    def Iread_at(self, offset: int, buf: Any) -> Request:
        return Request._of(FinishedAccess(self._read(_at(offset), buf)))

    def Iwrite_at(self, offset: int, buf: Any) -> Request:
        return Request._of(FinishedAccess(self._write(_at(offset), buf)))

    def Iread_at_all(self, offset: int, buf: Any) -> Request:
        return Request._of(FinishedAccess(self._read(_at(offset), buf)))

    def Iwrite_at_all(self, offset: int, buf: Any) -> Request:
        return Request._of(FinishedAccess(self._write(_at(offset), buf)))

    def Iread(self, buf: Any) -> Request:
        return Request._of(FinishedAccess(self._read(_INDIVIDUAL, buf)))

    def Iwrite(self, buf: Any) -> Request:
        return Request._of(FinishedAccess(self._write(_INDIVIDUAL, buf)))

    def Iread_all(self, buf: Any) -> Request:
        return Request._of(FinishedAccess(self._read(_INDIVIDUAL, buf)))

    def Iwrite_all(self, buf: Any) -> Request:
        return Request._of(FinishedAccess(self._write(_INDIVIDUAL, buf)))

    def Iread_shared(self, buf: Any) -> Request:
        return Request._of(FinishedAccess(self._read(_SHARED, buf)))

    def Iwrite_shared(self, buf: Any) -> Request:
        return Request._of(FinishedAccess(self._write(_SHARED, buf)))

    # Split collectives.

    def Read_at_all_begin(self, offset: int, buf: Any) -> None:
        self._begin("Read_at_all", lambda: self._read(_at(offset), buf))

    def Read_at_all_end(self, buf: Any, status: Status | None = None) -> None:
        self._end("Read_at_all", status)

    def Write_at_all_begin(self, offset: int, buf: Any) -> None:
        self._begin("Write_at_all", lambda: self._write(_at(offset), buf, is_collective=True))

    def Write_at_all_end(self, buf: Any, status: Status | None = None) -> None:
        self._end("Write_at_all", status)

    def Read_all_begin(self, buf: Any) -> None:
        self._begin("Read_all", lambda: self._read(_INDIVIDUAL, buf))

    def Read_all_end(self, buf: Any, status: Status | None = None) -> None:
        self._end("Read_all", status)

    def Write_all_begin(self, buf: Any) -> None:
        self._begin("Write_all", lambda: self._write(_INDIVIDUAL, buf, is_collective=True))

    def Write_all_end(self, buf: Any, status: Status | None = None) -> None:
        self._end("Write_all", status)

    def Read_ordered_begin(self, buf: Any) -> None:
        self._begin("Read_ordered", lambda: self._read(_ORDERED, buf))

    def Read_ordered_end(self, buf: Any, status: Status | None = None) -> None:
        self._end("Read_ordered", status)

    def Write_ordered_begin(self, buf: Any) -> None:
        self._begin("Write_ordered", lambda: self._write(_ORDERED, buf, is_collective=True))

    def Write_ordered_end(self, buf: Any, status: Status | None = None) -> None:
        self._end("Write_ordered", status)

    def _begin(self, name: str, access: Callable[[], int]) -> None:
        state = self._live_state()
        if state.split_call is not None:
            text = (
                f"a file has one split collective at a time; call {state.split_call[0]}_end first"
            )
            raise MPIError(errors.ERR_OTHER, text)
        state.split_call = name, access()

    def _end(self, name: str, status: Status | None) -> None:
        state = self._live_state()
        if state.split_call is None or state.split_call[0] != name:
            raise MPIError(errors.ERR_OTHER, f"{name}_end has no {name}_begin before it")
        _set_count(status, state.split_call[1])
        state.split_call = None

    def _read(self, start: Start, buf: Any, status: Status | None = None) -> int:
        state = self._live_state()
        items = _items(state, buf, status, writable=True)
        if state.amode & MODE_WRONLY:
            raise MPIError(errors.ERR_ACCESS, f"{state.path!r} is open with MODE_WRONLY")
        return _set_count(status, state.read(start(state, items.nbytes), items))

    def _write(
        self, start: Start, buf: Any, status: Status | None = None, *, is_collective: bool = False
    ) -> int:
        state = self._writable()
        items = _items(state, buf, status, writable=False)
        write = state.write_together if is_collective else state.write
        return _set_count(status, write(start(state, items.nbytes), items))

    def _writable(self, error_class: int = errors.ERR_READ_ONLY) -> FileState:
        state = self._live_state()
        if state.amode & MODE_RDONLY:
            raise MPIError(error_class, f"{state.path!r} is open with MODE_RDONLY")
        return state


FILE_NULL = predefine(File(), "FILE_NULL")


@contextmanager
def _reported_by_default_handler() -> Iterator[None]:
    try:
        yield
    except MPIError as error:
        error_handlers.report(FILE_NULL, error)
        raise


def _path(filename: Any) -> str:
    """Make a name absolute, since MODE_DELETE_ON_CLOSE may need it in another working directory."""
    name = os.fsdecode(filename)
    if "\0" in name:
        raise MPIError(errors.ERR_BAD_FILE, f"the file name {name!r} has a null character")
    with storage.as_mpi_errors("find", name):
        return storage.current.absolute(name)


def _offset(value: Any) -> int:
    """Convert `value` as mpi4py converts it to an MPI_Offset."""
    number = int(value) if isinstance(value, float) else operator.index(value)
    if abs(number) > LARGEST_OFFSET:
        raise OverflowError(f"{number} is too large for an offset, which has 64 bits")
    return number


def _checked_size(size: Any) -> int:
    if _offset(size) < 0:
        raise MPIError(errors.ERR_OTHER, f"a file's size cannot be {size}")
    return _offset(size)


def _at(offset: Any) -> Start:
    etypes = _offset(offset)
    return lambda state, _: etypes * state.view.unit


def _sought(state: FileState, position: int, offset: int, whence: int) -> int:
    """Return where a seek puts a pointer that is at `position`."""
    view = state.view
    if whence == constants.SEEK_END:
        position = view.position_of(state.size())
    elif whence == SEEK_SET:
        position = 0
    elif whence != constants.SEEK_CUR:
        text = f"whence must be MPI.SEEK_SET, MPI.SEEK_CUR or MPI.SEEK_END, not {whence}"
        raise MPIError(errors.ERR_ARG, text)
    position = (position // view.unit + offset) * view.unit
    view.check_access(position, 0)
    return position


def _items(state: FileState, buf: Any, status: Status | None, *, writable: bool) -> TypedBuffer:
    """Check the arguments of an access, before it moves a pointer."""
    items = parse_buffer(buf, writable)
    if status is not None:
        checked_status(status)
    if items.nbytes < items.count * items.datatype.size:
        text = f"{items.count} of {items.datatype!r} do not fit in {items.nbytes} bytes"
        raise MPIError(errors.ERR_BUFFER, text)
    if state.view.is_external:
        external32.check_type(items.datatype._state)
    return items


def _set_count(status: Status | None, nbytes: int) -> int:
    if status is not None:
        checked_status(status).count = nbytes
    return nbytes


def _for_the_caller(datatype: Datatype) -> Datatype:
    """MPI has the caller of `Get_view` free a derived datatype, so it gets a duplicate."""
    return Datatype(datatype) if datatype.is_predefined else datatype.Dup()
