"""Saves a job's state as the files of a checkpoint, and loads it back.

Each peer's state goes into a file of its own, `part-N`. The file `record` holds an index of those
parts, and `results_files.py` adds the result log. docs/design/checkpoint-format.md gives the
layout. Every function here blocks on the disk.
"""

import io
import struct
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import msgpack

from phoenix import _codec as codec
from phoenix._codec import user_classes
from phoenix._protocol import messages as m
from phoenix._protocol.checkpoint_messages import CheckpointSettings, Manifest, Part
from phoenix._protocol.recovery_plan import RecoveryPlan
from phoenix._protocol.roster import Program
from phoenix._space.vpset import SPACE, VpSet
from phoenix._storage import results_files
from phoenix._storage.checkpoint_folder import CheckpointFolder, StoredCheckpoint
from phoenix._storage.checkpoint_format import PartChecksum, flatten, regroup
from phoenix._storage.result_log import ResultLog
from phoenix._storage.state_blocks import Block, plain_signature
from phoenix.errors import CheckpointError, ProtocolError

_INDEX_FILE = "record"  # in format 1, the result log follows the index in this file


def write_part(checkpoints: CheckpointFolder, name: str, part: int, blocks: Iterable[Block]) -> Any:
    """Write one peer's state into the draft `name`, and return a receipt for `commit`."""
    checksum = checkpoints.write_part(name, _part_file(part), flatten(blocks))
    return checksum, user_classes.known_field_names()


def commit(
    checkpoints: CheckpointFolder,
    name: str,
    manifest: Manifest,
    program: Program,
    results: dict[str, PartChecksum],
    receipts: dict[int, Any],
    settings: CheckpointSettings,
) -> None:
    """Write the index, and commit the draft `name`.

    `results` lists the files of the result log. `receipts` has what `write_part` returned for each
    part.
    """
    parts = {number: (part.vps, part.size_bytes) for number, part in manifest.parts.items()}
    index = plain_signature(manifest.signature), manifest.is_open, manifest.manual, parts
    files = {_part_file(part): checksum for part, (checksum, _) in receipts.items()} | results
    files[_INDEX_FILE] = checkpoints.write_part(name, _INDEX_FILE, flatten([codec.encode(index)]))
    summary = {
        "program": program.name,
        "digest": program.digest,
        "arguments": list(program.arguments),
        "number": manifest.number,
        "calls": manifest.call,
        "modules": None if program.modules is None else dict(program.modules),
        "versions": dict(program.versions),
        "run": settings.run,
        "first_run": settings.first_run,
        "inherited_calls": settings.inherited_calls,
        "round": manifest.round,
        "time": time.time(),
        "fields": {cls: names for _, each in receipts.values() for cls, names in each.items()},
    }
    checkpoints.commit(name, summary, files)


def find(
    plan: RecoveryPlan, settings: CheckpointSettings, program: Program, warn: Callable[[str], None]
) -> None:
    """Point the recovery plan at the job's newest intact checkpoint on disk, if there is one.

    A checkpoint of another run will do only if `--resume` starts from it, or has done so. Raises
    CheckpointError if that one is of another program or other arguments, unless that is allowed.
    """
    if settings.folder is None or not (settings.resume or plan.on_disk):
        return
    checkpoints = CheckpointFolder(settings.folder)
    stored = checkpoints.newest(warn)
    if stored is None:
        return
    path = str(checkpoints.folder / stored.name)
    saved, manifest, _ = read_header(checkpoints, stored)
    may_be_foreign = settings.resume and all(path <= first for first in plan.on_disk[:1])
    if stored.summary.get("run") != settings.run and not may_be_foreign:
        return
    if not saved.matches(program):
        with _rejecting_malformed(path):
            _check_fields(path, stored.summary.get("fields", {}) if settings.allow_changed else {})
        _check_changes(path, saved, program, settings.allow_changed, warn)
    for name, now, then in program.differing_versions(saved):
        warn(f"{path} was written with {name} {then}, and this job has {now}")
    plan.read_from_disk(manifest, (stored.name, stored.parts))
    first_run = str(stored.summary.get("first_run", ""))
    if first_run.isalnum():  # it becomes part of a file's name
        plan.first_run = first_run
    with _rejecting_malformed(path):
        plan.inherited_calls = int(stored.summary.get("inherited_calls", manifest.call + 1))
    plan.on_disk = [min([path, *plan.on_disk[:1]]), path]


def _check_changes(
    path: str, saved: Program, program: Program, are_allowed: bool, warn: Callable[[str], None]
) -> None:
    """Name what has changed since a checkpoint: in a warning if allowed, or else in an error."""
    changed = [program.name] if saved.digest != program.digest else []
    changed += saved.differing_modules(program)
    changed += ["the arguments"] if saved.arguments != program.arguments else []
    changes = ", ".join(changed)
    if not are_allowed:
        now = "" if str(saved) == str(program) else f", and this job runs {program}"
        raise CheckpointError(
            f"{path} is a checkpoint of {saved}{now}; what differs: {changes}; resume it with the "
            "same program and arguments, give --resume --allow-changed to go on regardless, or "
            "give another --checkpoint-dir"
        )
    warn(f"changed since {path}: {changes}; what was computed before it is not computed again")


def _check_fields(path: str, saved: user_classes.FieldNames) -> None:
    """Refuse a dataclass whose saved values would go into other fields than they came from.

    A class that `main` defines does not exist yet, so `load` has the codec check it later.
    """
    for name, then in saved.items():
        now = user_classes.present_field_names(name) or []
        if complaint := user_classes.moved_fields(name, then, now):
            raise CheckpointError(f"{path} {complaint}")


