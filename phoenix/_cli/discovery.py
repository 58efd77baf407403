"""--discover: launchers that share only a token and a DNS name find each other.

Each answers at the name's port for as long as it lives. A question and its answer are each a MAC
made with the token and a line of JSON. election.py says who starts the job.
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
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from phoenix import _limits
from phoenix._address import Address
from phoenix._cli import addresses as net
from phoenix._cli.child import SIGNALS
from phoenix._cli.election import RUNNING, WAITING, Answer, Election
from phoenix._cli.jobfile import JobOver
from phoenix.errors import JoinError

_ROUND_SECONDS = 0.25
_QUIET_SECONDS = 3.0
_QUESTIONS_AT_ONCE = 32
_QUESTION_BYTES = 256
_MAC_DIGITS = 64


class Beacon:
    def __init__(self, name: Address, host: str | None, token: str, election: Election) -> None:
        """Answers at `host`, or else on every interface."""
        self._name = name
        self._key = token.encode(errors="surrogateescape")
        self._election = election
        self._lock = threading.Lock()
        self._source = None if host is None or net.is_wildcard((host, 0)) else (host, 0)
        everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        self._listener = net.open_listener((host or everywhere, name[1]))
        threading.Thread(target=self._serve, name="beacon", daemon=True).start()

    def find(
        self, found: Callable[[str], list[Address]], say: Callable[[str], None]
    ) -> tuple[list[Address], bool]:
        """The job's addresses, and whether they came from `found`, which gets this machine's."""
        election, began = self._election, time.monotonic()
        while True:
            listed = self._resolve()
            survey = self._survey(listed)
            answers = {host: answer for host, answer in survey.items() if answer}
            running = [at for a in answers.values() if a.state == RUNNING for at in a.addresses]
            if over := {answer.state for answer in answers.values()} - {WAITING, RUNNING}:
                self.on_end(state := min(over))
                raise JobOver(f"the job at {self._name[0]} has already {state}")
            if running and net.accepting(set(running)):
                self.on_members(addresses := list(dict.fromkeys(running)))
                return addresses, False
            with self._lock:
                if not (obstacle := election.obstacle(listed, survey, time.monotonic())):
                    own = min(host for host in listed if answers[host].name == election.name)
                    election.addresses, election.state = found(own), RUNNING
                    return election.addresses, True
            if time.monotonic() - began > _limits.GATHERING_SECONDS:
                raise JoinError(f"gave up waiting for a job at {self._name[0]}: {obstacle}")
            if time.monotonic() - began > _QUIET_SECONDS:
                say(f"waiting for a job at {self._name[0]}: {obstacle}")
            time.sleep(_ROUND_SECONDS + 0.01 * len(survey))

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

    def _survey(self, listed: set[str]) -> dict[str, Answer | None]:
        survey: dict[str, Answer | None] = {}
        with ThreadPoolExecutor(_QUESTIONS_AT_ONCE) as pool:
            while True:
                with self._lock:
                    hosts = list(self._election.unasked(listed, survey, time.monotonic()))
                if not hosts:
                    return survey
                survey.update(zip(hosts, pool.map(self._ask, hosts), strict=True))

    def _ask(self, host: str) -> Answer | None:
        question = self._seal(b"ask", [self._election.name, os.urandom(16).hex()])
        address = host, self._name[1]
        try:
            with socket.create_connection(address, _limits.PROBE_SECONDS, self._source) as link:
                link.sendall(question)
                with link.makefile("rb") as file:
                    fields = self._open(question, file.readline(_limits.MIB))
        except OSError:
            return None
        if fields is None:
            return None
        return Answer(**fields | {"addresses": [tuple(each) for each in fields["addresses"]]})

    def _serve(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # they are for the main thread
        selector = selectors.DefaultSelector()
        selector.register(self._listener, selectors.EVENT_READ)
        self._listener.setblocking(False)
        heard: dict[socket.socket, bytes] = {}
        while True:
            done = []
            for key, _ in selector.select():
                link: Any = key.fileobj
                if link is self._listener:
                    with contextlib.suppress(OSError):
                        link = self._listener.accept()[0]
                        selector.register(link, selectors.EVENT_READ)
                        heard[link] = b""
                elif (more := self._hear(link, heard[link])) is not None:
                    heard[link] = more
                else:
                    done.append(link)
            for link in {*done, *list(heard)[: -_limits.UNPROVED_CONNECTIONS]}:
                del heard[link]
                selector.unregister(link)
                link.close()

    def _hear(self, link: socket.socket, question: bytes) -> bytes | None:
        """The question so far, or None once there is no more to do."""
        with contextlib.suppress(OSError):
            link.settimeout(_limits.PROBE_SECONDS)
            question += (data := link.recv(_QUESTION_BYTES))
            if data and not question.endswith(b"\n") and len(question) < _QUESTION_BYTES:
                return question
            if fields := self._open(b"ask", question):
                host = link.getpeername()[0].removeprefix("::ffff:")
                with self._lock:
                    answer = self._election.answer(fields[0], host, time.monotonic())
                link.sendall(self._seal(question, asdict(answer)))
        return None

    def _seal(self, context: bytes, value: object) -> bytes:
        line = json.dumps(value).encode() + b"\n"
        return self._mac(context, line) + line

    def _open(self, context: bytes, message: bytes) -> Any:
        mac, line = message[:_MAC_DIGITS], message[_MAC_DIGITS:]
        return json.loads(line) if hmac.compare_digest(mac, self._mac(context, line)) else None

    def _mac(self, context: bytes, line: bytes) -> bytes:
        said = b"discovery 1\0" + context + b"\0" + line
        return hmac.digest(self._key, said, "sha256").hex().encode()
