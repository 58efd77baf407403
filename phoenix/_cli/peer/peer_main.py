"""The entry point of a peer process: read the launch config, attach the runtime, run the program.

The peer reports events to its launcher as lines of JSON, on the socket that brought the config. To
the runtime's events this module adds "raised", with the keys "verb", "summary" and "traceback", for
an exception that ends the program. The launcher can then show that exception once, however many
peers raise it.
"""

import contextlib
import faulthandler
import gc
import json
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from phoenix import _cluster, _native
from phoenix._api.run import attach
from phoenix._cli.bootstrap.addresses import nth_address
from phoenix._cli.launcher.launch_config import LaunchConfig, decode_launch_config
from phoenix._cli.peer.peer_interrupt import InterruptHandler
from phoenix._cli.peer.pool_peer import is_pool_job, serve_pool
from phoenix._cli.peer.resumable_peer import is_resumable, supervise_ranks
from phoenix._cli.peer.script_runner import run_as_main
from phoenix._cli.signals import HANDLED_SIGNALS, LEAVE_SIGNALS, UNWIND_SIGNAL, die_with_parent
from phoenix._observe import observer_for
from phoenix._protocol.roster import NOT_BUILT, NOT_LINUX, TURNED_OFF, Member
from phoenix._runtime.launch_settings import Launch
from phoenix.mpi._startup.script_context import hosted

_CALLS_RUN = rb"\bphoenix\.run\(|\bfrom phoenix import .*\brun\b"


class _EventSender:
    """Sends events to the launcher from any thread, and notes when `phoenix.run` is called."""

    def __init__(self, channel: socket.socket) -> None:
        self.running = False
        self._channel = channel
        self._lock = threading.RLock()

    def __call__(self, event: dict[str, Any]) -> None:
        if event["event"] == "running":
            self.running = True
        # A failed send means that the launcher is gone, so this process will soon be killed.
        with self._lock, contextlib.suppress(OSError):
            self._channel.sendall(json.dumps(event).encode() + b"\n")


def main() -> None:
    """Run the peer.

    The first argument lists descriptors: the socket to the launcher, and then the reading ends of
    this process's stdout and stderr, which it only keeps open.
    """
    faulthandler.enable()
    channel_fd, *kept_open = map(int, sys.argv[1].split(","))
    channel = socket.socket(fileno=channel_fd)
    for fd in (channel_fd, *kept_open):
        os.set_inheritable(fd, False)
    os.register_at_fork(after_in_child=lambda: _close_all(kept_open))
    with channel.makefile("rb") as file:
        line = file.readline()
    if not line.endswith(b"\n"):
        sys.exit("phoenix-run ended before this peer began")
    config = decode_launch_config(line)
    _die_with_launcher(config.launcher_pid, channel)
    report = _EventSender(channel)
    launch = _make_launch(config, report)
    launch.observer = observer_for(launch)
    _attach_runtime(launch, report)
    interrupts = InterruptHandler()
    gc.freeze()  # later garbage collections, including those at exit, skip the runtime's modules
    gc.enable()
    try:
        is_rank = config.options.mpi4py and not config.script.mentions(_CALLS_RUN)
        with hosted(as_mpi4py=config.options.mpi4py, is_rank=is_rank):
            try:
                # The launcher starts a peer with these blocked, so that none can arrive before its
                # handler exists.
                signal.pthread_sigmask(signal.SIG_UNBLOCK, (*HANDLED_SIGNALS, UNWIND_SIGNAL))
                if config.script.name == _cluster.PROGRAM:
                    _serve_cluster(launch, config.script.arguments[0])
                elif is_pool_job(config):
                    serve_pool(config, launch)
                elif is_resumable(config):
                    supervise_ranks(config, launch)
                else:
                    run_as_main(config, launch.say)
            finally:
                interrupts.is_program_over = True
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and interrupts.has_ended_job:
            sys.exit(128 + signal.SIGINT)  # the launcher says why
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            raise
        if sys.excepthook is not sys.__excepthook__ or os.getppid() != config.launcher_pid:
            raise  # the program has its own excepthook, or this is a process that it forked
        report(_describe_exception(error))
        sys.exit(1)


