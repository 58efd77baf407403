"""Measures the processor time of a matrix operation's messages, on two real peers.

Each peer runs a chain of tasks that do a small product and send the other peer a message. So the
peers are busy and their caches are as cold as in an LU. The products' time is subtracted.
"""

import sys
import time
from typing import NamedTuple

import cost_model
import harness
import numpy as np

import phoenix
from phoenix._runtime.current import current
from phoenix._space.vpset import SPACE
from phoenix.linalg import _blas as blas
from phoenix.linalg._dataflow import Dataflow, task_action

TASKS, AHEAD = 24, 6  # a peer may be this many tasks ahead of the other
VPS = 1, SPACE - 1000


class Message(NamedTuple):
    arrays: int  # each in an item of its own; with none, no message is sent
    array_bytes: int
    readers: int = 1
    products: int = 1  # that the task does before it sends

    def terms(self) -> cost_model.Terms:
        size_bytes = self.arrays * self.array_bytes
        return {"frame": 1, "array": self.arrays, "byte": size_bytes, "reader": self.readers}


SILENCE = Message(0, 0)
# Tasks so long that the progress thread takes over, without messages and with.
LONG_SILENCE, LONG = Message(0, 0, products=14), Message(1, 1 << 17, products=14)
MESSAGES = [
    *(Message(1, size_bytes) for size_bytes in (256, 1 << 15, 1 << 17, 1 << 19, 1 << 21)),
    *(Message(8, size_bytes) for size_bytes in (256, 1 << 15)),
    Message(1, 256, readers=32),
]


class Exchange(Dataflow):
    """Reports each peer's processor time for a task: in sending, in computing, and in all else."""

    def __init__(self, message: Message) -> None:
        super().__init__()
        self.message, self.array = message, np.ones(message.array_bytes // 8)
        self.operands = [np.ones(shape, order="F") for shape in ((512, 192), (512, 64), (64, 192))]
        self.computing_s = self.sending_s = self.started_s = 0.0

    def start(self, vps: phoenix.VpSet) -> None:
        for vp in VPS:
            if vp in vps:
                self.schedule(vp, (0,), self.step, 0)

    @task_action("step")
    def step(self, vp: int, number: int) -> None:
        if number == AHEAD:  # the earlier tasks warm up
            self.computing_s, self.sending_s, self.started_s = 0.0, 0.0, time.process_time()
        if number == AHEAD + TASKS:
            rest_s = time.process_time() - self.started_s - self.computing_s - self.sending_s
            spent = self.sending_s, self.computing_s, rest_s
            self.call.report(VPS.index(vp), [seconds / TASKS for seconds in spent])
            return
        started = time.thread_time()
        for _ in range(self.message.products):
            blas.add_product(*self.operands, -1)
        self.computing_s += time.thread_time() - started
        other = sum(VPS) - vp
        for index in range(self.message.arrays):
            readers = range(other, other + 2 * self.message.readers, 2)
            self.send(readers, (number, index), self.array)
        if self.message.arrays and number > AHEAD:
            for index in range(self.message.arrays):
                self.take(vp, (number - AHEAD - 1, index))
        needs = [(number - AHEAD, 0)] if self.message.arrays and number >= AHEAD else []
        self.schedule(vp, (0,), self.step, number + 1, needs=needs)

    def _flush(self) -> None:
        if self._outbox:
            started = time.thread_time()
            super()._flush()
            self.sending_s += time.thread_time() - started


async def main(passes: int) -> None:
    current("main").waiting.allow_spinning(0.0)  # polling would count as work
    timings = {message: [] for message in (SILENCE, LONG_SILENCE, LONG, *MESSAGES)}
    for _ in range(passes):
        for message, found in timings.items():
            found += await Exchange(message).perform("exchange", tuple(message), len(VPS))
    # Other programs make a peer sleep and wake more often, so the quicker timings are the truer.
    typical = {
        message: [np.quantile(side, 0.25) for side in zip(*found, strict=True)]
        for message, found in timings.items()
    }
    _, short_s, turn_s = typical[SILENCE]
    _, long_s, long_turn_s = typical[LONG_SILENCE]
    receive = cost_model.fit([(each.terms(), typical[each][2] - turn_s) for each in MESSAGES])
    wake_s = typical[LONG][2] - long_turn_s - cost_model.seconds_for(receive, LONG.terms())
    costs = {
        "turn_s": turn_s,
        "send": cost_model.fit([(each.terms(), typical[each][0]) for each in MESSAGES]),
        "receive": receive,
        "nap_share": max((long_turn_s - turn_s) / (long_s - short_s), 0.0),
        "wake_s": max(wake_s, 0.0),
    }
    await phoenix.once(harness.report, costs)


if __name__ == "__main__":
    phoenix.run(main, int(sys.argv[1]))
