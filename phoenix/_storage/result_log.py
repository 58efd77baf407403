"""The result log: the outcome of every job-wide call that has finished, in order.

Every peer keeps the whole log. A peer that joins late, or that restarts `main` after a crash,
catches up by replay: each job-wide call returns its logged outcome and does no work.
"""

import tempfile
from array import array
from typing import IO

from phoenix import _limits
from phoenix._codec.packed_value import pack, unpack
from phoenix._protocol.messages import Outcome
from phoenix.errors import ResourceError

_ENTRY_OVERHEAD_BYTES = 500


def size_bytes(outcome: Outcome) -> int:
    """Estimate how much memory an outcome takes, including Python's overhead for its objects."""
    return _ENTRY_OVERHEAD_BYTES + sum(len(value) + 50 for value in outcome.values)


class ResultLog:
    """A list of outcomes, indexed by call number, that spills to disk when it grows large.

    The first `memory_bytes` of outcomes stay in memory. All later ones go to a temporary file,
    which has no name and so disappears with the process.
    """

    def __init__(self, memory_bytes: int = _limits.RECORD_MEMORY_BYTES) -> None:
        self.length = 0
        self._memory_bytes = self._free_bytes = memory_bytes
        self._in_memory: list[Outcome] = []
        self._file: IO[bytes] | None = None
        self._offsets = array("Q", [0])  # where each entry in the file starts, and the last ends
        self._last: Outcome | None = None  # cached, because the program is about to read it

    def append(self, outcome: Outcome) -> None:
        self._free_bytes -= size_bytes(outcome)
        if self._free_bytes >= 0:
            self._in_memory.append(outcome)
        else:
            self._write(pack(outcome))
        self._last = outcome
        self.length += 1

    def __getitem__(self, call: int) -> Outcome:
        if call == self.length - 1 and self._last is not None:
            return self._last
        index = call - len(self._in_memory)
        if index < 0:
            return self._in_memory[call]
        assert self._file is not None
        self._file.seek(self._offsets[index])
        outcome: Outcome = unpack(self._file.read(self._offsets[index + 1] - self._offsets[index]))
        return outcome

    def batch(self, first: int) -> list[Outcome]:
        """Return the outcomes from call `first` on, up to about the size of one message."""
        outcomes, free_bytes = [], _limits.RECORD_BATCH_BYTES
        for call in range(first, self.length):
            outcomes.append(self[call])
            free_bytes -= size_bytes(outcomes[-1])
            if free_bytes <= 0:
                break
        return outcomes

    def truncate(self, length: int) -> None:
        """Keep only the first `length` outcomes, when the job rolls back to a checkpoint."""
        assert length <= self.length
        del self._offsets[max(length - len(self._in_memory), 0) + 1 :]
        del self._in_memory[length:]
        if len(self._offsets) == 1:
            self._free_bytes = self._memory_bytes - sum(map(size_bytes, self._in_memory))
        self.length, self._last = length, None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _write(self, packed: bytes) -> None:
        """Append an entry to the file. Raises ResourceError if the limit or the disk is full."""
        if self._offsets[-1] + len(packed) > _limits.RECORD_BYTES:
            raise ResourceError(
                f"the results of job-wide calls would take over the limit of "
                f"{_limits.RECORD_BYTES:,} bytes on disk; keep large values in stores or matrices"
            )
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="phoenix-")  # noqa: SIM115
            self._file.seek(self._offsets[-1])
            self._file.write(packed)
            self._file.flush()
        except OSError as error:
            self._file = None
            raise ResourceError(
                f"the results of job-wide calls outgrew memory, and cannot be kept in "
                f"{tempfile.tempdir}: {error.strerror}; set TMPDIR to a disk with room"
            ) from error
        self._offsets.append(self._offsets[-1] + len(packed))
