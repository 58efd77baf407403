from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

from phoenix._ranks.shared_state_check import find_sharing
from phoenix._space.vpset import VpSet


@dataclass
class Box:
    content: object


@dataclass(frozen=True)
class Label:
    content: object


grid, items, box = np.zeros((6, 6)), [1], Box(1)
rng, sparse = np.random.default_rng(0), scipy.sparse.csr_array(np.eye(3))


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (grid, grid[1:-1], "self.a and self.b share memory"),
        (grid[::-1], grid.T, "self.a and self.b share memory"),
        (grid, grid, "self.a and self.b are the same ndarray"),
        (items, {"k": (0, items)}, "self.a and self.b['k'][1] are the same list"),
        ([items] * 2, None, "self.a[0] and self.a[1] are the same list"),
        (box, Label(box), "self.a and self.b.content are the same Box"),
        (Box(grid[0]), [grid[:, 0]], "self.a.content and self.b[0] share memory"),
        (rng, rng, "self.a and self.b are the same Generator"),
        (sparse, sparse.T, "self.a.data and self.b.data"),
    ],
)
def test_sharing_is_found_and_both_places_are_named(a, b, words):
    assert words in find_sharing({"a": a, "b": b}, ())


@pytest.mark.parametrize(
    "value", ["text", (1, 2), frozenset([1]), Path("x"), VpSet.all(), Label(1), np.float64(1)]
)
def test_immutable_values_may_be_shared(value):
    assert find_sharing({"a": value, "b": [value, value]}, ()) is None


def test_views_that_do_not_overlap_share_nothing():
    state = {"even": grid[:, ::2], "odd": grid[:, 1::2], "none": grid[:0], "copy": grid.copy()}
    assert find_sharing(state, ()) is None
