"""A launcher's settings, and how they are read from flags and environment variables.

flag_definitions.py parses each flag alone. This module applies precedence, fills in defaults that
depend on other flags, and refuses combinations that make no sense.
"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from phoenix._address import Address
from phoenix._cli.bootstrap.addresses import LAST_PORT, is_wildcard
from phoenix._cli.bootstrap.hostfile import place_peers
from phoenix._cli.bootstrap.slurm import current_task, was_requeued
from phoenix._cli.flag_definitions import FLAGS, add_flags
from phoenix._cli.python_command import add_python_flags, resolve_command
from phoenix._runtime.host.cores import usable_cores
from phoenix._runtime.launch_settings import Launch

_MIN_LAUNCHER_TIMEOUT_SECONDS = 10.0


@dataclass
class Options:
    """Everything that a launcher is asked to do. Most fields are named after their flags."""

    peers: int
    command: list[str] = field(default_factory=list)  # PROGRAM ARGS..., or -m MODULE ARGS...
    interpreter_flags: list[str] = field(default_factory=list)  # for the peers' Python, such as -O
    job_file: str | None = None
    join: str | None = None
    no_rerun: bool = False
    listen: Address | None = None
    advertise: Address | None = None
    min_peers: int = Launch.min_peers
    grace: float = Launch.grace_s
    weight: float = Launch.weight
    leave_status: int = 0
    allow_pickle: bool = False
    no_pickle: bool = False
    tag_output: bool = False
    recover: bool = False
    checkpoint_every: float | None = Launch.checkpoint_every_s
    checkpoint_dir: str | None = None
    resume: bool = False
    allow_changed: bool = False
    slurm_job: str | None = None  # the id of the Slurm job that this launcher runs in
    slurm_restart: int = 0  # how many times that job has been requeued
    resume_own_only: bool = False  # `resume` was not asked for, but is implied by a requeue
    transport: str = "auto"
    no_tls: bool = False
    dead_after: float = Launch.dead_after_s
    evict_after: float | None = None
    mpi4py: bool = False
    ranks: int | None = None
    rehearsal_dir: str | None = None  # set by `phoenix rehearse`, for the program's writes
    profile: bool = False
    trace: str | None = None
    metrics: Address | None = None
    verbose: int = 0
    # each peer's ssh host; empty if all are local
    peer_hosts: list[str] = field(default_factory=list)
    export: dict[str, str] = field(default_factory=dict)
    ssh: list[str] = field(default_factory=lambda: ["ssh"])
    remote_python: str | None = None
    remote_dir: str | None = None
    discover: Address | None = None
    bind_to: str = "none"
    report_bindings: bool = False

    @property
    def is_resumable(self) -> bool:
        """Whether these flags start an mpi4py job whose ranks are checkpointed."""
        return self.mpi4py and (self.recover or self.checkpoint_dir is not None)

    @property
    def shares_memory(self) -> bool:
        """Whether links within a host may use shared memory."""
        return self.transport == "auto"

    @property
    def launcher_timeout_s(self) -> float:
        """How long an ssh agent or a launcher may be silent before it counts as lost.

        This is --dead-after with a lower bound. A peer's host shows life through its kernel, but
        these are ordinary processes, which may have to wait for a core.
        """
        return max(self.dead_after, _MIN_LAUNCHER_TIMEOUT_SECONDS)


# The flags in each group exclude each other. Giving any of them on the command line overrides the
# environment variables of the whole group.
_EXCLUSIVE_FLAGS = (
    ("join", "job_file", "discover"),
    ("hosts", "hostfile"),
    ("allow_pickle", "no_pickle"),
)

_DESCRIPTION = """\
Run a Python program on peers that can join and leave while it runs.

  phoenix-run -n 4 program.py                     four peers on this machine
  phoenix-run -n 4 -O -m package.main             a module, without its asserts
  phoenix-run --job-file job.json program.py      a job that others can join
  phoenix-run --join job.json                     lend it one more peer
  phoenix-run --hosts a:2,b:4 program.py          six peers on two hosts, over ssh
  srun phoenix-run --job-file j.json program.py   a peer for each of Slurm's tasks
