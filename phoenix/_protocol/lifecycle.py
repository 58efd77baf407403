"""The states of a peer's life in a job, the transitions between them, and what a transition does.

    Starting or joining:  JOINING -> WAITING -> RUNNING
    Leaving:              RUNNING -> DISMISSED -> ENDED
    Recovering:           RUNNING -> ELECTING -> RESTORING -> REPLAYING -> RUNNING

Those are the usual paths, and `TRANSITIONS` has them all. `Membership`, in member.py,
decides when each transition is made.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Final, TypeAlias

from phoenix._protocol import messages as m
from phoenix._protocol.roster import Member
from phoenix._space.ownership import Ownership
from phoenix.errors import DeadlockError, JobError, MismatchError


class MemberState(Enum):
    JOINING = auto()  # not yet a member, so nothing in the job depends on this peer
    WAITING = auto()  # a member of a job that has not started
    REPLAYING = auto()  # running `main` again after a recovery, as far as the checkpoint
    RUNNING = auto()  # holding vps and taking part in job-wide calls
    DISMISSED = auto()  # a leaver that holds nothing more, and is flushing its links
    ELECTING = auto()  # halted by a loss, while the survivors agree on who goes on
    RESTORING = auto()  # a recovery plan is agreed, and its checkpoint is being loaded
    REJOINING = auto()  # halted without a vote; the process will join again as a new peer
    ENDED = auto()


class Trigger(Enum):
    ADMIT = auto()  # this peer becomes a member, with no checkpoint to go back to
    REPLAY = auto()  # a new generation begins from a checkpoint
    START = auto()  # the leader has given out the vps
    DISMISS = auto()  # the leader has no more need of this leaver
    HALT = auto()  # a member is lost, and this peer has a vote
    HALT_WITHOUT_VOTE = auto()
    ADOPT_PLAN = auto()  # the election is decided
    END = auto()


_S, _T = MemberState, Trigger

# A trigger that is missing from a state's row is a bug in Phoenix.
TRANSITIONS: Final[dict[MemberState, dict[Trigger, MemberState]]] = {
    _S.JOINING: {_T.ADMIT: _S.WAITING, _T.HALT_WITHOUT_VOTE: _S.REJOINING, _T.END: _S.ENDED},
    _S.WAITING: {
        _T.START: _S.RUNNING,
        _T.DISMISS: _S.DISMISSED,
        _T.HALT: _S.ELECTING,
        _T.HALT_WITHOUT_VOTE: _S.REJOINING,
        _T.END: _S.ENDED,
    },
    _S.REPLAYING: {_T.START: _S.RUNNING, _T.HALT: _S.ELECTING, _T.END: _S.ENDED},
    _S.RUNNING: {
        _T.DISMISS: _S.DISMISSED,
        _T.HALT: _S.ELECTING,
        _T.HALT_WITHOUT_VOTE: _S.REJOINING,
        _T.END: _S.ENDED,
    },
    # A job can start while a leaver that never had vps is still saying goodbye.
    _S.DISMISSED: {_T.START: _S.DISMISSED, _T.END: _S.ENDED},
    _S.ELECTING: {_T.ADOPT_PLAN: _S.RESTORING, _T.END: _S.ENDED},
    _S.RESTORING: {
        _T.ADMIT: _S.WAITING,
        _T.REPLAY: _S.REPLAYING,
        _T.HALT: _S.ELECTING,
        _T.END: _S.ENDED,
    },
    _S.REJOINING: {_T.END: _S.ENDED},
    _S.ENDED: {},
}

# In these states the present generation is going on: `main` may run, and messages are handled.
LIVE_STATES: Final = frozenset({_S.JOINING, _S.WAITING, _S.REPLAYING, _S.RUNNING, _S.DISMISSED})


@dataclass
class Ending:
    """How a process's time in the job ended. Its launcher hears this as an "ended" event."""

    outcome: str  # one of the outcomes that `_runtime/launch_settings.py` lists
    status: int = 0  # to exit with
    cause: str = ""
    own: bool = False  # the cause arose in this process
    error: BaseException | None = None  # for `phoenix.run` to raise

    @staticmethod
    def of_job_error(outcome: str, cause: str) -> "Ending":
        """Return the ending for a failure that the runtime found, and the program did not raise."""
        return Ending(outcome, 1, cause, error=JobError(cause))

    @staticmethod
    def of_abort(abort: m.Abort, *, own: bool = False) -> "Ending":
        """Return the outcome and exit status of a peer that stops because of `abort`.

        `own` says that the cause arose in this process.
        """
        kind = {"deadlock": DeadlockError, "mismatch": MismatchError}.get(abort.reason, JobError)
        outcome = "stopped" if abort.reason == "stopped" else "failed"
        return Ending(outcome, abort.status, abort.cause, own, kind(abort.cause))

    def event(self) -> dict[str, Any]:
        fields = {"outcome": self.outcome, "status": self.status, "cause": self.cause}
        return {"event": "ended", **fields, "own": self.own}


# Actions: what the state machine asks the runtime to do, since it does no I/O itself. They are
# plain classes, as making a dataclass would add to the start of every peer.


class Send:
    """Send a message to these peers, which may include this one."""

    def __init__(self, peers: tuple[int, ...], message: m.Message, in_election: bool = False):
        self.peers, self.message = peers, message
        self.in_election = in_election  # it reaches its receivers whatever their generation


class Introduce:
    """Tell the transport where a member listens."""

    def __init__(self, member: Member) -> None:
        self.member = member


class Unlink:
    """End the link to a peer: with a goodbye if it has left, or at once and for good if dead."""

    def __init__(self, peer: int, is_dead: bool) -> None:
        self.peer, self.is_dead = peer, is_dead


class TellLauncher:
    """Report an event to this peer's launcher. `_runtime/launch_settings.py` lists the events."""

    def __init__(self, event: dict[str, Any]) -> None:
        self.event = event


class Activate:
    """Take this peer's share of the vps, and let the program use the job."""

    def __init__(self, ownership: Ownership) -> None:
        self.ownership = ownership


class Notice(Enum):
    """The actions without arguments that `Membership` can ask the runtime to carry out."""

    MEMBERS_CHANGED = auto()
    ROLES_CHANGED = auto()  # the leader or the set of leavers
    RECOVERED = auto()  # a generation has begun that goes on from a crash or a checkpoint
    BEGAN_LEAVING = auto()
    NEEDS_SAFE_POINT = auto()  # the program's next safe point has something to do
    LAST_CONTACT = auto()  # the observer's last chance to send its trace and profile to the leader
    HALTED = auto()  # cancel `main`, since a recovery has ended the generation
    ENDED = auto()  # cancel `main`, since the process's part in the job is over


Action: TypeAlias = Send | Introduce | Unlink | TellLauncher | Activate | Notice
