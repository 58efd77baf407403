"""The flags of `phoenix-run`, and the variables that stand for them."""

import argparse
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from phoenix.cli.addresses import LAST_PORT, LOOPBACK, is_wildcard, parse_address
from phoenix.cli.cores import usable_cores
from phoenix.runtime.launch import Launch
from phoenix.wire.frame import Address


@dataclass
class Options:
    peers: int
    command: list[str] = field(default_factory=list)  # PROGRAM and ARGS
    job_file: str | None = None
    join: str | None = None
    no_rerun: bool = False
    listen: Address | None = None
    advertise: Address | None = None
    min_peers: int = Launch.min_peers
    grace: float = Launch.grace_s
    weight: float = Launch.weight
    allow_pickle: bool = False
    tag_output: bool = False
    recover: bool = False
    checkpoint_every: float = Launch.checkpoint_every_s
    checkpoint_dir: str | None = None
    resume: bool = False
    no_tls: bool = False
    dead_after: float = Launch.dead_after_s
    evict_after: float | None = None
    mpi4py: bool = False
    profile: bool = False
    trace: str | None = None
    metrics: Address | None = None
    verbose: int = 0


def _count(text: str) -> int:
    if text == "p":
        raise ValueError("write -n, where mpirun has -np")
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"{text!r} is not a number above 0")
    return number


def _name(text: str) -> str:
    if not text:
        raise ValueError("the name is empty")
    return text


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"{text!r} is neither 1 nor 0")
    return text.lower() in ("1", "true", "yes", "on")


def _level(text: str) -> int:
    return int(text) if text.isdecimal() else _switch(text)


def _local_address(text: str) -> Address:
    """[HOST:]PORT, on loopback unless a host is named."""
    if not re.search(r"(^|:)[^:\]]*\d$", text) or (":" not in text and not text.isdecimal()):
        raise ValueError(f"{text!r} is not PORT or HOST:PORT")
    return parse_address(text if text.rpartition(":")[0] else f"{LOOPBACK[0]}:{text.lstrip(':')}")


