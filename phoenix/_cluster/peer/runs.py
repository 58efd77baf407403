"""The job-wide calls that follow a cluster's run: returning its result, and saving its state."""

import trio

from phoenix._cluster import messages as c
from phoenix._cluster.payloads import Payload
from phoenix._cluster.peer.client_link import ClientLink
from phoenix._protocol.checkpoint_messages import CheckpointDue
from phoenix._runtime.peer import Peer
from phoenix._runtime.work import Call, Signal, Work
from phoenix._space.vpset import VpSet
from phoenix.errors import CheckpointError

_POLL_S = 0.002


async def _pause(call: Call) -> None:
    """Stay at a safe point for a moment."""
    with trio.move_on_after(_POLL_S):
        await call.wait(Signal(), "")


class ResultDelivery(Work):
    """The longest-serving peer sends the client a run's result, and waits until that has it.

    So no checkpoint after this call belongs to a run whose result may yet be lost.
    """

    spins = 0

    def __init__(self, link: ClientLink, epoch: c.Epoch, result: Payload) -> None:
        self.epoch, self.is_received = epoch, False
        self._link, self._result = link, result

    def begin(self, call: Call, vps: VpSet) -> None:
        self.stays = call.is_senior

    async def run(self) -> None:
        if not self.stays:
            return
        while self._link.client is None:
            await _pause(self.call)
        self._link.send(c.RunReturned(self.epoch, self._result))
        while not self.is_received:
            await _pause(self.call)
        self.call.report(0, None)
        self.stays = False


class RunCheckpoint(Work):
    """Asks for a checkpoint, and ends when one that was taken in this call is committed."""

    spins = 0

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        peer.checkpointer.trouble = ""

    async def run(self) -> None:
        peer, call = self._peer, self.call
        while True:
            with peer.lock:
                membership = peer.membership
                manifest = membership.replicas.manifest
                if manifest is not None and manifest.call == call.number:
                    break
                if trouble := peer.checkpointer.trouble:
                    raise CheckpointError(
                        f"the run is undone, as what it left in stores and matrices cannot be "
                        f"saved: {trouble}; remove or free that before the run ends"
                    )
                if membership.roster.leader == call.me and not peer.checkpointer.attempt:
                    peer.dispatcher.request(CheckpointDue())
            await _pause(call)
        call.report(0, None)
