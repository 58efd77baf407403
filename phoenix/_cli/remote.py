"""A launcher's peers on other hosts, through one ssh session for each."""

import contextlib
import os
import select
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from phoenix import _limits
from phoenix._address import Address, show_address
from phoenix._cli import tether
from phoenix._cli.addresses import accepting, is_loopback
from phoenix._cli.briefing import Briefing
from phoenix._cli.child import SIGNALS, Child
from phoenix._cli.crew import Watcher
from phoenix._cli.jobfile import JobOver
from phoenix._cli.options import Options
from phoenix._cli.ssh import Session
from phoenix.errors import JoinError, PhoenixError, UsageError

# By default, an sshd that others are reached through turns away more than ten logins at once.
_LOGINS_AT_ONCE = 8
# A host that is silent this long is mentioned, or given up if its peers were to be killed anyway.
_SLOW_SECONDS = 5.0
_INPUT_BYTES = 256 * _limits.KIB


@dataclass(eq=False)
class _Host:
    session: Session
    options: Options  # of its own peers
    places: list[int]  # of those among all the launcher's
    hello: dict[str, Any] = field(default_factory=dict)
    children: list[Child] = field(default_factory=list)

    @property
    def alive(self) -> list[Child]:
        return [child for child in self.children if child.returncode is None]


