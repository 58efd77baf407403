"""What a launcher sends each new peer, over a private socket since it holds the token."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from phoenix.cli.contact import Contact
from phoenix.cli.options import Options
from phoenix.cli.script import Script

_ADDRESSES = ("listen", "advertise", "metrics")


@dataclass(frozen=True)
class Briefing:
    options: Options
    script: Script
    contact: Contact  # for a founder, its addresses are those of all the founders, by id
    launcher: str
    launcher_pid: int
    index: int  # among this launcher's peers
    listener_fd: int | None  # None for a joiner

    def encode(self) -> bytes:
        text = json.dumps(asdict(self), default=lambda source: source.decode("latin-1"))
        return text.encode() + b"\n"


def decode_briefing(line: bytes) -> Briefing:
    fields = json.loads(line)
    options, script = Options(**fields.pop("options")), fields.pop("script")
    contact = Contact(**fields.pop("contact"))
    script.update(arguments=tuple(script["arguments"]), source=script["source"].encode("latin-1"))
    return Briefing(
        replace(options, **{name: _address(getattr(options, name)) for name in _ADDRESSES}),
        Script(**script),
        replace(contact, addresses=[(host, port) for host, port in contact.addresses]),
        **fields,
    )


def _address(pair: Any) -> Any:
    return (pair[0], pair[1]) if pair else None
