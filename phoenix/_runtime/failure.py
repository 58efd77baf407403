"""Turns an exception into the `Ending` of a peer, with the text that the user will read."""

import traceback
from functools import cache
from pathlib import Path

import trio

from phoenix._protocol.lifecycle import Ending
from phoenix.errors import JoinError

# Frames under these folders are not the program's own.
LIBRARIES = (f"{Path(__file__).parents[1]}/", f"{Path(trio.__file__).parent}/")


@cache
def installed_folders() -> tuple[str, ...]:
    """The folders of the standard library, of installed packages and of Phoenix."""
    import sysconfig

    return (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *LIBRARIES)


class MainStopped(BaseException):
    """Unwinds a `main` that is being cancelled, from a job-wide call that it has shielded."""


def sole_cause(error: BaseException) -> BaseException:
    """Unwrap exception groups that hold a single exception, and return what is inside."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def is_cancellation(error: BaseException) -> bool:
    """Whether `error` is trio's `Cancelled`, or a group of nothing else."""
    if isinstance(error, BaseExceptionGroup):
        return error.split(trio.Cancelled)[1] is None
    return isinstance(error, trio.Cancelled)


def never_a_success(error: BaseException, call: object) -> BaseException:
    """Return `error`, or a SystemExit with a message if `error` would exit with status 0.

    `error` was raised inside the job-wide call `call`. Every peer raises the result in `main`,
    where an exit with status 0 would pass for the end of the program.
    """
    if not isinstance(error, SystemExit):
        return error
    code = error.code
    if code is not None and not (isinstance(code, int) and code % 256 == 0):
        return error
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = [f"{place.filename}, line {place.lineno}", *getattr(error, "__notes__", ())]
    return SystemExit(
        f"sys.exit({'' if code is None else code}) was called inside {call} ({'; '.join(where)}), "
        "so that call is unfinished; return from the function instead, or catch SystemExit in it"
    )


def own_failure(error: BaseException, who: str) -> Ending:
    """The ending of a peer in whose own process `error` was raised. `who` names that peer."""
    if isinstance(error, JoinError):
        return Ending("refused", 1, str(error), own=True, error=error)
    if not isinstance(error, SystemExit):
        headline = f"{who} raised {type(error).__name__}: {error}".splitlines()[0].rstrip(": ")
        return Ending("failed", 1, f"{headline}\n{_traceback(error)}", own=True, error=error)
    if isinstance(error.code, int):
        cause = f"{who} exited with status {error.code}"
        return Ending("failed", error.code, cause, own=True, error=error)
    return Ending("failed", 1, f"{who} exited: {error.code}", own=True, error=error)


def _traceback(error: BaseException) -> str:
    """The traceback of `error`, without the runtime's frames above `main`."""
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_code.co_filename.startswith(LIBRARIES):
        entry = entry.tb_next
    lines = traceback.format_exception(type(error), error, entry or error.__traceback__)
    return "".join(lines).rstrip()
