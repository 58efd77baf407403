"""The two algorithms of `Comm.split`, which tell each rank the members of its new communicator.

With few ranks, an allgather gives every rank all the choices. That is quadratic in all, so with
many, rank 0 gathers the choices, forms the groups, and scatters a few integers to each rank. These
describe a group whose members are evenly spaced. For any other group they point into a table of
bytes, which is sent once to each peer and is shared by the ranks there.

A rank may be saved in the middle of either algorithm, so the messages are part of the checkpoint
format.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from phoenix._comm import collectives
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.gather import binomial as gather_up_tree
from phoenix._comm.collectives.scatter import binomial as scatter_down_tree
from phoenix._comm.groups import PackedMembers, pack_members
from phoenix._tags import stored_as
from phoenix.errors import MismatchError

# A new communicator: its first member's rank in the old one, and the world ranks of its members.
NewGroup: TypeAlias = tuple[int, PackedMembers | memoryview]

# What rank 0 sends to all ranks after the scatter.
_NOTHING, _TABLE, _CHOICES = 0, 1, 2


@stored_as("phoenix.ranks.comm:SplitChoice")
@dataclass(frozen=True)
class SplitChoice:
    """One rank's arguments to `Comm.split`. Checkpoints store the fields in this order."""

    color: Any
    key: Any


async def by_allgather(
    channel: Channel, members: Sequence[int], color: Any, key: Any
) -> NewGroup | None:
    """Return this rank's new group. `members` are the world ranks of the old communicator."""
    choices = await collectives.allgather(channel, SplitChoice(color, key), "auto", None)
    strangers = [rank for rank, choice in enumerate(choices) if type(choice) is not SplitChoice]
    if strangers:
        raise MismatchError(
            f"rank {channel.rank} called split, but rank {strangers[0]} called allgather; "
            "every rank must call the same collectives, in the same order"
        )
    return _own_group([(choice.color, choice.key) for choice in choices], members, color)


async def through_root(
    channel: Channel, members: Sequence[int], color: Any, key: Any
) -> NewGroup | None:
    """As `by_allgather`, with n log n work in all."""
    with channel:
        channel.sign("split()")
        choices = await gather_up_tree(channel, (color, key), 0)
        shared: Any
        places, shared = _plan(choices, members) if channel.rank == 0 else ([], None)
        follows, *place = await scatter_down_tree(channel, places, 0)
        if follows != _NOTHING:
            if channel.rank == 0:
                await channel.send_to_all(shared)
            else:
                shared = await channel.recv(0, aside=True)
    if follows == _CHOICES:
        shared[channel.rank] = color, key  # as in an allgather, a rank's own item is not a copy
        return _own_group(shared, members, color)
    match place:
        case [first, start, stop, step]:
            return first, (start, stop, step)
        case [first, start, stop]:
            return first, memoryview(shared)[start:stop]
    return None


def _plan(choices: list[Any], members: Sequence[int]) -> tuple[list[tuple[int, ...]], Any]:
    """Return the item to scatter to each rank, and the value to send to all of them afterwards.

    If the groups cannot be formed here, every rank gets all the choices. Colors then need only be
    comparable, and an error in comparing is raised on the ranks that it concerns.
    """
    try:
        groups = _all_groups(choices)
    except Exception:  # the program's own `__hash__`, `__eq__` or `__lt__` may raise anything
        return [(_CHOICES,)] * len(choices), choices
    places: list[tuple[int, ...]] = [()] * len(choices)
    table = bytearray()
    for ranks in groups:
        packed = pack_members([members[rank] for rank in ranks])
        if isinstance(packed, bytes):
            place: tuple[int, ...] = ranks[0], len(table), len(table) + len(packed)
            table += packed
        else:
            place = ranks[0], *packed
        for rank in ranks:
            places[rank] = place
    follows = _TABLE if table else _NOTHING
    return [(follows, *place) for place in places], bytes(table)


def _all_groups(choices: list[Any]) -> list[list[int]]:
    by_color: dict[Any, list[int]] = {}
    for rank, (color, _) in enumerate(choices):
        if color is not None:
            by_color.setdefault(color, []).append(rank)
    if not all(color == color for color in by_color):
        raise ValueError("a color, such as NaN, is not equal to itself")
    return [sorted(ranks, key=lambda rank: choices[rank][1]) for ranks in by_color.values()]


def _own_group(choices: list[Any], members: Sequence[int], color: Any) -> NewGroup | None:
    if color is None:
        return None
    ranks = [rank for rank, (theirs, _) in enumerate(choices) if theirs == color]
    ranks.sort(key=lambda rank: choices[rank][1])
    return ranks[0], [members[rank] for rank in ranks]
