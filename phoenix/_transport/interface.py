"""What every transport provides: ordered lanes of frames to other peers.

A transport knows nothing of the protocol. It appends what arrives to `events`, and the transport's
*owner* (the runtime) takes the events from there after each `poll`. So the bytes can be moved by
Python, by a simulation, or by compiled code on a thread of its own.

A transport guards its state with a lock of its own, which only the C extension shares. The owner
may hold the peer's lock while it calls the transport, so the transport must not hold its own lock
while it calls the owner's `pump`. The owner, for its part, must not take events on one thread while
it calls `poll`, `disconnect` or `drop` on another.

Peers are known by their ids. A negative number names a *client*: a link whose dialling end is not a
peer of the job, such as a joiner that has no id yet, or the `phoenix` command.

tests/transport/test_contract.py checks these promises against each implementation.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Protocol, TypeAlias

from phoenix._address import Address
from phoenix._transport.frame import AnyFrame, Frame, Lane
from phoenix._transport.posted_frame import FrameDescription, PostedFrame


class Exited(str):
    """The reason for a lost link, when the peer's process is known to have ended.

    With any other reason, the peer may still be running, out of reach.
    """


class Dropped(str):
    """The reason for a lost link, when the other peer says that it has dropped this peer."""


@dataclass(frozen=True)
class LinkLost:
    """An event: the link could not be made or restored. `reason` may be `Exited` or `Dropped`."""

    reason: str


class LinkClosed:
    """An event: the other end has said goodbye, and all its frames have arrived."""


class RelayLeaving:
    """An event, repeated for as long as every route to the peer is through a leaving relay."""


class SendsWritten:
    """An event: at least one `PendingSend` with `awaited` set has been written."""


# An exception means that a stream or the disk raised it while the transport was moving bytes.
Event: TypeAlias = AnyFrame | LinkLost | LinkClosed | RelayLeaving | SendsWritten | Exception
Events: TypeAlias = deque[tuple[int, Event]]  # each with the peer that it comes from, or is about


class PendingSend(Protocol):
    """A frame that the transport has not finished with, and whose buffers it may still read."""

    written: bool  # the buffers are free again; also set when the link is gone
    awaited: bool  # set by the sender, to get a `SendsWritten`

    def detach(self) -> None:
        """Copy whatever is still needed, so that the sender may change its buffers at once."""


@dataclass
class LinkStats:
    """What `phoenix status` shows of a transport's links, by peer."""

    traffic: dict[int, tuple[int, int]] = field(default_factory=dict)  # bytes sent and received
    relayed: dict[int, list[int]] = field(default_factory=dict)  # the peers in between, if any
    shared: set[int] = field(default_factory=set)  # the links that use shared memory


class LinkTable(NamedTuple):
    """What the C extension needs in order to write and read a transport's links itself."""

    lock: Any  # the transport's
    links: dict[int, Any]  # a `TcpLink` for each peer
    events: Events
    note_attention: Callable[[], None]  # holds the progress thread back, as an attentive poll does


