"""Works out a launcher's exit status and final messages from the way that its peers ended."""

from collections.abc import Callable
from dataclasses import dataclass

from phoenix._cli.bootstrap.jobfile import FAILED, FINISHED, STOPPED
from phoenix._cli.launcher.process_group import PeerProcess

_EXPELLED, _LEFT = "expelled", "left"
_ALL_PEERS_LOST = (
    "none of this launcher's peers is left; unless the job goes on under another launcher, "
    "all that it had not written to a --checkpoint-dir is lost"
)


@dataclass(frozen=True)
class _ExitCause:
    """A reason for the launcher to fail. `culprit` is the local peer where it arose, if any."""

    cause: str
    status: int
    culprit: PeerProcess | None


class ExitStatusTracker:
    """Follows the events and exits of a launcher's peers, and chooses the launcher's exit status.

    One failure makes many peers report errors, in no fixed order. The tracker looks for the root
    cause: the first peer that failed for a reason of its own, called the culprit. That cause is
    shown first. What other peers report is shown only if no local peer is the culprit.

    The tracker does no I/O and kills nothing. It prints messages through `say`, and tracebacks
    through `show`.
    """

    def __init__(
        self, children: list[PeerProcess], say: Callable[[str], None], show: Callable[[str], None]
    ) -> None:
        self.job_state: str | None = None  # set once the job is known to be over
        self.recovers = False  # whether the job survives the crash of a member
        self.is_mpi = False
        self.is_cluster = False  # then its client knows what is left of the job, and says so
        self._children = children
        # The peers that the job went on without, and the exit status of each.
        self._lost: dict[PeerProcess, int] = {}
        self._declared_dead: set[int] = set()
        self._killed_after_leaving: set[PeerProcess] = set()
        self._say = say
        self._show = show
        self._failure: _ExitCause | None = None
        # This is set if the launcher itself stopped the peers, as on Ctrl-C.
        self._stop: _ExitCause | None = None
        self._shown: set[str] = set()

    @property
    def failed(self) -> bool:
        return self._failure is not None

    @property
    def cause(self) -> str:
        """Why the job has ended, as far as this launcher knows. It is empty after a success."""
        if known := self._stop or self._failure:
            return known.cause
        endings = (child.ended for child in self._children if child.ended)
        return next((each["cause"] for each in endings if each["outcome"] == STOPPED), "")

    @property
    def all_peers_lost(self) -> bool:
        """Whether peers were lost and none finished or left, so the job's fate is unknown."""
        return bool(self._lost) and not any(
            child.ended and child.id is not None and child not in self._lost
            for child in self._children
        )

    @property
    def ends_without_outcome(self) -> bool:
        """Whether this launcher's peers were lost or stopped without learning how the job ends."""
        return self.job_state is None and (self.all_peers_lost or self._stop is not None)

    def is_left_behind(self, child: PeerProcess) -> bool:
        """Return whether the job has ended or gone on without `child`, which has not noticed.

        Such a peer may be suspended or hung and never exit by itself, so the launcher kills it.
        """
        is_over = self.recovers and self.job_state in (FINISHED, STOPPED) and child.id is not None
        return child.ended is None and (is_over or child.id in self._declared_dead)

    def on_declared_dead(self, ids: list[int]) -> None:
        """Note that the job has declared these peers dead, though their processes may still run."""
        self._declared_dead.update(ids)
        for child in self._children:
            if child.id in ids and child.ended is None and child.returncode is None:
                self._lost.setdefault(child, 1)

    def is_culprit(self, child: PeerProcess) -> bool:
        """Return whether `child` reported that the failure arose in its own process."""
        return bool(child.ended and child.ended.get("own"))

    def on_running(self) -> None:
        """Fail the job if one of its starting peers has exited without calling `phoenix.run`.

        This applies only once another peer has called it, since that peer would wait for ever.
        """
        entry = "initializing MPI, as every rank must" if self.is_mpi else "calling phoenix.run"
        if any(child.running for child in self._children):
            for child in self._children:
                if child.id is not None and child.returncode == 0 and not child.running:
                    self._fail(f"{child} exited without {entry}", 1, child)

    def on_ended(self, child: PeerProcess) -> None:
        """Handle a peer's "ended" event, in which it reports how its part in the job ended."""
        assert child.ended is not None
        outcome, cause = child.ended["outcome"], child.ended.get("cause") or ""
        if outcome == FAILED and child.id is not None:
            self._fail(cause, child.ended["status"], child if self.is_culprit(child) else None)
            return
        if outcome == _EXPELLED:
            self._lost[child] = child.ended["status"] or 1
        if outcome in (FINISHED, STOPPED) and child.id is not None:
            self.job_state = self.job_state or outcome
        if cause:
            self._say(cause)

    def on_exit(self, child: PeerProcess) -> None:
        """Handle the exit of a peer's process.

        A member that exits without an "ended" event has crashed. That fails the job, unless the job
        can recover. An exit with status 0 before `phoenix.run` is left for `on_running` to judge.
        """
        if child.killed:
            if child.ended is None and self.is_left_behind(child) and not self._stop:
                self._lost.setdefault(child, 1)
                self._say(f"{child} was no longer part of the job, and was killed")
            return
        if child.ended is None and child.id is not None and self._job_survives(child):
            self._lost[child] = child.status or 1
            outlook = "" if self.is_cluster else "; the job goes on without it if it can"
            self._say(f"{child.describe_exit()}{outlook}")
        elif child.ended is None and child.id is not None:
            if child.returncode or child.running:
                self._fail(child.describe_exit(), child.status or 1, child)
            self.on_running()
        elif child.status and not (child.ended and child.ended["status"]) and not self._stop:
            # This peer never became a member or has already left, so the job is unharmed. Other
            # peers often fail in the same way, so each kind of exit is reported only once.
            description = child.describe_exit()
            if self._is_new(description.removeprefix(str(child))):
                self._say(description)
        if self._failure is None or self._failure.culprit:
            self._show_traceback(child)

    def on_overdue(self, child: PeerProcess, grace_s: float) -> None:
        """Note that the launcher is about to kill `child` for outstaying the grace period."""
        cause = f"{child} did not leave within the grace of {grace_s:g} s, and was killed"
        if child.ended and child.ended["outcome"] == _LEFT:
            self._killed_after_leaving.add(child)
            self._say(
                f"{child} has left, but was still relaying for others or cleaning up after the "
                f"grace of {grace_s:g} s, and was killed"
            )
        elif child.ended is None and child.id is not None and self._job_survives(child):
            self._lost[child] = 1
            self._say(cause)
        elif child.ended is None and child.id is not None:
            self._fail(cause, 1, child)
        elif not self.failed:
            self._say(cause)

    def on_unresponsive(self, child: PeerProcess, timeout_s: float) -> None:
        """Note that the launcher is about to kill `child`, which a peer on its host found hung."""
        self._lost[child] = 1
        self._say(f"{child} was unresponsive for {timeout_s:g} s (--evict-after), and was killed")

    def on_stopped(self, cause: str, status: int, job_state: str | None) -> None:
        """Note that the launcher is about to stop all its peers.

        This prints nothing, so it is safe in a signal handler. `job_state` becomes the job's final
        state if any of the peers is still a member.
        """
        if self._stop is None and not self.failed:
            self._stop = _ExitCause(cause, status, None)
            if any(child.id is not None and child.ended is None for child in self._children):
                self.job_state = self.job_state or job_state

    def on_interrupted_elsewhere(self) -> None:
        """Note that the job's failure is a Ctrl-C at another launcher, so this one stops its peers.

        A peer that has not heard of it yet takes its KeyboardInterrupt for an error of its own.
        That must not replace the true cause.
        """
        if self._failure and not self._failure.culprit:
            self._stop, self._failure = self._failure, None

    def conclude(self) -> int:
        """Print what remains to be said and return the exit status, once every peer has exited.

        A stop by the launcher takes precedence, then a failure of the job, then the loss of all the
        peers, and last any peer's own nonzero status.
        """
        if self._stop:
            if self._stop.cause:
                self._say(self._stop.cause)
            return self._stop.status
        if self._failure is None:
            if self.all_peers_lost:
                if not self.is_cluster:
                    self._say(_ALL_PEERS_LOST)
                return next(iter(self._lost.values()))
            if not any(child.running or child.id is None for child in self._children):
                self.job_state = FINISHED
            return next(
                (child.status for child in self._children if self._counts_as_error(child)), 0
            )
        self._say(self._failure.cause)
        for child in self._children:
            self._show_traceback(child)
        culprit = self._failure.culprit
        # A program may catch the error from phoenix.run, and choose its own status.
        chosen = culprit.status if culprit and not culprit.killed else 0
        return chosen or self._failure.status

    def _job_survives(self, child: PeerProcess) -> bool:
        """Return whether the job can recover from the loss of `child`.

        A peer that exits by itself before `phoenix.run` has not crashed. That is an error in the
        program, and recovery does not cover it.
        """
        is_crash = child.running or bool(child.lost) or (child.returncode or 0) < 0
        is_replaceable = self.recovers and not child.is_essential
        return is_replaceable and is_crash and not self.failed and not self._stop

    def _counts_as_error(self, child: PeerProcess) -> bool:
        """Return whether the exit status of `child` should become the launcher's."""
        is_crashed_joiner = self.recovers and child.id is None and (child.returncode or 0) < 0
        is_excused = child in self._lost or child in self._killed_after_leaving or is_crashed_joiner
        return bool(child.status) and not is_excused

    def _fail(self, cause: str, status: int, culprit: PeerProcess | None) -> None:
        """Record why the job failed. `culprit` is the local peer where the failure arose, if any.

        The first failure is kept, except that one with a culprit replaces one without.
        """
        if self._stop:
            return
        self.job_state = self.job_state or FAILED
        if self._failure is None or (culprit and not self._failure.culprit):
            self._failure = _ExitCause(cause, status, culprit)
            if culprit:
                self._say(cause)

    def _show_traceback(self, child: PeerProcess) -> None:
        """Show the exception that ended `child`, unless the user has already been told of it."""
        if not (child.raised and child.raised["traceback"]):
            return
        summary = child.raised["summary"]
        is_in_cause = child.ended and summary in (child.ended.get("cause") or "")
        if not is_in_cause and self._is_new(summary):
            self._show(child.raised["traceback"].rstrip("\n"))

    def _is_new(self, text: str) -> bool:
        is_new = text not in self._shown
        self._shown.add(text)
        return is_new
