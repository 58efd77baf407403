"""A simulation in which each peer has one processor, and a matrix operation pays for its time.

The real runtime and the real tasks run on a virtual clock. The library knows nothing of costs, so
its scheduler is patched for the length of one simulation. Whoever replaces an operation's kernels
charges for those, with `processor().charge`.

All peers are equally fast, so none reports its speed, and no vps move.
"""

import functools
import math
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from unittest.mock import patch

import trio
from cost_model import Cost, seconds_for

from phoenix import VpSet, _limits
from phoenix._runtime.current import PEER
from phoenix._runtime.work import Call
from phoenix._transport import frame as frames
from phoenix._transport.progress_thread import _NAP_S
from phoenix.linalg._dataflow import Dataflow
from phoenix.testing import _transport as simulated
from phoenix.testing._cluster import address_of
from phoenix.testing._simulation import Simulation

TASKS, MESSAGES, COPIES = "task overhead", "messages", "copies of forwarded messages"
FIRST_TOUCH = "first touch of memory"
FLUSH = "flush"  # what the scheduler does with the items that a task has sent


@dataclass(frozen=True)
class Network:
    latency_s: float = 50e-6
    bytes_per_s: float = 1.25e9  # of each peer's link, each way; all its transfers share that


# Between peers of one host the processors carry the bytes, and the messages' costs include that.
ONE_HOST = Network(latency_s=10e-6, bytes_per_s=math.inf)


@dataclass(frozen=True)
class Costs:
    """The processor's time for all that an operation does."""

    kernels: dict[str, Cost]  # by the kernel's name
    python: dict[str, Cost]  # outside kernels: by a task's action, and for FLUSH
    turn_s: float  # one turn of the scheduler's loop
    send: Cost  # by frame, array, byte and reader
    receive: Cost
    copy_s: float  # for a byte
    touch_s: float  # more for a byte, if its page is fresh
    nap_share: float = 0.0  # what the progress thread's naps add to a task's time
    wake_s: float = 0.0  # more for a task, if the progress thread takes in messages during it


class Processor:
    """One peer's core. Work is charged when it is asked for, and queues behind earlier work."""

    def __init__(self, costs):
        self.costs = costs
        self.spent = Counter()  # seconds, by kind
        self.counts = Counter()  # of tasks, by action
        self.python_s = Counter()  # by action, and for FLUSH
        self.free_at = 0.0
        self.sent_at = 0.0  # when the messages so far have been handed to the link
        self.task_started_at = self.task_ends_at = 0.0
        self.has_woken = False  # the progress thread, during this task
        self._buffer_bytes = self._touched_bytes = 0

    def charge(self, kind, seconds):
        self.spent[kind] += seconds
        self.free_at = max(self.free_at, trio.current_time()) + seconds

    def interrupt(self, kind, seconds):
        """Charge for work that holds up the messages to be sent, and any task that is running."""
        now = trio.current_time()
        self.charge(kind, seconds)
        self.sent_at = max(self.sent_at, now) + seconds
        if self.task_ends_at > now:
            self.task_ends_at += seconds

    def take_buffer(self, size_bytes):
        """Charge for the pages of a pooled buffer, if the pool has never been this large."""
        self._buffer_bytes += size_bytes
        if (fresh_bytes := self._buffer_bytes - self._touched_bytes) > 0:
            self.charge(FIRST_TOUCH, fresh_bytes * self.costs.touch_s)
            self._touched_bytes = self._buffer_bytes

    def return_buffer(self, size_bytes):
        self._buffer_bytes -= size_bytes
        most_bytes = self._buffer_bytes + _limits.SPARE_BUFFER_BYTES
        self._touched_bytes = min(self._touched_bytes, most_bytes)


def processor():
    """The processor of the peer whose task is running."""
    peer = PEER.get()
    return peer.simulation.processors[peer.number]


def _terms_of(frame):
    return {
        "frame": 1,
        "array": frame.body.count(b"array"),  # the codec's tag
        "byte": frames.size_bytes(frame),
        "reader": frame.dest.size if isinstance(frame.dest, VpSet) else 1,
    }


