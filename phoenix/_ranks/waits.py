"""What a rank waits for, and how its open receives are saved and posted again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from phoenix._comm.matching import ANY
from phoenix._ranks.comm import Comm
from phoenix._ranks.link import WORLD, Link, Seat
from phoenix._ranks.request import Operation

# (communicator's name, its world ranks or [] for the world, "recv", "status" or "probe", source,
# tag), with None for ANY.
Receive: TypeAlias = tuple[str, list[int], str, int | None, int | None]


def awaited(seat: Seat, stands_by: bool) -> tuple[list[int], list[Sequence[int] | None]]:
    """World ranks that must send to this one, and groups of which one must. None is all ranks."""
    endpoint = seat.endpoint
    sources = [
        (name, channel.awaited_rank)
        for name, ledger in endpoint.ledgers.items()
        for channel in ledger.open.values()
    ]
    in_the_background: list[tuple[str, int | None]] = []
    for name, mailbox in () if stands_by else endpoint.mailboxes.items():
        for watcher in mailbox.watchers:
            is_idle = isinstance(watcher.signal, Operation) and not watcher.signal.waiters
            source = None if watcher.source is ANY else watcher.source
            (in_the_background if is_idle else sources).append((name, source))
    needs: list[int] = []
    groups: list[Sequence[int] | None] = []
    for name, source in sources or in_the_background:
        members = endpoint.members[name]
        if source is not None:
            needs.append(members[source])
        else:
            groups.append(None if name == WORLD else list(members))
    return needs, groups if needs or groups or stands_by else [None]


def open_receives(seat: Seat) -> dict[Operation, Receive] | None:
    """In the order started. None if another kind of request runs, or one has failed unseen."""
    receives: dict[Operation, Receive] = {}
    for operation in seat.requests.unsettled:
        if not operation.running or operation.asked is None:
            return None
        link, method, args, kwargs = operation.asked
        watchers = seat.endpoint.mailboxes[link.name].watchers
        watcher = next((each for each in watchers if each.signal is operation), None)
        if watcher is None:
            return None
        has_status = method == "recv" and kwargs.get("status", len(args) > 2 and args[2])
        receives[operation] = (
            link.name,
            [] if link.name == WORLD else list(link.members),
            "status" if has_status else "recv" if watcher.takes else "probe",
            None if watcher.source is ANY else watcher.source,
            None if watcher.tag is ANY else watcher.tag,
        )
    return receives


def post_again(seat: Seat, receive: Receive) -> Any:
    """The new request."""
    name, members, kind, *pattern = receive
    comm = Comm(seat.world() if name == WORLD else Link(seat, name, members))
    source, tag = (ANY if part is None else part for part in pattern)
    if kind == "probe":
        return comm.start(comm.probe, source, tag)
    return comm.start(comm.recv, source, tag, kind == "status")
