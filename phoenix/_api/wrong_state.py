"""The error for an object that is used at the wrong time."""

from phoenix.errors import UsageError


class WrongStateError(UsageError, RuntimeError):
    """An executor is shut down, a lock is not held, or the like.

    The standard library and mpi4py raise RuntimeError then, and programs catch that.
    """
