"""`MPI.Group`: an ordered set of processes, each identified by its rank in COMM_WORLD."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Self
from weakref import WeakValueDictionary

from phoenix.mpi._data.datatypes import integers
from phoenix.mpi._objects.constants import IDENT, PROC_NULL, SIMILAR, UNDEFINED, UNEQUAL
from phoenix.mpi._objects.errors import ERR_GROUP, ERR_RANK, MPIError
from phoenix.mpi._objects.handles import Handle, State, checked_state, method_property, predefine

# Returns this process's rank in COMM_WORLD. The start-up code, which sits above this module,
# replaces it.
world_rank: Callable[[], int] = lambda: 0  # noqa: E731


class _GroupState(State):
    """A group's members as world ranks, and the group rank of each."""

    def __init__(self, members: tuple[int, ...]) -> None:
        self.members = members
        self.ranks = {member: rank for rank, member in enumerate(members)}


_EMPTY = _GroupState(())
# Keyed by the id of the members' tuple, so that two Get_group calls give equal handles.
_states: WeakValueDictionary[int, _GroupState] = WeakValueDictionary()


class Group(Handle):
    """A handle on an ordered set of processes."""

    _ERROR, _NULL = ERR_GROUP, "GROUP_NULL"

    @classmethod
    def _of(cls, members: Iterable[int]) -> Self:
        members = tuple(members)
        return cls._from_state(
            _states.setdefault(id(members), _GroupState(members)) if members else _EMPTY
        )

    @property
    def _members(self) -> tuple[int, ...]:
        members: tuple[int, ...] = self._live_state().members
        return members

    def Get_size(self) -> int:
        return len(self._members)

    def Get_rank(self) -> int:
        return int(self._live_state().ranks.get(world_rank(), UNDEFINED))

    size = method_property("Get_size")
    rank = method_property("Get_rank")

    def Translate_ranks(
        self, ranks: Sequence[int] | None = None, group: Group | None = None
    ) -> list[int]:
        """Return the ranks that these processes have in `group`.

        By default, `ranks` is all of this group's ranks, and `group` is the world.
        """
        ranks = range(self.size) if ranks is None else integers(ranks)
        members = [rank if rank == PROC_NULL else self._member(rank) for rank in ranks]
        if group is None:
            return members
        theirs = checked_state(group, Group, "group").ranks
        return [each if each == PROC_NULL else theirs.get(each, UNDEFINED) for each in members]

    def Compare(self, group: Group) -> int:
        mine, theirs = self._members, checked_state(group, Group, "group").members
        return IDENT if mine == theirs else SIMILAR if set(mine) == set(theirs) else UNEQUAL

    def Dup(self) -> Self:
        return self._of(iter(self._members))

    @classmethod
    def Union(cls, group1: Group, group2: Group) -> Self:
        first, second = _ranks_of_both(group1, group2)
        return cls._of(first | second)

    @classmethod
    def Intersection(cls, group1: Group, group2: Group) -> Self:
        first, second = _ranks_of_both(group1, group2)
        return cls._of(member for member in first if member in second)

    Intersect = Intersection

    @classmethod
    def Difference(cls, group1: Group, group2: Group) -> Self:
        first, second = _ranks_of_both(group1, group2)
        return cls._of(member for member in first if member not in second)

    def Incl(self, ranks: Sequence[int]) -> Self:
        return self._of(self._checked_members(ranks))

    def Excl(self, ranks: Sequence[int]) -> Self:
        chosen = set(self._checked_members(ranks))
        return self._of(member for member in self._members if member not in chosen)

    def Range_incl(self, ranks: Sequence[Sequence[int]]) -> Self:
        return Group.Incl(self, _expand_ranges(ranks))

    def Range_excl(self, ranks: Sequence[Sequence[int]]) -> Self:
        return Group.Excl(self, _expand_ranges(ranks))

    def Free(self) -> None:
        self._live_state()
        if self is not GROUP_EMPTY:
            self._state = None

    def _member(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise MPIError(ERR_RANK, f"a group of {self.size} has no rank {rank}")
        return self._members[rank]

    def _checked_members(self, ranks: Sequence[int]) -> list[int]:
        self._live_state()
        members = [self._member(rank) for rank in integers(ranks)]
        if len(set(members)) < len(members):
            raise MPIError(ERR_RANK, f"{list(ranks)} names a rank twice")
        return members


def _ranks_of_both(group1: Group, group2: Group) -> tuple[dict[int, int], dict[int, int]]:
    return checked_state(group1, Group, "group1").ranks, checked_state(
        group2, Group, "group2"
    ).ranks


def _expand_ranges(triples: Sequence[Sequence[int]]) -> list[int]:
    """List the ranks in (first, last, stride) triples, where `last` is included."""
    ranks: list[int] = []
    for first, last, stride in (integers(triple, 3) for triple in triples):
        if stride == 0 or (last - first) * stride < 0:
            raise MPIError(ERR_RANK, f"a stride of {stride} does not lead from {first} to {last}")
        ranks += range(first, last + (1 if stride > 0 else -1), stride)
    return ranks


GROUP_NULL = predefine(Group(), "GROUP_NULL")
GROUP_EMPTY = predefine(Group._of(()), "GROUP_EMPTY")

__all__ = ["GROUP_EMPTY", "GROUP_NULL", "Group"]