class RemoteCrew:
    def __init__(self, options: Options, say: Callable[[str], None]) -> None:
        self._options = options
        self._say = say
        self._patience_s = tether.patience_s(options.dead_after)
        self._hosts: list[_Host] = []
        self._watcher = Watcher(selectors.DefaultSelector(), lambda *_: None, lambda _: None)
        self._fed = threading.Semaphore(0)

    def listen(self, host: str | None = None) -> list[Address]:
        self._connect()
        for each in self._hosts:
            each.session.send(do="listen", host=self._address_of(each))
        addresses = {
            place: (name, port)
            for each, answer in self._answers(self._hosts).items()
            for place, (name, port) in zip(each.places, answer["addresses"], strict=True)
        }
        return [addresses[place] for place in sorted(addresses)]

    def stop_listening(self) -> None:
        for host in self._hosts:
            host.session.send(do="stop listening")

    def start(self, briefings: list[Briefing], watcher: Watcher) -> list[Child]:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)  # a login may take long
        self._connect()
        contact = replace(briefings[0].contact, job_file=None)  # other hosts may not share it
        for host in self._hosts:
            own = [
                replace(briefings[place], options=host.options, contact=contact, index=index)
                for index, place in enumerate(host.places)
            ]
            host.session.send(do="start", briefings=[each.encode().decode() for each in own])
        answers = self._answers(self._hosts)
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        children = {}
        self._watcher = watcher
        for host, answer in answers.items():
            if answer["pids"] is None:
                raise _out_of_reach(host.session.host, contact.addresses)
            for index, place in enumerate(host.places):
                deliver, number = partial(_signal, host.session, index), briefings[place].number
                pid, cpus = answer["pids"][index], answer["cpus"][index]
                children[place] = Child(pid, host.session.host, deliver, number, cpus)
                host.children.append(children[place])
            watcher.watch(host.session.fd, partial(self._read, host))
            watcher.watch(host.session.error_fd, partial(self._pass_on_complaints, host.session))
        threading.Thread(target=self._pass_on_input, daemon=True).start()
        if signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
            signal.signal(signal.SIGTSTP, self._on_suspend)
        return [children[place] for place in sorted(children)]

    def tend(self, now: float) -> float | None:
        for host in self._hosts:
            is_doomed = all(child.killed for child in host.alive)
            patience_s = _SLOW_SECONDS if is_doomed else self._patience_s
            if host.alive and now - host.session.heard_at > patience_s:
                self._read(host)  # it may be this process that was held up
                if now - host.session.heard_at > patience_s:
                    self._lose(host, f"{host.session.host} was silent for {patience_s:g} s")
        return now + tether.BEAT_SECONDS

    def close(self) -> None:
        for host in self._hosts:
            host.session.close()

    def _connect(self) -> None:
        if self._hosts:
            return
        places: dict[str, list[int]] = {}
        for place, name in enumerate(self._options.places):
            places.setdefault(name, []).append(place)
        names = list(places)
        for first in range(0, len(names), _LOGINS_AT_ONCE):
            for name in names[first : first + _LOGINS_AT_ONCE]:
                self._hosts.append(self._log_in(name, places[name]))
            for host, hello in self._answers(self._hosts[first:]).items():
                if hello["version"] != tether.VERSION:
                    raise PhoenixError(
                        f"{host.session.host} has another version of Phoenix; "
                        "install the same version everywhere"
                    )
                host.hello = hello
                host.session.send(
                    do="prepare", options=asdict(host.options), stdin=0 in host.places
                )

    def _log_in(self, name: str, places: list[int]) -> _Host:
        try:
            session = Session(name, self._options)
        except OSError as error:
            raise UsageError(
                f"cannot run {self._options.ssh[0]} to reach {name}: {error.strerror}; "
                "install it, or name another command with --ssh"
            ) from None
        self._watcher.watch(session.fd, partial(session.read, self._watcher))
        self._watcher.watch(session.error_fd, partial(session.read_complaints, self._watcher))
        return _Host(session, replace(self._options, peers=len(places), places=[]), places)

    def _address_of(self, host: _Host) -> str | None:
        """Where ssh reached it, unless that means nothing to the others. None lets it choose."""
        server: str = host.hello["server"]
        hellos = [each.hello for each in self._hosts]
        if not is_loopback((server, 0)):
            return server
        if all(is_loopback((h["server"], 0)) and h["host"] == host.hello["host"] for h in hellos):
            return server
        seen = [hello["client"] for hello in hellos if not is_loopback((hello["client"], 0))]
        # Through a jump host, the others see its address rather than this machine's.
        is_here = host.hello["host"] == socket.gethostname()
        return next(filter(_is_ours, seen), None) if is_here else None

    def _answers(self, hosts: list[_Host]) -> dict[_Host, dict[str, Any]]:
        """The next news from each of `hosts`. Raises with the trouble of all that have any."""
        troubles: list[str] = []
        answers, began = {}, time.monotonic()
        waiting, is_usage = list(hosts), True
        while waiting:
            for key, _ in self._watcher.selector.select(tether.BEAT_SECONDS):
                key.data()
            for host in list(waiting):
                session, now = host.session, time.monotonic()
                # At a terminal, somebody may be typing a password.
                is_awaited = os.isatty(0) and not (session.is_greeted or troubles)
                if packet := next(session.packets(), None):
                    answers[host] = news = packet[2]
                    if "error" in news:
                        troubles.append(f"on {session.host}: {news['error']}")
                        is_usage &= news["usage"]
                    self._pass_on_complaints(session)
                elif session.fd not in self._watcher.selector.get_map():
                    troubles.append(session.explain_end(self._watcher))
                    is_usage = False
                elif now - max(began, session.heard_at) > self._patience_s and not is_awaited:
                    silence = f"no answer within {self._patience_s:g} s (see --dead-after)"
                    troubles.append(f"cannot reach {session.host}: {silence}")
                    is_usage = False
                else:
                    if now - began > _SLOW_SECONDS:
                        self._say(f"waiting for {session.host}")
                    continue
                waiting.remove(host)
        if troubles:
            for trouble in troubles[:-1]:
                self._say(trouble)
            raise (UsageError if is_usage else PhoenixError)(troubles[-1])
        return answers

    def _read(self, host: _Host) -> None:
        host.session.read(self._watcher)
        for stream, index, body in host.session.packets():
            if stream != tether.NEWS:
                self._watcher.on_data(host.children[index], stream, body)
            elif "fed" in body:
                self._fed.release()
            else:
                child = host.children[body["exited"]]
                child.returncode = body["returncode"]
                self._watcher.on_exit(child)
        if host.alive and host.session.fd not in self._watcher.selector.get_map():
            self._lose(host, host.session.explain_end(self._watcher))

    def _lose(self, host: _Host, reason: str) -> None:
        """Its agent, if that lives, kills the peers when it notices."""
        host.session.close()
        with contextlib.suppress(KeyError):
            self._watcher.selector.unregister(host.session.fd)
        for child in host.alive:
            child.lost, child.returncode = reason, 1
            self._watcher.on_exit(child)

    def _pass_on_complaints(self, session: Session) -> None:
        session.read_complaints(self._watcher)
        while session.complaints:
            self._say(f"{session.host}: {session.complaints.popleft()}")

    def _pass_on_input(self) -> None:
        """A piece at a time, so that input which nobody reads does not pile up over there."""
        # Blocked, SIGTTIN turns a read in the background into an error rather than a stop.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTTIN, signal.SIGTSTP))
        session = self._hosts[0].session
        while True:
            try:
                select.select([0], [], [])
                data = os.read(0, _INPUT_BYTES)
            except OSError:
                if os.isatty(0):
                    time.sleep(tether.BEAT_SECONDS)
                    continue
                data = b""
            session.send(do="input", data=data.decode("latin-1"))
            if not data:
                return
            self._fed.acquire()

    def _on_suspend(self, *_: object) -> None:
        """Ctrl-Z is no loss."""
        for host in self._hosts:
            host.session.send_now(do="wait")
        os.kill(os.getpid(), signal.SIGSTOP)


def _signal(session: Session, index: int, number: int) -> None:
    session.send(do="signal", index=index, name=signal.Signals(number).name)


def _is_ours(host: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as handle:
            handle.bind((host, 0))
    except OSError:
        return False
    return True


def _out_of_reach(host: str, addresses: list[Address]) -> Exception:
    if not accepting(addresses):
        return JobOver("the job ended before it could be joined")
    places = ", ".join(map(show_address, addresses))
    hint = "check the firewalls between them"
    if all(map(is_loopback, addresses)):
        hint = "start the job with --listen 0.0.0.0 to let other machines join"
    return JoinError(f"{host} cannot reach the job at {places}; {hint}")
