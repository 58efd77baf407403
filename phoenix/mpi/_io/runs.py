"""Moves packed data to and from runs of a file's bytes, in as few system calls as is safe.

Short runs that lie close together are read in one call, gaps and all (*data sieving*). They are
never written that way, since the gaps may belong to another process that is writing too.
"""

import itertools
import os
from collections.abc import Iterable

import numpy as np

from phoenix.mpi._data.layout import Runs

SHORT_RUN_BYTES = 32 << 10  # a system call for each longer run costs little beside the copying

_SIEVE_BYTES = 4 << 20
_SLICED_RUN_BYTES = 256  # runs of this mean length are copied sooner one by one than by an index


def read_runs(descriptor: int, batches: Iterable[Runs], into: memoryview) -> int:
    """Fill `into` up to the first byte that is past the end of the file, and return the count."""
    done = 0
    for batch in batches:
        for runs in _close_together(batch):
            place = into[done : done + runs.size]
            if runs.is_single:
                count = _read_at(descriptor, place, int(runs.starts[0]))
            else:
                count = _sieve(descriptor, runs, place)
            done += count
            if count < len(place):
                return done
    return done


def write_runs(descriptor: int, batches: Iterable[Runs], data: memoryview) -> None:
    done = 0
    for runs in batches:
        for start, length in zip(runs.starts.tolist(), runs.lengths.tolist(), strict=True):
            write_at(descriptor, data[done : done + length], start)
            done += length


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while (count := os.pwrite(descriptor, data, offset)) < len(data):
        data, offset = data[count:], offset + count


def scatter(data: memoryview, runs: Runs, memory: memoryview, first: int) -> None:
    """Copy packed data to its runs in `memory`, which stands for the file from offset `first`."""
    if len(data) < _SLICED_RUN_BYTES * len(runs.starts):
        runs.unpack(data, memory, -first)
        return
    done = 0
    for start, length in zip((runs.starts - first).tolist(), runs.lengths.tolist(), strict=True):
        memory[start : start + length] = data[done : done + length]
        done += length


def _gather(memory: memoryview, first: int, runs: Runs, into: memoryview) -> None:
    """The reverse of `scatter`."""
    if runs.size < _SLICED_RUN_BYTES * len(runs.starts):
        into[: runs.size] = runs.pack(memory, -first)
        return
    done = 0
    for start, length in zip((runs.starts - first).tolist(), runs.lengths.tolist(), strict=True):
        into[done : done + length] = memory[start : start + length]
        done += length


def _read_at(descriptor: int, into: memoryview, offset: int) -> int:
    done = 0
    while done < len(into) and (count := os.preadv(descriptor, [into[done:]], offset + done)):
        done += count
    return done


def _close_together(runs: Runs) -> Iterable[Runs]:
    """Split runs into groups, each of which is one run, or short runs in order with short gaps."""
    if runs.is_single:
        return [runs]
    starts, lengths = runs.starts, runs.lengths
    gaps, is_long = starts[1:] - (starts + lengths)[:-1], lengths > SHORT_RUN_BYTES
    is_apart = (gaps < 0) | (gaps > SHORT_RUN_BYTES) | is_long[1:] | is_long[:-1]
    is_apart |= np.diff(starts // _SIEVE_BYTES) != 0
    edges = [0, *(np.flatnonzero(is_apart) + 1).tolist(), len(starts)]
    return (Runs(starts[low:high], lengths[low:high]) for low, high in itertools.pairwise(edges))


def _sieve(descriptor: int, runs: Runs, into: memoryview) -> int:
    low, high = runs.bounds
    span = np.empty(high - low, np.uint8).data
    end = low + _read_at(descriptor, span, low)
    if end < high:
        runs = Runs.of(runs.starts, np.minimum(runs.lengths, end - runs.starts))
    _gather(span, low, runs, into)
    return runs.size
