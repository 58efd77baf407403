"""Runs a cluster's tasks on a thread of their own, which outlasts the job's recoveries.

So however long a task takes, its peer goes on answering thieves, admitting joiners and recovering
from other peers' crashes. The peer's lock guards everything here.
"""

import ctypes
import hashlib
import pickle
import random
import threading
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any

from phoenix._cluster import messages as c
from phoenix._cluster import payloads
from phoenix._cluster.peer.client_link import ClientLink, flush_output
from phoenix._cluster.picklers import REUSED_CLASSES, ResultPickler
from phoenix._cluster.remote_errors import pack_error
from phoenix._runtime.failure import never_a_success

# The outcomes of short tasks are collected for this long, and sent together.
_BATCH_S = 0.002
_SPIN_S = 0.0003


class TaskRunner:
    def __init__(self, link: ClientLink, take: Callable[[], c.SentTask | None]) -> None:
        """`take` returns the next task, if there is one. It is called with the lock held."""
        self.running: int | None = None
        self.began_at = 0.0  # when that task did
        self.setups: dict[int, payloads.Payload | None] = {}  # None once it has been called
        self._link, self._take = link, take
        self._outcomes: list[c.TaskOutcome] = []
        self._send_at = 0.0
        self._thread: threading.Thread | None = None
        self._wakeup = threading.Lock()  # the thread sleeps by acquiring this
        self._is_asleep = False
        self._is_quick = False  # the last wait for a task was short

    def wake(self) -> None:
        """Have the thread look for a task."""
        if self._thread is None:
            self._is_asleep, self._wakeup = False, threading.Lock()
            self._wakeup.acquire()
            self._thread = threading.Thread(target=self._run, name="phoenix task", daemon=True)
            self._thread.start()
        elif self._is_asleep:
            self._is_asleep = False
            self._wakeup.release()

    def send_outcomes(self) -> None:
        if self._outcomes:
            outcomes, self._outcomes = self._outcomes, []
            self._link.send(c.TasksEnded(outcomes))

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in the running task, and go on with a new thread.

        The old thread gets the exception only when it next runs Python, as after a long sleep.
        """
        assert self._thread is not None and self._thread.ident is not None
        thread, error = ctypes.c_ulong(self._thread.ident), ctypes.py_object(KeyboardInterrupt)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)
        self._thread = self.running = None
        self.wake()

    def _run(self) -> None:
        thread, outcome = threading.current_thread(), None
        with suppress(KeyboardInterrupt):  # it was meant for a task that had just returned
            while True:
                with self._link.peer.lock:
                    if self._thread is not thread:
                        return
                    task, wakeup = self._next_task(outcome), self._wakeup
                outcome = None
                if task is None:
                    self._wait(wakeup)
                else:
                    outcome = self._outcome_of(task)
                    del task

    def _wait(self, wakeup: "threading.Lock") -> None:
        """Wait for `wake`. If tasks have been coming in quick succession, first poll for one.

        That spares each task the wake-ups of trio's thread and of this one.
        """
        dispatcher, began_at = self._link.peer.dispatcher, perf_counter()
        while self._is_quick and self._is_asleep and perf_counter() < began_at + _SPIN_S:
            with dispatcher.lock:
                dispatcher.poll(True)
        wakeup.acquire()
        self._is_quick = perf_counter() < began_at + 2 * _SPIN_S

    def _next_task(self, last: c.TaskOutcome | None) -> c.SentTask | None:
        now = perf_counter()
        if last is not None:
            if not self._outcomes:
                self._send_at = self.began_at + _BATCH_S
            self._outcomes.append(last)
        self.running = None
        task = self._take()
        if task is None or now >= self._send_at or (last and type(last[2]) is not bytes):
            self.send_outcomes()  # at once for large arrays, which the next task might change
        if task is None:
            self._is_asleep = True
        else:
            self._link.release_arrays()
            self.running, self.began_at = task[0], now
        return task

    def _outcome_of(self, task: c.SentTask) -> c.TaskOutcome:
        number, setup, call = task
        began_at, has_returned = perf_counter(), True
        try:
            if (prepare := self.setups.get(setup)) is not None:
                payloads.loads(prepare, copy=True)()
                self.setups[setup], began_at = None, perf_counter()
            value, what = self._call(number, *call), "the result of the task"
            result = payloads.dumps(value, what, copy=False, pickler_class=ResultPickler)
        except BaseException as error:
            where = self._link.peer.membership.name
            has_returned, result = False, pack_error(never_a_success(error, "a task"), where)
        with suppress(Exception):  # the task may have closed or replaced the streams
            flush_output()
        return number, has_returned, result, perf_counter() - began_at

    def _call(self, number: int, function: payloads.Payload, arguments: payloads.Payload) -> Any:
        """Call a task's function, and tell the client if it draws from a copied generator."""
        generators: list[Any] = []
        REUSED_CLASSES.set({})
        # The tasks of one batch share one payload for their function.
        fn = payloads.loads(function, generators, copy=True)
        args = payloads.loads(arguments, generators)
        before = [_state_of(each) for each in generators]
        value = fn(*args)
        for generator, state in zip(generators, before, strict=True):
            if _state_of(generator) != state:
                self._link.send(c.GeneratorUsed(number, state))
        return value


def _state_of(generator: Any) -> bytes:
    state = generator.getstate() if isinstance(generator, random.Random) else generator.state
    return hashlib.blake2b(pickle.dumps(state), digest_size=16).digest()
