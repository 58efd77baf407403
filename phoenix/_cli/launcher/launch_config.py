"""The program's text: reading it in the launcher, and running it in a peer."""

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

from phoenix._cli.contact import JobContact
from phoenix._cli.options import Options
from phoenix._protocol.roster import Program
from phoenix.errors import UsageError


@dataclass(frozen=True)
class Script:
    name: str
    arguments: tuple[str, ...]
    source: bytes
    on_disk: bool = True  # false for one that came from the job

    @property
    def program(self) -> Program:
        return Program(self.name, hashlib.sha256(self.source).hexdigest(), self.arguments)

    @property
    def digest(self) -> str:
        """Equal for scripts that may share a job."""
        return hashlib.sha256(ascii((self.program.digest, self.arguments)).encode()).hexdigest()

    def run_as_main(self) -> None:
        """Do as `python NAME ARGUMENTS` does, but from the very bytes that the job compares."""
        if self.on_disk:
            path = os.path.abspath(self.name)
            sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        else:
            path = self.name
            sys.path.insert(0, os.getcwd())
        code = compile(self.source, path, "exec", dont_inherit=True)
        if not self.on_disk:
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
    options: Options
    script: Script
    contact: JobContact  # for a founder, its addresses are those of all the founders, by id
    launcher: str
    index: int  # among this launcher's peers on this host
    founder_id: int | None  # a founder's id; None for a joiner
    launcher_pid: int = 0  # of the peer's parent
    listener_fd: int | None = None

    def encode(self) -> bytes:
        text = json.dumps(asdict(self), default=lambda source: source.decode("latin-1"))
        return text.encode() + b"\n"


def decode_launch_config(line: bytes | str) -> LaunchConfig:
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
    for name in ("listen", "advertise", "metrics", "discover"):
        fields[name] = fields[name] and tuple(fields[name])
    return Options(**fields)
