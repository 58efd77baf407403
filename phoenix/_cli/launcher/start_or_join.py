"""Decides whether a launcher starts a new job or joins one, before any peer is started.

The decision depends on --join, --job-file or --discover. Without any of them, the launcher starts a
job of its own.
"""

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
from phoenix._cli.bootstrap import addresses as net
from phoenix._cli.bootstrap.jobfile import (
    FINISHED,
    RUNNING,
    JobFile,
    JobOver,
    JobRecord,
    new_job_id,
)
from phoenix._cli.bootstrap.slurm import SlurmTask, current_task, rendezvous
from phoenix._cli.launcher.launch_config import decode_program
from phoenix._cli.launcher.process_group import ProcessGroup
from phoenix._cli.launcher.script import Script, read_script
from phoenix._cli.launcher.script_copy import place_script
from phoenix._cli.options import Options
from phoenix._cli.python_command import merge_flags
from phoenix._cli.running_job import JobContact, as_address, ask_any, contact_of, token_for
from phoenix._transport.token import check_token
from phoenix.errors import JoinError, UsageError

if TYPE_CHECKING:
    from phoenix._cli.bootstrap.dns_discovery import DnsDiscovery

_POLL_SECONDS = 0.05


@dataclass
class LaunchPlan:
    """The program that a launcher will run, and the job that its peers will start or join."""

    script: Script
    record: JobRecord
    file: JobFile | None = None
    # the id of this launcher's first peer, or None if its peers are joiners
    first_id: int | None = None
    discovery: "DnsDiscovery | None" = None

    @property
    def contact(self) -> JobContact:
        return contact_of(self.record, self.file.path if self.file else None)


def make_plan(options: Options, group: ProcessGroup, say: Callable[[str], None]) -> LaunchPlan:
    """Find or create the job, waiting if need be. For a new job, bind the founders' ports.

    Raises `JobOver` if the job has already ended.
    """
    if options.join:
        return _join(options.join, options, say)
    script = read_script(options.command)
    task = current_task(os.environ)
    if options.job_file:
        plan = _start_or_join(JobFile(options.job_file), script, options, group, task, say)
    elif options.discover:
        plan = _discover(options.discover, script, options, group, say)
    else:
        if task and task.count > 1 and task.number == 0:
            say(f"each of the {task.count} tasks runs a job of its own; --job-file makes them one")
        plan = LaunchPlan(script, _new_record(script, _new_token(), group.listen()), first_id=0)
    if plan.first_id == 0 and options.min_peers > len(plan.record.addresses):
        say(f"the job starts once it has {options.min_peers} peers")
    return plan


def _start_or_join(
    file: JobFile,
    script: Script,
    options: Options,
    group: ProcessGroup,
    task: SlurmTask | None,
    say: Callable[[str], None],
) -> LaunchPlan:
    """Join the job in the job file if it is live, and otherwise start a new job there.

    The choice is made under the file's write lock, so launchers that start together form one job.
    Under `srun`, one task chooses for all.
    """

    def decide(bound: list[Address] | None = None) -> dict[str, Any] | str:
        """Write a new job's record and return it, or else return the state of the existing job.

        The caller holds the write lock. `bound` lists the founders' addresses if they already
        listen.
        """
        old = file.read()
        if old and file.is_live(old, bound or ()):
            return RUNNING
        if old and options.no_rerun and old.state == FINISHED and script.has_digest(old.digest):
            return FINISHED
        new = _new_record(script, _new_token(), bound or group.listen())
        file.hold_liveness_lock(new.id)
        file.write(new)
        return asdict(new)

    file.read()  # refuses a wrong path before a lock file is put beside it
    try:
        if task:
            own = group.listen(net.host_toward(task.origin))
            decision, first_id = rendezvous(file, task, script.digest, own, decide, say)
        else:
            with file.locked():
                decision, first_id = decide(), 0
    except OSError as error:
        raise UsageError(f"cannot write the job file {file.path}: {error.strerror}") from None
    if decision == FINISHED:
        raise JobOver(
            f"the job in {file.path} has already finished; remove that file to run it again",
            FINISHED,
        )
    if decision == RUNNING:
        group.stop_listening()
        return LaunchPlan(script, _wait_for_job_file(file, say), file)
    addresses = [(host, port) for host, port in decision["addresses"]]
    return LaunchPlan(script, JobRecord(**decision | {"addresses": addresses}), file, first_id)


