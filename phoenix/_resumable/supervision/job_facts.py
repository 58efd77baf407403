"""What one peer knows of a resumable job. Unlike a `Work`, this lasts through recoveries."""

import os
import random
from typing import Any

from phoenix._comm.collectives import cost_model
from phoenix._resumable.supervision import messages as r
from phoenix._resumable.supervision.rank_process import RankCommand
from phoenix._runtime.peer import Peer

# These can change the last bits of a result, so every rank gets those of the job's first start.
_FIXED_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS", "PYTHONHASHSEED"),
)


class JobFacts:
    """How to start a rank, what was fixed at the job's first start, and the notes on files."""

    def __init__(self, command: RankCommand, scratch: str | None) -> None:
        """`scratch` is the folder for a rehearsal's writes, or None in a real job."""
        self.command, self.scratch = command, scratch
        self.fixed: dict[str, Any] = {}  # the result of `decide` on the first start's leader
        self.notes: dict[int, r.FileNotes] = {}  # by rank

    def decide(self, peer: Peer, size: int | None) -> dict[str, Any]:
        """Return a value for `fixed`. A job that starts again from the beginning keeps the old."""
        environment = {name: os.environ.get(name) for name in _FIXED_VARIABLES}
        if environment["PYTHONHASHSEED"] in (None, "", "random"):
            environment["PYTHONHASHSEED"] = str(random.SystemRandom().randrange(1, 2**32))
        launch, settings = peer.launch, peer.membership.settings
        return self.fixed or {
            "size": size or max(len(launch.founders), launch.min_peers),
            "run": settings.run,
            "directory": settings.directory,
            "cost_parameters": cost_model.job_parameters(),
            "environment": environment,
        }

    def values_of(self, rank: int) -> dict[str, Any]:
        """Return the notes of `rank` without their times."""
        return {name: value for name, (_, value) in self.notes.get(rank, {}).items()}

    def learn(self, notes: dict[int, r.FileNotes]) -> None:
        """Add `notes` to those that this peer has. Of two with one name, the later counts."""
        for rank, theirs in notes.items():
            ours = self.notes.setdefault(rank, {}) if theirs else {}
            ours |= {
                name: note for name, note in theirs.items() if note[0] > ours.get(name, [0])[0]
            }
