"""Saves and restores the files that are open through MPI-IO.

A file's own communicator has the same id in a replay, so the replay's `FileState` is refilled in
place, which also serves the handles that libraries hold. The descriptor keeps its number, since it
is in the table of open files. Pickles name the loading functions by their tags, so their arguments
must never change.
"""

from typing import Any

from phoenix._comm.blocking.driver import BlockingContext, BlockingDriver
from phoenix._comm.endpoint import Context
from phoenix._resumable.state import mpi_state
from phoenix._tags import stored_as
from phoenix.mpi._communicators.base import CommState
from phoenix.mpi._communicators.comm import Intracomm
from phoenix.mpi._io.file import File, FinishedAccess
from phoenix.mpi._io.open_file import CLOSED, FileState, file_of
from phoenix.mpi._io.view import View
from phoenix.mpi._objects import error_handlers
from phoenix.mpi._objects.handles import Errhandler

_FIELDS = (
    *("path", "amode", "descriptor", "hints", "errhandler", "is_atomic"),
    *("pointer", "shared_pointer", "split_call"),
)


def open_files(driver: BlockingDriver) -> list[FileState]:
    return list(filter(None, map(file_of, list(driver.endpoint.contexts.values()))))


def disown(replayed: list[FileState], driver: BlockingDriver) -> None:
    """Mark as closed the replay's files that the checkpoint lacks, whose descriptors have gone."""
    for file in set(replayed).difference(open_files(driver)):
        file.descriptor = CLOSED


def reduce(value: Any) -> Any:
    """Say how to pickle one of MPI-IO's objects, or return None for anything else."""
    match value:
        case File() if value._state is not None:
            own = {
                name: each
                for name, each in vars(value).items()
                if name not in ("_state", "_errhandler")
                and not callable(getattr(type(value), name, None))
            }
            return _handle, (type(value), value._state, value._errhandler), own or None
        case FileState() if value.descriptor == CLOSED:
            return _closed, ()
        case FileState():
            fields = {name: getattr(value, name) for name in _FIELDS}
            return _state, (value.context,), (fields, value.view.arguments()), None, None, _refill
        case Context() if file := file_of(value):
            # Every context is saved, so this reaches a file even if no variable leads to it.
            return *mpi_state.reduce(value), file, None, None, _leave_unchanged
        case FinishedAccess():
            return _finished_access, (value.nbytes,)
    return None


# Loading.


@stored_as("phoenix.resumable.mpi:file")
def _handle(cls: type[File], state: FileState | None, errhandler: Errhandler) -> File:
    file = cls._from_state(state)
    error_handlers.set_errhandler(file, errhandler)
    return file


@stored_as("phoenix.resumable.mpi:closed_file")
def _closed() -> None:
    return None


@stored_as("phoenix.resumable.mpi:file_state")
def _state(context: BlockingContext) -> FileState:
    """Find the replay's file, or make one if the loop opened it."""
    found = getattr(context.active_handler, "__self__", None)
    if isinstance(found, FileState):
        return found
    comm = CommState()
    comm.context = context
    return FileState(Intracomm._from_state(comm))


@stored_as("phoenix.resumable.mpi:refill_file")
def _refill(file: FileState, saved: tuple[dict[str, Any], tuple[Any, ...]]) -> None:
    vars(file).update(saved[0], view=View(*saved[1]))


@stored_as("phoenix.resumable.mpi:file_context")
def _leave_unchanged(context: BlockingContext, file: FileState) -> None:
    """Loading the file has already tied it to its context."""


@stored_as("phoenix.resumable.mpi:file_access")
def _finished_access(nbytes: int) -> FinishedAccess:
    return FinishedAccess(nbytes)
