"""The entry point of a rank's process in a resumable job. Its parent is a peer.

The program's files are wrapped first, before NumPy is imported, because some libraries keep the
`open` that they find when they load. So most imports here are inside functions.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import gc
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from phoenix._cli.signals import LEAVE_SIGNALS, die_with_parent
from phoenix._resumable.files.rank_files import RankFiles
from phoenix._resumable.supervision import messages as r
from phoenix._resumable.supervision.channel import PeerChannel

if TYPE_CHECKING:
    from phoenix._cli.launcher.launch_config import LaunchConfig
    from phoenix._resumable.supervision.agent import RankAgent


def main() -> None:
    """Run the rank. The argument lists its two channels to the peer, and the peer's pid."""
    stream_fd, broker_fd, peer_pid = map(int, sys.argv[-1].split(","))
    die_with_parent()
    if os.getppid() != peer_pid:
        os._exit(1)
    faulthandler.enable(os.dup(2))  # stderr itself is silenced during a replay
    channel = PeerChannel(stream_fd)
    setup: r.RankSetup = channel.receive()
    own_files: list[Callable[[str], bool]] = []

    def say(text: str) -> None:
        channel.send(r.ShowLine(text))

    def remember(name: str, value: Any) -> None:
        channel.send(r.NotesChanged({setup.rank: {name: [time.time_ns(), value]}}))

    started_in = os.getcwd()
    with contextlib.suppress(OSError):  # then this machine's paths are relative to its own folder
        os.chdir(setup.directory)
    files = RankFiles(
        run=setup.run,
        rank=setup.rank,
        notes=setup.notes,
        remember=remember,
        say=say,
        is_own_code=lambda path: any(is_own(path) for is_own in own_files),
        has_stdin=setup.has_stdin,
        checkpoint_dir=setup.checkpoint_dir,
        scratch=setup.scratch,
    )
    files.install()
    config, agent = _connect(setup, channel, files, broker_fd, started_in)
    own_files.append(agent.program.is_own_code)
    _reserve_leave_signals(peer_pid, agent, say)
    gc.freeze()
    gc.enable()
    _run_script(config, agent, say)


def _connect(
    setup: r.RankSetup, channel: PeerChannel, files: RankFiles, broker_fd: int, started_in: str
) -> tuple[LaunchConfig, RankAgent]:
    from dataclasses import replace

    from phoenix._cli.launcher.launch_config import decode_launch_config
    from phoenix._observe.rank_facts import describe_this_rank
    from phoenix._resumable.supervision.agent import RankAgent
    from phoenix._transport.tcp.brokered import BrokeredTransport
    from phoenix.mpi._startup import lifecycle

    config = decode_launch_config(setup.config)
    if config.script.file and started_in != os.getcwd():
        name = os.path.join(started_in, config.script.name)
        config = replace(config, script=replace(config.script, name=name))
    os.set_inheritable(broker_fd, False)
    transport = BrokeredTransport(
        config.contact.token,
        socket.socket(fileno=broker_fd),
        setup.rank,
        len(setup.hosts),
        tls=not config.options.no_tls,
        dead_after_s=config.options.dead_after,
        shared_memory=config.options.shares_memory,
    )
    agent = RankAgent(setup, channel, transport, files, partial(describe_this_rank, transport))
    lifecycle.attach(agent)
    return config, agent


def _reserve_leave_signals(peer_pid: int, agent: RankAgent, say: Callable[[str], None]) -> None:
    """Pass SIGTERM and SIGHUP on to the peer, and keep the program from taking them.

    A scheduler sends them to every process of a job. A rank must then go on to its checkpoint.
    """
    pid, set_handler = os.getpid(), signal.signal

    def pass_on(number: int, frame: FrameType | None) -> None:
        os.kill(peer_pid, number)

    def guarded(number: int, handler: Any) -> Any:
        if number not in LEAVE_SIGNALS or os.getpid() != pid:
            return set_handler(number, handler)
        if callable(handler) and handler is not pass_on:
            say(
                f"warning: the handler that {agent.program.place_of(sys._current_frames())}, sets "
                f"for {signal.Signals(number).name} is never called: that signal makes a peer "
                "leave, and Phoenix saves the program's state by itself; remove the handler"
            )
        return pass_on

    for number in LEAVE_SIGNALS:
        set_handler(number, pass_on)
    set_handler(signal.SIGINT, lambda number, frame: None)  # the launcher acts on Ctrl-C
    signal.signal = guarded  # type: ignore[assignment]


def _run_script(config: LaunchConfig, agent: RankAgent, say: Callable[[str], None]) -> None:
    from phoenix._cli.peer.script_runner import run_as_main
    from phoenix.mpi._startup.script_context import hosted

    program, pid = agent.program, os.getpid()
    program.read_text(config.script.files)
    atexit.register(lambda: program.check_is_live() if os.getpid() == pid else None)
    try:
        agent.wait_for_start()
        with hosted(as_mpi4py=True):
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            run_as_main(config, say, partial(program.compile, warn=say))
    except SystemExit as exit:
        if os.getpid() == pid and exit.code not in (0, None):
            program.check_is_live(exit)
        raise
    except BaseException as error:
        if os.getpid() != pid:
            raise
        agent.fail(error)
        sys.exit(1)