"""

_EPILOG = """\
A flag overrides its variable. Everything after PROGRAM goes to the program.

SIGTERM and SIGHUP make this launcher's peers hand over their work and leave.
Ctrl-C stops the job if it was started here, and leaves it otherwise.

exit status:
  0    the peers finished or left, or the job had already ended
  1    the job failed, or refused these peers; a program's own status is kept
  2    the command was wrong
  75   every peer left before the end
  130  Ctrl-C stopped the job
"""


def parse_options(argv: Sequence[str], environment: Mapping[str, str]) -> Options:
    """Read the options. If anything is wrong, print the reason and exit with status 2."""
    parser = _parser()
    given = vars(parser.parse_args(argv))
    values: dict[str, Any] = {}
    overridden = {
        name
        for names in _EXCLUSIVE_FLAGS
        if any(given[n] is not None for n in names)
        for name in names
    }
    for flag in FLAGS:
        text, origin = given[flag.name], flag.spelling
        if text is None and flag.name not in overridden:
            text, origin = environment.get(flag.variable) or None, flag.variable
        if text is not None:
            try:
                if flag.name == "export":
                    words = text.split(",") if isinstance(text, str) else text
                    values[flag.name] = _exports(words, environment)
                else:
                    values[flag.name] = flag.parse(str(text))
            except ValueError as error:
                parser.error(f"{origin}: {error}")
    for names in _EXCLUSIVE_FLAGS:
        if len(clashing := [f.spelling for f in FLAGS if f.name in values.keys() & names]) > 1:
            parser.error(f"give {clashing[0]} or {clashing[1]}, not both")
    try:
        _resolve_program(values, given, environment)
        _resolve_peers_and_hosts(values, given, environment)
    except ValueError as error:
        parser.error(str(error))
    # This has no flag, since a process reads it as it imports Phoenix. ssh would not pass it on.
    if pure_python := environment.get("PHOENIX_PURE_PYTHON"):
        values.setdefault("export", {}).setdefault("PHOENIX_PURE_PYTHON", pure_python)
    values["slurm_job"] = environment.get("SLURM_JOB_ID") or None
    if was_requeued(environment):
        values["slurm_restart"] = int(environment["SLURM_RESTART_COUNT"])
    if "checkpoint_dir" in values and "resume" not in values and was_requeued(environment):
        values.update(resume=True, resume_own_only=True)
    options = Options(**values)
    if (task := current_task(environment)) and not options.peer_hosts:
        options.listen = task.first_address(options.listen, options.peers)
        options.advertise = task.first_address(options.advertise, options.peers)
    if conflict := _conflict(options) or _recovery_conflict(options):
        parser.error(conflict)
    return options


def _exports(words: list[str], environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that --export sets. A bare NAME takes its value from `environment`."""
    exports = {}
    for name, equals, value in (word.partition("=") for word in words):
        if not name.isidentifier():
            raise ValueError(f"{name!r} is not the name of a variable")
        if not equals and name not in environment:
            raise ValueError(f"{name} is not set here; set it, or write {name}=VALUE")
        exports[name] = value if equals else environment[name]
    return exports


def _resolve_program(
    values: dict[str, Any], given: dict[str, Any], environment: Mapping[str, str]
) -> None:
    """Set "command" and "interpreter_flags" in `values`."""
    words = given["command"][1:] if given["command"][:1] == ["--"] else given["command"]
    flags, command = resolve_command(
        words, given["interpreter_flags"] or [], given["is_module"], environment
    )
    # `python -m mpi4py PROGRAM` makes an exception end the whole job, which Phoenix always does.
    if values.get("mpi4py") and command[:2] == ["-m", "mpi4py"] and command[2:] != ["-m"]:
        command = command[2:]
    values.update(command=command, interpreter_flags=flags)