def read_header(
    checkpoints: CheckpointFolder, stored: StoredCheckpoint
) -> tuple[Program, Manifest, datetime]:
    """Return the program that wrote a checkpoint, the checkpoint's description, and its time."""
    summary = stored.summary
    with _rejecting_malformed(str(checkpoints.folder / stored.name)):
        modules = summary.get("modules")
        program = Program(
            str(summary["program"]),
            summary["digest"][:],
            tuple(map(str, summary["arguments"])),
            None if modules is None else _pairs(modules),
            _pairs(summary.get("versions", {})),
        )
        written = datetime.fromtimestamp(summary.get("time", 0)).astimezone()
        signature, is_open, manual, index = codec.decode(
            *next(_read_values(checkpoints, stored, _INDEX_FILE))
        )
        saved_parts = {int(number): Part(*part) for number, part in index.items()}
        sets = [part.vps for part in saved_parts.values()]
        if sum(vps.size for vps in sets) != SPACE or VpSet.union_of(sets) != VpSet.all():
            raise ValueError("its parts do not tile the space")
        number, calls = int(summary["number"]), int(summary["calls"])
        manifest = Manifest(number, calls, m.Signature(*signature), is_open, manual, saved_parts)
        manifest.round = int(summary.get("round", 0))
    return program, manifest, written


def read_state(
    checkpoints: CheckpointFolder, stored: StoredCheckpoint, manifest: Manifest
) -> Iterator[Block]:
    """Yield the encoded state of all the peers."""
    for part in manifest.parts:
        yield from _read_values(checkpoints, stored, _part_file(part))


def kind_of(block: Block) -> Any:
    """Return the first item of the tuple in a block, such as "store", without decoding the rest."""
    unpacker = msgpack.Unpacker(io.BytesIO(block[0]))
    unpacker.read_array_header()
    return unpacker.unpack()


def read_progress(
    checkpoints: CheckpointFolder, stored: StoredCheckpoint, manifest: Manifest
) -> tuple[float | None, tuple[int, int] | None]:
    """Check every byte of a checkpoint, and say how far its job-wide call had got.

    Returns the fraction of the call's results that were in, and the fewest and most steps that any
    unfinished rank had taken. Either may be None. No value of the program is built.
    """
    signature, weight, steps = manifest.signature, 0, []
    with _rejecting_malformed(str(checkpoints.folder / stored.name)):
        for file in _INDEX_FILE, *results_files.in_order(stored.parts):
            deque(checkpoints.read_part(stored, file), maxlen=0)
        for block in read_state(checkpoints, stored, manifest):
            kind = kind_of(block)
            if kind == "reports":
                weight += sum(report[1] for report in _undecoded_list(block))
            elif kind == "items" and signature.name == "run_ranks":
                steps += [int(rank[2]) for rank in _undecoded_list(block)]
        done = weight / signature.total if signature.total else None
    return done, (min(steps), max(steps)) if steps else None


def _undecoded_list(block: Block) -> Any:
    """Return the list in a block `(kind, list)`, with its tagged values left as they are."""
    return msgpack.unpackb(block[0], unicode_errors="surrogatepass")[1]["list"]


def _pairs(mapping: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    return tuple((key, str(value)) for key, value in mapping.items())


def load(plan: RecoveryPlan, path: str, me: int) -> tuple[ResultLog, dict[int, list[Block]]]:
    """Read the result log, and the parts that `plan` assigns to peer `me`, from disk."""
    assert plan.manifest is not None
    checkpoints, stored = (
        CheckpointFolder(path),
        StoredCheckpoint(plan.stored[0], {}, plan.stored[1]),
    )
    result_log = ResultLog()
    with _rejecting_malformed(str(checkpoints.folder / stored.name)):
        fields = checkpoints.stored(stored.name).summary.get("fields", {})
        user_classes.restored_field_names.update(fields)
        files = _INDEX_FILE, *results_files.in_order(stored.parts)
        blocks = (block for file in files for block in _read_values(checkpoints, stored, file))
        next(blocks)
        for block in blocks:
            results_files.add_to_log(result_log, codec.decode(*block))
        if result_log.length != plan.manifest.call:
            raise ValueError(f"its record has {result_log.length} calls, not {plan.manifest.call}")
        mine = [part for part, destination in plan.destinations.items() if destination == me]
        return result_log, {
            part: list(_read_values(checkpoints, stored, _part_file(part))) for part in mine
        }


def _part_file(part: int) -> str:
    return f"part-{part}"


def _read_values(
    checkpoints: CheckpointFolder, stored: StoredCheckpoint, file: str
) -> Iterator[Block]:
    """Yield the encoded values in one file of a checkpoint."""
    return regroup(checkpoints.read_part(stored, file))


@contextmanager
def _rejecting_malformed(path: str) -> Iterator[None]:
    """Turn any error from interpreting a checkpoint's contents into a CheckpointError.

    Accidental damage is caught earlier, by the checksums. So an error here means that something
    other than Phoenix wrote the files.
    """
    malformed = (AttributeError, LookupError, OverflowError, StopIteration, TypeError, ValueError)
    try:
        yield
    except (*malformed, OSError, struct.error, msgpack.UnpackException, ProtocolError) as error:
        raise CheckpointError(
            f"{path} is not a checkpoint as Phoenix writes them ({error!r:.200}); move it away"
        ) from None