class CostedTransport(simulated.SimulatedTransport):
    """Charges both ends of each frame, and shares the link among arrivals as among departures."""

    def __init__(self, simulation, number):
        super().__init__(simulation.network, address_of(number))
        self._simulation, self._processor = simulation, simulation.processors[number]
        self._arrived_at = 0.0  # when the last byte so far will have come down the link
        self._received_at = 0.0  # when the processor will have taken in the last frame so far

    def _overlap_s(self, cost, size_bytes):
        """For how long the processor copies a frame's bytes while the link carries them."""
        return size_bytes * min(cost.get("byte", 0), 1 / self.network.bytes_per_s)

    def send(self, peer, lane, frame):
        core, terms = self._processor, _terms_of(frame)
        core.interrupt(MESSAGES, seconds_for(core.costs.send, terms))
        starts_at = core.sent_at - self._overlap_s(core.costs.send, terms["byte"])
        self._free_at = max(self._free_at, starts_at)
        return super().send(peer, lane, frame)

    def _report(self, peer, event):
        core, moment = self._processor, trio.current_time()
        seconds = 0.0
        if isinstance(event, frames.Frame):
            terms = _terms_of(event)
            if event.kind != frames.PROTOCOL:  # which overtakes
                wire_s = terms["byte"] / self.network.bytes_per_s
                moment = self._arrived_at = max(moment, self._arrived_at + wire_s)
            seconds = seconds_for(core.costs.receive, terms)
            moment -= self._overlap_s(core.costs.receive, terms["byte"])
            moment = self._noticed_at(moment, seconds)
            event.buffers = [self._simulation.received(core, each) for each in event.buffers]
        self._received_at = max(self._received_at, moment) + seconds
        self.network.at(self._received_at, functools.partial(self._hand_over, peer, event))

    def _noticed_at(self, moment, seconds):
        """Charge for a frame that arrives at `moment`, and return when the peer turns to it.

        During a long task the progress thread does, after its naps. Otherwise the task ends first.
        """
        core = self._processor
        core.charge(MESSAGES, seconds)
        thread_at = max(moment, core.task_started_at + _NAP_S) + _NAP_S
        if thread_at < core.task_ends_at:
            wake_s, core.has_woken = core.costs.wake_s * (not core.has_woken), True
            core.charge(MESSAGES, wake_s)
            core.task_ends_at += seconds + wake_s
            return thread_at
        return max(moment, core.task_ends_at)

    def _hand_over(self, peer, event):
        if self._is_running:
            self._simulation.receiver = self._processor
            super()._report(peer, event)
            self._simulation.receiver = None