def _resolve_peers_and_hosts(
    values: dict[str, Any], given: dict[str, Any], environment: Mapping[str, str]
) -> None:
    """Set "peers" and "peer_hosts" in `values`, and remove the flags that they come from.

    `given` holds only what was on the command line. A flag for ssh without any hosts is an error
    there, but its environment variable is harmless.
    """
    entries = values.pop("hosts", None) or values.pop("hostfile", None)
    is_cyclic = values.pop("map_by", None) == "cyclic"
    if entries:
        values["peer_hosts"] = place_peers(entries, values.get("peers"), is_cyclic)
        values["peers"] = len(values["peer_hosts"])
        return
    for flag in FLAGS:
        if flag.name in ("map_by", "ssh", "remote_python", "remote_dir") and given[flag.name]:
            raise ValueError(f"{flag.spelling} needs --hosts or --hostfile")
    is_one_of_many = "job_file" in values and current_task(environment)
    is_single = is_one_of_many or "join" in values or "discover" in values
    values.setdefault("peers", 1 if is_single else usable_cores())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="phoenix-run",
        usage="%(prog)s [OPTIONS] PROGRAM [ARGS...]\n"
        "       %(prog)s [OPTIONS] -m MODULE [ARGS...]\n"
        "       %(prog)s [OPTIONS] --join JOB",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="PROGRAM [ARGS...]",
        help="a Python file or a console script on PATH, and its arguments; a joiner that omits "
        "them gets the job's",
    )
    add_flags(parser, [flag.name for flag in FLAGS])
    add_python_flags(parser)
    return parser


def _conflict(options: Options) -> str | None:
    """Return an error message if the options for hosts, addresses and joining do not fit."""
    if options.discover and options.peer_hosts:
        return "--discover starts peers on this machine; leave out --hosts and --hostfile"
    if options.advertise and len(set(options.peer_hosts)) > 1:
        return "--advertise names one host, and these peers run on several"
    first_port = options.listen[1] if options.listen else 0
    if options.discover and first_port and 0 <= options.discover[1] - first_port < options.peers:
        return "--discover needs a port of its own; give --listen another"
    if not options.command and not options.join:
        return "give a PROGRAM to run, or a job to --join"
    if options.advertise and is_wildcard(options.advertise):
        return "--advertise needs a host that others can dial"
    if options.advertise and not options.listen:
        return "--advertise needs --listen, to say where the peers accept connections"
    can_grow = options.join or options.job_file or options.listen or options.discover
    if options.min_peers > options.peers and not can_grow:
        return "--min-peers would wait for ever; let others join with --job-file or --listen"
    for address in filter(None, (options.listen, options.advertise)):
        if address[1] and address[1] + options.peers - 1 > LAST_PORT:
            return f"{options.peers} ports from {address[1]} go past {LAST_PORT}"
    return None


def _recovery_conflict(options: Options) -> str | None:
    """Return an error message if the options for checkpoints do not fit together."""
    takes_checkpoints = options.recover or options.checkpoint_dir
    if options.resume and not options.checkpoint_dir:
        return "--resume needs --checkpoint-dir, to say where the checkpoints are"
    if options.allow_changed and not options.resume:
        return "--allow-changed needs --resume"
    has_interval = options.checkpoint_every != Options.checkpoint_every
    if has_interval and not (takes_checkpoints or options.join):
        return "--checkpoint-every needs --recover or --checkpoint-dir"
    if options.ranks and not (options.is_resumable or options.join):
        return "--ranks needs --mpi4py, with --recover or --checkpoint-dir; otherwise use -n"
    if options.is_resumable and options.no_pickle:
        return "the checkpoints of --mpi4py are pickles; leave out --no-pickle"
    if options.is_resumable and (options.profile or options.trace):
        return (
            "--profile and --trace do not see the ranks of a resumable job; measure a run without "
            "--recover and --checkpoint-dir"
        )
    return None
