"""Phoenix's errors, sorted by whose fault they are."""


class PhoenixError(Exception):
    """Base of every error that Phoenix defines."""


class UsageError(PhoenixError):
    """The calling program broke a rule."""


class NotOwnedError(UsageError):
    """A store was read or written at a vp that this peer does not own."""


class NotSendableError(UsageError, TypeError):
    """A value cannot cross the wire."""


class ProtocolError(PhoenixError):
    """The other end of a connection sent something that is not Phoenix's protocol."""


class JoinError(PhoenixError):
    """This process could not become a member. The job is unharmed."""


class CheckpointError(PhoenixError):
    """A checkpoint is damaged, or cannot be resumed by this program or release."""


class JobError(PhoenixError):
    """The job ended early, for a cause outside this peer's own code."""


class DeadlockError(JobError):
    """Every peer waits and nothing is in flight."""


class MismatchError(JobError):
    """Peers disagree on a job-wide call, or ranks on a collective."""


class RemoteError(PhoenixError):
    """Stands for another peer's exception, of which no class but Exception is defined here."""
