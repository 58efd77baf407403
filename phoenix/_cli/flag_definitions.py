"""The table of `phoenix-run`'s flags: each one's spelling, environment variable and parser.

A parser takes the flag's text and raises ValueError if the text is wrong. Rules that involve
several flags are in options.py.
"""

import argparse
import math
import re
import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass

from phoenix._address import Address
from phoenix._cli.bootstrap.addresses import LOOPBACK, is_wildcard, parse_address
from phoenix._cli.bootstrap.hostfile import parse_hosts, read_hostfile
from phoenix._runtime.launch_settings import Launch


def _count(text: str) -> int:
    # argparse reads mpirun's `-np 4` as `-n p`.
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


def _interval(text: str) -> float | None:
    """Parse the value of --checkpoint-every. None stands for `auto`."""
    try:
        return None if text == "auto" else _positive(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number above 0, nor auto") from None


def _exit_status(text: str) -> int:
    if not text.isdecimal() or int(text) > 255:
        raise ValueError(f"{text!r} is not an exit status from 0 to 255")
    return int(text)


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
    """Parse [HOST:]PORT. The host defaults to loopback."""
    if not re.search(r"(^|:)[^:\]]*\d$", text) or (":" not in text and not text.isdecimal()):
        raise ValueError(f"{text!r} is not PORT or HOST:PORT")
    return parse_address(text if text.rpartition(":")[0] else f"{LOOPBACK[0]}:{text.lstrip(':')}")


def _service(text: str) -> Address:
    """Parse the NAME:PORT of --discover, which needs both parts."""
    address = parse_address(text)
    if is_wildcard(address) or not address[1]:
        raise ValueError(f"{text!r} is not NAME:PORT")
    return address


def _command(text: str) -> list[str]:
    return shlex.split(_name(text.strip()))


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{text!r} is not {' or '.join(choices)}")
        return text

    return parse


@dataclass(frozen=True)
class Flag:
    """One flag of `phoenix-run`. Its long spelling and its variable both derive from `name`."""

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


FLAGS = (
    Flag(
        "peers",
        "N",
        _count,
        "peers to start (default: the hosts' slots, or else the usable cores; 1 for a local "
        "--join, --discover or a task of Slurm's)",
        "-n",
    ),
    Flag("job_file", "FILE", _name, "join the job in FILE if it is live, or else start it there"),
    Flag(
        "join",
        "JOB",
        _name,
        "wait for a job, and add peers to it; JOB is a job file, or HOST:PORT with the token in "
        "PHOENIX_TOKEN",
    ),
    Flag("no_rerun", None, _switch, "exit 0 if the job in --job-file has already finished"),
    Flag(
        "listen",
        "HOST:PORT",
        parse_address,
        "listen on PORT to PORT+N-1; without PORT, on free ports (default: loopback; for a "
        "joiner, the address by which it reaches the job)",
    ),
    Flag("advertise", "HOST:PORT", parse_address, "where others dial, if not where peers listen"),
    Flag("min_peers", "N", _count, "delay the start of a new job until it has N peers"),
    Flag("grace", "SECONDS", _positive, f"time to hand over on leaving ({Launch.grace_s:g} s)"),
    Flag("weight", "W", _positive, "give each peer here W times the usual share"),
    Flag("leave_status", "N", _exit_status, "exit status if these peers left the job early (0)"),
    Flag("no_pickle", None, _switch, "refuse values that only pickle can send"),
    Flag(
        "allow_pickle", None, _switch, "pickle values that cannot be sent otherwise (the default)"
    ),
    Flag("tag_output", None, _switch, "begin each line of output with its peer's id"),
    Flag("recover", None, _switch, "survive crashes, by going back to the last checkpoint"),
    Flag(
        "checkpoint_every",
        "SECONDS",
        _interval,
        "time between checkpoints, or auto (the default): as often as 3%% of the time allows, and "
        "at most once a second",
    ),
    Flag("checkpoint_dir", "DIR", _name, "also write checkpoints to DIR, which all peers share"),
    Flag("resume", None, _switch, "go on from the newest checkpoint in --checkpoint-dir, if any"),
    Flag("allow_changed", None, _switch, "resume although the program or its arguments changed"),
    Flag(
        "transport",
        "auto|tcp",
        _one_of("auto", "tcp"),
        "auto uses shared memory within a host where it can; tcp never does (auto)",
    ),
    Flag("no_tls", None, _switch, "do not encrypt links between machines"),
    Flag(
        "dead_after",
        "SECONDS",
        _positive,
        f"a host that is silent for this long is dead ({Launch.dead_after_s:g} s)",
    ),
    Flag("evict_after", "SECONDS", _positive, "treat a peer unresponsive this long as crashed"),
    Flag("mpi4py", None, _switch, "run a program written for mpi4py"),
    Flag(
        "ranks",
        "N",
        _count,
        "the ranks of an mpi4py job that takes checkpoints (default: the starting peers, or the "
        "checkpoint's)",
    ),
    Flag("profile", None, _switch, "at the end, show where time and traffic went"),
    Flag("trace", "FILE", _name, "write a timeline that Perfetto opens"),
    Flag("metrics", "[HOST:]PORT", _local_address, "serve Prometheus metrics (on loopback)"),
    Flag("verbose", None, _level, "log joins, leaves and recoveries; twice for more", "-v"),
    Flag("hosts", "HOST:N,...", parse_hosts, "start N peers on each HOST over ssh, and none here"),
    Flag("hostfile", "FILE", read_hostfile, "the same, from lines of HOST:N or HOST slots=N"),
    Flag("map_by", "block|cyclic", _one_of("block", "cyclic"), "fill each host, or take turns"),
    Flag("export", "VAR[=VALUE]", str, "give the peers this variable; may be repeated", "-x"),
    Flag("ssh", "COMMAND", _command, "how to reach a host, with any options (ssh)"),
    Flag("remote_python", "PATH", _name, "the hosts' Python (default: as here, or else python3)"),
    Flag("remote_dir", "DIR", _name, "where peers run on the hosts (default: as here, or home)"),
    Flag(
        "discover",
        "NAME:PORT",
        _service,
        "form one job with the launchers at all of NAME's addresses, which share PHOENIX_TOKEN",
    ),
    Flag("bind_to", "core|none", _one_of("core", "none"), "bind each peer to one core (none)"),
    Flag("report_bindings", None, _switch, "say on which cores each peer may run"),
)

# The headings of --help, each with the names of its flags.
_HEADINGS = {
    "starting and joining": "peers job_file join no_rerun min_peers discover",
    "shares and leaving": "grace weight leave_status",
    "the program": "no_pickle allow_pickle mpi4py ranks export",
    "checkpoints": "recover checkpoint_every checkpoint_dir resume allow_changed",
    "the network": "listen advertise transport no_tls dead_after evict_after",
    "hosts and cores": "hosts hostfile map_by ssh remote_python remote_dir bind_to report_bindings",
    "watching a job": "tag_output profile trace metrics verbose",
}


def add_flags(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    """Declare the named flags on `parser`. Their values stay text, and are None if not given."""
    groups = {}
    for heading, members in _HEADINGS.items():
        groups.update(dict.fromkeys(members.split(), parser.add_argument_group(heading)))
    for flag in (flag for flag in FLAGS if flag.name in names):
        add = groups.get(flag.name, parser).add_argument
        spellings = [flag.short, flag.spelling] if flag.short else [flag.spelling]
        text = f"{flag.help} [{flag.variable}]"
        if flag.metavar:
            action = "append" if flag.name == "export" else "store"
            add(*spellings, action=action, metavar=flag.metavar, help=text)
        elif flag.parse is _level:
            add(*spellings, action="count", help=text)
        else:
            add(*spellings, action="store_const", const="1", help=text)


def flags_given(arguments: argparse.Namespace, names: Collection[str]) -> list[str]:
    """Turn the named flags in `arguments` back into words for a command line."""
    words = []
    for flag in (flag for flag in FLAGS if flag.name in names):
        if (given := getattr(arguments, flag.name)) is None:
            continue
        if flag.metavar:
            texts = given if isinstance(given, list) else [given]
            words += [f"{flag.spelling}={text}" for text in texts]
        else:
            words += [flag.spelling] * int(given)
    return words
