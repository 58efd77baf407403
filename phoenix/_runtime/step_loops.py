"""What one peer remembers across its `phoenix.steps` loops, which `_api/steps/` implements."""

from typing import Any
from weakref import WeakValueDictionary

from phoenix._protocol import messages as m
from phoenix._protocol.lifecycle import Ending
from phoenix._protocol.member import Membership
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.host.machine import Machine

# The leader keeps this many iterations' digests. Peers are seldom more than one apart.
_KEPT_DIGESTS = 64


class StepLoops:
    """Numbers the loops that `main` begins and, on the leader, compares the peers' states."""

    def __init__(self, membership: Membership, dispatcher: Dispatcher, machine: Machine) -> None:
        self.begun = 0
        self.running = WeakValueDictionary[int, Any]()  # by number; a `break` frees its loop
        # Facts that Phoenix's own libraries remember from call to call, and that a jump restores.
        self.notes: set[str] = set()
        self.next_snapshot_at: dict[object, float] = {}  # by the place in the code of each loop
        self.warned_of_variables: set[object] = set()  # the same places, each with names
        self._membership, self._dispatcher, self._machine = membership, dispatcher, machine
        self._first_digests: dict[tuple[int, int], tuple[int, dict[str, bytes]]] = {}
        self._warned_of: set[str] = set()  # loops, by file and line
        dispatcher.on(m.StateDigests, self._on_digests)

    def _on_digests(self, sender: int, report: m.StateDigests) -> None:
        known, membership, digests = self._first_digests, self._membership, report.digests
        other, others = known.setdefault((report.loop, report.iteration), (sender, digests))
        if len(known) > _KEPT_DIGESTS:
            del known[next(iter(known))]
        if digests == others or report.where in self._warned_of:
            return
        self._warned_of.add(report.where)
        differing = sorted({name for name, _ in digests.items() ^ others.items()})
        cause = (
            f"the state of the steps loop at {report.where} differs between "
            f"{membership.roster.name(other)} and {membership.roster.name(sender)} at iteration "
            f"{report.iteration}, in {', '.join(differing)}; compute it only from the "
            "program's arguments and the results of job-wide calls, and keep each peer's own data "
            "in a store"
        )
        if self._machine.is_strict:
            abort = m.Abort("mismatch", 1, cause)
            self._dispatcher.apply(membership.abort(Ending.of_abort(abort, own=True), abort))
        else:
            self._dispatcher.apply(membership.show({"event": "say", "text": f"warning: {cause}"}))