@dataclass(frozen=True)
class _Flag:
    name: str
    metavar: str | None  # None for a switch
    parse: Callable[[str], object]
    help: str
    short: str | None = None

    @property
    def spelling(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "PHOENIX_" + self.name.upper()


_FLAGS = (
    _Flag("peers", "N", _count, "peers to start (default: the usable cores; 1 with --join)", "-n"),
    _Flag("job_file", "FILE", _name, "join the job in FILE if it is live, or else start it there"),
    _Flag(
        "join",
        "JOB",
        _name,
        "wait for a job, and add peers to it; JOB is a job file, or HOST:PORT with the token in "
        "PHOENIX_TOKEN",
    ),
    _Flag("no_rerun", None, _switch, "exit 0 if the job in --job-file has already finished"),
    _Flag(
        "listen",
        "HOST:PORT",
        parse_address,
        "listen on PORT to PORT+N-1; without PORT, on free ports (default: loopback; for a "
        "joiner, the address by which it reaches the job)",
    ),
    _Flag("advertise", "HOST:PORT", parse_address, "where others dial, if not where peers listen"),
    _Flag("min_peers", "N", _count, "delay the start of a new job until it has N peers"),
    _Flag("grace", "SECONDS", _positive, f"time to hand over on leaving ({Options.grace:g} s)"),
    _Flag("weight", "W", _positive, "give each peer here W times the usual share"),
    _Flag("allow_pickle", None, _switch, "pickle values that cannot be sent otherwise"),
    _Flag("tag_output", None, _switch, "begin each line of output with its peer's id"),
    _Flag("recover", None, _switch, "survive crashes, by going back to the last checkpoint"),
    _Flag(
        "checkpoint_every",
        "SECONDS",
        _positive,
        f"time between checkpoints ({Options.checkpoint_every:g} s)",
    ),
    _Flag("checkpoint_dir", "DIR", _name, "also write checkpoints to DIR, which all peers share"),
    _Flag("resume", None, _switch, "go on from the newest checkpoint in --checkpoint-dir, if any"),
    _Flag("no_tls", None, _switch, "do not encrypt links between machines"),
    _Flag(
        "dead_after",
        "SECONDS",
        _positive,
        f"a host that is silent for this long is dead ({Options.dead_after:g} s)",
    ),
    _Flag("evict_after", "SECONDS", _positive, "treat a peer unresponsive this long as crashed"),
    _Flag("mpi4py", None, _switch, "run a program written for mpi4py, with one rank a peer"),
    _Flag("profile", None, _switch, "at the end, show where time and traffic went"),
    _Flag("trace", "FILE", _name, "write a timeline that Perfetto opens"),
    _Flag("metrics", "[HOST:]PORT", _local_address, "serve Prometheus metrics (on loopback)"),
    _Flag("verbose", None, _level, "log joins, leaves and recoveries; twice for more", "-v"),
)

_DESCRIPTION = """\
Run a Python program on peers that can join and leave while it runs.

  phoenix-run -n 4 program.py                     four peers on this machine
  phoenix-run --job-file job.json program.py      a job that others can join
  phoenix-run --join job.json                     lend it one more peer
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
    """Exits with status 2 and the reason if anything is wrong."""
    parser = _parser()
    given = vars(parser.parse_args(argv))
    command = given.pop("command")
    values: dict[str, Any] = {"command": command[1:] if command[:1] == ["--"] else command}
    names_job = given["join"] is not None or given["job_file"] is not None
    for flag in _FLAGS:
        text, origin = given[flag.name], flag.spelling
        if text is None and not (names_job and flag.name in ("join", "job_file")):
            text, origin = environment.get(flag.variable) or None, flag.variable
        if text is not None:
            try:
                values[flag.name] = flag.parse(str(text))
            except ValueError as error:
                parser.error(f"{origin}: {error}")
    values.setdefault("peers", 1 if "join" in values else usable_cores())
    options = Options(**values)
    if conflict := _conflict(options) or _recovery_conflict(options):
        parser.error(conflict)
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="phoenix-run",
        usage="%(prog)s [OPTIONS] PROGRAM [ARGS...]\n       %(prog)s [OPTIONS] --join JOB",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="PROGRAM [ARGS...]",
        help="a Python file and its arguments; a joiner that omits them gets the job's",
    )
    for flag in _FLAGS:
        spellings = [flag.short, flag.spelling] if flag.short else [flag.spelling]
        text = f"{flag.help} [{flag.variable}]"
        if flag.metavar:
            parser.add_argument(*spellings, metavar=flag.metavar, help=text)
        elif flag.parse is _level:
            parser.add_argument(*spellings, action="count", help=text)
        else:
            parser.add_argument(*spellings, action="store_const", const="1", help=text)
    return parser


def _conflict(options: Options) -> str | None:
    if options.join and options.job_file:
        return "give --join or --job-file, not both"
    if not options.command and not options.join:
        return "give a PROGRAM to run, or a job to --join"
    if options.advertise and is_wildcard(options.advertise):
        return "--advertise needs a host that others can dial"
    if options.advertise and not options.listen:
        return "--advertise needs --listen, to say where the peers accept connections"
    can_grow = options.join or options.job_file or options.listen
    if options.min_peers > options.peers and not can_grow:
        return "--min-peers would wait for ever; let others join with --job-file or --listen"
    for address in filter(None, (options.listen, options.advertise)):
        if address[1] and address[1] + options.peers - 1 > LAST_PORT:
            return f"{options.peers} ports from {address[1]} go past {LAST_PORT}"
    return None


def _recovery_conflict(options: Options) -> str | None:
    takes_checkpoints = options.recover or options.checkpoint_dir
    if options.resume and not options.checkpoint_dir:
        return "--resume needs --checkpoint-dir, to say where the checkpoints are"
    has_interval = options.checkpoint_every != Options.checkpoint_every
    if has_interval and not (takes_checkpoints or options.join):
        return "--checkpoint-every needs --recover or --checkpoint-dir"
    if options.mpi4py and takes_checkpoints:
        return (
            "the ranks of --mpi4py cannot be checkpointed; leave out --recover and "
            "--checkpoint-dir, or turn the program's loop into a phoenix.Rank"
        )
    return None