class CostedSimulation(Simulation):
    """With `timing`, it also notes the real time of the tasks' Python, for a calibration."""

    def __init__(self, peers, costs, network, *, timing=False):
        super().__init__(peers, latency_s=network.latency_s, bytes_per_s=network.bytes_per_s)
        self.costs = costs
        self.processors = [Processor(costs) for _ in range(peers)]
        self.receiver = None  # the processor that is taking in a frame, outside any peer's task
        self.timings = defaultdict(list)  # (terms, seconds), with the keys of `Costs.python`
        self._clock = time.thread_time if timing else None
        self._terms = Counter()  # of the task that is running
        self._action = ""
        self._untimed_s = 0.0
        self._cost_of_wrappers = self._time_wrappers() if timing else {}

    def _transport(self, number):
        return CostedTransport(self, number)

    async def compute(self, peer, amount):
        core = processor()
        self.work[peer] += amount
        while trio.current_time() < core.task_ends_at:  # arrivals may put the end off
            await trio.sleep_until(core.task_ends_at)
        return 0.0

    def run(self, main, *args):
        with ExitStack() as patches:
            for owner, name, wrap in self.wrappers():
                original = getattr(owner, name)
                wrapper = functools.wraps(original)(wrap(original))
                patches.enter_context(patch.object(owner, name, wrapper))
            return super().run(main, *args)

    # A subclass may extend these.

    def wrappers(self):
        """Yields (owner, name, wrap), where `wrap` makes a replacement from the attribute."""
        yield Dataflow, "_run_next", self._charging_tasks
        yield Dataflow, "_flush", self._charging_flushes
        yield Dataflow, "_apply", functools.partial(self._counting, "item applied")
        yield Dataflow, "take", functools.partial(self._counting, "input taken")
        yield Call, "post", self.untimed
        yield Call, "safe_point", _once_free
        yield frames, "copy_of", self._charging_copies
        yield simulated, "detached", self._not_charging_copies
        for operation in _subclasses(Dataflow):
            for name, method in vars(operation).items():
                if hasattr(method, "action_tag"):
                    yield operation, name, self._naming_the_task

    def copy(self, buffer):
        return memoryview(bytearray(buffer))

    def received(self, core, buffer):
        """The buffer that the peer of `core` gets, for one that has crossed the network."""
        return buffer

    def untimed(self, function):
        """Wrap a function that has a cost of its own, so that its time is not taken for Python."""
        if self._clock is None:
            return lambda *args, **named: function(*args, **named)

        def wrapper(*args, **named):
            before_s, started = self._untimed_s, self._clock()
            result = function(*args, **named)
            self._untimed_s = before_s + self._clock() - started
            return result

        return wrapper

    def count(self, term, amount=1):
        """Add to a term of the cost of the running task's Python."""
        self._terms[term] += amount

    # The wrappers.

    def _time_wrappers(self):
        """What the wrappers themselves add to the time of a task's Python."""

        def cost_s(function, calls=200):
            started_s = self._begin()
            for _ in range(calls):
                function(self)
            return (self._clock() - started_s - self._untimed_s) / calls

        counting_s = min(cost_s(self._counting("", id)) for _ in range(3))
        untimed_s = min(cost_s(self.untimed(id)) for _ in range(3))
        return {"item applied": counting_s, "input taken": counting_s, "kernel": untimed_s}

    def _python_s(self, key, started_s):
        if self._clock:
            taken_s = self._clock() - started_s - self._untimed_s
            wrappers_s = seconds_for(self._cost_of_wrappers, self._terms)
            self.timings[key].append((self._terms, taken_s - wrappers_s))
        cost = self.costs.python.get(key) or self.costs.python.get("any task", {})
        seconds, self._terms = seconds_for(cost, self._terms), Counter()
        processor().python_s[key] += seconds
        return seconds

    def _begin(self, **terms):
        self._terms, self._untimed_s = Counter(once=1, **terms), 0.0
        return self._clock() if self._clock else 0.0

    def _charging_tasks(self, run_next):
        def wrapper(flow):
            core, self._action = processor(), ""
            core.task_started_at = max(core.free_at, trio.current_time())
            started_s = self._begin(block=flow.grid.block if hasattr(flow, "grid") else 0)
            flops = run_next(flow)
            if not self._action:
                return flops
            self._terms.update(_outbox_terms(flow))
            core.counts[self._action] += 1
            core.charge(TASKS, self.costs.turn_s + self._python_s(self._action, started_s))
            if self.peers > 1:
                core.charge(MESSAGES, self.costs.nap_share * (core.free_at - core.task_started_at))
            core.task_ends_at, core.has_woken = core.free_at, False
            return flops or math.ulp(0)  # the scheduler lets time pass only for a task with flops

        return wrapper

    def _charging_flushes(self, flush):
        def wrapper(flow):
            if flow._outbox:
                # The messages wait for this, so it is charged before they are sent.
                started_s = self._begin(**_outbox_terms(flow))
                terms = self._terms.copy()
                processor().interrupt(TASKS, seconds_for(self.costs.python.get(FLUSH, {}), terms))
                flush(flow)
                self._terms = terms
                self._python_s(FLUSH, started_s)

        return wrapper

    def _counting(self, term, function):
        def wrapper(*args):
            self._terms[term] += 1
            return function(*args)

        return wrapper

    def _naming_the_task(self, action):
        def wrapper(*args, **named):
            self._action = self._action or action.action_tag
            return action(*args, **named)

        return wrapper

    def _charging_copies(self, _):
        def wrapper(buffer):
            core = self.receiver or (PEER.get(None) and processor())
            if core:
                core.interrupt(COPIES, len(buffer) * self.costs.copy_s)
            return self.copy(buffer)

        return wrapper

    def _not_charging_copies(self, _):
        """The simulated network's own copy stands for the transfer, which is charged already."""

        def wrapper(frame):
            copies = [self.copy(buffer) for buffer in frame.buffers]
            head = frame.kind, frame.phase, frame.dest
            return frames.Frame(*head, frame.body, copies, frame.generation)

        return wrapper


def _outbox_terms(flow):
    return {"item": len(flow._outbox), "addressee": sum(len(vps) for vps, _ in flow._outbox)}


def _once_free(safe_point):
    """A peer picks its next task only when it has finished with its messages."""

    async def wrapper(call):
        core = processor()
        while trio.current_time() < core.free_at:
            await trio.sleep_until(core.free_at)
        await safe_point(call)

    return wrapper


def _subclasses(cls):
    return list(dict.fromkeys(c for sub in cls.__subclasses__() for c in (sub, *_subclasses(sub))))
