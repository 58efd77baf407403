"""Starts a cluster's job, scales it, replaces it if all its peers are lost, and ends it.

Every method but `__init__` runs on the `IOThread`.
"""

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from phoenix._cluster import MANY_RUNS, launchers
from phoenix._cluster import messages as c
from phoenix._cluster.client import ClusterClient, Run
from phoenix._cluster.display import Display, PeerInfo
from phoenix._cluster.io_thread import IOThread
from phoenix._cluster.launchers import LauncherProcess
from phoenix._cluster.scheduler import Task
from phoenix.errors import InternalError, JobError, UsageError

_LAST_WORDS_BYTES = 4096
STOPPING_S = 5.0  # for peers to act on an interrupt, or for launchers to say why a job has ended
_ENDING_S = 60.0  # for a sound job to finish by itself, before its peers are killed
_ROLL_CALL_S = 1.0  # for the peers to answer before they are counted; one may hold the GIL
_WRONG_COMMAND = 2  # a launcher's exit status


class ClusterManager:
    """Owns the client's thread, its launchers, and the `ClusterClient` that sends the work."""

    def __init__(
        self,
        peers: int | None,
        options: Mapping[str, Any],
        kind: str,
        contact: dict[str, Any] | None = None,
    ) -> None:
        """With `contact`, start no peers, but use the job of which this process is peer 0."""
        self.io = IOThread(self._advance, self._on_end)
        self.display = Display()
        self.client = ClusterClient(
            self.display, wants_output=contact is None, keeps_state=kind == MANY_RUNS
        )
        self.client.spare_peer = None if contact is None else 0
        self.started, self.ended = Future[None](), Future[None]()
        self._size, self._kind, self._contact = peers, kind, contact  # the size last asked for
        self._options = {name: value for name, value in options.items() if value is not None}
        self._folder = None
        if "job_file" not in self._options and contact is None:
            self._folder = tempfile.mkdtemp(prefix="phoenix-cluster-")
            self._options["job_file"] = os.path.join(self._folder, "job.json")
        self.job_file = os.path.abspath(self._options.get("job_file", ""))
        self._options["job_file"] = self.job_file
        self._numbers = count()
        self._launchers: dict[int, LauncherProcess] = {}  # those that have not exited
        self._founder: LauncherProcess | None = None  # of the present job
        self._slots = Counter[str]()  # of the ssh hosts
        self._hosts: dict[int, str | None] = {}  # the ssh host of each peer that was started here
        self._dismissed: set[int] = set()
        self._target: int | None = None  # the size that the job is being brought to
        self._scalings: list[Future[None]] = []
        self._is_calling_roll = False  # `scale` is waiting to hear which peers live
        self._may_add_second_peer = False  # no attempt to add peers to this job has failed
        self._is_closing = False  # the job is to end once its work is done
        self._is_ending = False  # that work is done
        self._is_killing = False  # the launchers have been told to kill their peers
        self.io.post(self._start_job)
        self.io.thread.start()

    # What the user asks for.

    def describe(self) -> list[tuple[PeerInfo, int]]:
        """The peers, each with its number of tasks."""
        links, count_on = self.client.links, self.client.scheduler.count_on
        members = [links.members[peer] for peer in links.staying()] if links else []
        return [(PeerInfo(each.id, each.host, each.pid), count_on(each.id)) for each in members]

    def scale(self, size: int, done: Future[None]) -> None:
        self._size = self._target = size
        self._scalings.append(done)
        if self.client.links:
            # A peer may have been killed just now, so count only those that answer.
            self._is_calling_roll = True
            self.client.links.call_roll()
            self.io.call_later(_ROLL_CALL_S, self._end_roll_call)

    def interrupt_tasks(self, is_meant: Callable[[Task], bool]) -> None:
        self.client.interrupt_tasks(is_meant)
        self.io.call_later(STOPPING_S, self._warn_of_stuck_peers)

    def interrupt_run(self, run: Run) -> None:
        self.client.interrupt_run(run)
        self.io.call_later(STOPPING_S, self._warn_of_stuck_peers)

    def _warn_of_stuck_peers(self) -> None:
        links = self.client.links
        for peer in sorted(links.unanswered & links.members.keys()) if links else ():
            assert links is not None
            self.display.log(
                f"phoenix: warning: {links.members[peer]} has not stopped, as it is in a call that "
                "holds the GIL; wait for that to end, or kill the peer with `kill -9`"
            )

    def close(self) -> None:
        """End the job once its work is done."""
        self._is_closing = True

    def kill(self) -> None:
        self._is_closing = self._is_ending = True
        self.client.interrupt_tasks(lambda task: True)
        self.client.fail_all(JobError("the cluster was shut down"))
        self._kill_job()

    # Following the job.

    def _advance(self) -> None:
        """Take every step that the latest events have made possible."""
        client = self.client
        if client.links is not None and not client.links.linked:
            self._drop_links()
        if client.links is None:
            self._advance_without_links()
        elif self._target is not None or client.must_replace_peers or not self.started.done():
            self._advance_size()
        if client.risks_last_peer and self._may_add_second_peer and self._target is None:
            self._target = 2
            self._advance_size()
        client.advance(is_growing=self._target is not None)
        if self._is_closing and not client.has_work:
            if not self._is_ending:
                self._is_ending = True
                is_stuck = client.has_run_failed or (client.links and client.links.unanswered)
                self.io.call_later(STOPPING_S if is_stuck else _ENDING_S, self._kill_job)
            client.end_job()
        self.display.flush()

    def _advance_without_links(self) -> None:
        """Once the last job's launchers have exited, stop, or start a new job if one is needed."""
        if self._launchers:
            return
        client, founder, self._founder = self.client, self._founder, None
        cause = founder.error() if founder else "the job has ended"
        client.give_up_sent_run(cause.splitlines()[-1] if self._kind == MANY_RUNS else cause)
        if not self.started.done() or (founder and not founder.arrived):
            is_misuse = founder is not None and founder.process.returncode == _WRONG_COMMAND
            self._fail(
                UsageError(cause) if is_misuse else JobError(f"no peers could be started: {cause}")
            )
        if self._kind != MANY_RUNS or self._contact is not None:
            self._fail(JobError(cause))
            self._is_closing = True
        if self.started.exception() or (self._is_closing and not client.has_work):
            self.io.is_stopping = True
        elif client.has_work or self._scalings or client.must_replace_peers:
            self._start_job()

    def _start_job(self) -> None:
        self._is_killing, self._may_add_second_peer = False, self._contact is None
        self._hosts, self._dismissed = {}, set()
        if self._contact is not None:
            return self._connect(self._contact)
        if self.started.done():
            with suppress(FileNotFoundError):  # a peer of the last job may still hold it
                os.remove(self.job_file)
        arguments = launchers.founder_arguments(self._size, self._options, self._kind)
        self._founder = self._launch(arguments, 0)

    def _connect(self, contact: dict[str, Any]) -> None:
        links = self.client.connect(contact, self._note_arrival)
        self.io.watch(links.fd, links.poll)

    def _drop_links(self) -> None:
        """Forget a job to which no link is left. Its launchers get a moment to say why."""
        if (links := self.client.links) is not None:
            self.io.unwatch(links.fd)
        self.client.disconnect()
        self._is_calling_roll = False
        self.io.call_later(_ENDING_S if self._is_ending else STOPPING_S, self._kill_unlinked_job)

    def _kill_unlinked_job(self) -> None:
        if self.client.links is None and self._founder and self._founder.report:
            self._kill_job()

    def _kill_job(self) -> None:
        self._is_killing = True
        for launcher in self._launchers.values():
            launcher.kill_peers()
        if self.client.links is not None:
            self._drop_links()

    def _fail(self, error: Exception) -> None:
        self.client.fail_all(error)
        self.client.must_replace_peers = False
        self._end_scaling(error)
        if not self.started.done():
            self.started.set_exception(error)

    def _on_end(self, error: BaseException | None) -> None:
        failure: Exception = JobError("the cluster was shut down")
        if error is not None:
            failure = InternalError(f"the cluster's client has failed: {error!r}")
            failure.__cause__ = error
        try:
            for launcher in self._launchers.values():
                launcher.close()
            if self._folder is not None:
                shutil.rmtree(self._folder, ignore_errors=True)
        finally:
            self._is_closing = True
            self.io.finish(partial(self._fail, failure))
            self.ended.set_result(None)

    # Scaling.

    def _end_roll_call(self) -> None:
        self._is_calling_roll = False

    def _advance_size(self) -> None:
        """Start or dismiss peers to reach the target size, once none is on its way in or out."""
        client, links = self.client, self.client.links
        assert links is not None
        if client.must_replace_peers and self._contact is None:
            self._target = self._size
        client.must_replace_peers = False
        if client.epoch is None or (self._is_calling_roll and links.unanswered):
            return
        self._is_calling_roll = False
        if not self.started.done() and links.linked == set(links.in_epoch(client.epoch)):
            self._size = self._size or len(links.linked)
            if self._founder is not None and self._founder.last_words:
                self.display.show_output(self._founder.number, 2, self._founder.last_words)
            self.started.set_result(None)
        is_joining = any(each.has_joiners for each in self._launchers.values())
        is_leaving = (links.leaving | self._dismissed) & links.linked
        if self._target is None or is_joining or is_leaving or links.linked - links.states.keys():
            return
        peers = links.staying()
        if len(peers) < self._target:
            self._add_peers(self._target - len(peers), peers)
        elif len(peers) > self._target and self._scalings:
            peers.sort(key=lambda peer: (client.scheduler.count_on(peer) > 0, -peer))
            for peer in peers[: len(peers) - self._target]:
                self._dismissed.add(peer)
                links.send(peer, c.Dismiss(peer))
        else:
            self._end_scaling(None)

    def _add_peers(self, missing: int, peers: list[int]) -> None:
        hosts: Mapping[Any, int] = {None: missing}
        if self._slots:
            used = Counter(filter(None, map(self._hosts.get, peers)))
            hosts = launchers.choose_hosts(missing, self._slots, used)
        for host, number in hosts.items():
            arguments = launchers.joiner_arguments(number, host, self._options)
            self._launch(arguments, number).host = host

    def _end_scaling(self, error: Exception | None) -> None:
        self._target = None
        while self._scalings:
            done = self._scalings.pop()
            done.set_result(None) if error is None else done.set_exception(error)

    def _note_arrival(self, peer: int, state: c.PeerState) -> None:
        launcher = self._launchers.get(state.launcher) if state.launcher is not None else None
        if launcher is not None:
            launcher.arrived.add(peer)
            self._hosts.setdefault(peer, launcher.host)

    # Launchers.

    def _launch(self, arguments: list[str], peers: int) -> LauncherProcess:
        launcher = LauncherProcess(next(self._numbers), arguments, peers)
        self._launchers[launcher.number] = launcher
        self.io.watch(launcher.channel.fileno(), partial(self._read_channel, launcher))
        for fd, pipe in launcher.pipes.items():
            os.set_blocking(pipe.fileno(), False)
            self.io.watch(pipe.fileno(), partial(self._read_output, launcher, fd))
        return launcher

    def _read_output(self, launcher: LauncherProcess, fd: int) -> None:
        """Show what a launcher prints: its messages, and what compiled code on a peer writes."""
        pipe = launcher.pipes[fd].fileno()
        with suppress(BlockingIOError):
            if not (data := os.read(pipe, 1 << 20)):
                return self.io.unwatch(pipe)
            if fd == 2:
                launcher.last_words = (launcher.last_words + data)[-_LAST_WORDS_BYTES:]
            # Until the job has begun, these words are kept back, since they may become an error.
            is_news = self.started.done() and not (self._is_ending or self._is_killing)
            if fd == 1 or (is_news and not self.client.has_run_failed):
                self.display.show_output(launcher.number, fd, data)

    def _read_channel(self, launcher: LauncherProcess) -> None:
        is_first = launcher.report is None
        if not launcher.read_channel():
            self._on_exit(launcher)
        elif launcher is self._founder and is_first and (report := launcher.report):
            if self._is_killing:
                return
            self._hosts, self._slots = dict(enumerate(report["hosts"])), Counter(report["slots"])
            self._connect(report)

    def _on_exit(self, launcher: LauncherProcess) -> None:
        launcher.process.wait()
        for fd, pipe in launcher.pipes.items():
            self._read_output(launcher, fd)
            self.io.unwatch(pipe.fileno())
        self.io.unwatch(launcher.channel.fileno())
        launcher.close()
        del self._launchers[launcher.number]
        if launcher.peers and not launcher.arrived and self.client.links is not None:
            self._may_add_second_peer = False
            if launcher.host is not None and len(self._slots) > 1:
                del self._slots[launcher.host]
            self._end_scaling(JobError(f"no peers could be added: {launcher.error()}"))
