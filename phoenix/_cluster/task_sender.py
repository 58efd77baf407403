"""How the user's threads post tasks to a cluster's client, wait for it, and end it."""

import atexit
import contextvars
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import count
from typing import Any, TypeVar

from phoenix._api.wrong_state import WrongStateError
from phoenix._cluster import payloads
from phoenix._cluster.client import TaskContent
from phoenix._cluster.manager import ClusterManager
from phoenix._cluster.module_watch import ModuleWatch
from phoenix._cluster.scheduler import Task
from phoenix.errors import UsageError

T = TypeVar("T")


class TaskSender:
    """Posts tasks to one cluster's client. Its methods are for any of the user's threads."""

    def __init__(self, manager: ClusterManager) -> None:
        self.manager, self.numbers, self.is_shut_down = manager, count(1), False
        self._pid, self._modules = os.getpid(), ModuleWatch()
        # This runs when the cluster is no longer referred to, and lets its work finish first.
        weakref.finalize(self, manager.io.post, manager.close).atexit = False
        atexit.register(at_exit := partial(_end_at_exit, manager, self._pid))
        manager.ended.add_done_callback(lambda _: atexit.unregister(at_exit))
        try:
            manager.started.result()
        except BaseException:
            self.kill()
            raise

    def begin_call(self, call: str) -> None:
        """Check that the user may make `call`, and have the peers' output follow it."""
        if os.getpid() != self._pid:
            raise UsageError(f"{call} was called in a forked child; use the cluster in its parent")
        if self.is_shut_down:
            raise WrongStateError(f"{call} was called after the cluster was shut down")
        self.manager.display.context = contextvars.copy_context()
        for file in self._modules.edited():
            text = (
                f"phoenix: warning: {file} has changed, and peers that had imported it still run "
                "the old code; make a new cluster to use the new"
            )
            self.manager.io.post(partial(self.manager.display.log, text))

    def add_setup(self, function: Callable[[], object]) -> int:
        """Have each peer call `function` before its first task that names the returned number."""
        number, payload = next(self.numbers), payloads.dumps(function, "the workers' set-up")
        self.manager.io.post(partial(self.manager.client.set_setup, number, payload))
        return number

    def send(
        self,
        name: str,
        setup: int,
        call: tuple[payloads.Payload, payloads.Payload],
        description: object,
        group: object = None,
    ) -> Future[Any]:
        """Send a task, given its pickled function and arguments. `TaskContent` has the rest."""
        future, number = Future[Any](), next(self.numbers)
        content = TaskContent(future, (number, setup, call), description, group)
        task = Task(number, name, len(call[0]) + len(call[1]), content)
        self.manager.io.post(partial(self.manager.client.scheduler.waiting.append, task))
        return future

    def interrupt(self, is_meant: Callable[[Task], bool]) -> None:
        self.manager.io.post(partial(self.manager.interrupt_tasks, is_meant))

    def ask(self, question: Callable[[], T]) -> T:
        """Call `question` on the client's thread, and return its answer."""
        if threading.current_thread() is self.manager.io.thread:
            return question()
        answer = Future[T]()
        self.manager.io.post(lambda: answer.set_result(question()))
        return answer.result()

    def wait_for(self, future: Future[T], call: str) -> T:
        if threading.current_thread() is self.manager.io.thread:
            raise UsageError(f"{call} would wait for ever in a future's callback; use a thread")
        return future.result()

    def shut_down(self, *, wait: bool) -> None:
        if os.getpid() != self._pid:
            return
        self.is_shut_down, manager = True, self.manager
        manager.io.post(manager.close)
        try:
            if wait and threading.current_thread() is not manager.io.thread:
                manager.ended.result()
        except KeyboardInterrupt:
            self.kill()
            raise

    def kill(self) -> None:
        self.is_shut_down = True
        self.manager.io.post(self.manager.kill)
        self.manager.ended.result()


def _end_at_exit(manager: ClusterManager, pid: int) -> None:
    """Finish the work before Python exits, as every executor does, unless Ctrl-C has ended it."""
    if os.getpid() == pid:
        is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        manager.io.post(manager.kill if is_interrupted else manager.close)
        manager.ended.result()
