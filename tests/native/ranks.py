"""MPI ranks in one process, on real transports that move bytes only when a test says so.

Nothing polls in the background, so a frame that a test has sent is sure to be waiting when the fast
path looks for it. A rank can also be a *puppet*, which sends given frames and keeps what it hears.
"""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import trio

from phoenix._comm.blocking.driver import BlockingDriver, JobBinding, NoFastPath
from phoenix._comm.collectives.channel import CollectiveLog
from phoenix._transport.frame import DirectFrame
from phoenix.mpi._communicators import fast_path
from phoenix.mpi._communicators.base import CommState
from phoenix.mpi._communicators.comm import Intracomm
from phoenix.mpi._objects.errors import MPIError
from phoenix.mpi._startup.lifecycle import API
from tests.native.channels import is_readable, waiting_bytes
from tests.support.tcp import PATIENCE_S, End, block_until, note

MEDIA = ["rings", "sockets"]
_names = itertools.count()


class Spy:
    """Stands in front of a fast path, and notes how each call ended."""

    def __init__(self, driver):
        self.real, self._driver = driver.fast_path, driver
        self.done = []  # the names of the calls that C has completed
        self.handed_over = []  # how many sends and receives each unfinished collective had made
        self.after_call = lambda: None

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self.real, name)(*arguments)
            if result is not None and result is not False and (name, result) != ("exchange", 0):
                self.done.append(name)
            for sends, frames in self._driver.unfinished.values():
                self.handed_over.append((sends, len(frames)))
            self.after_call()
            return result

        return call


class Rank(End):
    def __init__(self, number, size, medium):
        self.heard, self.is_puppet = [], True
        self.before_waiting = lambda: None
        super().__init__(number, shared_memory=medium == "rings")
        self.transport._progress.stop()
        members = [(peer, "host") for peer in range(size)]
        # The fast path's own polls would give the waiting frames to Python, so they do nothing.
        self.driver = BlockingDriver(
            self.transport, self.lock, lambda _: False, members, number, API, JobBinding()
        )
        fast_path.install(self.driver)
        self.spy = self.driver.fast_path = Spy(self.driver)
        self.driver.engine.poll, self.driver.engine.wait = self.poll, self._wait
        self.links = self.transport.open_to_extension().links

    def use_extension(self, is_used):
        self.driver.fast_path = self.spy if is_used else NoFastPath()

    def on_frame(self, peer, frame):
        if isinstance(frame, DirectFrame):
            buffers = [memoryview(bytes(each)) for each in frame.buffers]
            self.heard.append((peer, replace(frame, body=bytes(frame.body), buffers=buffers)))
            if not self.is_puppet:
                self.driver.on_frame(peer, frame)

    def serve_until(self, is_done):
        deadline_s = time.monotonic() + PATIENCE_S
        while True:
            with self.lock:
                self.poll(False)
                self.driver.on_written()
                if is_done():
                    return
            assert time.monotonic() < deadline_s, f"rank {self.number} waits for ever"
            is_readable(self.transport._poller.fd, 0.001)

    def _wait(self, is_done, why):
        self.before_waiting()
        self.serve_until(is_done)


class Outcome(NamedTuple):
    """All that one rank's call has done."""

    result: Any
    sent: dict  # the frames, by receiver
    log: tuple  # the summary of its collectives
    counts: tuple  # by how much the driver's counts of sent and received frames have grown


