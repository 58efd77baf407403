"""Each formula, against the messages that its algorithm sends."""

import numpy as np
import pytest

from phoenix import _limits
from phoenix._comm.collectives import ALGORITHMS
from tests.support.collectives import SIZES, Group, names

# The runtime carries the range broadcast, so its bytes are counted on a simulated job.
COUNTED = [
    (collective, name)
    for collective in ALGORITHMS
    for name in names(collective, auto=False)
    if name != "range"
]


def counted(collective, algorithm, size, nbytes, root=0, peers=None):
    x = np.zeros(nbytes // 8)
    arguments = {"barrier": (), "scatter": ([x] * size,), "alltoall": ([x] * size,)}
    rooted = {"root": root} if collective in ("bcast", "scatter", "gather", "reduce") else {}
    group = Group(size, peers)
    group.run(
        lambda comm: getattr(comm, collective)(
            *arguments.get(collective, (x,)), algorithm=algorithm, **rooted
        )
    )
    return group


@pytest.mark.parametrize(("collective", "algorithm"), COUNTED)
def test_counts_match_the_formula(collective, algorithm, monkeypatch):
    """The number of messages is always exact. So are the steps and bytes for a power of two; for
    other sizes the formula may round the tree up."""
    for size in SIZES:
        # It divides into equal pieces, and is too long for the codec to inline.
        nbytes = 16 * 8 * 3 * size * (24 if collective == "bcast" else 1)
        monkeypatch.setattr(_limits, "SEGMENT_BYTES", nbytes // 3)
        group = counted(collective, algorithm, size, nbytes, root=size // 3)
        cost = ALGORITHMS[collective].by_name[algorithm].cost(size, nbytes)
        assert group.messages == cost.messages, size
        found = np.array([*group.longest_path, group.sent.total()])
        formula = np.array([cost.steps, cost.bytes, cost.volume])
        if size.bit_count() == 1 and algorithm != "split_binary":
            assert found == pytest.approx(formula), size
        else:
            assert (formula / 2 <= found).all(), size
            assert (found <= formula + 1e-6).all(), size


def test_the_range_algorithm_is_one_broadcast():
    assert counted("bcast", "range", 9, 80).broadcasts == 1
