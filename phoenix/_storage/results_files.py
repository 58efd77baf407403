"""Writes the result log into a checkpoint's files `results-N`, and reads it back.

Each file holds what a replay needs from call N up to the next file. A new checkpoint takes over the
files of the one before by hard links, and writes only the rest. So each checkpoint's folder is
complete by itself, yet a result is written about once however long the job runs.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass
from itertools import pairwise
from typing import Any

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._protocol import messages as m
from phoenix._storage.checkpoint_folder import CheckpointFolder, number_of
from phoenix._storage.checkpoint_format import PartChecksum, flatten
from phoenix._storage.result_log import ResultLog, size_bytes
from phoenix._storage.state_blocks import Block, plain_signature

_PREFIX = "results-"
# A smaller last file is written again with the new results, which costs less than another file.
_LEAST_FILE_BYTES = 64 * _limits.KIB
# Past this many files, a new one absorbs those before it that hold no more calls than it does.
# Their number then grows only with the logarithm of the job's age.
_AMPLE_FILES = 32


@dataclass
class _ResultsFile:
    first: int
    end: int  # the calls that it covers
    checksum: PartChecksum

    @property
    def name(self) -> str:
        return f"{_PREFIX}{self.first}"


class ResultsWriter:
    """Writes the result log of one generation into each of its checkpoints."""

    def __init__(self, read_log: Callable[[], AbstractContextManager[ResultLog]]) -> None:
        """The log is used only inside `with read_log() as log`, a little at a time."""
        self._read_log = read_log
        self._last_checkpoint, self._files = "", list[_ResultsFile]()

    def write(self, folder: CheckpointFolder, name: str, calls: int) -> dict[str, PartChecksum]:
        """Put the first `calls` results in the draft `name`, and return the files' checksums."""
        written_to = self._files[-1].end if self._files else 0
        with self._read_log() as log:
            news = log.replay_path(written_to, calls)
        # A new snapshot makes all obsolete that has been written since its loop began.
        jumps = [each.first_call for each in news if isinstance(each, m.LoopSnapshot)]
        stable_to = min(jumps, default=calls)
        files = self._link(folder, name, _worth_keeping(self._files, stable_to))
        # The files are cut at that point too, so the results before a loop are not written again.
        first = files[-1].end if files else 0
        for start, end in pairwise(sorted({first, stable_to, calls})):
            checksum = folder.write_part(
                name, f"{_PREFIX}{start}", flatten(self._blocks(start, end))
            )
            files.append(_ResultsFile(start, end, checksum))
        self._last_checkpoint, self._files = name, files
        return {file.name: file.checksum for file in files}

    def _link(
        self, folder: CheckpointFolder, name: str, files: list[_ResultsFile]
    ) -> list[_ResultsFile]:
        """Link as many of `files` into the draft as can be, and return those."""
        for count, file in enumerate(files):
            if not folder.link_part(self._last_checkpoint, name, file.name, file.checksum[0]):
                return files[:count]
        return files

    def _blocks(self, first: int, end: int) -> Iterator[Block]:
        with self._read_log() as log:
            path = log.replay_path(first, end)
        for step in path:
            if isinstance(step, m.LoopSnapshot):
                with self._read_log() as log:
                    snapshot = log.with_state(step)
                yield codec.encode(("snapshot", *astuple(snapshot)))
                continue
            while step:
                outcomes = self._some_outcomes(step)
                yield codec.encode(("outcomes", step.start, list(map(_plain_outcome, outcomes))))
                step = step[len(outcomes) :]

    def _some_outcomes(self, calls: range) -> list[m.Outcome]:
        outcomes, free_bytes = [], _limits.RECORD_BATCH_BYTES
        with self._read_log() as log:
            for call in calls:
                outcomes.append(log[call])
                if (free_bytes := free_bytes - size_bytes(outcomes[-1])) <= 0:
                    break
        return outcomes


def _worth_keeping(files: list[_ResultsFile], stable_to: int) -> list[_ResultsFile]:
    """Choose the first few of `files`, to take over. Any past `stable_to` are obsolete."""
    kept = [file for file in files if file.end <= stable_to]
    while kept:
        last = kept[-1]
        is_outgrown = len(kept) > _AMPLE_FILES and last.end - last.first <= stable_to - last.end
        if last.checksum[0] >= _LEAST_FILE_BYTES and not is_outgrown:
            break
        kept.pop()
    return kept


def _plain_outcome(outcome: m.Outcome) -> tuple[Any, ...]:
    """Convert an outcome to built-in types, so that a checkpoint does not depend on class names."""
    return plain_signature(outcome.signature), outcome.values, outcome.error, outcome.cut_short


def in_order(files: Iterable[str]) -> list[str]:
    """Pick the files of the result log from among those of a checkpoint."""
    return sorted((name for name in files if name.startswith(_PREFIX)), key=number_of)


def add_to_log(log: ResultLog, value: Any) -> None:
    """Add one decoded value of those files to `log`. Raises ValueError if it does not fit there."""
    match value:
        case ("outcomes", log.length, list(outcomes)) | list(outcomes) if outcomes:
            # Format 1 has bare lists of outcomes.
            for signature, *rest in outcomes:
                log.append(m.Outcome(m.Signature(*signature), *rest))
        case ("snapshot", int(), log.length, int(call), *_, bytes()) if call > log.length:
            log.add_snapshot(m.LoopSnapshot(*value[1:]))
        case _:
            raise ValueError(f"its results do not go on from call {log.length}")