class PostedBuffers:
    """The posted receive buffers that are waiting for their frames, by key.

    A receiver posts a buffer and tells the sender its key. The sender puts that key in a
    `DirectFrame`, and the transport then receives into the posted buffer instead of allocating one.
    No lock is needed, since each method changes the table in one atomic step.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, memoryview] = {}
        self._keys = count(1)
        self.frames: dict[FrameDescription, PostedFrame] = {}  # buffers for frames without a key

    def post(self, buffer: memoryview) -> int:
        key = next(self._keys)
        self._buffers[key] = buffer
        return key

    def withdraw(self, key: int) -> bool:
        """Remove a buffer. Return False if a frame has already claimed it."""
        return self._buffers.pop(key, None) is not None

    def claim(self, key: int, size_bytes: int) -> memoryview | None:
        """Remove a buffer and return its first `size_bytes`. None if it is gone or too small."""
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
        """Send a frame without blocking. If `peer` is unknown or gone, the frame is discarded.

        Returns None if the caller may change the frame's buffers at once.
        """

    @abstractmethod
    def stream(self, peer: int, frames: Iterator[Frame]) -> None:
        """Send frames on the bulk lane, after those of earlier streams.

        The transport takes each frame from the iterator only when there is room for it, so a large
        transfer needs little memory. An exception from the iterator becomes an event.
        """

    def post_buffer(self, buffer: memoryview) -> int:
        """Offer writable, contiguous memory for one `DirectFrame`, and return the key for its
        sender.

        The frame arrives as an event, like any other. Its last buffer is the posted one if the
        transport could receive straight into it. Otherwise the receiver must copy.
        """
        return self._posted.post(buffer)

    def withdraw_buffer(self, key: int) -> bool:
        """Take a posted buffer back. Return False if a frame has already claimed it."""
        return self._posted.withdraw(key)

    def stop_filling(self, buffer: memoryview) -> None:  # noqa: B027
        """Write no more to a posted buffer that a frame has claimed. The frame's bytes are lost.

        `buffer` must be the only posted view of its object.
        """

    def post_frame(self, posted: PostedFrame) -> None:
        """Offer buffers for one `Frame`. The caller must later call `withdraw_frame`, once.

        The frame arrives as an event, like any other. Its buffers are the posted ones if the
        transport could receive straight into them. Otherwise the receiver must copy.
        """
        self._posted.frames[posted.description] = posted

    def withdraw_frame(self, posted: PostedFrame, *, is_consumed: bool) -> None:
        """Take posted buffers back. On return, the transport will never write to them again.

        A frame that has claimed them, whether half read or complete, gets memory of its own and
        loses nothing. `is_consumed` says that the caller has taken the frame, and spares that copy.
        """
        self._posted.frames.pop(posted.description, None)

    def poll(self, attentive: bool, patient: bool = False) -> bool:
        """Send and receive what is possible without blocking, and add what arrives to `events`.

        Returns False if there was nothing to do.
        `attentive` promises another poll very soon, so the progress thread can keep out of the way.
        `patient` says that the caller has no other use for the next few microseconds, so the
        transport may spin.
        """
        return False

    # Managing links.

    @abstractmethod
    def identify(self, peer: int) -> None:
        """Set the id by which this end names itself when it dials a peer."""

    @abstractmethod
    def introduce(self, peer: int, address: Address) -> None:
        """Record the address at which `peer` listens. The link is opened on first use.

        If `peer` is negative, this end dials as a client and not as a peer of the job.
        """

    @abstractmethod
    def disconnect(self, peer: int) -> None:
        """Send what is queued, say goodbye, and forget `peer`.

        Frames from `peer` may still arrive. The end of the link is not reported, even if it is in
        `events` already. Do not expect an answer to a frame sent just before this call: the other
        end may close the link before it handles that frame.
        """

    @abstractmethod
    def drop(self, peer: int) -> None:
        """Cut the link without a goodbye. Nothing more is heard from `peer`, ever.

        Its frames that are in `events` already are removed.
        """

    @abstractmethod
    async def address_toward(
        self, contact: Address, ids: dict[Address, int] | None = None
    ) -> Address:
        """Begin to listen if need be, and return the address at which `contact` can reach this
        peer.

        `ids` has the ids of the peers at some addresses, if any are known. A client link to one of
        those can then go through relays.
        Raises OSError if `contact` cannot be reached.
        """

    def stats(self) -> LinkStats:
        return LinkStats()

    def shares_memory_with(self, peer: int) -> bool:
        return False

    def note_copied(self, peer: int, sent_bytes: int, received_bytes: int) -> None:  # noqa: B027
        """Have `stats` count bytes that went straight between this process's memory and `peer`."""

    def open_to_extension(self) -> LinkTable | None:
        """Return the links for the C extension to use, or None if it cannot use this transport."""
        return None

    # Starting and stopping.

    def start(self, pump: Callable[[], None]) -> None:
        """Start the transport. `pump` is the owner's function that polls and handles the events.

        The transport calls `pump`, from any thread, when a socket or a timer needs attention and
        nobody is polling. `pump` must poll with `poll(False)`.
        """
        self._pump = pump

    async def serve(self) -> None:  # noqa: B027
        """Call `pump` from a trio task whenever bytes can move, until cancelled or closed."""

    async def close(self, patience_s: float) -> None:  # noqa: B027
        """Disconnect from all, wait up to `patience_s` for queued frames, and free everything."""
