"""Decides whether a job had to survive the faults of its trial.

The checker is a model of the documented promise (docs/guarantees.md, "After a crash", and
docs/reference/recovery.md). Its only input is the job's history: the faults, and what an operator
could see. It shares no code with elections or replication, and never asks a peer how many votes or
replicas it has.

A job may end unfinished only if its faults exceeded one of the rules that the constants below
state. Where an outsider cannot know something, such as whether a joiner had its vote yet, the
checker assumes the worst for that one process and for no other.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import permutations

from phoenix.testing._history import JobEvent, JobHistory, NetworkPartition, ReplicaPromise

# A job stops when every peer that has not crashed is leaving.
NOBODY_LEFT = "nobody left"
# Only a majority of the members may recover. Peers that are known to have exited are left out of
# the count, and a tie goes to the side with the longest-serving member.
NO_MAJORITY = "no majority"
# A partition that heals just as its links time out can leave no side with a majority.
HALF_HEALED = "a half-healed split"
# Each part of a checkpoint is kept by two peers, or by three if it is small, and on two hosts if
# the job has two. A job that loses all of them at once, and has no checkpoint on disk, fails.
NO_COPY = "no copy"

# Replicas are replaced straight after a recovery. That takes a few round trips, and this is many
# times as long as the slowest simulated links need for them.
REREPLICATION_S = 0.05


class BrokenPromise(AssertionError):
    """The job did something that the documentation rules out, given its faults."""


@dataclass(frozen=True)
class TrialFacts:
    """What the checker needs to know beside the history."""

    dead_after_s: float
    replicas: int  # of each part: 3 if the parts are small, and otherwise 2
    # The folder holds a checkpoint other than the job's first. The peers may have crashed before
    # they had heard that the first was whole, and then cannot tell it from an earlier run's.
    is_on_disk: bool = False


def check(events: Iterable[JobEvent], facts: TrialFacts) -> str | None:
    """Return None if the job finished, or else the rule that excuses it. Raise if none does."""
    history = JobHistory(REREPLICATION_S)
    for event in events:
        history.record(event)
    if "finished" in history.outcomes.values():
        expelled = [each.process for each in _exits("expelled", history)]
        if expelled and not any(partition.timed_out for partition in history.partitions):
            raise BrokenPromise(f"processes {expelled} were expelled, though there was no split")
        return None
    if failures := _exits("failed", history):
        if any("every copy" not in each.cause for each in failures):
            raise BrokenPromise("no fault excuses this error")
        # Once one side has exited, the other may count as a majority and fail in its turn.
        first_side = [each.process for each in failures if each.cause == failures[0].cause]
        _check_lost_replicas(history, facts, first_side)
        return NO_COPY
    if not history.stayers():
        return NOBODY_LEFT
    return _check_majority(history, facts)


def _check_lost_replicas(history: JobHistory, facts: TrialFacts, survivors: list[int]) -> None:
    """Raise unless, since each moment at which replicas were promised, enough members were lost."""
    if facts.is_on_disk:
        raise BrokenPromise("a checkpoint was on disk")
    if not any(event.kind == "checkpoint whole" for event in history.events):
        raise BrokenPromise("before the first checkpoint, a job starts again from the beginning")
    for promise in history.promises:
        # A leaver's replicas are replaced among the others before it goes.
        holders = [each for each in promise.members if each not in history.leavers]
        replicas = min(facts.replicas if promise.is_full else 2, len(holders))
        lost = _lost_since(promise, history, survivors)
        since = f"since {history.events[promise.position]}"
        if len(lost) < max(replicas, 1):
            raise BrokenPromise(f"{replicas} replicas were due {since}, and only {lost} were lost")
        if len(_hosts(holders, history)) > 1 and len(_hosts(lost, history)) == 1:
            raise BrokenPromise(f"replicas were due on two hosts {since}, and only one was lost")


def _lost_since(promise: ReplicaPromise, history: JobHistory, survivors: list[int]) -> list[int]:
    """The members that crashed, or that a partition took away from `survivors`."""
    partitions = _noticed_partitions(history, since=promise.position)

    def was_cut_off(member: int) -> bool:
        return member not in survivors and any(
            any(history.separates(partition, member, each) for each in survivors)
            or any(member in link for link in partition.timed_out)
            for partition in partitions
            if history.ended.get(member, partition.began + 1) > partition.began
        )

    members = promise.members + promise.later_members
    return [each for each in members if history.crashed(each) or was_cut_off(each)]


def _check_majority(history: JobHistory, facts: TrialFacts) -> str:
    """Raise if some side was entitled to go on. Otherwise name the rule that let the job stop."""
    partitions = _noticed_partitions(history, since=history.agreed_at)
    half_healed = [each for each in partitions if _is_half_healed(each, history, facts)]
    clean = [each for each in partitions if each not in half_healed]
    # After a half-healed split, either end of a link that timed out may be given up by all.
    accused = {process for each in half_healed for link in each.timed_out for process in link}
    if side := _entitled_side(history, clean, accused):
        raise BrokenPromise(f"processes {side} were a majority")
    is_for_lack_of_links = half_healed and _entitled_side(history, partitions, set())
    return HALF_HEALED if is_for_lack_of_links else NO_MAJORITY


def _entitled_side(
    history: JobHistory, partitions: list[NetworkPartition], accused: set[int]
) -> list[int] | None:
    """Members that no partition came between, and that were sure to be a majority.

    Only members that stay are sure to have a vote. A joiner or a leaver that they can reach either
    votes with them or is known to be out, so it never counts against them.
    """
    voters = [each for each in history.stayers() if each not in accused]
    for voter in voters:
        side = [
            each
            for each in voters
            if not any(history.separates(partition, voter, each) for partition in partitions)
        ]
        counted = [
            each
            for each in (*history.members, *history.joiners)
            if each in side or _may_count_against(each, side, history, partitions, accused)
        ]
        margin = 2 * len(side) - len(counted)
        if margin > 0 or (margin == 0 and counted[0] in side):
            return side
    return None


def _may_count_against(
    process: int,
    side: list[int],
    history: JobHistory,
    partitions: list[NetworkPartition],
    accused: set[int],
) -> bool:
    """Whether `side` may take `process` for a member that is out of reach but may still run."""
    if history.outcomes.get(process) == "left":
        older = {each for each in side if history.started[each] < history.ended[process]}
        if older and older <= history.seen_gone[process]:
            return False
    # News of an exit comes from the process's host, and does not cross a partition.
    if history.hosts[process] in history.vanished_hosts or process in accused:
        return True
    # A joiner that was cut off from its start cannot have been noted by the other side.
    since = history.joiners.get(process, 0)
    return any(
        history.separates(partition, process, side[0]) and partition.began > since
        for partition in partitions
    )


def _noticed_partitions(history: JobHistory, since: int) -> list[NetworkPartition]:
    """A partition that heals before any link has timed out is only a delay, and excuses nothing."""
    return [each for each in history.partitions if each.timed_out and each.healed > since]


def _is_half_healed(partition: NetworkPartition, history: JobHistory, facts: TrialFacts) -> bool:
    """Whether the partition healed while some member still trusted a link across it.

    That member then receives the other side's accusations against its own side, and must believe
    them. In a job of two members there is no third one to accuse.
    """
    members = [*history.members, *history.joiners]
    return (
        partition.lasted_s < facts.dead_after_s
        and len(members) > 2
        and any(
            history.separates(partition, *pair) and pair not in partition.timed_out
            for pair in permutations(members, 2)
        )
    )


def _hosts(processes: list[int], history: JobHistory) -> set[int]:
    return {history.hosts[each] for each in processes}


def _exits(outcome: str, history: JobHistory) -> list[JobEvent]:
    return [each for each in history.events if each.kind == "exit" and each.text == outcome]
