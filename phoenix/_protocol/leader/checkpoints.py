"""The lead's account of checkpoints.

A checkpoint is cut inside one job-wide call that every member has entered: Hold to all; Rest from
all; Save to all; Saved from all; Proceed to all. Spare copies and files follow in the background.

- Save goes out when every peer has reported rest, their counts of frames cancel, and no vp is
  moving. A peer saves only if its counts are still those that it last reported, and a report that
  crosses Save voids the round. So nothing is in flight across the cut.
- Works are told of a stall only when two rounds of reports in a row agree.
- A hold never outlasts its call, and gives way to a join or a leave.
- A leaver is dismissed only when no copy or file still depends on it, and is asked for none after.
"""

from dataclasses import dataclass, field

from phoenix._protocol import checkpoint_messages as s
from phoenix._protocol import messages as m
from phoenix._protocol.leader.calls import Tally
from phoenix._protocol.leader.migration import Moves
from phoenix._protocol.leader.replicas import ReplicaPlacement
from phoenix._protocol.recovery_plan import Plan
from phoenix._protocol.roster import Roster

ONCE = "once"  # a checkpoint inside this call saves none of its progress
_FRUITLESS_ROUNDS = 2


@dataclass
class Cut:
    attempt: int
    rests: dict[int, s.Rest] = field(default_factory=dict)
    manifest: s.Manifest | None = None  # set while the peers save
    seen: dict[int, tuple[int, int]] = field(default_factory=dict)  # in the round before
    stir: int = -1
    fruitless: int = 0