def _serve_cluster(launch: Launch, kind: str) -> None:
    from phoenix._cluster.peer.service import ClusterService

    launch.is_cluster, launch.checkpoints_between_runs = True, kind == _cluster.MANY_RUNS
    ClusterService().serve()


def _close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())


def _make_launch(config: LaunchConfig, report: _EventSender) -> Launch:
    """Translate the launch config into the runtime's settings, for a founder or a joiner."""
    options, index = config.options, config.index
    launch = Launch(
        config.contact.token,
        config.script.program,
        config.launcher,
        report,
        config.encode_program(),
        why_pure_python=_why_pure_python(),
        min_peers=options.min_peers,
        grace_s=options.grace,
        weight=options.weight,
        allow_pickle=not options.no_pickle,
        recover=options.recover,
        checkpoint_every_s=options.checkpoint_every,
        # Paths are made absolute because the program may change its working directory.
        checkpoint_dir=options.checkpoint_dir and os.path.abspath(options.checkpoint_dir),
        resume=options.resume,
        allow_changed=options.allow_changed,
        slurm_job=options.slurm_job,
        slurm_restart=options.slurm_restart,
        job_id=config.contact.job_id,
        resume_own_only=options.resume_own_only,
        shares_memory=options.shares_memory,
        tls=not options.no_tls,
        dead_after_s=options.dead_after,
        evict_after_s=options.evict_after,
        mpi4py=options.mpi4py,
        ranks=options.ranks,
        profile=options.profile,
        trace=options.trace and os.path.abspath(options.trace),
        verbosity=options.verbose,
    )
    if config.listener_fd is None or config.founder_id is None:
        launch.contacts = config.contact.live_addresses
        launch.listen = options.listen and nth_address(options.listen, index)
        launch.advertise = options.advertise and nth_address(options.advertise, index)
        return launch
    os.set_inheritable(config.listener_fd, False)
    launch.listener_fd, launch.number = config.listener_fd, config.founder_id
    host = socket.gethostname()
    for number, address in enumerate(config.contact.addresses):
        pid = os.getpid() if number == config.founder_id else 0
        launch.founders.append(Member(number, address, host, pid, launch.launcher, launch.weight))
    return launch


def _why_pure_python() -> str | None:
    if _native.IS_COMPILED:
        return None
    if _native.IS_TURNED_OFF:
        return TURNED_OFF
    return NOT_BUILT if sys.platform == "linux" else NOT_LINUX


def _attach_runtime(launch: Launch, report: _EventSender) -> None:
    """Attach the runtime, and install the handlers of the signals that make the peer leave."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    attach(launch)
    if launch.contacts:
        for number in LEAVE_SIGNALS:
            signal.signal(number, _exit_until_running(signal.getsignal(number), report))
    if under_nohup:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


def _exit_until_running(
    leave: Any, report: _EventSender
) -> Callable[[int, FrameType | None], None]:
    """Return a signal handler for a joiner, which calls `leave` once `phoenix.run` has begun.

    Until then the handler exits the process, since the joiner has no vps to hand over.
    """

    def handle(number: int, frame: FrameType | None) -> None:
        if report.running:
            leave(number, frame)
        else:
            os._exit(0)

    return handle


def _die_with_launcher(launcher_pid: int, channel: socket.socket) -> None:
    """Make sure that this process is killed when the launcher exits.

    Where the kernel cannot do it, a thread waits for the launcher's socket to close.
    """

    def watch() -> None:
        with contextlib.suppress(OSError):
            channel.recv(1)
        os.kill(os.getpid(), signal.SIGKILL)

    if not die_with_parent():
        threading.Thread(target=watch, name="phoenix launcher", daemon=True).start()
    # The launcher may have exited before that was set up.
    if os.getppid() != launcher_pid:
        os._exit(1)


def _describe_exception(error: BaseException) -> dict[str, Any]:
    """Build the "raised" event for the exception that ended the program."""
    if isinstance(error, SystemExit):
        return {"event": "raised", "verb": "exited:", "summary": str(error), "traceback": ""}
    # Start the traceback at the user's code, by skipping this module and script_runner.py. That
    # relies on both being in the same package.
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return {
        "event": "raised",
        "verb": "raised",
        "summary": f"{type(error).__name__}: {error}".removesuffix(": "),
        "traceback": "".join(traceback.format_exception(type(error), error, frames)),
    }
