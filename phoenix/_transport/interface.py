"""What a peer needs from a network. TCP and the simulation both provide it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from phoenix._address import Address
from phoenix._transport.frame import Frame, Lane


class Exited(str):
    """The reason for a loss, when the peer's process is known to have ended.

    Any other reason leaves it open that the peer still runs, out of reach.
    """


class Dropped(str):
    """The reason for a loss, when the peer itself says that it has given this one up."""


class Receiver(Protocol):
    """Called with the network's lock held, on trio's thread or on the stand-in's."""

    def on_frame(self, peer: int, frame: Frame) -> None:
        """A whole frame arrived. Its buffers are writable and belong to the receiver."""

    def on_lost(self, peer: int, reason: str) -> None:
        """A link could not be made, or made again. `reason` may be `Exited` or `Dropped`."""

    def on_goodbye(self, peer: int) -> None:
        """The other end closed a link in good order, after all its frames."""

    def on_stranded(self, peer: int) -> None:
        """The only way to `peer` is through a relay that is leaving. Said repeatedly."""

    def on_written(self) -> None:
        """A parcel that somebody awaits is now written."""

    def on_error(self, error: Exception) -> None:
        """A callback, a stream or the disk raised while the network was pumping."""


class PendingSend(Protocol):
    """A frame that is not yet wholly with the kernel, and still reads the sender's buffers."""

    written: bool  # also set when the link is gone
    awaited: bool  # set by the sender, to get `on_written`

    def detach(self) -> None:
        """Copy what is unsent, so that the sender may change its buffers."""


class Transport(Protocol):
    """Ordered lanes to other peers. Hold `lock` around every call that is not async.

    No method calls the receiver, except `poll` and the async ones. Negative numbers name guests:
    connections on which the dialling end is not a peer of the job (yet).
    """

    lock: AbstractContextManager[object]  # re-entrant

    def start(self, receiver: Receiver) -> None: ...

    def identify(self, peer: int) -> None:
        """Set the number by which this end names itself when it dials a peer."""

    def expect(self, whose: dict[Address, int]) -> None:
        """Say which peers guest links to these addresses are for, so that they can be relayed."""

    def introduce(self, peer: int, address: Address) -> None:
        """Say where `peer` listens. The link is opened on first use, as a guest if `peer` < 0."""

    def send(self, peer: int, lane: Lane, frame: Frame) -> PendingSend | None:
        """Send without blocking. None: the buffers are free again. Dropped if `peer` is gone."""

    def stream(self, peer: int, frames: Iterator[Frame]) -> None:
        """Send on the bulk lane, after earlier streams, drawing each frame when there is room."""

    def disconnect(self, peer: int) -> None:
        """Send what is queued, say goodbye, and forget `peer`."""

    def drop(self, peer: int) -> None:
        """Cut the link without a goodbye or a callback, and never accept `peer` again."""

    def relayed(self) -> dict[int, list[int]]:
        """The peers whose links pass through others, and through which."""

    def traffic(self) -> dict[int, tuple[int, int]]:
        """Bytes sent to and received from each peer that has a link."""

    def poll(self, attentive: bool, patient: bool = False) -> bool:
        """Move what bytes can move now, and say whether any did.

        `attentive` promises another poll very soon, so that the stand-in keeps away. `patient`
        says that nothing else could use the next few microseconds.
        """

    async def address_toward(self, contact: Address) -> Address:
        """Listen, if not yet listening, and give the address by which `contact` can reach us.

        Raises OSError if `contact` cannot be reached.
        """

    async def serve(self) -> None:
        """Move bytes whenever trio is free to, until cancelled."""

    async def close(self, patience_s: float) -> None:
        """Disconnect from all, waiting at most `patience_s` for queued frames. Free everything."""
