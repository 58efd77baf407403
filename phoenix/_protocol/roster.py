"""The membership of a job: which peers belong to it, which one leads, and what program they run."""

from dataclasses import dataclass, field
from typing import Final, TypeAlias

from phoenix._address import Address

Versions: TypeAlias = tuple[tuple[str, str], ...]  # (name, version) of Python, NumPy and SciPy

# Why a peer runs without the C extension. `phoenix status --json` shows these words.
NOT_BUILT: Final = "not_built"
TURNED_OFF: Final = "turned_off"
NOT_LINUX: Final = "not_linux"


def version_differences(ours: Versions, theirs: Versions) -> list[tuple[str, str, str]]:
    """Return (name, our version, their version) wherever both have a version and they differ."""
    other = dict(theirs)
    return [(name, own, other[name]) for name, own in ours if other.get(name, own) != own]


@dataclass(frozen=True)
class Member:
    """What every peer knows about one member of the job."""

    id: int
    address: Address
    host: str
    pid: int  # 0 until a founder has reported to the leader
    launcher: str  # identifies the launcher process that started this peer
    weight: float = 1.0  # its share of the vps is in proportion to this
    versions: Versions = ()  # empty until a founder has reported to the leader
    why_pure_python: str | None = None  # None if it has the C extension, or has not yet reported
    memory_bytes: int = 0  # that were free on its host when it started, or 0 if that is not known

    def __str__(self) -> str:
        if not self.pid and self.launcher:
            return f"peer {self.id} (not yet started)"  # its host is not known yet either
        return f"peer {self.id} ({self.host}, pid {self.pid})"


@dataclass(frozen=True)
class Program:
    """Identifies a program and its arguments. A joiner or a checkpoint must match the job's."""

    name: str  # only for display; never compared, since paths differ between machines
    digest: str  # of the file's bytes, or of the words "-m MODULE"
    arguments: tuple[str, ...]
    # The program's own modules, each as (path from the script's folder, digest). None means that
    # they are not known, as in a checkpoint of the first release.
    modules: tuple[tuple[str, str], ...] | None = None
    versions: Versions = ()

    def matches(self, other: "Program") -> bool:
        is_same_script = (self.digest, self.arguments) == (other.digest, other.arguments)
        return is_same_script and not self.differing_modules(other)

    def differing_modules(self, other: "Program") -> list[str]:
        """The paths of the modules whose text differs, or that only one of the programs has."""
        if self.modules is None or other.modules is None:
            return []
        return sorted({path for path, _ in set(self.modules) ^ set(other.modules)})

    def differing_versions(self, other: "Program") -> list[tuple[str, str, str]]:
        """(name, version here, version in `other`) for Python and each library that differs."""
        return version_differences(self.versions, other.versions)

    def __str__(self) -> str:
        return f"{self.name} (digest {self.digest[:12]}) with arguments {list(self.arguments)}"


@dataclass
class Roster:
    """One peer's view of the membership. `members` is in order of joining, oldest first.

    Each peer changes its copy only as the leader's log says, so all copies go through the same
    versions in the same order.
    """

    members: dict[int, Member]
    leader: int
    leaving: set[int] = field(default_factory=set)
    serial: int = 0  # the version of the roster, which rises with each join and leave
    # With --recover: members that are admitted, but that the job cannot yet count on in a crash.
    joining: set[int] = field(default_factory=set)

    def add(self, member: Member) -> None:
        self.members[member.id] = member
        self.serial += 1

    def remove(self, peer: int) -> None:
        del self.members[peer]
        self.leaving.discard(peer)
        self.joining.discard(peer)
        self.serial += 1

    def staying(self) -> list[int]:
        """Return the members that have not asked to leave, oldest first."""
        return [peer for peer in self.members if peer not in self.leaving]

    def one_for_each_launcher(self, but: str | None) -> tuple[int, ...]:
        """Choose one member from each launcher except `but`, to pass an event to that launcher."""
        # A leaver may be gone before it can pass anything on. So leavers are sorted first, and any
        # other member of the same launcher overwrites them in the dictionary.
        ordered = sorted(self.members.values(), key=lambda member: member.id not in self.leaving)
        return tuple({each.launcher: each.id for each in ordered if each.launcher != but}.values())

    def name(self, peer: int) -> str:
        """Describe a peer for an error or a log line, even if the peer is not a member."""
        return str(self.members.get(peer, f"peer {peer}"))
