"""The `main` of a resumable job's peers, and what the launcher's code may ask of it."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from phoenix._api.job_wide_calls import perform
from phoenix._protocol import messages as m
from phoenix._resumable.files import rank_files
from phoenix._resumable.supervision.host import RankHost
from phoenix._resumable.supervision.job_facts import JobFacts
from phoenix._resumable.supervision.local_ranks import RankSlot
from phoenix._resumable.supervision.rank_process import RankCommand
from phoenix._runtime.current import current
from phoenix._runtime.work import Call, Work
from phoenix._space.vpset import VpSet
from phoenix.errors import UsageError


class ResumableJob:
    """One peer's part in a resumable job. Each recovery runs `main` again."""

    def __init__(
        self, command: RankCommand, size: int | None, scratch: str | None, *, checks_resume: bool
    ) -> None:
        """`size` is the value of --ranks. `scratch` is given for a rehearsal.

        `checks_resume` is for the first founder under --resume. Rank 0 and the coordinator begin
        there, so no rank starts before it has checked.
        """
        self._facts, self._size = JobFacts(command, scratch), size
        self._checks_resume = checks_resume
        self._slots: dict[int, RankSlot] = {}  # those of the latest `main`

    async def main(self) -> None:
        peer, facts = current("a resumable job"), self._facts
        first_start = _FirstStart(partial(facts.decide, peer, self._size))
        [facts.fixed] = await perform("mpi4py start", (), first_start, 1)
        size = facts.fixed["size"]
        if self._size not in (None, size):
            raise UsageError(
                f"the job has {size} ranks, which cannot change; leave out --ranks {self._size}"
            )
        if self._checks_resume:
            self._check_resume(peer.launch.directory, peer.membership.settings.folder)
        self._slots = {}
        await perform(m.RANK_PROCESSES, (), RankHost(facts, peer, self._slots), size)

    def _check_resume(self, directory: str, checkpoint_dir: str | None) -> None:
        first = self._facts.fixed["directory"]
        if os.path.isdir(first) and not os.path.samefile(first, directory):
            raise UsageError(
                f"the job began in {first}, and would go on reading and writing its files there; "
                "resume it from that directory"
            )
        if rank_files.has_finished(self._facts.fixed["run"], checkpoint_dir):
            raise UsageError(
                "the job has already finished, and its files can no longer go back to a "
                f"checkpoint; to run it afresh, remove {checkpoint_dir}"
            )

    def describe_ranks(self) -> list[dict[str, Any]]:
        """Describe this peer's running ranks, for `phoenix status`. Any thread may call this."""
        return [
            {"rank": rank, "pid": process.pid, **slot.shown}
            for rank, slot in list(self._slots.items())
            if (process := slot.process) and not process.is_killed
        ]

    def forward_signal(self, number: int, frame: object) -> None:
        for slot in list(self._slots.values()):
            if slot.process:
                slot.process.send_signal(number)

    def remove_undo_data(self) -> None:
        """Clean up after this peer's ranks, once the job has finished."""
        facts = self._facts
        for rank, slot in self._slots.items():
            rank_files.finish(facts.fixed["run"], facts.values_of(rank), slot.checkpoint_dir)


class _FirstStart(Work):
    """Has the longest-serving peer decide the job's facts, which the result log then keeps."""

    def __init__(self, decide: Callable[[], dict[str, Any]]) -> None:
        self._decide = decide

    def begin(self, call: Call, vps: VpSet) -> None:
        if call.is_senior:
            call.report(0, self._decide())
