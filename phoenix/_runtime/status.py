"""What a peer tells the `phoenix` command about the job. Needs the network's lock."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING, Any

from phoenix._address import show_address
from phoenix._space.vpset import SPACE

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer


def status(peer: Peer) -> dict[str, Any]:
    """What this peer knows without asking the others."""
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
            "state": "leaving" if member.id in roster.leaving else "running",
        }
        for member in roster.members.values()
    ]
    return {
        "peers": peers,
        "lead": roster.leader,
        "started": peer.active,
        "program": peer.launch.program.name,
        "arguments": list(peer.launch.program.arguments),
        "mpi4py": peer.launch.mpi4py,
        "finished_calls": peer.calls.result_log.length,
        "call": str(signature) if signature else None,
        "recovering": peer.ending is not None,
        "relayed": [],
        **history(peer),
    }


def history(peer: Peer) -> dict[str, Any]:
    observer, now = peer.observer, monotonic()
    last = observer.checkpoint
    return {
        "checkpoint": last and {"number": last[1], "age_s": now - last[0]},
        "recoveries": peer.generation,
        "events": [{"age_s": now - when, "text": text} for when, text in observer.events],
    }
