"""Error handlers. An object with one has its methods wrapped, so the others pay nothing."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from phoenix.mpi._objects.errors import MPIError
from phoenix.mpi._objects.handles import ERRORS_RETURN, Errhandler, checked
from phoenix.mpi._startup import lifecycle as life


def set_errhandler(owner: Any, errhandler: Errhandler) -> None:
    state = checked(errhandler, Errhandler, "errhandler")
    owner._errhandler = Errhandler._around(state)
    if errhandler == ERRORS_RETURN:
        return
    for name in dir(type(owner)):
        if not name.startswith("_") and isinstance(getattr(type(owner), name), FunctionType):
            setattr(owner, name, partial(_guarded, owner, name))


def reporter(owner: Any) -> Callable[[MPIError], None] | None:
    return None if owner._errhandler == ERRORS_RETURN else partial(report, owner)


def report(owner: Any, error: MPIError) -> None:
    """Call the owner's handler, unless this error has been to one."""
    errhandler = owner._errhandler
    if errhandler == ERRORS_RETURN or vars(error).get("is_reported"):
        return
    vars(error)["is_reported"] = True
    if errhandler._state.function is None:
        life.abort(error.Get_error_class(), f"met a fatal error: {error}")
    errhandler._state.function(owner, error.Get_error_code())


def _guarded(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return getattr(type(owner), name)(owner, *args, **kwargs)
    except MPIError as error:
        report(owner, error)
        raise
