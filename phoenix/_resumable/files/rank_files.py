"""A rank's files and stdin, as the rest of a resumable job uses them.

Values called `Plain` are stored in checkpoints. docs/design/resumable-files.md gives their forms.
"""

import builtins
import fcntl
import io
import json
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Final, TypeAlias

from phoenix._resumable.files import journal, stdin, undo
from phoenix._resumable.files.call_log import CallPlayer
from phoenix._resumable.files.callers import unwatched as unwatched
from phoenix._resumable.files.journal import START, UndoJournal, names_in
from phoenix._resumable.files.libraries import LibraryPatches
from phoenix._resumable.files.mpi_io import JournaledStorage
from phoenix._resumable.files.open_files import FILE_TYPES, RAW_FILE, OpenFileTable, layers_of
from phoenix._resumable.files.operations import (
    FileOperations,
    place_of,
    size_and_time,
    tail_checksum,
)
from phoenix._resumable.files.patches import FilePatches
from phoenix.errors import CheckpointError
from phoenix.mpi._io import storage

Plain: TypeAlias = Any  # None, bool, int, float, str, bytes, and lists and str-keyed dicts of them

ROLL_BACK_PHASES: Final = 4
_FORMAT: Final = 1
_FINISHED: Final = "finished"  # in the checkpoint folder; it holds the id of the run
_STREAMS: Final = ("__stdin__", "__stdout__", "__stderr__", "stdin", "stdout", "stderr")


