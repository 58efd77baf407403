"""The `phoenix-run` command: start a job or join one, and supervise the peers until they exit."""

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Sequence

from phoenix._cli.bootstrap.jobfile import FINISHED, JobOver
from phoenix._cli.bootstrap.slurm import current_task
from phoenix._cli.launcher.console import Console, open_closed_streams
from phoenix._cli.launcher.loop import INTERRUPTED, Launcher, LaunchOwner
from phoenix._cli.launcher.process_group import (
    LocalProcessGroup,
    ProcessGroup,
    raise_descriptor_limit,
)
from phoenix._cli.launcher.start_or_join import make_plan
from phoenix._cli.launcher.trace_and_metrics import MetricsEndpoint, check_trace
from phoenix._cli.options import Options, parse_options
from phoenix._cli.signals import FORWARDED_SIGNALS, LEAVE_SIGNALS
from phoenix._started_by import mpiexec_warning
from phoenix.errors import PhoenixError, UsageError


def main(argv: Sequence[str] | None = None, *, owner: LaunchOwner | None = None) -> int:
    """Parse the command line, run a launcher and return its exit status.

    This takes over the process's signal handlers and reaps all of its children, so call it in a
    process of its own.
    """
    # Until there are peers, Ctrl-C or SIGTERM simply ends the launcher. The handlers are explicit
    # because the kernel gives process 1 of a container no default actions.
    signal.signal(signal.SIGINT, lambda number, frame: sys.exit(INTERRUPTED))
    signal.pthread_sigmask(signal.SIG_BLOCK, LEAVE_SIGNALS)  # until --leave-status is known
    for number in FORWARDED_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: None)  # there is no peer to pass it to
    open_closed_streams()
    raise_descriptor_limit()
    gc.freeze()  # spares the garbage collections at exit from scanning every imported module
    options = parse_options(sys.argv[1:] if argv is None else argv, os.environ)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(options.leave_status))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGTERM))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, LEAVE_SIGNALS)
    console = Console()
    try:
        return launch(options, console, owner)
    except JobOver as reason:
        console.say(str(reason))
        # A job that failed, or whose end is unknown, must not pass for one that finished.
        return 0 if reason.state == FINISHED else options.leave_status
    except PhoenixError as error:
        console.say(str(error))
        return 2 if isinstance(error, UsageError) else 1


def launch(options: Options, console: Console, owner: LaunchOwner | None = None) -> int:
    """Run a launcher with options that are already parsed, and return its exit status.

    Raises `JobOver` if the job to join has ended, and `PhoenixError` if the peers cannot be
    started.
    """
    if options.trace:
        check_trace(options.trace, filter(None, [*options.command, options.job_file, options.join]))
    task = current_task(os.environ)
    # The tasks of one srun get a warning of their own, from `make_plan`.
    is_alone = not (options.job_file or options.join or options.discover)
    if is_alone and not (task and task.count > 1) and (warning := mpiexec_warning()):
        console.say(warning)
    # Only Slurm's first task serves metrics, since tasks on one node would want the same port.
    is_first = task is None or task.number == 0
    metrics = MetricsEndpoint(options.metrics) if options.metrics and is_first else None
    group: ProcessGroup = LocalProcessGroup(options)
    if options.peer_hosts:
        from phoenix._cli.remote.ssh import SshProcessGroup

        group = SshProcessGroup(options, console.say)
    with contextlib.closing(group):
        plan = make_plan(options, group, console.say)
        return Launcher(options, plan, group, console, owner).run(metrics)


if __name__ == "__main__":
    sys.exit(main())
