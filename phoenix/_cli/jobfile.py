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
from phoenix._cli.addresses import accepting, parse_address
from phoenix.errors import PhoenixError, UsageError

FORMAT = 1
RUNNING = "running"
FINISHED = "finished"
FAILED = "failed"
STOPPED = "stopped"


class JobOver(Exception):
    """There is nothing left to join, which is nobody's fault."""


@dataclass(frozen=True)
class Listing:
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
        self._lock_path = self.beside("lock")
        self._lock_fd: int | None = None

    def beside(self, ending: str) -> str:
        """The path of a hidden companion."""
        folder, name = os.path.split(self.path)
        return os.path.join(folder, f".{name}.{ending}")

    def read(self) -> Listing | None:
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

    def write(self, listing: Listing) -> None:
        fields = {"format": FORMAT, **asdict(listing)}
        fields["addresses"] = [show_address(address) for address in listing.addresses]
        self.replace(self.path, json.dumps(fields, indent=2) + "\n")

    def replace(self, path: str, text: str) -> None:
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

    def attend(self, job_id: int) -> None:
        """Vouch for the job for as long as this process lives."""
        fcntl.lockf(self._lock(), fcntl.LOCK_SH, 1, job_id)

    def is_attended(self, job_id: int) -> bool:
        """Whether another process attends. One that attends must not ask."""
        try:
            fcntl.lockf(self._lock(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, job_id)
        except (BlockingIOError, PermissionError):
            return True
        fcntl.lockf(self._lock(), fcntl.LOCK_UN, 1, job_id)
        return False

    def is_live(self, listing: Listing, taken: Collection[Address] = ()) -> bool:
        """Call it locked. The addresses count too, as members need not know of this file.

        Those in `taken` are known to have passed to other processes.
        """
        addresses = [address for address in listing.addresses if address not in taken]
        return listing.state == RUNNING and (
            self.is_attended(listing.id) or _has_peer(addresses, listing.token)
        )

    def note_members(self, job_id: int, serial: int, addresses: list[Address]) -> None:
        with self.locked():
            if (listing := self._running(job_id)) and serial > listing.serial and addresses:
                self.write(replace(listing, serial=serial, addresses=addresses))

    def note_end(self, job_id: int, state: str) -> None:
        with self.locked():
            if listing := self._running(job_id):
                self.write(replace(listing, state=state, token="", addresses=[]))

    def note_desertion(self, job_id: int) -> None:
        """This launcher's peers are gone, and did not see the end. Were they the last?"""
        self.close()
        with self.locked():
            if (listing := self._running(job_id)) and not self.is_live(listing):
                self.write(replace(listing, state=FAILED, token="", addresses=[]))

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

    def _running(self, job_id: int) -> Listing | None:
        listing = self.read()
        return listing if listing and (listing.id, listing.state) == (job_id, RUNNING) else None

    def _lock(self) -> int:
        if self._lock_fd is None:
            self._lock_fd = os.open(self._lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        return self._lock_fd

    def _parse(self, text: bytes) -> Listing:
        fields = json.loads(text)
        if (version := fields.pop("format")) != FORMAT and "token" in fields:
            raise UsageError(
                f"the job file {self.path} has format {version} and this version of Phoenix reads "
                f"{FORMAT}; install the same version everywhere"
            )
        fields["addresses"] = [parse_address(address) for address in fields["addresses"]]
        listing = Listing(**fields)
        kinds = type(listing.id), type(listing.serial), type(listing.token)
        if kinds != (int, int, str) or not 0 < listing.id < 1 << 31:
            raise ValueError
        return listing


def _has_peer(addresses: list[Address], token: str) -> bool:
    """Another job may have taken over the ports of one that was killed."""
    while address := accepting(addresses):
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
