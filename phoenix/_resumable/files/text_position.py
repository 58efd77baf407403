"""Finds the position of a text file that is being iterated, for which `tell` is disabled."""

import codecs
import io
import os
from contextlib import suppress
from typing import Any, Final, NoReturn

# In these encodings, decoding can begin afresh after any newline byte.
_STATELESS: Final = ("utf-8", "ascii", "iso8859", "cp125")


class _NeedsMoreBytes(Exception):
    pass


def text_position(file: Any, descriptor: int, newline: str | None) -> int:
    """Return what `file.tell()` would, and leave the file at the same character."""
    try:
        return int(file.tell())
    except OSError:
        pass
    # The file has decoded a block that ends at `end`. Count the characters that are left of it,
    # decode the same bytes again, and step forward to that many characters before their end.
    end, unread, is_final = file.buffer.tell(), _drain(file), False
    if end == os.fstat(descriptor).st_size:  # the decoder may or may not still hold a last "\r"
        with suppress(UnicodeDecodeError):
            unread, is_final = unread + len(file.read()), True
    codec, start = codecs.lookup(file.encoding), 0
    if codec.name.startswith(_STATELESS) and file.errors != "ignore":
        start = _line_start(descriptor, end - 4 * unread - 8)
    name = "utf-8" if start and codec.name == "utf-8-sig" else codec.name
    decoder: Any = codecs.getincrementaldecoder(name)(file.errors)
    if not newline:
        decoder = io.IncrementalNewlineDecoder(decoder, translate=newline is None)
    blocks = range(start, end, 1 << 20)
    decoded = sum(
        len(decoder.decode(os.pread(descriptor, min(1 << 20, end - at), at))) for at in blocks
    )
    decoded += len(decoder.decode(b"", is_final))
    file.seek(start)
    for left in range(decoded - unread, 0, -(1 << 20)):
        file.read(min(left, 1 << 20))
    return int(file.tell())


def _drain(file: Any) -> int:
    """Read the characters that the file has already decoded, and count them."""

    def refuse(size: int) -> NoReturn:
        raise _NeedsMoreBytes

    count, file.buffer.read1 = 0, refuse
    try:
        while file.read(1):
            count += 1
    except _NeedsMoreBytes:
        pass
    finally:
        del file.buffer.read1
    return count


def _line_start(descriptor: int, before: int) -> int:
    while before > 0:
        start = max(before - 4096, 0)
        if (found := os.pread(descriptor, before - start, start).rfind(b"\n")) >= 0:
            return start + found + 1
        before = start
    return 0
