"""Checkpoints to and from files, as in docs/design/checkpoint-format.md. All functions block."""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from phoenix import _codec as codec
from phoenix._protocol import messages as m
from phoenix._protocol.checkpoint_messages import CheckpointSettings, Manifest, Part
from phoenix._protocol.recovery_plan import Plan
from phoenix._protocol.roster import Program
from phoenix._space.vpset import SPACE, VpSet
from phoenix._storage.blocks import Block, plain_outcome, plain_signature
from phoenix._storage.checkpoint_folder import CheckpointFolder, Stored
from phoenix._storage.result_log import ResultLog
from phoenix.errors import CheckpointError, ProtocolError

_RECORD = "record"
_COUNT = struct.Struct("<Q")


def write_part(archive: CheckpointFolder, name: str, part: int, blocks: Iterable[Block]) -> Any:
    return archive.write_part(name, _file(part), _flat(blocks))


def commit(
    archive: CheckpointFolder,
    name: str,
    manifest: Manifest,
    program: Program,
    outcomes: Iterable[list[m.Outcome]],
    receipts: dict[int, Any],
) -> None:
    def blocks() -> Iterator[Block]:
        index = {number: (part.vps, part.size_bytes) for number, part in manifest.parts.items()}
        signature = plain_signature(manifest.signature)
        yield codec.encode((signature, manifest.is_open, manifest.manual, index))
        for some in outcomes:
            yield codec.encode([plain_outcome(outcome) for outcome in some])

    files = {_file(part): receipt for part, receipt in receipts.items()}
    files[_RECORD] = archive.write_part(name, _RECORD, _flat(blocks()))
    summary = {
        "program": program.name,
        "digest": program.digest,
        "arguments": list(program.arguments),
        "number": manifest.number,
        "calls": manifest.call,
    }
    archive.commit(name, summary, files)


def find(
    plan: Plan, terms: CheckpointSettings, program: Program, warn: Callable[[str], None]
) -> None:
    """Point `plan` at the job's newest whole checkpoint on disk, if there is one."""
    if terms.folder is None or not (terms.resume or plan.on_disk):
        return
    archive = CheckpointFolder(terms.folder)
    stored = archive.newest(warn)
    if stored is None or not (terms.resume or stored.name >= Path(plan.on_disk[0]).name):
        return  # an earlier run's
    path, summary = str(archive.folder / stored.name), stored.summary
    with _understood(path):
        saved = Program(summary["program"], summary["digest"][:], tuple(summary["arguments"]))
        if not saved.matches(program):
            raise CheckpointError(
                f"{path} is a checkpoint of {saved}, and this job runs {program}; resume it with "
                "the same program and arguments, or give another --checkpoint-dir"
            )
        signature, is_open, manual, index = codec.decode(*next(_blocks(archive, stored, _RECORD)))
        saved_parts = {int(number): Part(*part) for number, part in index.items()}
        sets = [part.vps for part in saved_parts.values()]
        if sum(vps.size for vps in sets) != SPACE or VpSet.union_of(sets) != VpSet.all():
            raise ValueError("its parts do not tile the space")
        number, calls = int(summary["number"]), int(summary["calls"])
        manifest = Manifest(number, calls, m.Signature(*signature), is_open, manual, saved_parts)
    plan.read_from_disk(manifest, (stored.name, stored.parts))
    plan.on_disk = [min([path, *plan.on_disk[:1]]), path]


def load(plan: Plan, folder: str, me: int) -> tuple[ResultLog, dict[int, list[Block]]]:
    """The record, and the parts that are this peer's to install."""
    assert plan.manifest is not None
    archive, stored = CheckpointFolder(folder), Stored(plan.stored[0], {}, plan.stored[1])
    result_log = ResultLog()
    with _understood(str(archive.folder / stored.name)):
        blocks = _blocks(archive, stored, _RECORD)
        next(blocks)
        for block in blocks:
            for signature, *rest in codec.decode(*block):
                result_log.append(m.Outcome(m.Signature(*signature), *rest))
        if result_log.length != plan.manifest.call:
            raise ValueError(f"its record has {result_log.length} calls, not {plan.manifest.call}")
        mine = [part for part, destination in plan.destinations.items() if destination == me]
        return result_log, {part: list(_blocks(archive, stored, _file(part))) for part in mine}


def _file(part: int) -> str:
    return f"part-{part}"


def _flat(blocks: Iterable[Block]) -> Iterator[bytes | memoryview]:
    for body, buffers in blocks:
        yield _COUNT.pack(len(buffers)) + body
        yield from buffers


def _blocks(archive: CheckpointFolder, stored: Stored, file: str) -> Iterator[Block]:
    flat = archive.read_part(stored, file)
    for head in flat:
        (count,) = _COUNT.unpack_from(head)
        buffers = [buffer for _, buffer in zip(range(count), flat, strict=False)]
        if len(buffers) != count:
            raise ValueError(f"its file {file} ends inside a value")
        yield bytes(head[_COUNT.size :]), buffers


@contextmanager
def _understood(path: str) -> Iterator[None]:
    """Checksums catch damage, so these errors mean that something else wrote the files."""
    malformed = (AttributeError, LookupError, OverflowError, StopIteration, TypeError, ValueError)
    try:
        yield
    except (*malformed, struct.error, ProtocolError) as error:
        raise CheckpointError(
            f"{path} is not a checkpoint as Phoenix writes them ({error!r:.200}); move it away"
        ) from None
