"""Two-phase collective writing, which turns the ranks' many short runs into a few long ones.

The part of the file that is written is cut into *domains*, and the ranks take these in turns. In
each round, every rank sends each domain's rank the data that belongs there. That rank puts the
pieces together, and writes each stretch that they cover without a gap.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from phoenix._comm.collectives.alltoall import run_alltoall
from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._communicators.data_movement import run_collective
from phoenix.mpi._data.layout import Runs
from phoenix.mpi._io import storage
from phoenix.mpi._io.runs import SHORT_RUN_BYTES, scatter, write_at
from phoenix.mpi._io.view import View

_DOMAIN_BYTES = 4 << 20
_PAGE_BYTES = 4096
_FEWEST_RUNS = 64  # fewer are written sooner than they are exchanged


class Offer(NamedTuple):
    """Data that a rank would rather not write by itself, which lies from `low` up to `high`."""

    low: int
    high: int
    nbytes: int


def offer_for(view: View, position: int, nbytes: int) -> Offer | None:
    count = view.count_runs(position, nbytes)
    if count < _FEWEST_RUNS or nbytes > count * SHORT_RUN_BYTES or not view.is_ordered:
        return None
    return Offer(*view.bounds(position, nbytes), nbytes)


def domains_for(offers: Sequence[Offer], size: int) -> range | None:
    """The first offset of each domain, or None if merging the offers would leave them as short."""
    low, high = min(each.low for each in offers), max(each.high for each in offers)
    if len(offers) < 2 or 2 * sum(each.nbytes for each in offers) < high - low:
        return None
    low -= low % _PAGE_BYTES  # so that two hosts do not write to one page
    pages = -(-(high - low) // (size * _PAGE_BYTES))
    return range(low, high, min(pages * _PAGE_BYTES, _DOMAIN_BYTES))


def write(
    comm: CommBase, descriptor: int, domains: range, view: View, position: int, data: memoryview
) -> None:
    """Write every rank's `data`. A rank whose write fails raises only after the last round."""
    size, rank = comm._context.size, comm._context.rank
    failure = None
    for first in range(0, len(domains), size):
        starts = [domains.start + (first + index) * domains.step for index in range(size + 1)]
        cuts = [
            min(max(view.position_of(start) - position, 0), len(data)) if len(data) else 0
            for start in starts
        ]
        sent = [_pieces(view, position + cuts[i], data[cuts[i] : cuts[i + 1]]) for i in range(size)]
        received = run_collective(comm, "File.Write_all(exchange)", run_alltoall, sent)
        pieces = [piece for each in received for piece in each]
        if pieces and failure is None:
            try:
                _write_domain(descriptor, starts[rank], domains.step, pieces)
            except OSError as error:
                failure = error
    if failure is not None:
        raise failure


def _pieces(view: View, position: int, data: memoryview) -> list[tuple[Any, Any, Any]]:
    """Describe some data as a list of the runs' starts, their lengths, and their bytes."""
    pieces, done = [], 0
    for runs in view.runs(position, len(data)):
        part = np.frombuffer(data[done : done + runs.size], np.uint8)
        pieces.append((runs.starts, runs.lengths, part))
        done += runs.size
    return pieces


def _write_domain(descriptor: int, first: int, nbytes: int, pieces: list[Any]) -> None:
    memory = np.empty(nbytes, np.uint8).data
    for starts, lengths, data in pieces:
        scatter(data.data, Runs(starts, lengths), memory, first)
    # Starts and ends can be sorted apart: a gap lies wherever every run that has begun has ended.
    starts = np.sort(np.concatenate([piece[0] for piece in pieces]))
    ends = np.sort(np.concatenate([piece[0] + piece[1] for piece in pieces]))
    is_gap = starts[1:] > ends[:-1]
    lows, highs = starts[np.r_[True, is_gap]].tolist(), ends[np.r_[is_gap, True]].tolist()
    with storage.current.changing(descriptor, lows[0]):
        for low, high in zip(lows, highs, strict=True):
            write_at(descriptor, memory[low - first : high - first], low)
