"""The job file: how to reach a job, kept current by all of its launchers.

The file is only ever replaced whole, so reading needs no lock. Writers lock byte 0 of a hidden
file beside it. A launcher with members also shares a lock on a byte named by the job's id, which
the kernel drops however the launcher ends. That shows life across hosts and containers, where
process ids mean nothing.
"""

import contextlib
import fcntl
import json
import os
import stat
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field, replace

from phoenix import _limits
from phoenix._address import Address, show_address
from phoenix._cli.bootstrap.addresses import first_accepting, parse_address
from phoenix.errors import PhoenixError, UsageError

FORMAT = 1
RUNNING = "running"
FINISHED = "finished"
FAILED = "failed"
STOPPED = "stopped"


class JobOver(Exception):
    """There is nothing left to join, which is nobody's fault."""


@dataclass(frozen=True)
class JobRecord:
    id: int  # tells apart the jobs that have used one file; positive
    token: str = field(repr=False)
    addresses: list[Address]
    host: str  # where the job began
    command: str  # for people
    digest: str  # of the program and its arguments
    state: str = RUNNING
    serial: int = -1  # of the membership that `addresses` shows


class JobFile:
    """Keep one for a path in each process: closing any descriptor drops the process's locks."""

    def __init__(self, path: str) -> None:
        self.path = os.path.realpath(path)
        self._lock_path = self.companion_path("lock")
        self._lock_fd: int | None = None

    def companion_path(self, ending: str) -> str:
        """The path of a hidden companion."""
        folder, name = os.path.split(self.path)
        return os.path.join(folder, f".{name}.{ending}")

    def read(self) -> JobRecord | None:
        """None if the file is missing or empty. Refuses other files, lest they be overwritten."""
        try:
            if not stat.S_ISREG(os.stat(self.path).st_mode):
                raise ValueError
            with open(self.path, "rb") as file:
                text = file.read()
            return self._parse(text) if text else None
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UsageError(f"cannot read the job file {self.path}: {error.strerror}") from None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise UsageError(f"{self.path} is not a job file; name another") from None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other launchers from changing the file. Needed for `write` and `is_attended`."""
        fcntl.lockf(self._lock(), fcntl.LOCK_EX, 1, 0)
        try:
            yield
        finally:
            fcntl.lockf(self._lock(), fcntl.LOCK_UN, 1, 0)

    def write(self, record: JobRecord) -> None:
        fields = {"format": FORMAT, **asdict(record)}
        fields["addresses"] = [show_address(address) for address in record.addresses]
        self.write_atomically(self.path, json.dumps(fields, indent=2) + "\n")

    def write_atomically(self, path: str, text: str) -> None:
        """Write this file or a companion, all at once and for this user alone."""
        draft = f"{self._lock_path}.{os.urandom(4).hex()}"
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                file.write(text)
            os.replace(draft, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise

    def hold_liveness_lock(self, job_id: int) -> None:
        """Vouch for the job for as long as this process lives."""
        fcntl.lockf(self._lock(), fcntl.LOCK_SH, 1, job_id)

    def is_liveness_lock_held(self, job_id: int) -> bool:
        """Whether another process attends. One that attends must not ask."""
        try:
            fcntl.lockf(self._lock(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, job_id)
        except (BlockingIOError, PermissionError):
            return True
        fcntl.lockf(self._lock(), fcntl.LOCK_UN, 1, job_id)
        return False

    def is_live(self, record: JobRecord, taken: Collection[Address] = ()) -> bool:
        """Call it locked. The addresses count too, as members need not know of this file.

        Those in `taken` are known to have passed to other processes.
        """
        addresses = [address for address in record.addresses if address not in taken]
        return record.state == RUNNING and (
            self.is_liveness_lock_held(record.id) or _has_peer(addresses, record.token)
        )

    def record_members(self, job_id: int, serial: int, addresses: list[Address]) -> None:
        with self.locked():
            if (record := self._running(job_id)) and serial > record.serial and addresses:
                self.write(replace(record, serial=serial, addresses=addresses))

    def record_end(self, job_id: int, state: str) -> None:
        with self.locked():
            if record := self._running(job_id):
                self.write(replace(record, state=state, token="", addresses=[]))

    def record_failure_if_abandoned(self, job_id: int) -> None:
        """This launcher's peers are gone, and did not see the end. Were they the last?"""
        self.close()
        with self.locked():
            if (record := self._running(job_id)) and not self.is_live(record):
                self.write(replace(record, state=FAILED, token="", addresses=[]))

    def close(self) -> None:
        if self._lock_fd is not None:
            os.close(self._lock_fd)
            self._lock_fd = None

    def remove(self) -> None:
        """Only for a path that no other job will use."""
        for path in (self.path, self._lock_path):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        self.close()

    def _running(self, job_id: int) -> JobRecord | None:
        record = self.read()
        return record if record and (record.id, record.state) == (job_id, RUNNING) else None

    def _lock(self) -> int:
        if self._lock_fd is None:
            self._lock_fd = os.open(self._lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        return self._lock_fd

    def _parse(self, text: bytes) -> JobRecord:
        fields = json.loads(text)
        if (version := fields.pop("format")) != FORMAT and "token" in fields:
            raise UsageError(
                f"the job file {self.path} has format {version} and this version of Phoenix reads "
                f"{FORMAT}; install the same version everywhere"
            )
        fields["addresses"] = [parse_address(address) for address in fields["addresses"]]
        record = JobRecord(**fields)
        kinds = type(record.id), type(record.serial), type(record.token)
        if kinds != (int, int, str) or not 0 < record.id < 1 << 31:
            raise ValueError
        return record


def _has_peer(addresses: list[Address], token: str) -> bool:
    """Another job may have taken over the ports of one that was killed."""
    while address := first_accepting(addresses):
        from phoenix._cli import job_client

        try:
            job_client.fetch_program(address, token, _limits.PROBE_SECONDS)
        except TimeoutError:
            return True  # a peer that holds the GIL
        except (OSError, PhoenixError):
            addresses = [other for other in addresses if other != address]
        else:
            return True
    return False


def new_job_id() -> int:
    """Small enough to be an offset in a lock, on any file system."""
    return 1 + (int.from_bytes(os.urandom(4)) >> 2)


def register_job(launcher: str, record: JobRecord) -> JobFile:
    """The caller keeps the entry current, and removes it."""
    entry = JobFile(os.path.join(_registry_folder(), f"{launcher}.json"))
    entry.hold_liveness_lock(record.id)
    entry.write(record)
    return entry


def local_jobs() -> dict[str, JobRecord]:
    """An entry for each running job, by path. Removes those that killed launchers left."""
    jobs: dict[str, JobRecord] = {}
    folder = _registry_folder()
    for name in sorted(name for name in os.listdir(folder) if name.endswith(".json")):
        entry = JobFile(os.path.join(folder, name))
        with contextlib.closing(entry), contextlib.suppress(UsageError):
            record = entry.read()
            if record is None:
                continue
            with entry.locked():
                is_held = entry.is_liveness_lock_held(record.id)
            if not is_held:
                entry.remove()
            elif record.state == RUNNING and not any(
                _is_same_job(record, j) for j in jobs.values()
            ):
                jobs[entry.path] = record
    return jobs


def _is_same_job(one: JobRecord, other: JobRecord) -> bool:
    """Launchers that join by address never learn the id, and two jobs may be given one token."""
    return one.token == other.token and (
        one.id == other.id or not set(one.addresses).isdisjoint(other.addresses)
    )


def _registry_folder() -> str:
    folder = os.environ.get("PHOENIX_REGISTRY") or os.path.join(
        os.environ.get("TMPDIR") or "/tmp", f"phoenix-{os.getuid()}"
    )
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    found = os.lstat(folder)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise UsageError(
            f"{folder} is not a folder that only this user can change; name one in PHOENIX_REGISTRY"
        )
    return folder
