"""The members of a communicator of `Rank`s, in forms that cost a rank little however many they are.

All the ranks of a communicator that are on one peer share one `Group`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from phoenix._comm.collectives.cost_model import NetworkModel

# World ranks as they are sent and saved: a list, the arguments of a `range`, or packed integers.
PackedMembers: TypeAlias = list[int] | tuple[int, int, int] | bytes

# Up to this many ranks, a communicator is split by an allgather, and is saved as a list. Ranks may
# be saved in the middle of a split, so this number is part of the checkpoint format.
FEW_MEMBERS = 64

_PACKED_RANK = np.dtype("<u4")


class Group:
    """The world ranks of a communicator's members, and what follows from them alone."""

    def __init__(self, members: Sequence[int], network: NetworkModel, may_pack: bool) -> None:
        self.members = members
        self.network = network
        is_packed = may_pack and len(members) > FEW_MEMBERS
        self.saved: PackedMembers = pack_members(members) if is_packed else list(members)
        # A range finds a member by arithmetic, and a short list by a search.
        is_quick = isinstance(members, range) or len(members) <= FEW_MEMBERS
        self._ranks = None if is_quick else {member: rank for rank, member in enumerate(members)}

    def rank_of(self, world_rank: int) -> int:
        return self.members.index(world_rank) if self._ranks is None else self._ranks[world_rank]


def pack_members(members: Sequence[int]) -> tuple[int, int, int] | bytes:
    """Return the arguments of a `range` if `members` are evenly spaced, and otherwise bytes."""
    step = members[1] - members[0] if len(members) > 1 else 1
    bounds = members[0], members[0] + step * len(members), step
    if list(members) == list(range(*bounds)):
        return bounds
    return np.array(members, _PACKED_RANK).tobytes()


def unpack_members(packed: PackedMembers | memoryview) -> Sequence[int]:
    if isinstance(packed, list):
        return packed
    if isinstance(packed, tuple):
        return range(*packed)
    members: list[int] = np.frombuffer(packed, _PACKED_RANK).tolist()
    return members
