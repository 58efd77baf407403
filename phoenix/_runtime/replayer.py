"""A member's way back to a checkpoint, which is a joiner's way with less to ask.

`main` replays the record, owning nothing. On entering the saved call the peer reports in. When all
have, the job starts, and the saved parts arrive as if they had moved here.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import trio

from phoenix._protocol import messages as m
from phoenix._protocol.checkpoint_messages import Manifest
from phoenix._protocol.holdings import ENTERED, OPEN, place_of
from phoenix._runtime.handoff import Arrival
from phoenix._runtime.joiner import Joiner
from phoenix._runtime.parts import Block
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import Frame
from phoenix.errors import MismatchError

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer


class Replayer(Joiner):
    def __init__(
        self, peer: Peer, manifest: Manifest, parts: dict[int, list[Block]], *, shared: bool
    ) -> None:
        """`shared`: the blocks are still a checkpoint, so the program gets copies."""
        super().__init__(peer)
        self._manifest, self._parts, self._shared = manifest, parts, shared

    async def catch_up(self, signature: m.Signature | None = None) -> None:
        peer = self._peer
        if signature is None:
            return
        if peer.calls.is_closed:
            saved = peer.calls.result_log[peer.calls.finished].signature
        else:
            saved = self._manifest.signature
        if not saved.matches(signature):
            peer.fail(
                MismatchError(
                    f"the program does not replay to its checkpoint: its job-wide call "
                    f"{peer.calls.finished + 1} is now {signature}, and was {saved}; compute with "
                    "`once` whatever could differ between two runs"
                )
            )
            await trio.sleep_forever()
        if peer.calls.is_closed:
            return
        # Tasks that were pinned had ended by the checkpoint, so what they send now is a repeat.
        await trio.lowlevel.checkpoint()
        await peer.waiting.until(lambda: not peer.pins, "replays a pinned task", safe=False)
        with peer.lock:
            peer.report_in()
        await peer.waiting.until(lambda: peer.active, None, safe=False)

    def defer(self, what: Frame | VpSet | dict[str, Any]) -> None:
        pass

    def activate(self, share: VpSet) -> VpSet:
        peer, manifest = self._peer, self._manifest
        place = place_of(manifest.call, OPEN if manifest.is_open else ENTERED)
        while self._parts:
            part, blocks = self._parts.popitem()
            begin = m.Begin(0, manifest.parts[part].vps, place, adopt=True)
            arrival = Arrival(part, begin, list(blocks), complete=True, shared=self._shared)
            peer.handoffs.arrivals.append(arrival)
        return VpSet.empty()

    def stuck(self, waits: list[str]) -> None:
        self._peer.life.say(
            f"warning: the program cannot be replayed to its checkpoint, since it {waits[0]} for a "
            "message that was already received; it starts again, and takes no more checkpoints; "
            "receive in messages() instead"
        )
        self._peer.life.recovery.halt(futile=True)
