"""What a launcher sends to each new peer: the program to run, the options and the job's token.

The token is a secret, so the configuration travels over a private socket, and never in arguments or
the environment.
"""

import builtins
import hashlib
import importlib.util
import json
import linecache
import os
import sys
import types
from dataclasses import asdict, dataclass, replace
from typing import Any

from phoenix._cli.options import Options
from phoenix._cli.running_job import JobContact
from phoenix._protocol.roster import Program
from phoenix.errors import UsageError


@dataclass(frozen=True)
class Script:
    """The user's program: its name, its arguments and its source."""

    name: str
    arguments: tuple[str, ...]
    source: bytes
    on_disk: bool = True  # False if the file is not on this machine, as when it came from the job

    @property
    def program(self) -> Program:
        """The identity of the program, which the job compares when a peer joins."""
        return Program(self.name, hashlib.sha256(self.source).hexdigest(), self.arguments)

    @property
    def digest(self) -> str:
        """A hash of the source and the arguments, which must match among a job's launchers."""
        return hashlib.sha256(ascii((self.program.digest, self.arguments)).encode()).hexdigest()

    def run_as_main(self) -> None:
        """Run the program as `python NAME ARGUMENTS` would.

        The code is compiled from `source` and not read again from disk, so a peer runs exactly the
        bytes that the job has compared.
        """
        if self.on_disk:
            path = os.path.abspath(self.name)
            sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        else:
            path = self.name
            sys.path.insert(0, os.getcwd())
        code = compile(self.source, path, "exec", dont_inherit=True)
        if not self.on_disk:
            # Put the source in linecache, so that tracebacks can show its lines.
            lines = importlib.util.decode_source(self.source).splitlines(keepends=True)
            linecache.cache[path] = (len(self.source), None, lines, path)
        module = types.ModuleType("__main__")
        vars(module).update(__file__=path, __cached__=None, __builtins__=builtins)
        sys.modules["__main__"] = module
        sys.argv = [self.name, *self.arguments]
        try:
            exec(code, vars(module))
        except ModuleNotFoundError as error:
            if not self.on_disk:
                error.add_note(
                    f"Only {self.name} came from the job. Install what it imports, or copy the "
                    "program's folder here and name the program after --join."
                )
            raise


def read_script(command: list[str]) -> Script:
    """Read the program that the words PROGRAM ARGS... name."""
    name, *arguments = command
    try:
        with open(name, "rb") as file:
            return Script(name, tuple(arguments), file.read())
    except OSError as error:
        hint = ""
        if os.path.basename(name).startswith("python") and arguments:
            hint = "; name the Python file alone, without the interpreter"
        raise UsageError(f"cannot read the program {name}: {error.strerror}{hint}") from None


@dataclass(frozen=True)
class LaunchConfig:
    """Everything that one peer process needs in order to start. It is sent as one line of JSON."""

    options: Options
    script: Script
    # for a founder, this lists the addresses of all the founders, in order of id
    contact: JobContact
    launcher: str
    index: int  # the peer's position among this launcher's peers on this host
    founder_id: int | None  # None for a joiner, which gets its id from the job
    launcher_pid: int = 0  # the peer's parent process, which is the agent on an ssh host
    listener_fd: int | None = None

    def encode(self) -> bytes:
        text = json.dumps(asdict(self), default=lambda source: source.decode("latin-1"))
        return text.encode() + b"\n"


def decode_launch_config(line: bytes | str) -> LaunchConfig:
    """Reverse `LaunchConfig.encode`, restoring the tuples and bytes that JSON lacks."""
    fields = json.loads(line)
    options, script = decode_options(fields.pop("options")), fields.pop("script")
    contact = JobContact(**fields.pop("contact"))
    script.update(arguments=tuple(script["arguments"]), source=script["source"].encode("latin-1"))
    return LaunchConfig(
        options,
        Script(**script),
        replace(contact, addresses=[(host, port) for host, port in contact.addresses]),
        **fields,
    )


def decode_options(fields: dict[str, Any]) -> Options:
    """Rebuild `Options` from their JSON form, in which addresses are lists."""
    for name in ("listen", "advertise", "metrics", "discover"):
        fields[name] = fields[name] and tuple(fields[name])
    return Options(**fields)