class World:
    def __init__(self, size, medium):
        self.ranks = [Rank(number, size, medium) for number in range(size)]
        self._threads = ThreadPoolExecutor(size)
        for one, other in itertools.permutations(self.ranks, 2):
            one.call("introduce", other.number, other.address)
        for one, other in itertools.combinations(self.ranks, 2):
            one.send(other.number, note("hello"))
        self.settle()
        for rank in self.ranks:
            assert len(rank.transport.stats().shared) == (size - 1 if medium == "rings" else 0)
        self.renew()

    def renew(self, members=None):
        """Give each rank a new `comm`. Its ranks are the world's, unless `members` is given."""
        self.settle()
        name = f"test {next(_names)}"
        for rank in self.ranks:
            state = CommState()
            state.context = rank.context = rank.driver.open(name, members or range(len(self.ranks)))
            rank.comm = Intracomm._from_state(state)
            rank.use_extension(True)
            self._forget(rank)

    def settle(self):
        """Poll until every link is idle, and every byte that was sent has been read."""

        def is_settled(one, other):
            mine, theirs = one.links.get(other.number), other.links.get(one.number)
            return mine and theirs and mine.is_idle and mine.traffic()[0] == theirs.traffic()[1]

        deadline_s = time.monotonic() + PATIENCE_S
        while not all(itertools.starmap(is_settled, itertools.permutations(self.ranks, 2))):
            assert time.monotonic() < deadline_s, "the links never settled"
            for rank in self.ranks:
                rank.poll(False)

    def put(self, source, dest, frame):
        """Send a frame, and return when all of it waits at `dest`, unread."""
        sender = self.ranks[source]
        sender.transport._tuning.note_wait()  # or a burst would mark the frame for Python
        sender.send(dest, frame)
        mine, theirs = sender.links[dest], self.ranks[dest].links[source]
        if theirs.ring is None:
            unread = mine.traffic()[0] - theirs.traffic()[1]
            block_until(lambda: waiting_bytes(theirs.raw) == unread)

    def run(self, call, compiled=(), number=0):
        """Run `call(comm)` on every rank at once, as collective `number`. Give the outcomes."""
        left = set(self.ranks)

        def run_on(rank):
            try:
                return _result(call, rank.comm)
            finally:
                left.remove(rank)
                if not all(link.is_idle for link in rank.links.values()):
                    rank.serve_until(lambda: not left)

        for rank in self.ranks:
            self._forget(rank, number)
            rank.use_extension(rank.number in compiled)
        results = list(self._threads.map(run_on, self.ranks))
        self.settle()
        return list(map(self._outcome, self.ranks, results))

    def replay(self, call, me, outcomes, number=0, late=None):
        """Run `call` on rank `me` with the fast path, while puppets send what `outcomes` says.

        All frames are waiting beforehand, except that with `late`, a source and an index, that
        frame and the source's later ones come only when Python waits for them.
        """
        rank, held = self.ranks[me], []
        for each in self.ranks:
            self._forget(each, number)
            each.is_puppet = each is not rank
        for source, outcome in enumerate(outcomes):
            for index, frame in enumerate(outcome.sent.get(me, ())):
                if late and source == late[0] and index >= late[1]:
                    held.append(frame)
                else:
                    self.put(source, me, frame)

        def send_held():
            while held:
                self.put(late[0], me, held.pop(0))

        rank.use_extension(True)
        rank.before_waiting = send_held
        result = _result(call, rank.comm)
        self.settle()
        return self._outcome(rank, result)

    def close(self):
        self._threads.shutdown()
        for rank in self.ranks:
            rank.is_puppet = True
            trio.run(rank.transport.close, 0)

    def _forget(self, rank, number=0):
        log = rank.context.collectives = CollectiveLog()
        log.rank, log.count = rank.context.rank, number
        rank.is_puppet, rank.before_waiting = False, lambda: None
        rank.spy.after_call = lambda: None
        job = rank.driver.job
        for record in (rank.heard, rank.spy.done, rank.spy.handed_over, job.sent, job.received):
            record.clear()

    def _outcome(self, rank, result):
        sent = {
            other.number: [frame for source, frame in other.heard if source == rank.number]
            for other in self.ranks
        }
        job = rank.driver.job
        counts = dict(job.sent), dict(job.received)
        return Outcome(result, sent, rank.context.collectives.summary(), counts)


def _result(call, comm):
    try:
        return call(comm)
    except MPIError as error:
        return error.Get_error_class(), str(error)


@contextmanager
def world_of(size, medium):
    world = World(size, medium)
    try:
        yield world
    finally:
        world.close()


def check_in_c(world, call, number=0, ranks=None):
    """Check that each rank does the whole of `call` in C, with just the effects that Python has."""
    expected = world.run(call, number=number)
    for me in ranks or range(len(world.ranks)):
        world.replay(call, me, expected, number)  # a schedule is used from the second call on
        assert world.replay(call, me, expected, number) == expected[me]
        assert world.ranks[me].spy.done, f"rank {me} left the call to Python"
    return expected
