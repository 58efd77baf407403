"""A cluster's client: gives the job tasks and runs, and follows it through its recoveries.

Every method runs on the `IOThread`. After each round of events, `advance` looks at the whole state
and sends whatever has become possible.

Tasks and runs take turns in the order in which they were given. A recovery empties the peers'
queues and undoes an unfinished run. So when all peers report a new generation, the client sends
again whatever has not ended, except the tasks that survivors are still running.
"""

import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from phoenix._cluster import messages as c
from phoenix._cluster import payloads
from phoenix._cluster.display import Display
from phoenix._cluster.job_links import JobLinks
from phoenix._cluster.remote_errors import unpack_error
from phoenix._cluster.scheduler import LOSSES_TO_FAIL, Scheduler, Task
from phoenix.errors import JobError, NotSendableError

_REMEMBERED_GENERATORS = 1024


class TaskContent(NamedTuple):
    future: Future[Any]
    message: c.SentTask
    description: Any  # its `str` names the task in an error
    group: object = None  # the same for all the tasks of one `map`


@dataclass(eq=False)
class Run:
    """One call of `Cluster.run`."""

    number: int  # in one sequence with the tasks'
    name: str
    program: bytes
    future: Future[Any]
    epoch: c.Epoch | None = None  # in which it was last sent
    sent_in: tuple[int, int] | None = None  # to which peer and in which batch; None if refused
    result: payloads.Payload | None = None
    attempts: int = 0
    is_over: threading.Event = field(default_factory=threading.Event)  # finished, or undone


