"""The history of a simulated job, as an operator would see it from outside.

A history holds the faults that were injected, the starts and exits of processes, and what the
processes logged or told their launchers. It holds nothing that was read out of a peer. `JobHistory`
follows these events, and works out who the members are and when the documentation says that a
checkpoint's replicas are in place. The fault injectors use that to time their faults, and the
checker (_trials/checker.py) to decide whether the job had to survive them.

Processes are known by their numbers, in order of starting. A process's peer id can change.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

EventKind: TypeAlias = Literal[
    # What was done to the job.
    "found",  # a process was started as one of the job's first peers, on host `number`
    "start",  # a process was started as a joiner, on host `number`
    "leave",  # a process was told to leave
    "kill",  # a process was killed, and its host closed its connections
    "vanish",  # the host `number` lost power
    "partition",  # the hosts `others` were cut off from the rest
    "heal",  # the partition ended
    "reset",  # the connection from a process to `others[0]` was reset
    "timeout",  # a process gave up on its link to `others[0]`, which a fault had cut
    # What a process reported.
    "joined",  # it has joined the job, whose roster has the serial `number`
    "gone",  # `others[0]` has left or was lost
    "recovered",  # it goes on with `others`, under the serial `number`, from `text`
    "checkpoint began",  # checkpoint `number`
    "checkpoint whole",
    "exit",  # it ended with the outcome `text`, and printed `cause`
]

FROM_THE_BEGINNING = "the beginning"
_FAULTS = ("kill", "vanish", "partition", "reset", "timeout")


@dataclass(frozen=True)
class JobEvent:
    """One entry of a history. `EventKind` says what the fields mean for each kind."""

    at_s: float
    kind: EventKind
    process: int = -1
    number: int = 0
    others: tuple[int, ...] = ()
    text: str = ""
    cause: str = ""

    def __str__(self) -> str:
        who = f" process {self.process}" if self.process >= 0 else ""
        details = (str(each) for each in (self.number, self.others, self.text) if each)
        return " ".join([f"{self.at_s:.6f} s:{who} {self.kind}", *details])


@dataclass
class NetworkPartition:
    """One partition. `began` and `healed` are positions in the history."""

    hosts: frozenset[int]  # one of its two sides
    began: int
    began_at_s: float
    healed: float = math.inf
    lasted_s: float = math.inf
    timed_out: set[tuple[int, int]] = field(default_factory=set)  # which process gave up on which


@dataclass
class ReplicaPromise:
    """A moment at which the documentation says that the checkpoint's replicas were in place."""

    position: int
    members: list[int]  # at that moment
    is_full: bool  # False after a join, which promises two replicas but not yet a third
    later_members: list[int] = field(default_factory=list)


