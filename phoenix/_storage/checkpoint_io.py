"""Saves a job's state as the files of a checkpoint, and loads it back.

Each peer's state goes into a file of its own, `part-N`. One more file, `record`, holds an index of
those parts and the result log. docs/design/checkpoint-format.md gives the layout. Every function
here blocks on the disk.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from phoenix import _codec as codec
from phoenix._protocol import messages as m
from phoenix._protocol.checkpoint_messages import CheckpointSettings, Manifest, Part
from phoenix._protocol.recovery_plan import RecoveryPlan
from phoenix._protocol.roster import Program
from phoenix._space.vpset import SPACE, VpSet
from phoenix._storage.checkpoint_folder import CheckpointFolder, StoredCheckpoint
from phoenix._storage.result_log import ResultLog
from phoenix._storage.state_blocks import Block, plain_outcome, plain_signature
from phoenix.errors import CheckpointError, ProtocolError

_RESULT_LOG_FILE = "record"
_BUFFER_COUNT = struct.Struct("<Q")


def write_part(checkpoints: CheckpointFolder, name: str, part: int, blocks: Iterable[Block]) -> Any:
    """Write one peer's state into the draft `name`, and return the file's size and checksum."""
    return checkpoints.write_part(name, _part_file(part), _flatten(blocks))


def commit(
    checkpoints: CheckpointFolder,
    name: str,
    manifest: Manifest,
    program: Program,
    outcomes: Iterable[list[m.Outcome]],
    checksums: dict[int, Any],
) -> None:
    """Write the index and the result log, and commit the draft `name`.

    `outcomes` is the result log in batches. `checksums` has what `write_part` returned for each
    part.
    """

    def blocks() -> Iterator[Block]:
        index = {number: (part.vps, part.size_bytes) for number, part in manifest.parts.items()}
        signature = plain_signature(manifest.signature)
        yield codec.encode((signature, manifest.is_open, manifest.manual, index))
        for batch in outcomes:
            yield codec.encode([plain_outcome(outcome) for outcome in batch])

    files = {_part_file(part): checksum for part, checksum in checksums.items()}
    files[_RESULT_LOG_FILE] = checkpoints.write_part(name, _RESULT_LOG_FILE, _flatten(blocks()))
    summary = {
        "program": program.name,
        "digest": program.digest,
        "arguments": list(program.arguments),
        "number": manifest.number,
        "calls": manifest.call,
    }
    checkpoints.commit(name, summary, files)


def find(
    plan: RecoveryPlan, settings: CheckpointSettings, program: Program, warn: Callable[[str], None]
) -> None:
    """Point the recovery plan at the job's newest intact checkpoint on disk, if there is one.

    Unless the job was started with `--resume`, only a checkpoint that this run wrote will do.
    Raises CheckpointError if the checkpoint is of another program, or of other arguments.
    """
    if settings.folder is None or not (settings.resume or plan.on_disk):
        return
    checkpoints = CheckpointFolder(settings.folder)
    stored = checkpoints.newest(warn)
    if stored is None or not (settings.resume or stored.name >= Path(plan.on_disk[0]).name):
        return  # the checkpoint belongs to an earlier run that used the same folder
    path, summary = str(checkpoints.folder / stored.name), stored.summary
    with _rejecting_malformed(path):
        saved = Program(summary["program"], summary["digest"][:], tuple(summary["arguments"]))
        if not saved.matches(program):
            raise CheckpointError(
                f"{path} is a checkpoint of {saved}, and this job runs {program}; resume it with "
                "the same program and arguments, or give another --checkpoint-dir"
            )
        signature, is_open, manual, index = codec.decode(
            *next(_read_values(checkpoints, stored, _RESULT_LOG_FILE))
        )
        saved_parts = {int(number): Part(*part) for number, part in index.items()}
        sets = [part.vps for part in saved_parts.values()]
        if sum(vps.size for vps in sets) != SPACE or VpSet.union_of(sets) != VpSet.all():
            raise ValueError("its parts do not tile the space")
        number, calls = int(summary["number"]), int(summary["calls"])
        manifest = Manifest(number, calls, m.Signature(*signature), is_open, manual, saved_parts)
    plan.read_from_disk(manifest, (stored.name, stored.parts))
    plan.on_disk = [min([path, *plan.on_disk[:1]]), path]


def load(plan: RecoveryPlan, path: str, me: int) -> tuple[ResultLog, dict[int, list[Block]]]:
    """Read the result log, and the parts that `plan` assigns to peer `me`, from disk."""
    assert plan.manifest is not None
    checkpoints, stored = (
        CheckpointFolder(path),
        StoredCheckpoint(plan.stored[0], {}, plan.stored[1]),
    )
    result_log = ResultLog()
    with _rejecting_malformed(str(checkpoints.folder / stored.name)):
        blocks = _read_values(checkpoints, stored, _RESULT_LOG_FILE)
        next(blocks)
        for block in blocks:
            for signature, *rest in codec.decode(*block):
                result_log.append(m.Outcome(m.Signature(*signature), *rest))
        if result_log.length != plan.manifest.call:
            raise ValueError(f"its record has {result_log.length} calls, not {plan.manifest.call}")
        mine = [part for part, destination in plan.destinations.items() if destination == me]
        return result_log, {
            part: list(_read_values(checkpoints, stored, _part_file(part))) for part in mine
        }


def _part_file(part: int) -> str:
    return f"part-{part}"


def _flatten(blocks: Iterable[Block]) -> Iterator[bytes | memoryview]:
    """Turn each encoded value into blocks of the file: first its body, and then each buffer.

    The body is prefixed with the number of buffers, so that `_read_values` can regroup them.
    """
    for body, buffers in blocks:
        yield _BUFFER_COUNT.pack(len(buffers)) + body
        yield from buffers


def _read_values(
    checkpoints: CheckpointFolder, stored: StoredCheckpoint, file: str
) -> Iterator[Block]:
    """Yield the encoded values in one file of a checkpoint. This undoes `_flatten`."""
    flat = checkpoints.read_part(stored, file)
    for head in flat:
        (count,) = _BUFFER_COUNT.unpack_from(head)
        buffers = [buffer for _, buffer in zip(range(count), flat, strict=False)]
        if len(buffers) != count:
            raise ValueError(f"its file {file} ends inside a value")
        yield bytes(head[_BUFFER_COUNT.size :]), buffers


@contextmanager
def _rejecting_malformed(path: str) -> Iterator[None]:
    """Turn any error from interpreting a checkpoint's contents into a CheckpointError.

    Accidental damage is caught earlier, by the checksums. So an error here means that something
    other than Phoenix wrote the files.
    """
    malformed = (AttributeError, LookupError, OverflowError, StopIteration, TypeError, ValueError)
    try:
        yield
    except (*malformed, struct.error, ProtocolError) as error:
        raise CheckpointError(
            f"{path} is not a checkpoint as Phoenix writes them ({error!r:.200}); move it away"
        ) from None
