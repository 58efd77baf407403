"""The `phoenix` command: its argument parser, and the subcommands that take only a few lines."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from phoenix._cli import job_client
from phoenix._cli.bootstrap.addresses import first_accepting
from phoenix._cli.bootstrap.jobfile import RUNNING, JobFile
from phoenix._cli.commands import bench, rehearse
from phoenix._cli.flag_definitions import add_flags, flags_given
from phoenix._cli.running_job import JobHandle, as_address
from phoenix._observe import status_views
from phoenix._terminal import plain
from phoenix.errors import PhoenixError, UsageError

_JOB_HELP = (
    "a job file, or HOST:PORT with the token in PHOENIX_TOKEN (default: PHOENIX_JOB_FILE, "
    "PHOENIX_JOIN, or this user's only job on this machine)"
)

# The flags of `phoenix-run` that `phoenix add` accepts and passes on.
_ADD_FLAGS = (
    *("peers", "export", "ssh", "remote_python", "remote_dir", "listen", "advertise", "grace"),
    *("weight", "bind_to", "report_bindings", "allow_pickle", "no_tls", "dead_after"),
    *("transport", "no_pickle", "tag_output", "verbose"),
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status. Errors are printed without a traceback."""
    argv = sys.argv[1:] if argv is None else argv
    # The flags of `run` end at PROGRAM, which an argparse subparser cannot express.
    if argv and argv[0] == "run":
        from phoenix._cli import run

        return run.main(argv[1:])
    arguments = _parse(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has gone, as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except PhoenixError as error:
        print(f"phoenix: {plain(error, lines=True)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse does not fill the optional JOB if a flag comes between it and an earlier positional
    # argument, as in `phoenix add HOST -v JOB`. So take JOB from what is left over.
    if len(rest) == 1 and not rest[0].startswith("-") and getattr(arguments, "job", "") is None:
        arguments.job = rest.pop()
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    # The --job-file of `phoenix bench`, which takes no JOB, is the launcher's flag.
    if "job" in arguments and (job_file := arguments.job_file) is not None:
        if arguments.job is not None:
            parser.error("give JOB or --job-file, not both")
        # A file's name may look like HOST:PORT, but an absolute path does not.
        arguments.job = os.path.abspath(job_file)
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="phoenix",
        description="Start a job, look at one, change it, or measure one.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, text: str, run: Callable[[argparse.Namespace], int]) -> Any:
        command = commands.add_parser(name, help=text, description=text)
        command.set_defaults(run=run)
        return command

    commands.add_parser("run", help="start a job or join one: the same as phoenix-run")
    rehearse.add_arguments(
        add("rehearse", "try a checkpoint and a restore of an mpi4py program", rehearse.run)
    )
    status = add("status", "list a job's peers and their shares", _status)
    top = add("top", "watch a job's peers live; q quits", _top)
    stacks = add("stacks", "show where every peer, task, rank and thread is", _stacks)
    checkpoints = add("checkpoints", "list the checkpoints in a folder", _checkpoints)
    checkpoints.add_argument("folder", metavar="DIR", help="a --checkpoint-dir, or one checkpoint")
    for command in (status, stacks, checkpoints):
        command.add_argument("--json", action="store_true", help="print one line of JSON")
    top.add_argument(
        "--interval", metavar="SECONDS", type=_seconds, default=1.0, help="between looks (1)"
    )
    top.add_argument(
        "--once", action="store_true", help="print one view, as it does when not on a terminal"
    )
    for command in (status, top, stacks):
        _declare_job(command)
    leave = add("leave", "ask a peer to hand over its work and leave", _leave)
    leave.add_argument("peer", metavar="PEER", type=int, help="an id from `phoenix status`")
    _declare_job(leave)
    _declare_add_arguments(add("add", "start peers on another host over ssh, to join a job", _add))
    bench.add_arguments(add("bench", "measure latency, bandwidth and collectives", bench.run))
    return parser


def _declare_job(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", nargs="?", help=_JOB_HELP)
    parser.add_argument("--job-file", metavar="FILE", help="the job's file, in place of JOB")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.05 <= float(text) <= 3600:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0.05 to 3600")


def _status(arguments: argparse.Namespace) -> int:
    status = JobHandle(arguments.job).ask("health")
    print(status_views.as_json(status) if arguments.json else status_views.status_text(status))
    return 0


def _stacks(arguments: argparse.Namespace) -> int:
    status = JobHandle(arguments.job).ask("stacks")
    print(status_views.as_json(status) if arguments.json else status_views.stacks_text(status))
    return 0


def _top(arguments: argparse.Namespace) -> int:
    from phoenix._cli.commands.top import top  # rich is slow to load

    return top(JobHandle(arguments.job), arguments.interval, arguments.once)


def _checkpoints(arguments: argparse.Namespace) -> int:
    from phoenix._cli.commands.checkpoints import show  # only this command needs the codec

    return show(arguments.folder, arguments.json)


def _leave(arguments: argparse.Namespace) -> int:
    JobHandle(arguments.job).ask_any_peer(
        lambda at, token: job_client.request_leave(at, token, arguments.peer)
    )
    print(f"peer {arguments.peer} is leaving")
    return 0


def _declare_add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It runs until these peers end, and shows their output. Ctrl-C makes them leave."
    )
    parser.add_argument("host", metavar="HOST", help="[USER@]HOST[:PEERS], or several with commas")
    _declare_job(parser)
    add_flags(parser, _ADD_FLAGS)


def _add(arguments: argparse.Namespace) -> int:
    """Run `phoenix add`: become a launcher whose peers run on other hosts and join the job.

    Unlike `phoenix-run --join`, this fails at once if the job is not running.
    """
    from phoenix._cli import run

    job = JobHandle(arguments.job).name
    if address := as_address(job):
        addresses = [address]
    else:
        record = JobFile(job).read()
        addresses = record.addresses if record and record.state == RUNNING else []
    if not first_accepting(addresses):
        raise PhoenixError(f"no job is running at {job}")
    for name in ("PHOENIX_PEERS", "PHOENIX_MIN_PEERS", "PHOENIX_METRICS"):
        os.environ.pop(name, None)  # these were meant for the launcher that started the job
    return run.main(
        [f"--join={job}", f"--hosts={arguments.host}", *flags_given(arguments, _ADD_FLAGS)]
    )


if __name__ == "__main__":
    sys.exit(main())