class JobHistory:
    """The events so far, and what follows from them.

    After a recovery, the lost replicas count as replaced when the next checkpoint is whole, or
    when `rereplication_s` has passed without another fault.
    """

    def __init__(self, rereplication_s: float = math.inf) -> None:
        self.events: list[JobEvent] = []
        self.hosts: dict[int, int] = {}  # by process
        self.started: dict[int, int] = {}  # by process, the position of its start
        self.ended: dict[int, int] = {}  # and of its exit or crash
        self.outcomes: dict[int, str] = {}  # of the processes that exited by themselves
        self.killed: set[int] = set()
        self.vanished_hosts: set[int] = set()
        self.vanished: set[int] = set()  # processes that were running when their host vanished
        self.leavers: set[int] = set()
        self.seen_gone: defaultdict[int, set[int]] = defaultdict(set)  # by process, who logged it
        # The processes that have announced their joins, longest-serving first. One that has ended
        # stays until a later checkpoint or recovery shows that nobody counts it any more.
        self.members: list[int] = []
        # The processes that may have been admitted without saying so yet, each with the position
        # before which it certainly was not.
        self.joiners: dict[int, int] = {}
        self.partitions: list[NetworkPartition] = []
        self.agreed_at = 0  # the position at which all members were last known to be in touch
        self.promises: list[ReplicaPromise] = []
        self.is_rereplicating = False  # a recovery may have left some part short of replicas
        self.recovered_serials: set[int] = set()  # of the recoveries that all members reported
        self.split_brain: str | None = None  # set if two sides have both gone on
        self._rereplication_s, self._replaced_at_s = rereplication_s, math.inf
        self._serial = 0  # of the latest recovery
        self._joined: dict[int, int] = {}  # by process, the position of its join
        self._began: dict[int, tuple[int, int]] = {}  # by process: checkpoint number, position
        # For each recovery's serial and members: who has reported it, and at which position.
        self._reports: defaultdict[tuple[int, tuple[int, ...]], dict[int, int]] = defaultdict(dict)

    def stayers(self) -> list[int]:
        """The members that have not crashed, and have not been told to leave."""
        return [each for each in self.members if not (each in self.leavers or self.crashed(each))]

    def crashed(self, process: int) -> bool:
        return process in self.killed or process in self.vanished

    def has_recovered_fully(self) -> bool:
        """Whether the job has got over every crash so far, and replaced the lost replicas."""
        return not self.is_rereplicating and not any(map(self.crashed, self.members))

    def record(self, event: JobEvent) -> None:
        position, process = len(self.events), event.process
        self.events.append(event)
        if event.at_s >= self._replaced_at_s:
            self._promise(position, is_full=True)
        if event.kind in _FAULTS:
            self._replaced_at_s = math.inf
        match event.kind:
            case "found":
                self.hosts[process], self.started[process] = event.number, position
                self.members.append(process)
            case "start":
                self.hosts[process], self.started[process] = event.number, position
                self.joiners[process] = position
            case "leave":
                self.leavers.add(process)
            case "kill":
                self.killed.add(process)
                self.ended[process] = position
            case "vanish":
                self.vanished_hosts.add(event.number)
                for each, host in self.hosts.items():
                    if host == event.number and each not in self.ended:
                        self.vanished.add(each)
                        self.ended[each] = position
            case "partition":
                hosts = frozenset(event.others)
                self.partitions.append(NetworkPartition(hosts, position, event.at_s))
            case "heal" if self.partitions:
                partition = self.partitions[-1]
                partition.healed, partition.lasted_s = position, event.at_s - partition.began_at_s
            case "timeout":
                self._note_timeout(process, event.others[0])
            case "joined" if process in self.joiners and event.number >= self._serial:
                # A lower serial means that a recovery had already left this joiner behind.
                self._note_join(process, position)
            case "gone":
                self.seen_gone[event.others[0]].add(process)
            case "recovered":
                self._note_recovery(event, position)
            case "checkpoint began":
                self._began[process] = event.number, position
            case "checkpoint whole":
                number, began = self._began.get(process, (-1, 0))
                if number == event.number and began > self.agreed_at:
                    self._agree(began)
                    self._promise(began, is_full=True)
            case "exit" if process not in self.ended:
                self.ended[process], self.outcomes[process] = position, event.text

    def separates(self, partition: NetworkPartition, one: int, other: int) -> bool:
        return (self.hosts[one] in partition.hosts) != (self.hosts[other] in partition.hosts)

    def _note_timeout(self, process: int, other: int) -> None:
        if self.partitions and self.hosts[other] not in self.vanished_hosts:
            self.partitions[-1].timed_out.add((process, other))

    def _note_join(self, joiner: int, position: int) -> None:
        del self.joiners[joiner]
        self._joined[joiner] = position
        self.members.append(joiner)
        for promise in self.promises:
            promise.later_members.append(joiner)
        # A lone member holds every part, so its first companion restores the promise at once.
        if not self.is_rereplicating or len(self.members) == 2:
            self._promise(position, is_full=False)

    def _note_recovery(self, event: JobEvent, position: int) -> None:
        """A recovery counts once every one of its members has reported it."""
        members, serial = event.others, event.number
        reports = self._reports[serial, members]
        reports[event.process] = position
        self._began.pop(event.process, None)
        if len(reports) < len(members):
            return
        if serial < self._serial and set(members) & set(self.members):
            return  # its last report was late, and a later recovery has replaced it
        for each in members:
            if each not in self.members and each not in self.joiners:
                self.split_brain = f"peer {each} goes on apart from {sorted(self.members)}"
        self.members, self._serial = list(members), serial
        self.recovered_serials.add(serial)
        first_report = min(reports.values())
        self.joiners = {
            each: max(since, first_report)
            for each, since in self.joiners.items()
            if each not in members
        }
        self._agree(first_report)
        self.is_rereplicating = event.text != FROM_THE_BEGINNING
        if not any(each.kind in _FAULTS for each in self.events[first_report:]):
            self._replaced_at_s = event.at_s + self._rereplication_s

    def _agree(self, position: int) -> None:
        """Every member took part in something after `position`. Whoever had ended was no member."""
        self.agreed_at = position

        def was_running(process: int) -> bool:
            return self.ended.get(process, math.inf) > position

        self.members = list(filter(was_running, self.members))
        self.joiners = {each: since for each, since in self.joiners.items() if was_running(each)}

    def _promise(self, position: int, *, is_full: bool) -> None:
        """Record that the replicas were in place on those who were members at `position`."""
        later = [each for each in self.members if self._joined.get(each, 0) > position]
        members = [each for each in self.members if each not in later]
        self.promises.append(ReplicaPromise(position, members, is_full, later))
        self.is_rereplicating, self._replaced_at_s = False, math.inf
