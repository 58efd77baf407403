"""Encodes and decodes the files of a checkpoint. docs/design/checkpoint-format.md is the spec.

A checkpoint has two kinds of file. A *part* is a sequence of blocks, each with its length and
checksum. The *manifest* is one line of JSON that lists the parts, followed by that line's SHA-256.

The readers do not trust their input. They return exactly what was written, or raise a
CheckpointError. Its text is the end of a sentence, such as "fails its checksum", and the caller
puts the file's name in front.
"""

import hashlib
import json
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import BufferedIOBase
from typing import Any, Final, TypeAlias

from phoenix import _limits
from phoenix._codec.buffer_pool import allocate
from phoenix.errors import CheckpointError

FORMAT: Final = 2
PART_NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")

# What the manifest records about a part: its size in bytes, and the CRC-32 of its block headers.
# Each header holds the CRC-32 of its block, so this covers every byte of the part.
PartChecksum: TypeAlias = tuple[int, int]

_MAGIC: Final = b"PHXPART1"
_BLOCK_HEADER: Final = struct.Struct("<QI")  # length, CRC-32
_BUFFER_COUNT: Final = struct.Struct("<Q")


class NewerFormatError(CheckpointError):
    """A newer version of Phoenix wrote this checkpoint.

    Unlike a damaged checkpoint, it must not be skipped: resuming from an older one would throw away
    work that an upgrade could recover.
    """


def write_blocks(file: BufferedIOBase, blocks: Iterable[bytes | memoryview]) -> PartChecksum:
    """Write a part to `file`, and return its size and checksum for the manifest."""
    size_bytes, headers_crc = file.write(_MAGIC), 0
    for block in blocks:
        header = _BLOCK_HEADER.pack(memoryview(block).nbytes, zlib.crc32(block))
        headers_crc = zlib.crc32(header, headers_crc)
        size_bytes += file.write(header) + file.write(block)
    return size_bytes, headers_crc


def read_blocks(file: BufferedIOBase, expected: PartChecksum) -> Iterator[memoryview]:
    """Yield the blocks of a part as writable buffers, checking each against its checksum.

    A missing or misplaced block is detected only after the last one, so the caller must read to the
    end before it relies on any of them.
    """
    size_bytes = file.seek(0, 2)
    if size_bytes != expected[0]:
        raise CheckpointError(f"has {size_bytes:,} bytes, and should have {expected[0]:,}")
    file.seek(0)
    if file.read(len(_MAGIC)) != _MAGIC:
        raise CheckpointError("is not a part of a checkpoint")
    at, headers_crc = len(_MAGIC), 0
    while header := file.read(_BLOCK_HEADER.size):
        length, crc = _BLOCK_HEADER.unpack(header.ljust(_BLOCK_HEADER.size, b"\0"))
        end = at + _BLOCK_HEADER.size + length
        if end > size_bytes:
            raise CheckpointError(f"has a block at byte {at:,} that runs past its end")
        block = allocate(length)
        if file.readinto(block) != length or zlib.crc32(block) != crc:
            raise CheckpointError(f"fails its checksum in the block at byte {at:,}")
        at, headers_crc = end, zlib.crc32(header, headers_crc)
        yield block
    if headers_crc != expected[1]:
        raise CheckpointError("is not the one that the manifest lists")


def flatten(values: Iterable[tuple[bytes, Sequence[memoryview]]]) -> Iterator[bytes | memoryview]:
    """Turn each encoded value into blocks of a part: first its body, and then each buffer.

    The body is prefixed with the number of buffers, so that `regroup` can undo this.
    """
    for body, buffers in values:
        yield _BUFFER_COUNT.pack(len(buffers)) + body
        yield from buffers


def regroup(blocks: Iterator[memoryview]) -> Iterator[tuple[bytes, Sequence[memoryview]]]:
    """Yield the encoded values in the blocks of a part. Raises ValueError if one is cut short."""
    for head in blocks:
        (count,) = _BUFFER_COUNT.unpack_from(head)
        buffers = [buffer for _, buffer in zip(range(count), blocks, strict=False)]
        if len(buffers) != count:
            raise ValueError("one of its files ends inside a value")
        yield bytes(head[_BUFFER_COUNT.size :]), buffers


def encode_manifest(summary: Mapping[str, Any], parts: Mapping[str, PartChecksum]) -> bytes:
    content = {"format": FORMAT, "summary": summary, "parts": parts}
    return with_checksum(json.dumps(content, sort_keys=True).encode())


def with_checksum(line: bytes) -> bytes:
    """Return `line` followed by a second line that holds its SHA-256."""
    return b"%s\n%s\n" % (line, hashlib.sha256(line).hexdigest().encode())


def decode_manifest(data: bytes) -> tuple[dict[str, Any], dict[str, PartChecksum]]:
    """Check a manifest, and return its summary and the size and checksum of each part."""
    line = data.partition(b"\n")[0]
    if len(data) > _limits.MANIFEST_BYTES or data != with_checksum(line):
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
        case {"format": 1 | 2, "summary": dict(summary), "parts": dict(parts)}:
            return summary, {name: _parse_checksum(name, listed) for name, listed in parts.items()}
    raise CheckpointError("lacks its format, summary or parts")


def _parse_checksum(name: str, listed: object) -> PartChecksum:
    """Validate one entry of the manifest. The name must not lead out of the folder."""
    match listed:
        case [int(size_bytes), int(headers_crc)] if PART_NAME.fullmatch(name):
            return size_bytes, headers_crc
    raise CheckpointError(f"lists an impossible part, {name!r:.120}")
