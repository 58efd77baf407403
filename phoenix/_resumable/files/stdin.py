"""Records what a rank reads from stdin, so that a later process can read the same bytes."""

import errno
import io
import os
import stat
import sys
from collections.abc import Callable
from typing import Any, Final

MOST_BYTES: Final = 16 << 20
_BLOCK_BYTES: Final = 1 << 16


class RecordedStdin(io.RawIOBase):
    """Gives the blocks that earlier processes read, and then new ones from descriptor 0.

    Block n is the note "stdin.n". An empty block is the end of the input, and None means that
    the rest was too long to record.
    """

    name, mode = "<stdin>", "rb"

    def __init__(
        self,
        notes: dict[str, Any],
        remember: Callable[[str, Any], None],
        *,
        is_connected: bool,
        on_overflow: Callable[[], None],
    ) -> None:
        self._notes, self._remember, self._on_overflow = notes, remember, on_overflow
        self._is_connected = is_connected
        self._index = self._total = 0
        self._pending = memoryview(b"")
        self._has_read = False

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        """Stay open, since several file objects may share this one."""

    def fileno(self) -> int:
        return 0

    def isatty(self) -> bool:
        return os.isatty(0)

    def readinto(self, buffer: Any) -> int:
        if not self._pending:
            self._pending = memoryview(self._next_block())
        count = min(len(buffer), len(self._pending))
        buffer[:count], self._pending = self._pending[:count], self._pending[count:]
        return count

    def _next_block(self) -> bytes:
        key = f"stdin.{self._index}"
        block: bytes | None = self._notes.get(key)
        if block is None:
            if key in self._notes:
                raise OSError(
                    errno.EIO,
                    f"the job has restarted, and only the first {MOST_BYTES >> 20} MiB of stdin "
                    "were kept; have the program read its input from a file",
                )
            block = self._read_new()
            if self._total < MOST_BYTES:
                self._remember(key, block)
            else:
                self._on_overflow()
                if self._notes.get("stdin.is_cut") is None:
                    self._notes["stdin.is_cut"] = True
                    self._remember(key, None)
        elif not block and not self.isatty():
            return b""  # the end stays the end
        self._index += 1
        self._total += len(block)
        return block

    def _read_new(self) -> bytes:
        if not self._is_connected:
            raise OSError(
                errno.EIO,
                "rank 0 has moved away from the machine that has the job's stdin; read all of "
                "stdin before the loop, or read from a file",
            )
        if not self._has_read:
            self._has_read = True
            status = os.fstat(0)
            is_file = stat.S_ISREG(status.st_mode)
            source = [status.st_dev, status.st_ino, os.lseek(0, 0, os.SEEK_CUR) if is_file else 0]
            earlier = self._notes.get("stdin.source")
            if earlier and earlier[:2] == source[:2]:
                if is_file:
                    os.lseek(0, earlier[2] + self._total, os.SEEK_SET)
            else:
                self._remember("stdin.source", source)
                if self._total and not self.isatty() and (block := self._skip_repeated()):
                    return block
        return os.read(0, _BLOCK_BYTES)

    def _skip_repeated(self) -> bytes:
        """A resumed job may be given its whole input again. Return what is not a repetition."""
        recorded = b"".join(self._notes[f"stdin.{index}"] for index in range(self._index))
        given = bytearray()
        while len(given) < len(recorded) and (block := os.read(0, len(recorded) - len(given))):
            given += block
            if not recorded.startswith(block, len(given) - len(block)):
                break
        return b"" if given == recorded else bytes(given)


def counting_stdin(raw: io.RawIOBase, count: Callable[[], None]) -> io.TextIOWrapper:
    """Return a text file on `raw` that calls `count` at each read of either layer."""

    def counting(base: type, names: tuple[str, ...]) -> Any:
        def method_for(name: str) -> Callable[..., Any]:
            def method(self: object, *arguments: Any) -> Any:
                count()
                return getattr(base, name)(self, *arguments)

            return method

        return type(base.__name__, (base,), {name: method_for(name) for name in names})

    # Iteration and `readlines` call `readline` in a subclass.
    reads = ("read", "readline")
    buffered = counting(io.BufferedReader, (*reads, "read1", "readinto", "readinto1", "peek"))(raw)
    encoding, errors = getattr(sys.stdin, "encoding", None), getattr(sys.stdin, "errors", None)
    text = counting(io.TextIOWrapper, reads)(buffered, encoding, errors, newline="\n")
    text.mode = "r"
    return text  # type: ignore[no-any-return]


def read_line(prompt: object = "", /) -> str:
    """Replaces `input`, which on a terminal would bypass `sys.stdin`."""
    print(prompt, end="", flush=True)
    if not (line := sys.stdin.readline()):
        raise EOFError("EOF when reading a line")
    return line.removesuffix("\n")
