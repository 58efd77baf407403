"""Reaching a running job from outside."""

import contextlib
import os
import queue
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from phoenix._address import Address, show_address
from phoenix._cli.bootstrap.addresses import first_accepting, parse_address
from phoenix._cli.bootstrap.jobfile import RUNNING, JobFile, JobRecord, local_jobs
from phoenix._transport.token import check_token
from phoenix.errors import PhoenixError, UsageError

T = TypeVar("T")

# A peer that holds the GIL cannot answer, so after this long twice as many more are asked.
_STAGGER_SECONDS = 0.25
_STATUS_ATTEMPTS = 3
_ADDRESSES_SHOWN = 4


@dataclass(frozen=True)
class JobContact:
    token: str = field(repr=False)
    addresses: list[Address]
    job_id: int
    job_file: str | None = None

    def live_addresses(self) -> list[Address]:
        """Where the job is now, one that accepts connections first. Empty once it is over."""
        addresses = self.addresses
        if self.job_file:
            with contextlib.closing(JobFile(self.job_file)) as file:
                record = file.read()
            if record and (record.id, record.state) != (self.job_id, RUNNING):
                return []
            addresses = record.addresses if record else addresses
        first = first_accepting(addresses)
        return sorted(addresses, key=lambda address: address != first) if first else []


def contact_of(record: JobRecord, job_file: str | None) -> JobContact:
    return JobContact(record.token, record.addresses, record.id, job_file)


def as_address(job: str) -> Address | None:
    """The address that a JOB argument gives, or None if it names a file."""
    if "/" in job or os.path.exists(job) or not re.search(r":\d+$", job):
        return None
    try:
        return parse_address(job)
    except ValueError as error:
        raise UsageError(str(error)) from None


def token_for(address: Address) -> str:
    """For joining. A command that only asks leaves it to the job to refuse a weak token."""
    token = _given_token(address)
    check_token(token)
    return token


def _given_token(address: Address) -> str:
    if token := os.environ.get("PHOENIX_TOKEN"):
        return token
    raise UsageError(
        f"set PHOENIX_TOKEN to the token of the job at {show_address(address)}, "
        "or name its job file instead"
    )


def ask_any(addresses: list[Address], question: Callable[[Address], T]) -> T:
    """The first answer from any of `addresses`. With none, raises the most telling error."""
    outcomes: queue.SimpleQueue[tuple[T] | Exception] = queue.SimpleQueue()

    def ask(address: Address) -> None:
        try:
            outcomes.put((question(address),))
        except Exception as error:
            outcomes.put(error)

    unasked = addresses[::-1]
    errors: list[Exception] = []
    at_once = 1
    while len(errors) < len(addresses):
        for _ in range(min(at_once, len(unasked))):
            threading.Thread(target=ask, args=(unasked.pop(),), daemon=True).start()
        try:
            outcome = outcomes.get(timeout=_STAGGER_SECONDS if unasked else None)
        except queue.Empty:
            at_once *= 2
            continue
        at_once = 1
        if isinstance(outcome, tuple):
            return outcome[0]
        if isinstance(outcome, UsageError):
            raise outcome
        errors.append(outcome)
    raise max(errors, key=_error_priority, default=OSError("no peer is left"))


def _error_priority(error: Exception) -> tuple[bool, bool]:
    return isinstance(error, PhoenixError), not isinstance(error, ConnectionRefusedError)


def fetch_status(addresses: list[Address], token: str, topic: str) -> dict[str, Any]:
    """The job's status with its peers' "health", "load" or "stacks".

    Only the first peer that shows life gathers these, since it needs a link to every other.
    """
    from phoenix._cli import job_client

    for _ in range(_STATUS_ATTEMPTS):
        at, status = ask_any(addresses, lambda at: (at, job_client.status(at, token)))
        if status["recovering"]:
            break
        with contextlib.suppress(OSError):  # it has left, or fallen silent, in between
            return dict(job_client.inquire(at, token, topic))
    return status


class JobEnded(PhoenixError):
    pass


class JobUnresponsive(PhoenixError):
    pass


class Job:
    """A running job, as a command names it. It is followed as its peers come and go."""

    def __init__(self, name: str | None) -> None:
        variables = os.environ.get("PHOENIX_JOB_FILE") or os.environ.get("PHOENIX_JOIN")
        self.name = name or variables or _only_job()
        self._address = as_address(self.name)
        self._record: JobRecord | None = None
        self._answering: list[Address] = []  # at the last look

    @property
    def has_answered(self) -> bool:
        return bool(self._answering)

    def ask(self, topic: str) -> dict[str, Any]:
        """As `survey`."""
        answer = self._reach(lambda addresses, token: fetch_status(addresses, token, topic))
        self._answering = [
            parse_address(peer["address"])
            for peer in answer["peers"]
            if peer["state"] != "unresponsive"
        ]
        answer["peers"].sort(key=lambda peer: peer["id"])
        return answer

    def ask_any_peer(self, question: Callable[[Address, str], T]) -> T:
        """The first answer of any peer to `question(address, token)`."""
        return self._reach(lambda each, token: ask_any(each, lambda at: question(at, token)))

    def _reach(self, ask: Callable[[list[Address], str], T]) -> T:
        token, addresses = self._look_up()
        try:
            return ask(addresses, token)
        except OSError as error:
            self._look_up()  # it may have ended meanwhile
            if self._answering and isinstance(error, ConnectionRefusedError):
                raise JobEnded(f"the job at {self.name} has ended, or moved out of reach") from None
            places = ", ".join(map(show_address, addresses[:_ADDRESSES_SHOWN]))
            if len(addresses) > _ADDRESSES_SHOWN:
                places += f" or {len(addresses) - _ADDRESSES_SHOWN} more"
            if isinstance(error, TimeoutError):
                raise JobUnresponsive(
                    f"no peer answers at {places}: each is unresponsive, as it holds the GIL, is "
                    "stopped, or is out of reach"
                ) from None
            raise PhoenixError(f"no peer answers at {places}: {error.strerror or error}") from None

    def _look_up(self) -> tuple[str, list[Address]]:
        if self._address is not None:
            given, token = [self._address], _given_token(self._address)
        else:
            self._record = self._read_record()
            given, token = self._record.addresses, self._record.token
        return token, list(dict.fromkeys([*self._answering, *given]))

    def _read_record(self) -> JobRecord:
        record, before = JobFile(self.name).read(), self._record
        if record is None:
            if before is None:
                raise PhoenixError(f"there is no job in {self.name}")
            return before  # a launcher that leaves takes its entry in the registry with it
        if before is not None and record.id != before.id:
            raise JobEnded(f"the job in {self.name} has ended, and another has begun")
        if record.state != RUNNING:
            raise JobEnded(f"the job in {self.name} has {record.state}")
        return record


def _only_job() -> str:
    try:
        jobs = local_jobs()
    except OSError as error:
        raise PhoenixError(f"cannot list this user's jobs: {error}; give JOB") from None
    if not jobs:
        raise PhoenixError("this user runs no job on this machine; for one elsewhere, give JOB")
    if len(jobs) > 1:
        choices = "".join(f"\n  {path}  {record.command}" for path, record in jobs.items())
        raise UsageError(f"this user runs {len(jobs)} jobs here; give one as JOB:{choices}")
    return next(iter(jobs))
