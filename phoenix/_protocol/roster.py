"""Who is in a job, and what it runs."""

from dataclasses import dataclass, field

from phoenix._address import Address


@dataclass(frozen=True)
class Member:
    id: int
    address: Address
    host: str
    pid: int  # 0 until a starting peer has reported in
    launcher: str
    weight: float = 1.0

    def __str__(self) -> str:
        if not self.pid and self.launcher:
            return f"peer {self.id} (not yet started)"  # its host is a guess too
        return f"peer {self.id} ({self.host}, pid {self.pid})"


@dataclass(frozen=True)
class Program:
    name: str  # for people; not compared, since paths differ between machines
    digest: str  # of the file's bytes
    arguments: tuple[str, ...]

    def matches(self, other: "Program") -> bool:
        return (self.digest, self.arguments) == (other.digest, other.arguments)

    def __str__(self) -> str:
        return f"{self.name} (digest {self.digest[:12]}) with arguments {list(self.arguments)}"


@dataclass
class Roster:
    """The members, longest-serving first. Every peer's copy changes in the same order."""

    members: dict[int, Member]
    leader: int
    leaving: set[int] = field(default_factory=set)
    serial: int = 0  # counts joins and leaves

    def add(self, member: Member) -> None:
        self.members[member.id] = member
        self.serial += 1

    def remove(self, peer: int) -> None:
        del self.members[peer]
        self.leaving.discard(peer)
        self.serial += 1

    def staying(self) -> list[int]:
        return [peer for peer in self.members if peer not in self.leaving]

    def one_for_each_launcher(self, but: str | None) -> tuple[int, ...]:
        # A leaver may be gone before it can pass anything on, so others are preferred.
        ordered = sorted(self.members.values(), key=lambda member: member.id not in self.leaving)
        return tuple({each.launcher: each.id for each in ordered if each.launcher != but}.values())

    def name(self, peer: int) -> str:
        return str(self.members.get(peer, f"peer {peer}"))