class RankFiles:
    """Watches the files of this process, which runs one rank.

    `remember` tells all peers a fact about the rank, and `notes` has those from earlier processes.
    With `scratch`, all changes go to a mirror tree in `scratch`/files.
    """

    def __init__(
        self,
        *,
        run: str,
        rank: int,
        notes: dict[str, Plain],
        remember: Callable[[str, Plain], None],
        say: Callable[[str], None],
        is_own_code: Callable[[str], bool],
        has_stdin: bool,
        checkpoint_dir: str | None,
        scratch: str | None = None,
    ) -> None:
        self.stdin_reads, self.stdin_place = 0, ""
        self._run, self._rank, self._notes, self._has_stdin = run, rank, dict(notes), has_stdin
        self._pid = os.getpid()
        self._remember, self._say = self._unless_forked(remember), self._unless_forked(say)
        self._checkpoint_dir = checkpoint_dir and os.path.abspath(checkpoint_dir)
        scratch = scratch and os.path.realpath(scratch)
        self._journal = UndoJournal(run, rank, os.getcwd(), scratch, self._announce_folders)
        self._operations = FileOperations(self._journal, scratch, self._say, is_own_code)
        self._table = OpenFileTable(self._operations)
        self._announced: list[str] = []
        self._replay_prefix = f"{_replay_prefix(run)}{rank}-"

    @property
    def unrepeatable(self) -> str | None:
        """The first thing that the live program did which a replay could not hold back.

        A log that has overflowed counts too, but only until a new log begins.
        """
        loss = self._operations.recorder.first_loss
        overflow = loss and f"{loss}, changed more files than can be recorded for a replay"
        return self._operations.unrepeatable or overflow or self._operations.recorder.lost_read

    @unrepeatable.setter
    def unrepeatable(self, value: str | None) -> None:
        self._operations.unrepeatable = value

    @property
    def cure(self) -> str:
        """What the user can do about `unrepeatable`."""
        if self.unrepeatable == self._operations.recorder.lost_read:
            return "before the loop, open that file only with MODE_RDONLY, or read it in the loop"
        return "do that inside the loop or after it, and close any file within one iteration"

    @property
    def queries(self) -> int:
        """How often the program has looked at the file system with `stat`, `listdir` and so on."""
        return self._operations.queries

    @unwatched()
    def install(self) -> None:
        """Patch the process. Call this before the program or its libraries are imported."""
        self._operations.own_files.update(_writable_files().values())
        raw = stdin.RecordedStdin(
            self._notes if self._rank == 0 or self._has_stdin else {"stdin.0": b""},
            self._remember,
            is_connected=self._has_stdin,
            on_overflow=lambda: self._operations.cannot_repeat("read more stdin than can be kept"),
        )
        open_stdin = partial(stdin.counting_stdin, raw, self._count_stdin_read)
        vars(sys)["__stdin__"] = sys.stdin = open_stdin()
        builtins.input = stdin.read_line
        FilePatches(self._operations, self._table, open_stdin).install()
        LibraryPatches(self._operations, self._table).install()
        storage.install(JournaledStorage(self._operations, self._table))

    def warn_of_commands(self, is_in_loop: Callable[[], bool]) -> None:
        """In a rehearsal, warn of each line that runs a command while `is_in_loop` holds."""
        self._operations.is_in_rehearsed_loop = is_in_loop

    @unwatched()
    def roll_back(self, saved: Plain | None, phase: int) -> None:
        """Put the files back to a checkpoint, or with None to the beginning.

        Every rank calls this for each phase, with a barrier after each. In phase 0 the ranks check
        the journal folders. In phase 1 each folder is undone by one rank that has used it, since
        another's host may not see the files. In phase 2 any rank undoes the usual folder if none
        knew that it had used it. In phase 3 all check the result.
        """
        _check_format(saved)
        epoch, described = (saved["epoch"], saved["journals"]) if saved else (START, {})
        if phase == 0:
            self._journal.epoch = epoch
            for folder in _known_folders(self._run, self._notes, self._checkpoint_dir, self._rank):
                self._journal.folders.setdefault(folder, {})
            if saved and os.path.isdir(saved["home"]):
                self._journal.home = saved["home"]
            for folder, each in described.items():
                undo.check_history(folder, epoch, self._rank, each)
                self._journal.folders[folder] = dict.fromkeys(filter(None, [each["file"]]))
            for place, (length, checksum) in saved["tails"].items() if saved else ():
                _check_contents([place, *self._journal.pre_images(place)], length, checksum)
            _remove_temporary(self._replay_prefix)
        is_real = not self._operations.is_rehearsal
        try:
            used, usual = set(self._journal.folders), {self._journal.usual_folder}
            for folder in sorted({0: used | usual, 1: used, 2: usual}.get(phase, ())):
                if phase == 0:
                    undo.remove_tree(f"{folder}/claim")
                elif _claim(folder) and (kept := undo.undo(folder, epoch)) and is_real:
                    goal = "the checkpoint" if saved else "the beginning"
                    self._say(f"files were put back to {goal}; what was removed is in {kept}")
        except OSError as error:
            raise CheckpointError(
                f"the job's files cannot be put back: {error}; remove the cause, and resume"
            ) from error
        if phase == 3 and saved:
            for place, (length, checksum) in saved["tails"].items():
                _check_contents([place], length, checksum)

    @unwatched()
    def begin_replay(self, log: Plain) -> None:
        """Hold back all changes from now on, and answer the program's calls from `log`."""
        _check_format(log)
        if not self._operations.overlay:
            self._operations.hold_back(self._replay_prefix)
        self._operations.player = CallPlayer(log)

    def peek_log(self) -> Plain:
        """Return what has been recorded since the start, the last jump or the last `take_log`."""
        return self._operations.recorder.as_plain()

    def take_log(self) -> Plain:
        """Return the same as `peek_log`, and begin a new log."""
        log = self.peek_log()
        self._operations.new_log()
        return log

    @unwatched()
    def save(self, number: int) -> Plain:
        """Flush and describe the open files, and begin epoch `number`. May raise OSError."""
        operations, view = self._operations, self._operations.live_view
        with self._journal.ending_epoch(number):
            described = self._table.save()
        # A checksum is only for files that grow. Another rank may yet flush into any other.
        growing = dict.fromkeys(operations.appended, True)
        for each in described:
            if each["path"] and each["flags"] & os.O_ACCMODE:
                is_at_end = each["layers"] == 3 and each["options"]["mode"][0] in "wx"
                growing[each["path"]] = is_at_end or bool(each["flags"] & os.O_APPEND)
        tails: dict[str, list[Any]] = {}
        for path, has_checksum in growing.items():
            with suppress(OSError):  # the path may no longer lead to a file
                place = os.path.realpath(view.locate(path))
                is_ours = view.visible(place) != place or not operations.is_rehearsal
                if is_ours and (length := journal.describe(place).get("length")) is not None:
                    tails[place] = [length, tail_checksum(place, length) if has_checksum else None]
        lengths = {place: length for place, (length, _) in tails.items()}
        inputs = operations.inputs.items()
        return {
            "format": _FORMAT,
            "rank": self._rank,
            "epoch": number,
            "home": self._journal.home,
            "cwd": view.visible(os.getcwd()),
            "journals": self._journal.begin_epoch(number, lengths),
            "open": described,
            "tails": tails,
            "appended": list(operations.appended),
            "inputs": {path: seen for path, seen in inputs if size_and_time(path) == seen},
        }

    @unwatched()
    def forget_before(self, number: int) -> None:
        """Drop the undo data that only checkpoints older than `number` need."""
        with suppress(OSError):  # the next call carries on
            self._journal.forget_before(number)

    @unwatched()
    def jump(self, saved: Plain, *, is_last: bool) -> None:
        """Make the replay's open files be the checkpoint's. With `is_last`, go live."""
        operations = self._operations
        self._table.flush_to_stand_ins()
        operations.hold_back(None if is_last else self._replay_prefix)
        operations.player = CallPlayer(None)
        operations.new_log()
        operations.appended = dict.fromkeys(saved["appended"])
        operations.inputs = dict(saved["inputs"])
        try:
            # A rank on a host that lacks the starting directory has started in another.
            operations.enter_folder(
                self._journal.home if saved["cwd"] == saved["home"] else saved["cwd"]
            )
        except OSError as error:
            raise CheckpointError(
                f"the working directory {saved['cwd']} cannot be entered ({error.strerror}); put "
                "it back, or start the job afresh"
            ) from None
        self._table.jump(saved["open"])

    def reference_to(self, value: object) -> Plain | None:
        """After `save`, return a reference to a file object, or None if it cannot be restored."""
        if not issubclass(type(value), io.IOBase):
            return None
        if reference := self._table.reference_to(value):
            return reference
        with suppress(ValueError, AttributeError):  # a layer has been detached
            for name in _STREAMS:
                for depth, layer in enumerate(layers_of(getattr(sys, name))):
                    if layer is value:
                        return ["stream", name, depth]
            layers = layers_of(value)
            raw = layers[0]
            is_plain = type(value) in (*FILE_TYPES, io.FileIO) and isinstance(raw, RAW_FILE)
            if is_plain and (raw.closed or raw.name == os.devnull):
                label = raw.name if isinstance(raw.name, str | bytes | int) else str(raw.name)
                mode = getattr(value, "mode", raw.mode)
                return ["closed" if raw.closed else "null", label, mode, len(layers)]
        return None

    @unwatched()
    def resolve(self, reference: Plain) -> object:
        """After `jump`, return the object for a result of `reference_to`."""
        kind, *details = reference
        if kind == "open":
            return self._table.resolve(*details)
        if kind == "stream":
            layers = layers_of(getattr(sys, details[0]))
            return layers[min(details[1], len(layers) - 1)]
        name, mode, layer_count = details
        descriptor = os.open(os.devnull, os.O_RDWR)
        file = open(descriptor, mode, buffering=0 if layer_count == 1 else -1)  # noqa: SIM115
        layers_of(file)[0].name = name
        if kind == "closed":
            file.close()
        return file

    @unwatched()
    def refusal(self) -> str | None:
        """Say why no checkpoint can be taken now, if there is a reason."""
        tracked = {entry.descriptor: entry for entry in self._table.open_now()}
        places = {place_of(descriptor) for descriptor in (1, 2)} | self._operations.own_files
        for descriptor, place in _writable_files().items():
            if descriptor in tracked or place in places:
                continue
            if not place.startswith("/dev/") and not self._operations.is_ignored(place):
                return (
                    f"{self._operations.view.visible(place)} is open for writing through a library "
                    "or a memory map, so it cannot be put back to a checkpoint; open and close it "
                    "within one iteration, or write it with Python's open()"
                )
        return None

    @unwatched()
    def can_reopen(self, descriptor: int) -> bool:
        """Whether a jump would give this descriptor its file again."""
        return descriptor in self._table.by_descriptor and place_of(descriptor) is not None

    def _unless_forked(self, function: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            if os.getpid() == self._pid:
                with unwatched():
                    function(*arguments)

        return call

    def _count_stdin_read(self) -> None:
        self.stdin_reads += 1
        self.stdin_place = self._operations.place()

    def _announce_folders(self) -> None:
        """Record where the journal folders are, before the first use of a new one."""
        # Another host's temporary folder stays listed, to be undone if the rank returns there.
        elsewhere = filter(journal.is_temporary, self._notes.get("journals", ()))
        if (folders := sorted({*self._journal.folders, *elsewhere})) == self._announced:
            return
        self._remember("journals", folders)
        if self._checkpoint_dir:
            os.makedirs(place := f"{self._checkpoint_dir}/files", exist_ok=True)
            with open(temporary := journal.temporary_in(place), "w", encoding="ascii") as file:
                json.dump(folders, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, f"{place}/{self._run}.{self._rank}")
        self._announced = folders


@unwatched()
def missing_files(saved: Plain | None, notes: dict[str, Plain]) -> str | None:
    """Name the first of a rank's files that this host does not see, if there is one.

    A journal folder has the run's id in its name and a random token from each checkpoint, so a
    host that sees it shares the disk.
    """
    described = saved["journals"] if saved else {}
    for folder, each in described.items():
        if saved and not undo.has_token(folder, saved["epoch"], saved["rank"], each):
            return f"{each['file'] or os.path.dirname(folder)}, where the rank writes"
    folders = {*described, *notes.get("journals", ())}
    for folder in sorted(folders):
        if not journal.is_temporary(folder) and not os.path.isdir(folder):
            return f"{os.path.dirname(folder)}, where the rank writes"
    places = [epoch for folder in folders for _, epoch in journal.epochs(folder)]
    # The journal may be on a shared disk although a folder below it is a mount of this host's own.
    for path, (length, _) in saved["tails"].items() if saved else ():
        name = journal.key_of(path) + (".data" if length else "")
        if not any(map(os.path.exists, [path, *(f"{place}/{name}" for place in places)])):
            return f"{path}, which the rank writes"
    for path, seen in saved["inputs"].items() if saved else ():
        key = journal.key_of(os.path.realpath(path))
        is_written = any(os.path.exists(f"{place}/{key}") for place in places)
        if not is_written and size_and_time(path) != seen:
            return f"{path}, which the rank reads"
    return None


@unwatched()
def finish(run: str, notes: dict[str, Plain], checkpoint_dir: str | None) -> None:
    """Remove the undo data of a job, once all its ranks have finished. Ranks share that data."""
    folders = _known_folders(run, notes, checkpoint_dir, None)
    if checkpoint_dir and folders:
        with suppress(OSError), open(f"{checkpoint_dir}/{_FINISHED}", "wb") as file:
            file.write(run.encode())
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    _remove_temporary(_replay_prefix(run))
    if checkpoint_dir:
        for name in names_in(place := f"{checkpoint_dir}/files"):
            if name.startswith(f"{run}."):
                undo.remove_tree(f"{place}/{name}")
        with suppress(OSError):
            os.rmdir(place)


def has_finished(run: str, checkpoint_dir: str | None) -> bool:
    """Whether the job has finished, so that its files can no longer go back to its checkpoints."""
    with suppress(OSError), open(f"{checkpoint_dir}/{_FINISHED}", "rb") as file:
        return checkpoint_dir is not None and file.read() == run.encode()
    return False


def _known_folders(
    run: str, notes: dict[str, Plain], checkpoint_dir: str | None, rank: int | None
) -> list[str]:
    """Return the journal folders that exist here, of one rank or of all."""
    folders = set(notes.get("journals", ()))
    for name in names_in(f"{checkpoint_dir}/files") if checkpoint_dir else ():
        if name == f"{run}.{rank}" or (rank is None and name.startswith(f"{run}.")):
            with suppress(FileNotFoundError):
                folders.update(journal.read(f"{checkpoint_dir}/files/{name}"))
    name = journal.UNDO_PREFIX + run
    return [each for each in folders if os.path.basename(each) == name and os.path.isdir(each)]


def _claim(folder: str) -> bool:
    """Whether this rank is the first to ask, and so the one to undo the folder."""
    try:
        os.mkdir(f"{folder}/claim")
    except (FileExistsError, FileNotFoundError):
        return False
    return True


def _check_contents(versions: list[str], length: int, checksum: int | None) -> None:
    """Raise unless some version of a file, whose path comes first, begins as the job wrote it."""
    long_enough = [each for each in versions if journal.describe(each).get("length", 0) >= length]
    if not long_enough:
        undo.check_length(versions[0], length)
    if length and checksum not in (None, *(tail_checksum(each, length) for each in long_enough)):
        raise CheckpointError(
            f"{versions[0]} no longer holds what the job had written by the checkpoint; put the "
            "file back, or start the job afresh"
        )


def _check_format(value: Plain) -> None:
    if value and value["format"] > _FORMAT:
        raise CheckpointError("the checkpoint is from a newer Phoenix; resume it with that release")


def _replay_prefix(run: str) -> str:
    return f"phoenix-replay-{run}-"


def _remove_temporary(prefix: str) -> None:
    """Remove the overlays that killed replays have left on this host."""
    with suppress(OSError):
        for name in os.listdir(folder := tempfile.gettempdir()):
            if name.startswith(prefix):
                shutil.rmtree(f"{folder}/{name}", ignore_errors=True)


def _writable_files() -> dict[int, str]:
    """Return the place of each named regular file that this process has open for writing."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            is_written = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            is_file = descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode)
            if is_written and is_file and (place := place_of(descriptor)):
                found[descriptor] = place
    return found
