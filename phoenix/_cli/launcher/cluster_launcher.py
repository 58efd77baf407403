"""The entry point of a launcher that a `Cluster` starts: `phoenix-run`, tied to its client.

The first argument is the descriptor of a socket to the client, and the rest are the usual ones.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

from phoenix._cli import run
from phoenix._cli.flag_definitions import FLAGS
from phoenix._cli.launcher.process_group import PeerProcess
from phoenix._cli.launcher.start_or_join import LaunchPlan
from phoenix._cli.options import Options, parse_options
from phoenix._cli.signals import HANDLED_SIGNALS
from phoenix.errors import UsageError

_INTERRUPT_PAUSE_S = 0.05


class _Client:
    """Tells the client how to reach the job, and which peers have exited, in lines of JSON."""

    def __init__(self, channel: socket.socket, arguments: list[str]) -> None:
        self._channel, self._arguments = channel, arguments

    def on_plan(self, options: Options, plan: LaunchPlan) -> None:
        if plan.first_id is None and options.job_file:
            raise UsageError(f"another job is running in {options.job_file}; name another job_file")
        uncounted = [each for each in self._arguments if not each.startswith("--peers=")]
        self._send(
            token=plan.record.token,
            addresses=plan.record.addresses,
            tls=not options.no_tls,
            dead_after_s=options.dead_after,
            hosts=options.peer_hosts,
            slots=Counter(parse_options(uncounted, os.environ).peer_hosts),
        )

    def on_exit(self, child: PeerProcess) -> None:
        self._send(exited=child.id)

    def _send(self, **report: object) -> None:
        with suppress(OSError):  # the client has gone
            self._channel.sendall(json.dumps(report).encode() + b"\n")


def main() -> None:
    channel, arguments = socket.socket(fileno=int(sys.argv[1])), sys.argv[2:]
    channel.set_inheritable(False)
    # The client may itself run in a job or under srun, whose settings are not meant for this one.
    for name in (*(flag.variable for flag in FLAGS), "SLURM_STEP_NUM_TASKS"):
        os.environ.pop(name, None)
    # A client that ignores Ctrl-C would pass that on.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    threading.Thread(target=_stop_when_closed, args=[channel.dup()], daemon=True).start()
    sys.exit(run.main(arguments, owner=_Client(channel, arguments)))


def _stop_when_closed(channel: socket.socket) -> None:
    """Once the client has gone, act as on repeated Ctrl-C, which kills the peers and tidies up."""
    signal.pthread_sigmask(signal.SIG_BLOCK, (*HANDLED_SIGNALS, signal.SIGCHLD))
    with suppress(OSError):
        channel.recv(1)
    while True:
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(_INTERRUPT_PAUSE_S)
