"""The files of a checkpoint, to and from bytes. See docs/design/checkpoint-format.md.

The bytes are not trusted: they give what was written, or a CheckpointError.
"""

import hashlib
import json
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from io import BufferedIOBase
from typing import Any, Final, TypeAlias

from phoenix import _limits
from phoenix._codec.memory import allocate
from phoenix.errors import CheckpointError

FORMAT: Final = 1
PART_NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")

# A part's size in bytes, and the CRC-32 of its blocks' heads. So the manifest pins every byte.
Receipt: TypeAlias = tuple[int, int]

_MAGIC: Final = b"PHXPART1"
_BLOCK_HEAD: Final = struct.Struct("<QI")  # length, CRC-32


class NewerFormatError(CheckpointError):
    """The checkpoint is whole, so going back to an older one would throw work away."""


def write_blocks(file: BufferedIOBase, blocks: Iterable[bytes | memoryview]) -> Receipt:
    size_bytes, heads_crc = file.write(_MAGIC), 0
    for block in blocks:
        head = _BLOCK_HEAD.pack(memoryview(block).nbytes, zlib.crc32(block))
        heads_crc = zlib.crc32(head, heads_crc)
        size_bytes += file.write(head) + file.write(block)
    return size_bytes, heads_crc


def read_blocks(file: BufferedIOBase, receipt: Receipt) -> Iterator[memoryview]:
    """Writable blocks. That none is missing or out of place is known only after the last."""
    size_bytes = file.seek(0, 2)
    if size_bytes != receipt[0]:
        raise CheckpointError(f"has {size_bytes:,} bytes, and should have {receipt[0]:,}")
    file.seek(0)
    if file.read(len(_MAGIC)) != _MAGIC:
        raise CheckpointError("is not a part of a checkpoint")
    at, heads_crc = len(_MAGIC), 0
    while head := file.read(_BLOCK_HEAD.size):
        length, crc = _BLOCK_HEAD.unpack(head.ljust(_BLOCK_HEAD.size, b"\0"))
        end = at + _BLOCK_HEAD.size + length
        if end > size_bytes:
            raise CheckpointError(f"has a block at byte {at:,} that runs past its end")
        block = allocate(length)
        if file.readinto(block) != length or zlib.crc32(block) != crc:
            raise CheckpointError(f"fails its checksum in the block at byte {at:,}")
        at, heads_crc = end, zlib.crc32(head, heads_crc)
        yield block
    if heads_crc != receipt[1]:
        raise CheckpointError("is not the one that the manifest lists")


def encode_manifest(summary: Mapping[str, Any], parts: Mapping[str, Receipt]) -> bytes:
    content = {"format": FORMAT, "summary": summary, "parts": parts}
    return seal(json.dumps(content, sort_keys=True).encode())


def seal(line: bytes) -> bytes:
    return b"%s\n%s\n" % (line, hashlib.sha256(line).hexdigest().encode())


def decode_manifest(data: bytes) -> tuple[dict[str, Any], dict[str, Receipt]]:
    line = data.partition(b"\n")[0]
    if len(data) > _limits.MANIFEST_BYTES or data != seal(line):
        raise CheckpointError("fails its checksum")
    try:
        content = json.loads(line)
    except (ValueError, RecursionError):
        raise CheckpointError("is not JSON") from None
    match content:
        case {"format": int(version)} if version > FORMAT:
            raise NewerFormatError(
                f"has format {version}, and this Phoenix reads up to {FORMAT}; upgrade Phoenix"
            )
        case {"format": 1, "summary": dict(summary), "parts": dict(parts)}:
            return summary, {name: _receipt(name, listed) for name, listed in parts.items()}
    raise CheckpointError("lacks its format, summary or parts")


def _receipt(name: str, listed: object) -> Receipt:
    match listed:
        case [int(size_bytes), int(heads_crc)] if PART_NAME.fullmatch(name):
            return size_bytes, heads_crc
    raise CheckpointError(f"lists an impossible part, {name!r:.120}")
