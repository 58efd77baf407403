"""What every transport provides: ordered lanes of frames to other peers.

A transport knows nothing of the protocol, and never calls into it. What arrives is appended to
`events`, and the transport's *owner* (the runtime) takes it from there after each `poll`. So the
bytes can be moved by Python, by a simulation, or by compiled code on a thread of its own.

A transport guards its own state with a lock of its own. The owner may hold the peer's lock while
it calls the transport, so the transport must not hold its lock while it calls the owner's `pump`.

Peers go by their ids. A negative number names a *client*: a link whose dialling end is not a peer
of the job, such as a joiner that has no id yet, or the `phoenix` command.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol, TypeAlias

from phoenix._address import Address
from phoenix._transport.frame import AnyFrame, Frame, Lane


class Exited(str):
    """The reason for a loss, when the peer's process is known to have ended.

    Any other reason leaves it open that the peer still runs, out of reach.
    """


class Dropped(str):
    """The reason for a loss, when the peer itself says that it has given this one up."""


@dataclass(frozen=True)
class LinkLost:
    """The link could not be made, or made again. `reason` may be `Exited` or `Dropped`."""

    reason: str


class LinkClosed:
    """The other end has closed the link in good order, after all its frames."""


class RelayLeaving:
    """The only way to the peer is through a relay that is leaving. This is said repeatedly."""


class SendsWritten:
    """A `PendingSend` that somebody awaits is now written."""


# An exception means that a stream or the disk raised it while the transport was moving bytes.
Event: TypeAlias = AnyFrame | LinkLost | LinkClosed | RelayLeaving | SendsWritten | Exception
Events: TypeAlias = deque[tuple[int, Event]]  # each with the peer that it comes from, or is about


class PendingSend(Protocol):
    """A frame that the transport has not finished with. It still reads the sender's buffers."""

    written: bool  # the buffers are free again; also set when the link is gone
    awaited: bool  # set by the sender, to get a `SendsWritten`

    def detach(self) -> None:
        """Copy what is unsent, so that the sender may change its buffers. Needs the peer's lock."""


@dataclass
class LinkStats:
    """What `phoenix status` shows of a transport's links, by peer."""

    traffic: dict[int, tuple[int, int]] = field(default_factory=dict)  # bytes sent and received
    relayed: dict[int, list[int]] = field(default_factory=dict)  # the peers in between, if any


class PostedBuffers:
    """The receive buffers that wait for a frame, by key. Each method is one atomic step."""

    def __init__(self) -> None:
        self._buffers: dict[int, memoryview] = {}
        self._keys = count(1)

    def post(self, buffer: memoryview) -> int:
        key = next(self._keys)
        self._buffers[key] = buffer
        return key

    def withdraw(self, key: int) -> bool:
        """Say whether the buffer was still unused: no frame has begun to fill it."""
        return self._buffers.pop(key, None) is not None

    def claim(self, key: int, size_bytes: int) -> memoryview | None:
        """The start of the posted buffer, unless it is gone or too small."""
        buffer = self._buffers.pop(key, None)
        return None if buffer is None or len(buffer) < size_bytes else buffer[:size_bytes]


class Transport(ABC):
    """The base of TCP (with its relays), the simulated network, and a lone peer's null transport.

    A subclass must move frames and manage links. The other methods have defaults that suit a
    transport which needs no addresses, threads or polling.
    """

    def __init__(self) -> None:
        self.events: Events = deque()
        self._posted = PostedBuffers()
        self._pump: Callable[[], None] = lambda: None

    # Moving frames.

    @abstractmethod
    def send(self, peer: int, lane: Lane, frame: AnyFrame) -> PendingSend | None:
        """Send without blocking. None: the buffers are free again. Dropped if `peer` is gone."""

    @abstractmethod
    def stream(self, peer: int, frames: Iterator[Frame]) -> None:
        """Send on the bulk lane, after earlier streams, drawing each frame when there is room."""

    def post_buffer(self, buffer: memoryview) -> int:
        """Offer writable, contiguous bytes for one `DirectFrame`, and give the key for its sender.

        The frame arrives as any other does. Its last buffer is the posted one if the transport
        could receive straight into it. Otherwise the receiver must copy.
        """
        return self._posted.post(buffer)

    def withdraw_buffer(self, key: int) -> bool:
        """Take a posted buffer back. Say whether it was still unused."""
        return self._posted.withdraw(key)

    def poll(self, attentive: bool, patient: bool = False) -> bool:
        """Move what bytes can move now, and say whether any did. Look at `events` afterwards.

        `attentive` promises another poll very soon, so that the progress thread keeps away.
        `patient` says that nothing else could use the next few microseconds.
        """
        return False

    # Managing links.

    @abstractmethod
    def identify(self, peer: int) -> None:
        """Set the id by which this end names itself when it dials a peer."""

    @abstractmethod
    def introduce(self, peer: int, address: Address) -> None:
        """Say where `peer` listens. The link is opened on first use, as a client if `peer` < 0."""

    @abstractmethod
    def disconnect(self, peer: int) -> None:
        """Send what is queued, say goodbye, and forget `peer`. The link's end is not reported."""

    @abstractmethod
    def drop(self, peer: int) -> None:
        """Cut the link without a goodbye. Nothing more is heard from `peer`, ever."""

    @abstractmethod
    async def address_toward(self, contact: Address, peer: int | None = None) -> Address:
        """Listen, if not yet listening, and give the address by which `contact` can reach us.

        `peer` is the id of the peer at `contact`, if that is known. A client link to it can then
        be relayed. Raises OSError if `contact` cannot be reached.
        """

    def stats(self) -> LinkStats:
        return LinkStats()

    # Starting and stopping.

    def start(self, pump: Callable[[], None]) -> None:
        """Begin to work. `pump` must call `poll(False)`, and then handle the events.

        The transport calls `pump`, from any thread, when there is work and nobody is polling.
        """
        self._pump = pump

    async def serve(self) -> None:  # noqa: B027
        """Call the pump whenever trio is free and bytes can move, until cancelled or closed."""

    async def close(self, patience_s: float) -> None:  # noqa: B027
        """Disconnect from all, waiting at most `patience_s` for queued frames. Free everything."""
