"""Keeps a launcher's job file, its entry in the registry and its beacon current."""

import contextlib
from collections.abc import Callable, Iterator

from phoenix._address import Address
from phoenix._cli import registry
from phoenix._cli.jobfile import RUNNING, JobFile
from phoenix._cli.rendezvous import Plan
from phoenix.errors import UsageError


class Publisher:
    """A running job needs neither file, so trouble with them is only worth a warning."""

    def __init__(self, plan: Plan, launcher: str, say: Callable[[str], None]) -> None:
        self._job_id = plan.listing.id
        self.addresses = plan.listing.addresses
        self._serial = plan.listing.serial
        self._beacon = plan.beacon
        self._say = say
        self._job_file = plan.file
        self._entry: JobFile | None = None
        self._ended = False
        with self._warning("`phoenix status` will need to be told which job this is"):
            self._entry = registry.register(launcher, plan.listing)

    def on_member(self) -> None:
        if self._job_file:
            self._each([self._job_file], lambda file: file.attend(self._job_id))

    def on_members(self, serial: int, addresses: list[Address]) -> None:
        if serial > self._serial and addresses:
            self._serial, self.addresses = serial, addresses
            if self._beacon:
                self._beacon.on_members(addresses)
        self._each(self._files, lambda file: file.note_members(self._job_id, serial, addresses))

    def on_end(self, state: str) -> None:
        if not self._ended:
            self._ended = True
            if self._beacon:
                self._beacon.on_end(state)
            self._each(self._files, lambda file: file.note_end(self._job_id, state))

    def on_desertion(self) -> None:
        if self._job_file and not self._ended:
            self._each([self._job_file], lambda file: file.note_desertion(self._job_id))

    def news_of_end(self) -> str | None:
        """How the job ended, if another launcher has written that down."""
        with contextlib.suppress(UsageError):
            listing = self._job_file.read() if self._job_file else None
            if listing and listing.id == self._job_id and listing.state != RUNNING:
                return listing.state
        return None

    def close(self) -> None:
        if self._entry:
            with contextlib.suppress(OSError):
                self._entry.remove()

    @property
    def _files(self) -> list[JobFile]:
        return [file for file in (self._job_file, self._entry) if file]

    def _each(self, files: list[JobFile], change: Callable[[JobFile], None]) -> None:
        for file in files:
            with self._warning(f"cannot keep {file.path} current"):
                change(file)

    @contextlib.contextmanager
    def _warning(self, effect: str) -> Iterator[None]:
        try:
            yield
        except (OSError, UsageError) as error:
            self._say(f"{effect}: {getattr(error, 'strerror', None) or error}")
