"""Whether the faults of a trial excuse a job that ended unfinished.

It works on plain data, from outside the job, and shares no code with elections or spare copies.
Peers go by the numbers of their processes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

COPIES = 3  # of small state


@dataclass
class Burst:
    """The faults since the job was last whole."""

    views: list[list[int]] = field(default_factory=list)  # the members, as any of them saw it
    killed: set[int] = field(default_factory=set)
    vanished: set[int] = field(default_factory=set)
    voteless: set[int] = field(default_factory=set)  # half way in, or out
    sides: list[set[int]] = field(default_factory=list)  # of partitions that links could notice
    is_ragged: bool = False  # a partition healed when only some of its links had timed out
    copies: int = COPIES  # fewer, if the burst began while some were on their way


@dataclass
class Fate:
    """How one process ended."""

    outcome: str
    is_stayer: bool = True  # not told to leave, nor a joiner that was still on its way in
    is_dismissed: bool = False
    members: Sequence[int] = ()  # as it last saw them


def excuse(cause: str, burst: Burst, fates: Sequence[Fate]) -> str | None:
    """One of "no copy", "no majority" and "nobody left"; or None, if the job had to survive."""
    outcomes = {fate.outcome for fate in fates}
    if "failed" in outcomes:
        return "no copy" if "every copy" in cause and _took_every_copy(burst, fates) else None
    stayers = {fate.outcome for fate in fates if fate.is_stayer}
    if "stopped" in outcomes or "expelled" not in stayers:
        return "nobody left" if stayers <= {"crashed", "expelled", "late"} else None
    return "no majority" if _left_no_majority(burst, fates) else None


def _took_every_copy(burst: Burst, fates: Sequence[Fate]) -> bool:
    """Whether those who missed a copy had lost as many members as there were copies."""
    # A split that heals as its links time out can divide the members along another line.
    expelled = _ended("expelled", fates) if burst.sides else set()
    places = {_place(burst, number) for number in _ended("failed", fates)}
    for view in burst.views:
        groups = _groups(burst, view, expelled)
        fewest = min(len(groups.get(place, ())) for place in places)
        if len(view) - fewest >= min(burst.copies, len(view)):
            return True
    return False


def _left_no_majority(burst: Burst, fates: Sequence[Fate]) -> bool:
    """Whether no group of members was entitled to go on."""
    # Leavers that were dismissed during the burst, unknown to those who then counted on them.
    dismissed = {
        number
        for expelled in _ended("expelled", fates)
        for number in fates[expelled].members
        if fates[number].is_dismissed
    }
    return burst.is_ragged or any(
        not any(
            _is_majority(burst, each, view) for each in _groups(burst, view, dismissed).values()
        )
        for view in burst.views
    )


def _is_majority(burst: Burst, group: list[int], view: list[int]) -> bool:
    # News of an exit does not cross a partition.
    counted = [number for number in view if burst.sides or number not in burst.killed]
    margin = 2 * len(group) - len(counted)
    return margin > 0 or (margin == 0 and counted[0] in group)


def _groups(burst: Burst, view: list[int], absent: set[int]) -> dict[tuple[bool, ...], list[int]]:
    """The members that still count, by their place."""
    groups: dict[tuple[bool, ...], list[int]] = {}
    for number in view:
        if number not in burst.killed | burst.vanished | burst.voteless | absent:
            groups.setdefault(_place(burst, number), []).append(number)
    return groups


def _place(burst: Burst, number: int) -> tuple[bool, ...]:
    """Equal for processes that no partition came between."""
    return tuple(number in side for side in burst.sides)


def _ended(outcome: str, fates: Sequence[Fate]) -> set[int]:
    return {number for number, fate in enumerate(fates) if fate.outcome == outcome}
