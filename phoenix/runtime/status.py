"""What a peer tells the `phoenix` command about the job. Needs the network's lock."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from phoenix.space.vpset import SPACE
from phoenix.wire.address import show_address

if TYPE_CHECKING:
    from phoenix.runtime.peer import Peer


def status(peer: Peer) -> dict[str, Any]:
    roster, signature = peer.roster, peer.calls.signature
    sizes = peer.post.router.ownership.sizes() if peer.active else {}
    peers = [
        {
            "id": member.id,
            "host": member.host,
            "pid": member.pid,
            "address": show_address(member.address),
            "share": sizes.get(member.id, 0) / SPACE,
            "leaving": member.id in roster.leaving,
        }
        for member in roster.members.values()
    ]
    return {
        "peers": peers,
        "lead": roster.lead,
        "started": peer.active,
        "program": peer.launch.program.name,
        "arguments": list(peer.launch.program.arguments),
        "finished_calls": peer.calls.record.length,
        "call": str(signature) if signature else None,
    }
