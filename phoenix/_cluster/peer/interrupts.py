"""Stops a run that is computing or sleeping, once the job has given up its generation.

The runtime cancels `main` only at an `await`. A cluster cannot wait for that, because the user may
have interrupted an endless loop. So a signal raises an exception in the program, as Ctrl-C would.
"""

import signal
import threading
from types import FrameType

import trio

from phoenix._api.run import is_in_transport
from phoenix._locks import is_held
from phoenix._runtime.failure import MainStopped
from phoenix._runtime.peer import Peer

_SIGNAL = signal.SIGVTALRM  # programs have hardly any use for it
# The program has this long to reach an `await` or finish a `finally`, before each signal.
_PATIENCE_S = 0.25


class RunInterrupter:
    """Use this on the main thread, as a context manager around one run on one `Peer`."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._has_ended = threading.Event()

    def __enter__(self) -> None:
        signal.signal(_SIGNAL, self._on_signal)
        threading.Thread(target=self._watch, name="phoenix interrupts", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()

    def _watch(self) -> None:
        main_thread, is_halted = threading.main_thread().ident, False
        assert main_thread is not None
        while not self._has_ended.wait(_PATIENCE_S):
            if is_halted:
                signal.pthread_kill(main_thread, _SIGNAL)
            is_halted = is_halted or not self._is_current

    @property
    def _is_current(self) -> bool:
        return self._peer.membership.is_live

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """Raise in the program's own tasks, but never where the runtime could be left broken."""
        if self._has_ended.is_set() or self._is_current or not trio.lowlevel.in_trio_task():
            return
        if trio.lowlevel.currently_ki_protected() or is_held(self._peer.lock) or is_in_transport():
            return
        task = trio.lowlevel.current_task()
        while task is not self._peer.main_task:
            if task.parent_nursery is None:
                return
            task = task.parent_nursery.parent_task
        raise MainStopped
