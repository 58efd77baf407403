"""What a launcher tells a peer process, and what it hears back."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from phoenix._address import Address
from phoenix._protocol.roster import NOT_BUILT, Member, Program, version_differences

if TYPE_CHECKING:
    from phoenix._runtime.observer import Observer

# Events are JSON objects, reported from any thread. By their "event":
#   running   phoenix.run was called
#   essential the job cannot recover from the loss of this peer
#   member    {"id", "recover"}: this peer was admitted, to a job that survives crashes or not
#   dead      {"ids"}: the job goes on without these peers
#   silent    {"id", "seconds"}: kill this peer, if it is yours and on my host
#   members   {"serial", "addresses"}: the members changed; a higher serial is newer
#   log       {"text"}, and "is_last" for a report that should follow the cause of any failure
#   say       {"text"}: for the launcher to say once, however many peers report it
#   trace     {"job", "lines"}: for the launcher to add to the file
#   progress  {"done", "total"}
#   item      {"item"}: the "call", "index" and "text" of the item of `map` now running, or null
#   ended     {"outcome", "status", "cause", "own"}: only output follows. `outcome` is finished,
#             left, late (the job ended before this joiner caught up), refused (could not join),
#             stopped (no peer would remain), expelled (the job may go on without this peer) or
#             failed. `status` is what this process should exit with. `own` says that the cause
#             arose in this process.
Report: TypeAlias = Callable[[dict[str, Any]], None]


def _plain_observer() -> Observer:
    from phoenix._runtime.observer import Observer  # a launcher starts sooner without `logging`

    return Observer()


def _working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been removed
        return os.curdir


@dataclass
class Launch:
    """The settings of one peer process. The later fields are the flags of `phoenix-run`."""

    token: str = field(repr=False)
    program: Program
    launcher: str  # unique to the launcher; each gets one copy of logs and progress
    report: Report
    source: bytes | None = None  # the program's files, encoded for joiners that lack them
    directory: str = field(default_factory=_working_directory)  # as it was before the program ran
    why_pure_python: str | None = None  # as in `Member`

    is_cluster: bool = False  # the peer serves a client, and so is not an MPI rank
    checkpoints_between_runs: bool = False  # as in `CheckpointSettings`

    # A starting peer has these,
    founders: list[Member] = field(default_factory=list)
    number: int = 0  # its id among them
    listener_fd: int | None = None
    job_id: int = 0  # the same for all the founders of one job, and for no other job
    # and a joiner these.
    contacts: Callable[[], list[Address]] | None = None  # asked afresh; empty once the job is over
    listen: Address | None = None  # None: a free port at the address that reached the job
    advertise: Address | None = None  # port 0: the port listened on

    min_peers: int = 1
    grace_s: float = 25.0
    weight: float = 1.0
    allow_pickle: bool = True

    recover: bool = False
    checkpoint_every_s: float | None = None  # None is `auto`
    checkpoint_dir: str | None = None
    resume: bool = False
    allow_changed: bool = False
    slurm_job: str | None = None
    slurm_restart: int = 0
    resume_own_only: bool = False  # resume only a checkpoint that `slurm_job` wrote
    shares_memory: bool = True
    tls: bool = True
    dead_after_s: float = 30.0
    evict_after_s: float | None = None
    mpi4py: bool = False
    ranks: int | None = None
    profile: bool = False
    trace: str | None = None
    verbosity: int = 0
    observer: Observer = field(default_factory=_plain_observer)
    _has_noted_extension: bool = field(default=False, init=False, repr=False)

    def say(self, text: str) -> None:
        """Have the launcher print `text` once, however many of its peers say it."""
        self.report({"event": "say", "text": text})

    def note_missing_extension(self, members: Collection[Member], me: int) -> None:
        """Say, once in a job that has links, that an install lacks the C extension.

        The oldest member that lacks it says so. The others remember that this has happened, so they
        do not say it again when that member has left.
        """
        has_links = len(members) > 1 or (self.ranks or 1) > 1
        if self._has_noted_extension or not has_links or not all(each.pid for each in members):
            return
        first = next((each for each in members if each.why_pure_python == NOT_BUILT), None)
        self._has_noted_extension = first is not None
        if first is not None and first.id == me:
            self.say(
                f"Phoenix was installed on {first.host} without its C extension, so it runs there "
                "in pure Python over TCP, which is slower; install a C compiler and Python's "
                "headers, and then Phoenix again with pip's --force-reinstall --no-cache-dir, or "
                "set PHOENIX_PURE_PYTHON=1 to hide this"
            )

    def warn_of_versions(self, members: Iterable[Member]) -> None:
        """Warn of each member whose Python, NumPy or SciPy differs from the oldest member's."""
        known = [member for member in members if member.versions]
        for member in known[1:]:
            for name, its, jobs in version_differences(member.versions, known[0].versions):
                self.say(
                    f"warning: a peer on {member.host} has {name} {its}, but the job has {jobs} "
                    f"on {known[0].host}; results may differ unless you install the same version"
                )
