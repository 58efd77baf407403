"""A peer's process: hear from the launcher, attach the runtime, and run the program.

Beside the runtime's events it reports `raised` {"verb", "summary", "traceback"} for an exception
that ends the program, so that the launcher can show it once for all its peers.
"""

import contextlib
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

from phoenix._api.run import attach
from phoenix._cli.bootstrap.addresses import nth_address
from phoenix._cli.launcher.launch_config import LaunchConfig, decode_launch_config
from phoenix._cli.signals import HANDLED_SIGNALS, LEAVE_SIGNALS, die_with_parent
from phoenix._observe import observer_for
from phoenix._protocol.roster import Member
from phoenix._runtime.launch import Launch
from phoenix.mpi._startup.hosting import hosted


class _EventSender:
    def __init__(self, channel: socket.socket) -> None:
        self.running = False
        self._channel = channel
        self._lock = threading.RLock()

    def __call__(self, event: dict[str, Any]) -> None:
        if event["event"] == "running":
            self.running = True
        with self._lock, contextlib.suppress(OSError):  # if the launcher is gone, so are we, soon
            self._channel.sendall(json.dumps(event).encode() + b"\n")


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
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
    gc.freeze()  # later collections, and those at exit, pass over the runtime's own modules
    gc.enable()
    try:
        with hosted(as_mpi4py=config.options.mpi4py):
            config.script.run_as_main()
    except BaseException as error:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            raise
        if sys.excepthook is not sys.__excepthook__ or os.getppid() != config.launcher_pid:
            raise  # the program shows errors in its own way, or this is a process that it forked
        report(_describe_exception(error))
        sys.exit(1)


def _make_launch(config: LaunchConfig, report: _EventSender) -> Launch:
    options, index = config.options, config.index
    launch = Launch(
        config.contact.token,
        config.script.program,
        config.launcher,
        report,
        config.script.source,
        min_peers=options.min_peers,
        grace_s=options.grace,
        weight=options.weight,
        allow_pickle=options.allow_pickle,
        recover=options.recover,
        checkpoint_every_s=options.checkpoint_every,
        # The program may change its directory.
        checkpoint_dir=options.checkpoint_dir and os.path.abspath(options.checkpoint_dir),
        resume=options.resume,
        tls=not options.no_tls,
        dead_after_s=options.dead_after,
        evict_after_s=options.evict_after,
        mpi4py=options.mpi4py,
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


def _attach_runtime(launch: Launch, report: _EventSender) -> None:
    """The launcher blocked our signals, so that none could arrive before its handler."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    attach(launch)
    if launch.contacts:
        for number in LEAVE_SIGNALS:
            signal.signal(number, _exit_until_running(signal.getsignal(number), report))
    if under_nohup:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # Ctrl-C is for the launcher to act on. SIG_IGN would be inherited by the program's children.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)


def _exit_until_running(
    leave: Any, report: _EventSender
) -> Callable[[int, FrameType | None], None]:
    """A joiner has nothing to hand over before `phoenix.run`."""

    def handle(number: int, frame: FrameType | None) -> None:
        if report.running:
            leave(number, frame)
        else:
            os._exit(0)

    return handle


def _die_with_launcher(launcher_pid: int, channel: socket.socket) -> None:
    def watch() -> None:
        with contextlib.suppress(OSError):
            channel.recv(1)
        os.kill(os.getpid(), signal.SIGKILL)

    if not die_with_parent():
        threading.Thread(target=watch, name="phoenix launcher", daemon=True).start()
    if os.getppid() != launcher_pid:
        os._exit(1)


def _describe_exception(error: BaseException) -> dict[str, Any]:
    if isinstance(error, SystemExit):
        return {"event": "raised", "verb": "exited:", "summary": str(error), "traceback": ""}
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return {
        "event": "raised",
        "verb": "raised",
        "summary": f"{type(error).__name__}: {error}".removesuffix(": "),
        "traceback": "".join(traceback.format_exception(type(error), error, frames)),
    }
