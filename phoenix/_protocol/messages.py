"""What peers say to each other, beside the program's own messages."""

from dataclasses import dataclass
from typing import Any, Final, TypeAlias, TypeVar, dataclass_transform

from phoenix._address import Address
from phoenix._protocol.roster import Member, Program
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet


class Message:
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


Kind = TypeVar("Kind", bound=type[Message])


@dataclass_transform()
def message(kind: Kind) -> Kind:
    """`dataclass`, at a quarter of the cost to each peer's start: it generates only `__init__`."""
    kind.__doc__ = kind.__doc__ or kind.__name__
    dataclass(repr=False, eq=False)(kind)
    return kind


Effect: TypeAlias = tuple[tuple[int, ...], Message]  # a message, and the peers that get it

# Two calls never open: they end when the job is quiet.
MESSAGES: Final = "messages"
RETURN: Final = "return from main"


@dataclass
class Signature:
    name: str
    digest: bytes
    arguments: str  # for people
    total: int = 0  # the weight of all its reports

    def matches(self, other: "Signature") -> bool:
        return (self.name, self.digest, self.total) == (other.name, other.digest, other.total)

    def __str__(self) -> str:
        return self.name if self.name == RETURN else f"{self.name}({self.arguments})"


@dataclass
class Outcome:
    """An entry of the record. Values and the error stay encoded."""

    signature: Signature
    values: list[bytes]
    error: bytes | None = None
    cut_short: bool = False  # somebody left messages() early


# The log: from the lead to every member, all in one order.


@message
class Assembled(Message):
    founders: list[Member]


@message
class Started(Message):
    ownership: Ownership


@message
class Joined(Message):
    member: Member


@message
class Leaving(Message):
    peer: int


@message
class Left(Message):
    peer: int


@message
class Moved(Message):
    move: int
    vps: VpSet
    source: int
    destination: int


@message
class Opened(Message):
    senior: int


@message
class Closed(Message):
    outcome: Outcome


@message
class NewLeader(Message):
    peer: int


# From the lead to one member.


@message
class Give(Message):
    order: int
    vps: VpSet
    destination: int
    adopt: bool  # false: the vps arrive unowned


@message
class Recall(Message):
    order: int
    at_once: bool  # false: first give what can go


@message
class Released(Message):
    move: int


@message
class Granted(Message):
    claim: int
    vps: VpSet


@message
class Dismissed(Message):
    pass


@message
class Evicted(Message):
    cause: str
    job_is_over: bool


@message
class Probe(Message):
    round: int


@message
class Shown(Message):
    event: dict[str, Any]


@message
class Succession(Message):
    coordinator: Any


class Request(Message):
    """From a member to the lead."""


@message
class Present(Request):
    member: Member


@message
class WantsOut(Request):
    pass


@message
class Farewell(Request):
    flushing: list[int]


@message
class Flushed(Request):
    leaver: int


@message
class Following(Request):
    """The sender's last request to a retiring lead."""


@message
class Lost(Request):
    peer: int
    cause: str
    exited: bool = False


@message
class Claim(Request):
    claim: int
    vps: VpSet


@message
class Shuffle(Request):
    """Move vps as balancing would. The simulation uses it to move them at odd moments."""

    vps: VpSet
    destination: int


@message
class Arrived(Request):
    order: int
    vps: VpSet


@message
class Declined(Request):
    order: int
    vps: VpSet


@message
class Switched(Request):
    """Nothing from `sender` is left on the old path of a move."""

    move: int
    sender: int
    fenced: bool


@message
class Entered(Request):
    call: int
    signature: Signature


@message
class Reported(Request):
    call: int
    reports: list[tuple[int, int, bytes]]  # key, weight, encoded value


@message
class Failed(Request):
    call: int
    error: bytes


@message
class CutShort(Request):
    call: int


@message
class Speed(Request):
    call: int
    amount: float
    seconds: float


@message
class Idle(Request):
    call: int
    balance: int  # frames sent, less frames received
    resting: bool  # ready for the quiet call to end
    waits: list[str] | None  # set if only a message could make this peer go on
    unread: int
    has_received: bool = True  # any message by P_recv, ever


@message
class Still(Request):
    round: int
    unchanged: bool


@message
class Show(Request):
    event: dict[str, Any]


# Between any two members.


@message
class Begin(Message):
    order: int
    vps: VpSet
    place: int
    adopt: bool


@message
class End(Message):
    pass


@message
class Fence(Message):
    move: int
    sender: int
    destination: int


@message
class Flush(Message):
    pass


@message
class Greeting(Message):
    """Opens a link, so that each end learns of the other's death."""


@message
class PleaseLeave(Message):
    peer: int


@message
class Abort(Message):
    reason: str  # error, deadlock, mismatch or stopped
    status: int
    cause: str


# Between a member and a joiner or a command.


@message
class Apply(Message):
    member: Member  # with the id that an earlier lead gave it, or -1
    program: Program
    attempt: int
    generation: int = 0  # in which it was given its id


@message
class Named(Message):
    """The joiner's id. It applies again under it, and can then be found behind a NAT."""

    peer: int
    generation: int


@message
class Invited(Message):
    """Comes over the link that the lead dialled back."""

    peer: int
    attempt: int
    terms: Any  # for the joiner's observer
    saving: Any  # the job's saving.Terms
    generation: int
    addresses: list[Address]  # of the members, in case the lead crashes


@message
class Ask(Message):
    known_calls: int
    ready: bool  # wants to be a member, if the record has no more
    signature: Signature | None  # the call that it has entered


@message
class History(Message):
    outcomes: list[Outcome]


@message
class NotYet(Message):
    """A call is open, and the joiner has not entered it."""


@message
class Welcome(Message):
    members: list[Member]
    leaving: list[int]
    serial: int
    ownership: Ownership | None
    senior: int | None  # set if the call is open
    next_id: int  # lower ones are never given again


@message
class Redirect(Message):
    addresses: list[Address]  # the lead's first
    peers: list[int]  # whose they are


@message
class Refused(Message):
    cause: str


@message
class Over(Message):
    pass


@message
class Inquiry(Message):
    topic: str  # status or program


@message
class Answer(Message):
    value: Any
