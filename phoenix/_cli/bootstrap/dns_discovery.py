"""Which of the launchers behind one DNS name starts the job. No I/O: see discovery.py.

A launcher surveys the name's addresses, and everybody that those have lately been asked by.
- It starts the job only if it is among the addresses, all that it surveyed are waiting, they are
  at least `quorum`, it has the lowest name of them, and nobody else has asked it meanwhile.
- Of two launchers whose surveys share a third, the later to ask the third hears of the other, and
  asks it too. Either that one has started the job, or it now knows of both, and only one is lowest.
- Surveys share a launcher if the name's addresses only grow, however late each launcher sees them,
  and in any case if `quorum` is more than half of all the launchers.
"""

import contextlib
import hmac
import json
import os
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any

from phoenix import _limits
from phoenix._address import Address
from phoenix._cli.bootstrap import addresses as net
from phoenix._cli.bootstrap.jobfile import RUNNING, JobOver
from phoenix._cli.signals import HANDLED_SIGNALS
from phoenix.errors import JoinError

WAITING = "waiting"  # any other state is the job file's word for its end

_ROUND_SECONDS = 0.25
_REPORT_WAIT_AFTER_SECONDS = 3.0
_QUESTIONS_AT_ONCE = 32
_QUESTION_BYTES = 256
_MAC_DIGITS = 64


@dataclass(frozen=True)
class DiscoveryReply:
    name: str
    state: str
    askers: list[str]  # hosts
    addresses: list[Address]  # of the job's peers


@dataclass
class FounderElection:
    name: str  # random
    quorum: int
    memory_s: float  # an asker that has not asked again by then is forgotten
    state: str = WAITING
    addresses: list[Address] = field(default_factory=list)
    _askers: dict[str, float] = field(default_factory=dict)

    def answer(self, name: str, host: str, now: float) -> DiscoveryReply:
        if name != self.name:
            self._askers[host] = now
        return DiscoveryReply(self.name, self.state, self.askers(now), self.addresses)

    def askers(self, now: float) -> list[str]:
        self._askers = {host: at for host, at in self._askers.items() if now - at < self.memory_s}
        return list(self._askers)

    def unasked(
        self, listed: set[str], replies: Mapping[str, DiscoveryReply | None], now: float
    ) -> set[str]:
        mentioned = (host for answer in replies.values() if answer for host in answer.askers)
        return {*listed, *self.askers(now), *mentioned} - replies.keys()

    def reason_to_wait(
        self, listed: set[str], replies: Mapping[str, DiscoveryReply | None], now: float
    ) -> str:
        """What keeps this launcher from starting the job. If nothing, start it before answering."""
        answers = {host: answer for host, answer in replies.items() if answer}
        names = {answer.name for answer in answers.values()}
        if silent := sorted(replies.keys() - answers.keys()):
            return f"no launcher with this token answers at {', '.join(silent)}"
        if not any(host in listed and answer.name == self.name for host, answer in answers.items()):
            return "this machine is not among its addresses"
        if len(names) < self.quorum:
            return f"{len(names)} of {self.quorum} launchers are there"
        is_settled = all(answer.state == WAITING for answer in answers.values())
        if self.unasked(listed, replies, now) or not is_settled or min(names) != self.name:
            return "another launcher is to start the job"
        return ""


