"""Says what carries each link of a job: shared memory, TCP, or other peers as relays."""

from collections.abc import Collection, Mapping
from typing import Any, Final, TypeAlias

from phoenix._transport.interface import LinkStats

SHARED_MEMORY: Final = "shared_memory"
TCP: Final = "tcp"
RELAYED: Final = "relayed"

Link: TypeAlias = dict[str, Any]  # "from", "to" and "kind", as in `phoenix status --json`


def own_links(stats: LinkStats) -> dict[int, str]:
    """Return the kind of each of one process's links, by the number of its other end.

    A link that is still connecting has no kind yet. It is left out until bytes have crossed it.
    """
    kinds = {other: TCP for other, (_, received) in stats.traffic.items() if received}
    kinds |= dict.fromkeys(stats.shared, SHARED_MEMORY)
    return kinds | dict.fromkeys(stats.relayed, RELAYED)


def merge_links(reports: Mapping[int, Mapping[int, str]], ends: Collection[int]) -> list[Link]:
    """List each link between two of `ends` once, given what `own_links` returned at each end."""
    kinds: dict[tuple[int, int], str] = {}
    for end, links in reports.items():
        for other, kind in links.items():
            pair = min(end, other), max(end, other)
            # An end that is between two connections reports TCP, so the other end knows better.
            if end in ends and other in ends and kinds.get(pair, TCP) == TCP:
                kinds[pair] = kind
    return [{"from": low, "to": high, "kind": kinds[low, high]} for low, high in sorted(kinds)]


def merge_rank_links(
    reports: Mapping[int, Mapping[int, str]], peer_of: Mapping[int, int], peer_links: list[Link]
) -> list[Link]:
    """As `merge_links`, for the ranks of a resumable job.

    A rank gets its connections from its peer, and cannot tell which of them are relayed. Those are
    the ones between ranks whose peers have a relayed link.
    """
    relayed = [{link["from"], link["to"]} for link in peer_links if link["kind"] == RELAYED]
    links = merge_links(reports, peer_of)
    for link in links:
        if link["kind"] == TCP and {peer_of[link["from"]], peer_of[link["to"]]} in relayed:
            link["kind"] = RELAYED
    return links
