"""Makes this process a peer for `phoenix.run`, under a launcher or as a job of its own."""

import gc
import inspect
import os
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import trio

from phoenix import _codec as codec
from phoenix._api import files  # noqa: F401  # any peer may be sent one of its files
from phoenix._codec.pickling import pickle_only_if
from phoenix._protocol.lifecycle import Ending
from phoenix._protocol.roster import Member, Program
from phoenix._runtime.host.machine import Machine
from phoenix._runtime.launch_settings import Launch
from phoenix._runtime.peer import Peer
from phoenix._runtime.supervisor import Supervisor
from phoenix._started_by import warn_if_under_mpiexec
from phoenix._terminal import plain
from phoenix._transport.null import NullTransport
from phoenix.errors import UsageError

Result = TypeVar("Result")

# With --checkpoint-dir a leaver first waits to see if all are leaving, as then nothing need move.
_FOREWARNING_S = 0.2


class _LaunchedMachine(Machine):
    """The machine of a peer under a launcher. It turns SIGTERM and SIGHUP into a leave.

    A signal may interrupt the thread that holds the peer's lock, so the handler only wakes a thread
    of this class, which starts the leave and enforces `--grace`.
    """

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.is_used = False
        self.is_signalled = False
        self.is_interrupted = False  # Ctrl-C has ended the job
        self.has_raised_interrupt = False
        self._supervisor: Supervisor | None = None
        self._requests: SimpleQueue[None] = SimpleQueue()  # safe to use in a signal handler
        self._has_ended = threading.Event()
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def serve(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        thread = threading.Thread(
            target=self._leave_within_grace, args=[supervisor], name="phoenix leave"
        )
        thread.daemon = True
        thread.start()
        if self.is_signalled:
            supervisor.leave()

    def raise_interrupt(self) -> None:
        """Raise KeyboardInterrupt in the program, once only. A signal handler calls this.

        An exception must not be raised inside trio's own code, nor while a link is half closed or
        half written. So there `main` is cancelled.
        """
        if self.has_raised_interrupt:
            return
        if self._supervisor and (trio.lowlevel.currently_ki_protected() or is_in_transport()):
            fail = partial(self._supervisor.dispatcher.fail, even_if_halted=True)
            with suppress(RuntimeError):  # trio is not running on this thread
                trio.lowlevel.current_trio_token().run_sync_soon(fail, KeyboardInterrupt())
                return
        self.has_raised_interrupt = True
        raise KeyboardInterrupt

    def tidy(self) -> None:
        gc.collect()

    def began_leaving(self) -> None:
        self._requests.put(None)

    def ended(self, ending: Ending) -> None:
        self._has_ended.set()
        self._requests.put(None)
        self.launch.report(ending.event())

    def _on_signal(self, *_: object) -> None:
        self.is_signalled = True
        self._requests.put(None)

    def _leave_within_grace(self, supervisor: Supervisor) -> None:
        self._requests.get()
        grace_s = self.launch.grace_s
        if supervisor.forewarn():
            self._has_ended.wait(pause_s := min(_FOREWARNING_S, grace_s / 10))
            grace_s -= pause_s
        supervisor.leave()
        if self._has_ended.wait(grace_s):
            return
        supervisor.overdue(_why_still_here(supervisor.peer))
        if threading.main_thread().is_alive():
            threading.main_thread().join(1.0)
            os._exit(1)


def _why_still_here(peer: Peer) -> str:
    """Describe what keeps a leaver from exiting, for the error when `--grace` runs out."""
    with peer.lock:
        holdings, membership, roster = peer.holdings, peer.membership, peer.membership.roster
        if not membership.is_live or membership.is_replaying:
            return f"the job is recovering{_where()}"
        if peer.migration.pins:
            return "it is inside pinned()"
        if not (holdings.held or peer.migration.arrivals or membership.is_dismissed):
            return "its state is still on its way, or other peers have not answered"
        if peer.observer.describe_ranks is not None:
            return "its ranks have had no checkpoint"
        if peer.calls.call is not None:
            return f"it is busy in {peer.calls.signature}{_where()}"
        if membership.job_is_stopping:
            is_held = peer.checkpointer.attempt
            return "it is still being written" if is_held else f"it is between calls{_where()}"
        if not holdings.orders and not membership.is_dismissed:
            return f"{roster.name(roster.leader)} has not answered"
        return f"it has not reached a safe point{_where()}"


def _where() -> str:
    """The line of the script that the main thread is in, as a suffix for an error."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    program = getattr(sys.modules["__main__"], "__file__", None)
    while frame is not None and frame.f_code.co_filename != program:
        frame = frame.f_back
    if frame is None or frame.f_back is None or frame.f_code.co_name == "<module>":
        return ""
    return f" ({os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno})"


_launched: _LaunchedMachine | None = None


def attach(launch: Launch) -> None:
    """Make the next `run` a peer of the job that `launch` describes."""
    global _launched
    _launched = _LaunchedMachine(launch)
    codec.allow_pickle(launch.allow_pickle)


def has_job_waiting() -> bool:
    """Whether a launcher has started this process as a peer, and the program has yet to be one."""
    return _launched is not None and not _launched.is_used


def own_id() -> int:
    """This process's id in the job that its launcher has put it in. Any thread may call this."""
    assert _launched is not None and _launched._supervisor is not None
    return _launched._supervisor.membership.me


def run(
    main: Callable[..., Awaitable[Result]],
    *args: object,
    allow_pickle: bool = True,
    peer_class: type[Peer] = Peer,
) -> Result:
    """Run `main(*args)` as this peer's part of the job. `phoenix.run` describes the outcome."""
    launched = _launched
    if launched is not None and launched.is_used:
        raise UsageError("a peer can call phoenix.run only once; put all the work in one main")

    async def take_part() -> tuple[Ending, Result]:
        supervisor = _alone() if launched is None else _under_launcher(launched, peer_class)
        return await supervisor.run(lambda: main(*args)), supervisor.peer.result

    try:
        with pickle_only_if(allow_pickle):
            ending, result = trio.run(take_part)
    finally:
        if launched is not None:
            launched.launch.observer.close()
    if ending.outcome == "finished" and ending.error is None:
        return result
    # An MPI rank calls `run` on a thread that is not the program's.
    is_program = threading.current_thread() is threading.main_thread()
    if launched is not None and launched.is_interrupted and is_program:
        launched.has_raised_interrupt = True
        if not ending.own:
            raise KeyboardInterrupt
    is_ours = ending.outcome == "finished" or (ending.own and ending.outcome == "failed")
    if ending.error is not None and (is_ours or launched is None):
        raise ending.error
    raise SystemExit(ending.status)


def check_main(main: object) -> None:
    if inspect.iscoroutine(main):
        main.close()
        raise TypeError("pass the function and its arguments, as in run(main, 1), not run(main(1))")
    if not callable(main) or (inspect.isfunction(main) and _is_plain(main)):
        raise TypeError(f"main must be an async function, not {main!r}; define it with `async def`")


def _is_plain(function: Any) -> bool:
    # A lambda or a decorator's wrapper may well return a coroutine.
    is_indirect = function.__name__ == "<lambda>" or hasattr(function, "__wrapped__")
    return not (is_indirect or inspect.iscoroutinefunction(function))


def _under_launcher(launched: _LaunchedMachine, peer_class: type[Peer]) -> Supervisor:
    from phoenix._transport.tcp.transport import TcpTransport  # a job of one peer needs no sockets

    launched.is_used = True
    launch = launched.launch
    launch.report({"event": "running"})
    connect = partial(
        TcpTransport,
        launch.token,
        listener_fd=launch.listener_fd,
        listen=launch.listen,
        advertise=launch.advertise,
        tls=launch.tls,
        dead_after_s=launch.dead_after_s,
        shared_memory=launch.shares_memory,
    )
    supervisor = Supervisor(launch, connect, launched, peer_class)
    launched.serve(supervisor)
    return supervisor


def _alone() -> Supervisor:
    """The supervisor of a job that plain `python` has started, whose only peer is this process."""

    def report(event: dict[str, Any]) -> None:
        if event["event"] in ("log", "say"):
            print(plain(event["text"], lines=True), file=sys.stderr, flush=True)

    warn_if_under_mpiexec()
    founder = Member(0, ("", 0), "", 0, "")
    launch = Launch("", Program("", "", ()), "", report, founders=[founder])
    return Supervisor(launch, NullTransport, Machine())


def is_in_transport() -> bool:
    """Whether this thread is running the transport's code, or something that it has called."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return any(module.startswith("phoenix._transport.") for module in modules)