class DnsDiscovery:
    def __init__(
        self, name: Address, host: str | None, token: str, election: FounderElection
    ) -> None:
        """Answers at `host`, or else on every interface."""
        self._name = name
        self._key = token.encode(errors="surrogateescape")
        self._election = election
        self._lock = threading.Lock()
        self._source = None if host is None or net.is_wildcard((host, 0)) else (host, 0)
        everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        self._listener = net.open_listener((host or everywhere, name[1]))
        threading.Thread(target=self._serve, name="discovery", daemon=True).start()

    def find(
        self, listen: Callable[[str], list[Address]], say: Callable[[str], None]
    ) -> tuple[list[Address], bool]:
        """The job's addresses, and whether they came from `found`, which gets this machine's."""
        election, began = self._election, time.monotonic()
        while True:
            listed = self._resolve()
            replies = self._ask_all(listed)
            answers = {host: answer for host, answer in replies.items() if answer}
            running = [at for a in answers.values() if a.state == RUNNING for at in a.addresses]
            if over := {answer.state for answer in answers.values()} - {WAITING, RUNNING}:
                self.on_end(state := min(over))
                raise JobOver(f"the job at {self._name[0]} has already {state}")
            if running and net.first_accepting(set(running)):
                self.on_members(addresses := list(dict.fromkeys(running)))
                return addresses, False
            with self._lock:
                if not (reason := election.reason_to_wait(listed, replies, time.monotonic())):
                    own = min(host for host in listed if answers[host].name == election.name)
                    election.addresses, election.state = listen(own), RUNNING
                    return election.addresses, True
            if time.monotonic() - began > _limits.GATHERING_SECONDS:
                raise JoinError(f"gave up waiting for a job at {self._name[0]}: {reason}")
            if time.monotonic() - began > _REPORT_WAIT_AFTER_SECONDS:
                say(f"waiting for a job at {self._name[0]}: {reason}")
            time.sleep(_ROUND_SECONDS + 0.01 * len(replies))

    def on_members(self, addresses: list[Address]) -> None:
        with self._lock:
            if self._election.state in (WAITING, RUNNING):
                self._election.addresses, self._election.state = addresses, RUNNING

    def on_end(self, state: str) -> None:
        with self._lock:
            self._election.addresses, self._election.state = [], state

    def _resolve(self) -> set[str]:
        try:
            found = socket.getaddrinfo(*self._name, type=socket.SOCK_STREAM)
        except OSError:
            return set()  # a Service without pods has no name yet
        hosts = {str(endpoint[0]) for *_, endpoint in found}
        return {host for host in hosts if ":" not in host} or hosts  # one address a machine

    def _ask_all(self, listed: set[str]) -> dict[str, DiscoveryReply | None]:
        replies: dict[str, DiscoveryReply | None] = {}
        with ThreadPoolExecutor(_QUESTIONS_AT_ONCE) as pool:
            while True:
                with self._lock:
                    hosts = list(self._election.unasked(listed, replies, time.monotonic()))
                if not hosts:
                    return replies
                replies.update(zip(hosts, pool.map(self._ask, hosts), strict=True))

    def _ask(self, host: str) -> DiscoveryReply | None:
        question = self._sign(b"ask", [self._election.name, os.urandom(16).hex()])
        address = host, self._name[1]
        try:
            with socket.create_connection(address, _limits.PROBE_SECONDS, self._source) as sock:
                sock.sendall(question)
                with sock.makefile("rb") as file:
                    fields = self._verify(question, file.readline(_limits.MIB))
        except OSError:
            return None
        if fields is None:
            return None
        fields["addresses"] = [tuple(each) for each in fields["addresses"]]
        return DiscoveryReply(**fields)

    def _serve(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)  # they are for the main thread
        selector = selectors.DefaultSelector()
        selector.register(self._listener, selectors.EVENT_READ)
        self._listener.setblocking(False)
        received: dict[socket.socket, bytes] = {}
        while True:
            done = []
            for key, _ in selector.select():
                sock: Any = key.fileobj
                if sock is self._listener:
                    with contextlib.suppress(OSError):
                        sock = self._listener.accept()[0]
                        selector.register(sock, selectors.EVENT_READ)
                        received[sock] = b""
                elif (more := self._read_question(sock, received[sock])) is not None:
                    received[sock] = more
                else:
                    done.append(sock)
            for sock in {*done, *list(received)[: -_limits.UNPROVED_CONNECTIONS]}:
                del received[sock]
                selector.unregister(sock)
                sock.close()

    def _read_question(self, sock: socket.socket, question: bytes) -> bytes | None:
        """The question so far, or None once there is no more to do."""
        with contextlib.suppress(OSError):
            sock.settimeout(_limits.PROBE_SECONDS)
            question += (data := sock.recv(_QUESTION_BYTES))
            if data and not question.endswith(b"\n") and len(question) < _QUESTION_BYTES:
                return question
            if fields := self._verify(b"ask", question):
                host = sock.getpeername()[0].removeprefix("::ffff:")
                with self._lock:
                    answer = self._election.answer(fields[0], host, time.monotonic())
                sock.sendall(self._sign(question, asdict(answer)))
        return None

    def _sign(self, context: bytes, value: object) -> bytes:
        line = json.dumps(value).encode() + b"\n"
        return self._mac(context, line) + line

    def _verify(self, context: bytes, message: bytes) -> Any:
        mac, line = message[:_MAC_DIGITS], message[_MAC_DIGITS:]
        return json.loads(line) if hmac.compare_digest(mac, self._mac(context, line)) else None

    def _mac(self, context: bytes, line: bytes) -> bytes:
        signed = b"discovery 1\0" + context + b"\0" + line
        return hmac.digest(self._key, signed, "sha256").hex().encode()