def _discover(
    name: Address, script: Script, options: Options, group: ProcessGroup, say: Callable[[str], None]
) -> LaunchPlan:
    """Start or join a job together with the other launchers behind a DNS name."""
    from phoenix._cli.bootstrap.dns_discovery import DnsDiscovery, FounderElection

    if not os.environ.get("PHOENIX_TOKEN"):
        raise UsageError("--discover needs the same secret in PHOENIX_TOKEN for every launcher")
    token, quorum = _new_token(), math.ceil(options.min_peers / options.peers)
    election = FounderElection(os.urandom(8).hex(), quorum, options.launcher_timeout_s)
    discovery = DnsDiscovery(name, options.listen[0] if options.listen else None, token, election)
    addresses, is_new = discovery.find(group.listen, say)
    return LaunchPlan(
        script, _new_record(script, token, addresses), None, 0 if is_new else None, discovery
    )


def _new_token() -> str:
    """Return PHOENIX_TOKEN if the user has set it, and otherwise a random token."""
    if token := os.environ.get("PHOENIX_TOKEN"):
        check_token(token, origin="PHOENIX_TOKEN")
    return token or os.urandom(32).hex()


def _new_record(script: Script, token: str, addresses: list[Address]) -> JobRecord:
    command = shlex.join([*(["-m", *script.runner] if script.runner else []), *script.command])
    return JobRecord(new_job_id(), token, addresses, socket.gethostname(), command, script.digest)


def _join(job: str, options: Options, say: Callable[[str], None]) -> LaunchPlan:
    """Wait for the job that --join names, and fetch its program if the user gave none."""
    script = read_script(options.command) if options.command else None
    if address := as_address(job):
        contact = _wait_for_address(address, say)
        script = script or _fetch_script(contact, options)
        return LaunchPlan(script, _new_record(script, contact.token, contact.addresses))
    file = JobFile(job)
    record = _wait_for_job_file(file, say)
    return LaunchPlan(script or _fetch_script(contact_of(record, file.path), options), record, file)


def _wait_for_job_file(file: JobFile, say: Callable[[str], None]) -> JobRecord:
    """Wait until the file describes a running job that accepts connections."""
    while True:
        if record := file.read():
            if record.state != RUNNING:
                raise JobOver(f"the job in {file.path} has already {record.state}", record.state)
            if net.first_accepting(record.addresses):
                return record
            if record.host != socket.gethostname() and all(map(net.is_loopback, record.addresses)):
                raise JoinError(
                    f"the job in {file.path} listens only on the loopback of {record.host}; "
                    "start it with --listen 0.0.0.0 to let other machines join"
                )
            places = ", ".join(map(show_address, record.addresses))
            say(f"waiting for the job in {file.path}: nothing answers at {places}")
        else:
            say(f"waiting for a job to appear in {file.path}")
        time.sleep(_POLL_SECONDS)


def _wait_for_address(address: Address, say: Callable[[str], None]) -> JobContact:
    """Wait until a peer listens at `address`, and return how to reach its job."""
    from phoenix._cli import job_client

    token = token_for(address)
    while not net.first_accepting([address]):
        say(f"waiting for a job to appear at {show_address(address)}")
        time.sleep(4 * _POLL_SECONDS)
    addresses = [address]
    # The peer at `address` may leave before this launcher's peers have joined, so learn the
    # addresses of the other members too.
    with contextlib.suppress(OSError):
        peers = job_client.status(address, token)["peers"]
        addresses += [net.parse_address(peer["address"]) for peer in peers]
    return JobContact(token, list(dict.fromkeys(addresses)), new_job_id())


def _fetch_script(contact: JobContact, options: Options) -> Script:
    """Download the program from the job, and add the job's way of running it to `options`.

    That is its interpreter flags and --mpi4py. Without the latter, an mpi4py program would import
    the real mpi4py and run alone.
    """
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
        script, flags = decode_program(source)
        options.interpreter_flags = merge_flags(flags, options.interpreter_flags)
        return script if options.peer_hosts else place_script(script)
    raise JobOver("the job ended before it could be joined")
