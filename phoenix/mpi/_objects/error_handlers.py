"""Calls the error handler of a communicator or window when one of its methods fails.

The default handler, ERRORS_RETURN, just lets the exception through. Only an object with another
handler has its methods wrapped, so the usual case costs nothing.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from phoenix.mpi._objects.errors import MPIError
from phoenix.mpi._objects.handles import ERRORS_RETURN, Errhandler, checked_state
from phoenix.mpi._startup import lifecycle


def set_errhandler(owner: Any, errhandler: Errhandler) -> None:
    """Give `owner` this handler, and wrap its public methods unless the handler is the default."""
    state = checked_state(errhandler, Errhandler, "errhandler")
    owner._errhandler = Errhandler._from_state(state)
    if errhandler == ERRORS_RETURN:
        return
    for name in dir(type(owner)):
        if not name.startswith("_") and isinstance(getattr(type(owner), name), FunctionType):
            setattr(owner, name, partial(_guarded, owner, name))


def reporter(owner: Any) -> Callable[[MPIError], None] | None:
    """Return a callback that passes an error to the owner's handler, or None for the default."""
    return None if owner._errhandler == ERRORS_RETURN else partial(report, owner)


def report(owner: Any, error: MPIError) -> None:
    """Call the owner's handler, unless a nested call has already reported this error.

    The predefined fatal handlers have no function, and abort the job.
    """
    errhandler = owner._errhandler
    if errhandler == ERRORS_RETURN or vars(error).get("is_reported"):
        return
    vars(error)["is_reported"] = True
    if errhandler._state.function is None:
        lifecycle.abort(error.Get_error_class(), f"met a fatal error: {error}")
    errhandler._state.function(owner, error.Get_error_code())


def _guarded(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the owner's method `name`, and report any MPI error before raising it again."""
    try:
        return getattr(type(owner), name)(owner, *args, **kwargs)
    except MPIError as error:
        report(owner, error)
        raise
