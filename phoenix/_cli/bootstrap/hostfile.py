"""Parses --hosts and the host files of Open MPI and MPICH, and assigns peers to the hosts.

Every function here raises ValueError for bad input.
"""

import codecs
import ipaddress
import re
from collections import Counter
from dataclasses import dataclass

from phoenix import _limits

# A host or user name must hold nothing that ssh could take for an option, or that the shell of a
# ProxyCommand could take for syntax.
_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.+-]*"
_SLOTS_KEYS = ("slots", "slot", "cpu", "count")
_MAX_SLOTS_KEYS = ("max_slots", "slots_max", "max_cpu", "cpu_max", "max_count", "count_max")
_USER_KEYS = ("user", "username", "user_name")


@dataclass(frozen=True)
class HostEntry:
    """One host of a list. It takes `slots` peers by default, and never more than `max_slots`."""

    host: str  # [USER@]HOST, as ssh takes it
    slots: int = 1
    max_slots: int = _limits.LISTED_PEERS


def parse_hosts(text: str) -> list[HostEntry]:
    """Parse a list such as `a:2,b:4`."""
    return [_parse_entry(word.strip()) for word in text.split(",")]


def read_hostfile(path: str) -> list[HostEntry]:
    """Read a file with one host on each line. Files saved on Windows, even as UTF-16, work too."""
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    entries = []
    for number, line in enumerate(text.rstrip("\x1a").splitlines(), 1):
        if words := re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split():
            try:
                entries.append(_parse_line(*words))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    if not entries:
        raise ValueError(f"{path} names no host")
    return entries


def place_peers(entries: list[HostEntry], peers: int | None, cyclic: bool) -> list[str]:
    """Return the host of each peer, in the order of the peers.

    `peers` defaults to the total of the slots. Any peers beyond that are dealt out round-robin to
    the hosts that are below their `max_slots`. With `cyclic`, consecutive peers go to different
    hosts; otherwise each host is filled before the next.
    """
    slots = [entry.slots for entry in entries]
    peers = peers or sum(slots)
    if peers > (max_slots := min(_limits.LISTED_PEERS, sum(entry.max_slots for entry in entries))):
        raise ValueError(f"{peers} peers are more than the {max_slots} that these hosts may take")
    extra = peers - sum(slots)
    while extra > 0:
        for index in [i for i, entry in enumerate(entries) if slots[i] < entry.max_slots][:extra]:
            slots[index] += 1
            extra -= 1
    order = [entry.host for entry, count in zip(entries, slots, strict=True) for _ in range(count)]
    if cyclic:
        counts = Counter(order)
        turns = range(max(counts.values()))
        order = [host for turn in turns for host, count in counts.items() if turn < count]
    return order[:peers]


def _parse_line(first: str, *settings: str) -> HostEntry:
    """Parse the words of one line: a host, and then settings such as `slots=2`."""
    entry = _parse_entry(first)
    host, max_slots = entry.host, entry.max_slots
    slots = entry.slots if re.search(r"^[^:]*:\d+$|\]:\d+$", first) else None
    for setting in settings:
        key, equals, value = setting.partition("=")
        key = key.lower().replace("-", "_") if equals else ""
        if key in _SLOTS_KEYS and slots is None:
            slots = _parse_count(value, setting)
        elif key in _SLOTS_KEYS:
            raise ValueError(f"the slots of {host} are given twice")
        elif key in _MAX_SLOTS_KEYS:
            max_slots = _parse_count(value, setting)
        elif key in _USER_KEYS:
            host = _parse_entry(f"{value}@{host}").host
        else:
            raise ValueError(
                f"cannot use {setting!r}; write one host a line, as HOST:N or HOST slots=N, and "
                "put its port or address in ssh's configuration"
            )
    if slots is None:
        slots = 1 if max_slots == _limits.LISTED_PEERS else max_slots
    if slots > max_slots:
        raise ValueError(f"{host} has more slots than its max_slots")
    return HostEntry(host, slots, max_slots)


def _parse_entry(text: str) -> HostEntry:
    """Parse [USER@]HOST[:N]. An IPv6 host needs brackets if N follows it."""
    user, at, rest = text.rpartition("@")
    if bracketed := re.fullmatch(r"\[(.*)\](?::(.*))?", rest):
        host, count = bracketed.groups()
    elif rest.count(":") == 1:
        host, count = rest.split(":")
    else:
        host, count = rest, None
    if not (re.fullmatch(_WORD, host) or _is_ipv6(host)) or (at and not re.fullmatch(_WORD, user)):
        raise ValueError(f"{text!r} is not [USER@]HOST or [USER@]HOST:N")
    return HostEntry(user + at + host, 1 if count is None else _parse_count(count, text))


def _is_ipv6(host: str) -> bool:
    try:
        return re.fullmatch(_WORD, ipaddress.IPv6Address(host).scope_id or "none") is not None
    except ValueError:
        return False


def _parse_count(text: str, where: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _limits.LISTED_PEERS:
        raise ValueError(
            f"the number of peers in {where!r} is not from 1 to {_limits.LISTED_PEERS}"
        )
    return int(text)
