"""The plan for a recovery: which peers go on, from which checkpoint, and who restores what.

The candidate of an election (election.py) drafts the plan from the survivors' inventories.
"""

from dataclasses import dataclass, field
from typing import Any

from phoenix._protocol import messages as m
from phoenix._protocol.checkpoint_messages import CheckpointSettings, Manifest
from phoenix._protocol.roster import Member
from phoenix._protocol.suspect_items import Suspects
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import SPACE


@dataclass
class Inventory:
    """What one survivor of a crash knows of the job, and which replicas it holds."""

    member: Member
    generation: int
    next_id: int
    started: bool
    manifest: Manifest | None = None  # of the newest checkpoint that it knows to be committed
    copies: list[tuple[int, int]] = field(default_factory=list)  # (checkpoint number, part)
    on_disk: list[str] = field(default_factory=list)
    unreplayable: bool = False  # the program could not be replayed


@dataclass
class RecoveryPlan(m.Message):
    """The result of a successful election, which the candidate sends to every member."""

    generation: int
    members: list[Member]  # longest-serving first
    next_id: int
    started: bool  # False if the job still waits for --min-peers
    on_disk: list[str]
    unreplayable: bool  # the program cannot be replayed, so the job takes no more checkpoints
    manifest: Manifest | None = None  # None means that the job starts from the beginning
    holders: dict[int, set[int]] = field(default_factory=dict)  # for each part, who has a replica
    stored: Any = None  # set if the checkpoint is read from disk
    destinations: dict[int, int] = field(default_factory=dict)  # for each part, who restores it
    summary: str = ""  # the line that launchers print
    suspects: Suspects = field(default_factory=dict)  # the items that the lost peers were running
    # As in `CheckpointSettings`:
    first_run: str = ""
    inherited_calls: int = 0

    @property
    def round(self) -> int:
        """The round of the checkpoint that the job goes on from, or 0 for the beginning."""
        return self.manifest.round if self.manifest else 0

    @property
    def serial(self) -> int:
        """The first version number of the new roster, higher than any before the recovery."""
        return self.generation << 32

    @property
    def ownership(self) -> Ownership:
        """The ownership map after the recovery: each vp is at the peer that restores it."""
        assert self.manifest is not None
        ownership = Ownership.equal([self.members[0].id])
        for number, part in self.manifest.parts.items():
            ownership = ownership.assign(part.vps, self.destinations[number])
        return ownership

    def lost_parts(self) -> str | None:
        """Describe the checkpoint's parts that no survivor holds. None means that all are held."""
        parts = [part for part, holders in self.holders.items() if not holders]
        if self.manifest is None or not parts:
            return None
        share = sum(self.manifest.parts[part].vps.size for part in parts) / SPACE
        savers = f"peer{'s' * (len(parts) > 1)} {', '.join(map(str, parts))}"
        return (
            f"every copy of what {savers} saved in checkpoint {self.manifest.number} "
            f"(the state of {share:.0%} of the vps) is lost"
        )

    def describe(self, causes: str, settings: CheckpointSettings) -> str:
        """The line that tells the user what was lost, and where the job goes on from."""
        peers = f"{len(self.members)} peer{'s' * (len(self.members) > 1)}"
        if settings.between_runs:
            return causes and f"{causes}; the cluster has {peers} left"
        origin = "the beginning"
        if self.manifest is not None:
            origin = self.on_disk[-1] if self.stored else f"checkpoint {self.manifest.number}"
        if not (settings.resume and self.generation == 1):
            recovered = f"recovered on {peers}, from {origin}"
            return f"{causes}; {recovered}" if causes else recovered
        if self.manifest is None:
            return f"{settings.folder} holds no checkpoint, so the job starts afresh"
        return f"resumed on {peers}, from {origin}"

    def read_from_disk(self, manifest: Manifest, stored: Any) -> None:
        """Use a checkpoint on disk in place of the one in memory."""
        self.manifest, self.stored, self.holders = manifest, stored, {}

    def assign_parts(self) -> None:
        """Choose the peer that restores each part, so that no bytes need to move first.

        A survivor restores its own part. Any other part goes, whole, to the least loaded peer that
        holds a replica, or to the least loaded of all if it is read from disk. Ordinary balancing
        evens out the shares later.
        """
        parts = self.manifest.parts if self.manifest else {}
        load = {member.id: 0 for member in self.members}
        own = {part for part in parts if part in self.holders.get(part, load)}
        for part in sorted(parts, key=lambda part: part not in own):
            able = sorted(self.holders.get(part, load))
            self.destinations[part] = part if part in own else min(able, key=load.__getitem__)
            load[self.destinations[part]] += parts[part].vps.size


def draft_plan(inventories: list[Inventory]) -> RecoveryPlan:
    """Make a plan that uses the newest committed checkpoint in the survivors' memory.

    `inventories` come longest-serving first. If the plan has lost parts, the caller may turn to the
    disk.
    """
    generation = max(each.generation for each in inventories)
    plan = RecoveryPlan(
        generation + 1,
        [each.member for each in inventories],
        max(each.next_id for each in inventories),
        any(each.started for each in inventories),
        max((each.on_disk for each in inventories), key=lambda names: names[-1:]),
        any(each.unreplayable for each in inventories),
    )
    # A peer that missed the last plan may remember a checkpoint which that plan gave up.
    current = [each for each in inventories if each.generation == generation]
    known = [each.manifest for each in current if each.manifest]
    if known and not plan.unreplayable:
        plan.manifest = manifest = max(known, key=lambda each: each.number)
        plan.holders = {part: set() for part in manifest.parts}
        for each in inventories:
            for number, part in each.copies:
                if number == manifest.number:
                    plan.holders[part].add(each.member.id)
    return plan
