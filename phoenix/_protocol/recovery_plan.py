"""Where a new generation starts: from which checkpoint, and with which part on which peer."""

from dataclasses import dataclass, field
from typing import Any

from phoenix._protocol import messages as m
from phoenix._protocol.checkpoint_messages import CheckpointSettings, Manifest
from phoenix._protocol.roster import Member
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import SPACE


@dataclass
class Inventory:
    """What a halted peer has and knows."""

    member: Member
    generation: int
    next_id: int
    started: bool
    manifest: Manifest | None = None  # of the newest checkpoint known to be whole in memory
    copies: list[tuple[int, int]] = field(default_factory=list)  # number, part
    on_disk: list[str] = field(default_factory=list)
    futile: bool = False  # the program could not be replayed


@dataclass
class Plan(m.Message):
    generation: int
    members: list[Member]  # longest-serving first
    next_id: int
    started: bool  # false: still wait for --min-peers
    on_disk: list[str]
    futile: bool
    manifest: Manifest | None = None  # None: from the beginning
    holders: dict[int, set[int]] = field(default_factory=dict)  # by part, of copies in memory
    stored: Any = None  # set if the checkpoint is read from disk
    destinations: dict[int, int] = field(default_factory=dict)  # by part
    news: str = ""

    @property
    def serial(self) -> int:
        """For the roster: above any of an earlier generation, on either side of a split."""
        return self.generation << 32

    @property
    def ownership(self) -> Ownership:
        assert self.manifest is not None
        ownership = Ownership.equal([self.members[0].id])
        for number, part in self.manifest.parts.items():
            ownership = ownership.assign(part.vps, self.destinations[number])
        return ownership

    def gone(self) -> str | None:
        """What the checkpoint in memory lacks, if anything."""
        parts = [part for part, holders in self.holders.items() if not holders]
        if self.manifest is None or not parts:
            return None
        share = sum(self.manifest.parts[part].vps.size for part in parts) / SPACE
        savers = f"peer{'s' * (len(parts) > 1)} {', '.join(map(str, parts))}"
        return (
            f"every copy of what {savers} saved in checkpoint {self.manifest.number} "
            f"(the state of {share:.0%} of the vps) is lost"
        )

    def describe(self, causes: str, terms: CheckpointSettings) -> str:
        peers = f"{len(self.members)} peer{'s' * (len(self.members) > 1)}"
        origin = "the beginning"
        if self.manifest is not None:
            origin = self.on_disk[-1] if self.stored else f"checkpoint {self.manifest.number}"
        if not (terms.resume and self.generation == 1):
            recovered = f"recovered on {peers}, from {origin}"
            return f"{causes}; {recovered}" if causes else recovered
        if self.manifest is None:
            return f"{terms.folder} holds no checkpoint, so the job starts afresh"
        return f"resumed on {peers}, from {origin}"

    def read_from_disk(self, manifest: Manifest, stored: Any) -> None:
        self.manifest, self.stored, self.holders = manifest, stored, {}

    def share_out(self) -> None:
        """Give each part, whole, to a peer that has it at hand. Balancing does the rest."""
        parts = self.manifest.parts if self.manifest else {}
        load = {member.id: 0 for member in self.members}
        own = {part for part in parts if part in self.holders.get(part, load)}
        for part in sorted(parts, key=lambda part: part not in own):
            able = sorted(self.holders.get(part, load))
            self.destinations[part] = part if part in own else min(able, key=load.__getitem__)
            load[self.destinations[part]] += parts[part].vps.size


def draft(stocks: list[Inventory]) -> Plan:
    """The plan that goes on from memory. `stocks` come longest-serving first."""
    generation = max(stock.generation for stock in stocks)
    plan = Plan(
        generation + 1,
        [stock.member for stock in stocks],
        max(stock.next_id for stock in stocks),
        any(stock.started for stock in stocks),
        max((stock.on_disk for stock in stocks), key=lambda names: names[-1:]),
        any(stock.futile for stock in stocks),
    )
    # A peer that missed the last plan may remember a checkpoint which that plan gave up.
    known = [each.manifest for each in stocks if each.manifest and each.generation == generation]
    if known and not plan.futile:
        plan.manifest = manifest = max(known, key=lambda each: each.number)
        plan.holders = {part: set() for part in manifest.parts}
        for stock in stocks:
            for number, part in stock.copies:
                if number == manifest.number:
                    plan.holders[part].add(stock.member.id)
    return plan