@dataclass
class Checkpoints:
    terms: s.CheckpointSettings
    number: int = 1  # of the next
    kept: ReplicaPlacement | None = None
    on_disk: list[str] = field(default_factory=list)
    must_resume: bool = False
    futile: bool = False  # the program cannot be replayed, so none are taken
    midway: int = -1  # a call that was restored open, and so cannot be cut before it opens
    due: bool = False
    shunned: int = -1  # a call in which the last attempt failed
    round: int = 0  # also numbers the attempts
    cut: Cut | None = None
    pending: ReplicaPlacement | None = None
    writing: bool = False
    unagreed: dict[int, set[int]] = field(default_factory=dict)  # by joiner: who may not know of it
    warned: set[int] = field(default_factory=set)
    is_last: bool = False  # no peer would remain
    has_last: bool = False  # and that checkpoint is cut, so nobody proceeds
    last_words: str | None = None  # set when the job can stop

    @staticmethod
    def after(plan: Plan, terms: s.CheckpointSettings) -> "Checkpoints":
        saving = Checkpoints(terms, on_disk=plan.on_disk, futile=plan.futile)
        if (manifest := plan.manifest) is not None:
            saving.number = manifest.number + 1
            saving.midway = manifest.call if manifest.is_open else -1
            if plan.stored is None:
                saving.kept = ReplicaPlacement(
                    manifest, {part: {*at} for part, at in plan.holders.items()}
                )
        return saving

    @property
    def needs_leavers(self) -> bool:
        return bool(self.writing or self.unagreed or self.cut or self._copies_are_coming)

    @property
    def is_protected(self) -> bool:
        holders = self.kept.holders.values() if self.kept else ()
        return not self.unagreed and all(len(peers) > 1 for peers in holders)

    @property
    def is_saving(self) -> bool:
        return self.cut is not None and self.cut.manifest is not None

    @property
    def _copies_are_coming(self) -> bool:
        return any(spares and spares.coming for spares in (self.kept, self.pending))

    def wants(self, roster: Roster, tally: Tally) -> bool:
        """Whether to hold the peers, all of which have entered the call."""
        if not self.due or self.futile or roster.leaving or tally.number == self.shunned:
            return False
        if tally.senior is None:
            if tally.name == m.RETURN or tally.number == self.midway:
                return False
        elif tally.name == ONCE and not self.is_last:
            return False
        if self.is_last or not self.terms.recover:
            return not self.writing
        has_a_use = len(roster.members) > 1 or self.terms.folder is not None
        return has_a_use and not self._copies_are_coming

    def hold(self, roster: Roster, tally: Tally) -> list[m.Effect]:
        self.round += 1
        self.cut = Cut(self.round)
        hold = s.Hold(self.round, self.number, tally.number, tally.senior is not None)
        return [(tuple(roster.members), hold)]

    def release(self, roster: Roster, *, timed_out: bool = False) -> list[m.Effect]:
        """Give up the hold, if there is one. The checkpoint stays due."""
        if self.cut is None:
            return []
        self.cut = None
        self.round += 1
        return [(tuple(roster.members), s.Proceed(saved=False, timed_out=timed_out))]

    def advance(self, roster: Roster, tally: Tally, moves: Moves) -> list[m.Effect]:
        cut = self.cut
        assert cut is not None
        assert tally.signature is not None
        if self.is_saving or moves.orders or moves.switches or len(cut.rests) < len(roster.members):
            return []
        rests = cut.rests.values()
        if sum(rest.balance for rest in rests):
            return []
        if not all(rest.at_rest for rest in rests):
            seen = {peer: (rest.balance, rest.stir) for peer, rest in cut.rests.items()}
            if seen != cut.seen:  # reports of different ages can cancel while frames are in flight
                cut.seen = seen
                return self._again(cut, roster, stalled=False)
            stir = sum(rest.stir for rest in rests)
            cut.stir, cut.fruitless = stir, cut.fruitless + 1 if stir == cut.stir else 0
            if cut.fruitless < _FRUITLESS_ROUNDS:
                return self._again(cut, roster, stalled=True)
            self.shunned = tally.number
            return self.release(roster)
        is_open = tally.senior is not None
        cut.manifest = s.Manifest(
            self.number, tally.number, tally.signature, is_open, moves.manual, {}
        )
        others = tuple(peer for peer in roster.members if peer != roster.leader)
        return [
            (others, s.Save(self.round, [])),
            ((roster.leader,), s.Save(self.round, tally.so_far())),
        ]

    def handle(
        self, sender: int, request: s.SavingRequest, roster: Roster, tally: Tally
    ) -> list[m.Effect]:
        cut = self.cut
        match request:
            case s.Due() if cut is None:
                self.due, self.shunned = True, -1
            case s.Rest() if cut is not None and request.round == self.round:
                if self.is_saving:
                    return self._again(cut, roster, stalled=False)
                cut.rests[sender] = request
            case s.Unable(attempt, why) if cut is not None and attempt == cut.attempt:
                self.shunned = tally.number
                effects = self.release(roster, timed_out=request.timed_out)
                return effects + (_warn(roster, f"no checkpoint was taken: {why}") if why else [])
            case s.Saved() if cut is not None and request.round == self.round:
                return self._note_part(cut, sender, request.part, roster)
            case s.Copied(number, part):
                for spares in (self.kept, self.pending):
                    if spares is not None and spares.manifest.number == number:
                        spares.copied(part, sender)
                return self._keep_if_whole(roster)
            case s.Filed():
                return self._note_file(request, roster)
            case s.Noted(joiner) if joiner in self.unagreed:
                self.unagreed[joiner].discard(sender)
                return self._agree(roster)
            case s.VoterAck():
                return [(tuple(roster.members), s.JoinComplete(sender))]
            case s.Warned():
                self.warned.add(sender)
            case s.Stuck(why) if not self.has_last:
                self.last_words = not_written(why, self.on_disk)
        return []

    def stop(self) -> None:
        """No peer would remain, so the next checkpoint is the last."""
        self.is_last, self.due, self.shunned = True, True, -1
        if self.futile:
            self.last_words = not_written("the program cannot be replayed", self.on_disk)

    def admitted(self, joiner: int, roster: Roster) -> list[m.Effect]:
        self.unagreed[joiner] = roster.members.keys() - {joiner}
        effects: list[m.Effect] = [((joiner,), s.OnDisk(self.on_disk, None))]
        return effects + ([((joiner,), s.Kept(self.kept.manifest))] if self.kept else [])

    def dismissed(self, peer: int) -> None:
        for spares in (self.kept, self.pending):
            if spares is not None:
                spares.forget(peer)

    def forget(self, peer: int, roster: Roster) -> list[m.Effect]:
        self.warned.discard(peer)
        for unaware in self.unagreed.values():
            unaware.discard(peer)
        return self._agree(roster)

    def mend(self, roster: Roster) -> list[m.Effect]:
        spares = self.pending or self.kept
        keepers = [roster.members[peer] for peer in roster.staying() if peer not in self.unagreed]
        if spares is None or self.is_last:
            return []
        return spares.mend(keepers) + self._keep_if_whole(roster)

    def _again(self, cut: Cut, roster: Roster, *, stalled: bool) -> list[m.Effect]:
        self.round += 1
        cut.rests, cut.manifest = {}, None
        return [(tuple(roster.members), s.Again(self.round, stalled))]

    def _note_part(
        self, cut: Cut, peer: int, part: s.Part | None, roster: Roster
    ) -> list[m.Effect]:
        manifest = cut.manifest
        assert manifest is not None
        if part is None:
            return self._again(cut, roster, stalled=False)
        manifest.parts[peer] = part
        if len(manifest.parts) < len(roster.members):
            return []
        manifest.parts = {peer: manifest.parts[peer] for peer in roster.members}
        self.cut, self.due, self.number = None, False, self.number + 1
        to_disk = self.terms.folder is not None and not self.writing
        self.writing |= to_disk
        file: list[m.Effect] = [((roster.leader,), s.File(manifest))] if to_disk else []
        if self.is_last and to_disk:
            self.has_last = True
            return file
        self.due = self.is_last
        if self.terms.recover:
            self.pending = ReplicaPlacement(manifest, {peer: {peer} for peer in manifest.parts})
        return [(tuple(roster.members), s.Proceed(True, to_disk)), *file, *self.mend(roster)]

    def _keep_if_whole(self, roster: Roster) -> list[m.Effect]:
        if self.pending is None or self.pending.coming:
            return []
        self.kept, self.pending = self.pending, None
        return [(tuple(roster.members), s.Kept(self.kept.manifest))]

    def _note_file(self, filed: s.Filed, roster: Roster) -> list[m.Effect]:
        self.writing = False
        if filed.trouble is None:
            self.on_disk = [*(self.on_disk[:1] or [filed.name]), filed.name]
            if self.has_last:
                self.last_words = f"a checkpoint was written to {filed.name}; go on with --resume"
            return [(tuple(roster.members), s.OnDisk(self.on_disk, filed.number))]
        trouble = f"{self.terms.folder} cannot be written: {filed.trouble}"
        if self.has_last:
            self.last_words = not_written(trouble, self.on_disk)
            return []
        return _warn(roster, f"a checkpoint is not on disk, as {trouble}; the job goes on")

    def _agree(self, roster: Roster) -> list[m.Effect]:
        agreed = tuple(joiner for joiner, unaware in self.unagreed.items() if not unaware)
        for joiner in agreed:
            del self.unagreed[joiner]
        return [(agreed, s.Agreed()), *self.mend(roster)] if agreed else []


def not_written(why: str, on_disk: list[str]) -> str:
    earlier = f"; --resume will go on from the earlier {on_disk[-1]}" if on_disk else ""
    return f"no checkpoint was written, as {why}{earlier}"


def _warn(roster: Roster, text: str) -> list[m.Effect]:
    return [(tuple(roster.members), m.Shown({"event": "say", "text": f"warning: {text}"}))]
