"""Deciding whether a launcher starts a job or joins one, and getting ready to."""

import contextlib
import math
import os
import shlex
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from phoenix._address import Address, show_address
from phoenix._cli import addresses as net
from phoenix._cli import tether
from phoenix._cli.contact import Contact, as_address, ask_any, contact_of, token_for
from phoenix._cli.crew import Crew
from phoenix._cli.jobfile import FINISHED, RUNNING, JobFile, JobOver, Listing, new_job_id
from phoenix._cli.muster import muster
from phoenix._cli.options import Options
from phoenix._cli.script import Script, read_script
from phoenix._cli.slurm import Task, current_task
from phoenix._transport.token import check_token
from phoenix.errors import JoinError, UsageError

if TYPE_CHECKING:
    from phoenix._cli.discovery import Beacon

_POLL_SECONDS = 0.05


@dataclass
class Plan:
    script: Script
    listing: Listing
    file: JobFile | None = None
    first_id: int | None = None  # of this launcher's peers, if they are among the founders
    beacon: "Beacon | None" = None

    @property
    def contact(self) -> Contact:
        return contact_of(self.listing, self.file.path if self.file else None)


def make_plan(options: Options, crew: Crew, say: Callable[[str], None]) -> Plan:
    if options.join:
        return _join(options.join, options, say)
    script = read_script(options.command)
    task = current_task(os.environ)
    if options.job_file:
        plan = _found_or_join(JobFile(options.job_file), script, options, crew, task, say)
    elif options.discover:
        plan = _discover(options.discover, script, options, crew, say)
    else:
        if task and task.count > 1 and task.number == 0:
            say(f"each of the {task.count} tasks runs a job of its own; --job-file makes them one")
        plan = Plan(script, _new_listing(script, _new_token(), crew.listen()), first_id=0)
    if plan.first_id == 0 and options.min_peers > len(plan.listing.addresses):
        say(f"the job starts once it has {options.min_peers} peers")
    return plan


def _found_or_join(
    file: JobFile,
    script: Script,
    options: Options,
    crew: Crew,
    task: Task | None,
    say: Callable[[str], None],
) -> Plan:
    def decide(bound: list[Address] | None = None) -> dict[str, Any] | str:
        """A new job's listing, or else the state of the old one. The file is locked."""
        old = file.read()
        if old and file.is_live(old, bound or ()):
            return RUNNING
        if old and options.no_rerun and (old.state, old.digest) == (FINISHED, script.digest):
            return FINISHED
        new = _new_listing(script, _new_token(), bound or crew.listen())
        file.attend(new.id)
        file.write(new)
        return asdict(new)

    file.read()  # refuses a wrong path before a lock file is put beside it
    try:
        if task:
            own = crew.listen(net.host_toward(task.origin))
            decision, first_id = muster(file, task, script.digest, own, decide, say)
        else:
            with file.locked():
                decision, first_id = decide(), 0
    except OSError as error:
        raise UsageError(f"cannot write the job file {file.path}: {error.strerror}") from None
    if decision == FINISHED:
        raise JobOver(
            f"the job in {file.path} has already finished; remove that file to run it again"
        )
    if decision == RUNNING:
        crew.stop_listening()
        return Plan(script, _await_file(file, say), file)
    addresses = [(host, port) for host, port in decision["addresses"]]
    return Plan(script, Listing(**decision | {"addresses": addresses}), file, first_id)


def _discover(
    name: Address, script: Script, options: Options, crew: Crew, say: Callable[[str], None]
) -> Plan:
    from phoenix._cli.discovery import Beacon
    from phoenix._cli.election import Election

    if not os.environ.get("PHOENIX_TOKEN"):
        raise UsageError("--discover needs the same secret in PHOENIX_TOKEN for every launcher")
    token, quorum = _new_token(), math.ceil(options.min_peers / options.peers)
    election = Election(os.urandom(8).hex(), quorum, tether.patience_s(options.dead_after))
    beacon = Beacon(name, options.listen[0] if options.listen else None, token, election)
    addresses, is_new = beacon.find(crew.listen, say)
    return Plan(script, _new_listing(script, token, addresses), None, 0 if is_new else None, beacon)


def _new_token() -> str:
    if token := os.environ.get("PHOENIX_TOKEN"):
        check_token(token, origin="PHOENIX_TOKEN")
    return token or os.urandom(32).hex()


def _new_listing(script: Script, token: str, addresses: list[Address]) -> Listing:
    command = shlex.join([script.name, *script.arguments])
    return Listing(new_job_id(), token, addresses, socket.gethostname(), command, script.digest)


def _join(job: str, options: Options, say: Callable[[str], None]) -> Plan:
    script = read_script(options.command) if options.command else None
    if address := as_address(job):
        contact = _await_address(address, say)
        script = script or _fetch_script(contact, options)
        return Plan(script, _new_listing(script, contact.token, contact.addresses))
    file = JobFile(job)
    listing = _await_file(file, say)
    return Plan(script or _fetch_script(contact_of(listing, file.path), options), listing, file)


def _await_file(file: JobFile, say: Callable[[str], None]) -> Listing:
    while True:
        if listing := file.read():
            if listing.state != RUNNING:
                raise JobOver(f"the job in {file.path} has already {listing.state}")
            if net.accepting(listing.addresses):
                return listing
            if listing.host != socket.gethostname() and all(
                map(net.is_loopback, listing.addresses)
            ):
                raise JoinError(
                    f"the job in {file.path} listens only on the loopback of {listing.host}; "
                    "start it with --listen 0.0.0.0 to let other machines join"
                )
            places = ", ".join(map(show_address, listing.addresses))
            say(f"waiting for the job in {file.path}: nothing answers at {places}")
        else:
            say(f"waiting for a job to appear in {file.path}")
        time.sleep(_POLL_SECONDS)


def _await_address(address: Address, say: Callable[[str], None]) -> Contact:
    from phoenix._cli import job_client

    token = token_for(address)
    while not net.accepting([address]):
        say(f"waiting for a job to appear at {show_address(address)}")
        time.sleep(4 * _POLL_SECONDS)
    addresses = [address]
    # The peer at `address` may leave before ours have joined, so learn the others.
    with contextlib.suppress(OSError):
        peers = job_client.status(address, token)["peers"]
        addresses += [net.parse_address(peer["address"]) for peer in peers]
    return Contact(token, list(dict.fromkeys(addresses)), new_job_id())


def _fetch_script(contact: Contact, options: Options) -> Script:
    """--mpi4py comes with the program, which would otherwise run alone on the real mpi4py."""
    from phoenix._cli import job_client

    while addresses := contact.live_addresses():
        try:
            program, source = ask_any(
                addresses, lambda at: job_client.fetch_program(at, contact.token)
            )
            status = ask_any(addresses, lambda at: job_client.status(at, contact.token))
        except OSError:
            time.sleep(_POLL_SECONDS)
            continue
        if source is None:
            raise JoinError(f"the job does not hand out {program.name}; give PROGRAM and ARGS")
        options.mpi4py |= status["mpi4py"]
        return Script(program.name, tuple(program.arguments), source, on_disk=False)
    raise JobOver("the job ended before it could be joined")
