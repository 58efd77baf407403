"""Phoenix's exception classes, grouped by whose fault the error is.

Where Python or NumPy has a customary exception, Phoenix raises that: TypeError, ValueError,
IndexError or KeyError for a bad argument, OSError for a file that the caller named, MemoryError and
LinAlgError. Every other error is one of the classes here, or a subclass such as `MPI.Exception`.

Checkpoints store exceptions under the names `phoenix.errors:<class>`, so the classes must stay
here.
"""

__all__ = [
    "CheckpointError",
    "DeadlockError",
    "InternalError",
    "JobError",
    "JoinError",
    "MatrixFileError",
    "MismatchError",
    "NotOwnedError",
    "NotSendableError",
    "PhoenixError",
    "ProtocolError",
    "RemoteError",
    "ResourceError",
    "UsageError",
]


class PhoenixError(Exception):
    """Base of every error that Phoenix defines."""


# Mistakes of the calling program.


class UsageError(PhoenixError):
    """The program broke one of the rules for using Phoenix."""


class NotOwnedError(UsageError):
    """A store was read or written at a vp that this peer does not own."""


class NotSendableError(UsageError, TypeError):
    """A value cannot be encoded, so it cannot be sent to another peer or saved."""


class MatrixFileError(UsageError, ValueError):
    """A matrix file is damaged or ambiguous, or its matrix does not fit in memory."""


# Failures of the machine or its files.


class ResourceError(PhoenixError):
    """A disk is full or has failed, or Phoenix's data on it would exceed a limit."""


class CheckpointError(PhoenixError):
    """A checkpoint is damaged, or cannot be resumed by this program or release."""


# Failures of another process, or of the whole job.


class JobError(PhoenixError):
    """The job ended early, for a cause outside this peer's own code."""


class DeadlockError(JobError):
    """Every peer is waiting and no message is in flight, so the job cannot continue."""


class MismatchError(JobError):
    """Peers made different job-wide calls, or ranks called different collectives."""


class JoinError(PhoenixError):
    """This process could not join the job. The job itself is unharmed."""


class ProtocolError(PhoenixError):
    """The other end of a connection sent something that is not Phoenix's protocol."""


class RemoteError(PhoenixError):
    """Replaces an exception from another peer when its class is not defined on this peer.

    If a base class more specific than Exception is defined here, the replacement derives from that.
    """


# Bugs in Phoenix.


class InternalError(PhoenixError):
    """Phoenix broke one of its own guarantees. Please report it."""