class ClusterClient:
    """Holds all unfinished work. It outlasts any one job."""

    def __init__(self, display: Display, *, wants_output: bool, keeps_state: bool) -> None:
        """`keeps_state` is false for `phoenix.run`, whose job ends with its one run."""
        self.links: JobLinks | None = None  # None while there is no job
        self.epoch: c.Epoch | None = None  # the last that all peers have agreed on
        self.scheduler = Scheduler(lambda task: task.content.future.set_running_or_notify_cancel())
        self.runs: deque[Run] = deque()
        self.spare_peer: int | None = None  # it gets tasks only when it is alone
        self.must_replace_peers = False  # a task or a run has failed for killing them
        self._display, self._wants_output, self._keeps_state = display, wants_output, keeps_state
        self._setups: dict[int, payloads.Payload] = {}
        self._generator_users: dict[bytes, int] = {}  # the first task to use each state
        self._told_to_end: set[tuple[int, c.Epoch]] = set()
        self._has_lost_state = False  # and the user has yet to be told

    @property
    def has_work(self) -> bool:
        has_run = any(not run.future.done() for run in self.runs)
        return bool(self.scheduler.waiting or self.scheduler.sent or has_run)

    @property
    def has_run_failed(self) -> bool:
        """Whether the user has had a run's error, and the job is still dealing with it."""
        return bool(self.runs) and self.runs[0].future.done()

    @property
    def risks_last_peer(self) -> bool:
        """Whether the next task or run may kill the only peer, and with it the stores."""
        waiting, links, epoch = self.scheduler.waiting, self.links, self.epoch
        if links is None or epoch is None or epoch[1] == 0 or len(links.staying()) != 1:
            return False
        is_run_suspect = self.runs and self.runs[0].attempts and self.runs[0].epoch is None
        return bool(is_run_suspect or (waiting and waiting[0].is_suspect))

    # What the user asks for.

    def set_setup(self, number: int, function: payloads.Payload | None) -> None:
        if function is None:
            del self._setups[number]
        else:
            self._setups[number] = function
        if self.links:
            self.links.send_to_all(c.AddSetup(number, function))

    def interrupt_tasks(self, is_meant: Callable[[Task], bool]) -> None:
        """Cancel some tasks, even if they are running. A peer gets no more until it answers."""
        tasks = self.scheduler.remove(is_meant)
        if self.links and (started := {task.number for task in tasks if task.has_started}):
            self.links.send_to_all(c.InterruptTasks(started))
            self.links.call_roll()
        for task in tasks:
            if not task.has_started:
                task.content.future.cancel()
            _fail_task(task, CancelledError(f"{task.content.description} was interrupted"))

    def interrupt_run(self, run: Run) -> None:
        _fail(run.future, CancelledError(f"the run of {run.name} was interrupted"))
        if run not in self.runs:
            run.is_over.set()
        elif run.epoch is None:
            self._end_run(run)
        elif self.links:
            self.links.send_to_all(c.RollBack(run.epoch[0]))
            self.links.call_roll()

    def fail_all(self, error: Exception) -> None:
        for task in self.scheduler.remove(lambda task: True):
            _fail_task(task, error)
        while self.runs:
            self._end_run(self.runs[0], error)

    def _end_run(self, run: Run, error: Exception | None = None) -> None:
        self.runs.remove(run)
        if error is not None:
            _fail(run.future, error)
        run.is_over.set()

    # The job's beginning and end.

    def connect(
        self, contact: dict[str, Any], on_state: Callable[[int, c.PeerState], None]
    ) -> JobLinks:
        self._on_state = on_state

        def greeting() -> list[object]:
            return [
                *(c.AddSetup(*each) for each in self._setups.items()),
                c.Attach(self._wants_output),
            ]

        self.links = JobLinks(contact, greeting, self._on_message, self._on_loss)
        return self.links

    def disconnect(self) -> None:
        """Forget the job, and keep its tasks for another. Its stores and matrices are gone."""
        if self.links:
            self.links.close()
        self._has_lost_state |= self.epoch is not None and self.epoch[1] > 0
        self.links = self.epoch = None
        self.scheduler.note_new_job()

    def end_job(self) -> None:
        """Tell an idle job to finish. Every peer is told, since any may be about to leave."""
        if self.links and self.epoch:
            for peer in self.links.in_epoch(self.epoch):
                if (peer, self.epoch) not in self._told_to_end:
                    self._told_to_end.add((peer, self.epoch))
                    self.links.send(peer, c.RunProgram(self.epoch, None))

    def give_up_sent_run(self, cause: str) -> None:
        if self.runs and self.runs[0].epoch is not None:
            run, lost = self.runs[0], "; stores and matrices are lost" * self._has_lost_state
            self._has_lost_state &= run.future.done()
            self._end_run(run, JobError(f"the run of {run.name} ended with its job{lost}: {cause}"))

    # Sending work.

    def advance(self, *, is_growing: bool) -> None:
        """Send whatever can be sent. If the job `is_growing`, what risks its last peer waits."""
        links, scheduler = self.links, self.scheduler
        if links is None or (epoch := self.epoch) is None or (is_growing and self.risks_last_peer):
            return
        if not (scheduler.waiting or self.runs):
            return
        run = self.runs[0] if self.runs else None
        peers = links.in_epoch(epoch)
        if scheduler.waiting:
            workers = [
                peer for peer in peers if peer != self.spare_peer and peer not in links.unanswered
            ]
            workers = workers if len(links.staying()) > 1 else peers
            before = run.number if run else math.inf
            for peer, batch in scheduler.dispatch(workers, before).items():
                links.send(peer, c.RunTasks(epoch, [task.content.message for task in batch]))
        if run is None or run.sent_in is not None or not peers or scheduler.sent:
            return
        if scheduler.waiting and scheduler.waiting[0].number < run.number:
            return
        if self._has_lost_state:
            self._has_lost_state = False
            lost = "the stores and matrices of earlier runs were lost with the peers that had them"
            self._end_run(run, JobError(f"{lost}; the cluster has new peers, so make those again"))
            return self.advance(is_growing=is_growing)
        run.epoch, run.sent_in = epoch, (peers[0], scheduler.count_batch(peers[0]))
        links.send(peers[0], c.RunProgram(epoch, run.program))

    def _note_agreement(self) -> None:
        """If all peers have reached a new epoch, settle what was sent for the last one."""
        assert self.links is not None
        epoch, states = self.links.agreed_epoch(), self.links.states
        if epoch is None or epoch == self.epoch:
            return
        self.epoch = epoch
        self._display.end_bar()
        self.scheduler.note_recovery(
            {each.running: peer for peer, each in states.items() if each.running is not None}
        )
        if not self.runs or (run := self.runs[0]).epoch is None:
            return
        run.attempts += 1
        if epoch[1] > run.epoch[1] and run.future.done():
            self._display.log(
                f"phoenix: the run of {run.name} had just finished, so it is not undone"
            )
        elif epoch[1] > run.epoch[1] and run.result is not None:
            _deliver(run.future, run.result, f"the result of {run.name}")
        elif run.attempts >= LOSSES_TO_FAIL and self._keeps_state:
            self.must_replace_peers = True
            cause = (
                f"the run of {run.name} is given up, as a peer died in each of {run.attempts} tries"
            )
            _fail(run.future, JobError(cause))
        if run.future.done():
            self._end_run(run)
        run.epoch = run.sent_in = None

    # What the peers say.

    def _on_message(self, peer: int, message: Any) -> None:
        links, scheduler, run = self.links, self.scheduler, self.runs[0] if self.runs else None
        assert links is not None
        match message:
            case c.TasksEnded(outcomes):
                for outcome in outcomes:
                    self._on_outcome(*outcome)
            case c.PeerOutput(fd, data):
                self._display.show_output(peer, fd, data)
            case c.TaskIsLong(number):
                scheduler.note_long(peer, number)
            case c.GeneratorUsed(number, state):
                self._on_generator_used(number, state)
            case c.TasksTaken(numbers):
                scheduler.note_taken(peer, numbers)
            case c.TasksRefused(numbers):
                scheduler.requeue(numbers)
            case c.PeerLeaves(batches):
                scheduler.note_leaver(peer, batches)
                if run and run.sent_in and run.sent_in[0] == peer and run.sent_in[1] > batches:
                    run.sent_in = None
            case c.PeerState():
                self._on_state(peer, message)
                self._note_agreement()
            case c.RunReturned(epoch, result):
                if run is not None and run.epoch is not None:
                    run.result = result
                links.send(peer, c.ResultReceived(epoch))
            case c.RunRaised(generation, error):
                if run is not None and run.epoch is not None and generation >= run.epoch[0]:
                    self._display.end_bar()
                    _fail(run.future, unpack_error(error))
            case c.PeerEvent(event):
                self._on_event(peer, event)

    def _on_outcome(self, number: int, has_returned: bool, value: Any, seconds: float) -> None:
        if (task := self.scheduler.note_end(number, seconds)) is None:
            return
        if has_returned:
            _deliver(task.content.future, value, "the result of the task")
        else:
            _fail(task.content.future, unpack_error(value))

    def _on_generator_used(self, number: int, state: bytes) -> None:
        users, task = self._generator_users, self.scheduler.sent.get(number)
        if task is not None and users.setdefault(state, number) != number:
            self._display.say(
                f"warning: tasks of {task.name} draw the same random numbers as others, since each "
                "has a copy of one generator; give each its own, as in `map(f, rng.spawn(n))`"
            )
        if len(users) > _REMEMBERED_GENERATORS:
            del users[next(iter(users))]

    def _on_event(self, peer: int, event: dict[str, Any]) -> None:
        """Show an event. One peer of each launcher gets a log line, so listen to only one's."""
        assert self.links is not None
        members, staying = self.links.members, self.links.staying()
        if event["event"] == "say":
            self._display.say(event["text"])
        elif staying and peer in members and members[peer].launcher == members[staying[0]].launcher:
            if event["event"] == "log":
                self._display.log(event["text"])
            else:
                self._display.show_progress(event["done"], event["total"])

    def _on_loss(self, peer: int, state: c.PeerState | None, reason: str) -> None:
        links, scheduler = self.links, self.scheduler
        assert links is not None
        if state is None:
            # The peer has died before it answered, or else it is out of reach.
            links.send_to_all(c.Dismiss(peer))
            if peer in links.members and links.linked:
                self._display.say(
                    f"warning: {links.members[peer]} is told to leave, since this process cannot "
                    f"reach it: {reason}"
                )
        elif self._keeps_state and (peer not in links.leaving or scheduler.count_on(peer)):
            # If the peer lives and only this link is broken, the job would not recover by itself.
            links.send_to_all(c.RollBack(state.generation))
        # A task that has killed twice must not get the chance to kill the client's own process.
        most = LOSSES_TO_FAIL - (links.staying() == [self.spare_peer])
        if peer not in links.leaving and (task := scheduler.note_loss(peer, most)) is not None:
            self.must_replace_peers = True
            cause = f"{task.losses} peers have died while running it"
            _fail_task(task, JobError(f"{task.content.description} is given up, as {cause}"))
        self._note_agreement()


def _deliver(future: Future[Any], result: payloads.Payload, what: str) -> None:
    try:
        value = payloads.loads(result)
    except Exception as error:
        failure = NotSendableError(f"{what} cannot be unpickled: {type(error).__name__}: {error}")
        failure.__cause__ = error
        return _fail(future, failure)
    with suppress(InvalidStateError):  # it was interrupted
        future.set_result(value)


def _fail(future: Future[Any], error: BaseException) -> None:
    with suppress(InvalidStateError):
        future.set_exception(error)


def _fail_task(task: Task, error: BaseException) -> None:
    if task.has_started or task.content.future.set_running_or_notify_cancel():
        _fail(task.content.future, error)
