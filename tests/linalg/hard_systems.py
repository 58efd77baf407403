"""Matrices that are hard to solve with, and checks of a solution."""

import functools

import numpy as np

from phoenix.linalg import Matrix
from tests.support.matrices import sample


def wilkinson(n, dtype=np.float64):
    """A well-conditioned matrix whose last column doubles in every step of partial pivoting."""
    a = np.eye(n) - np.tri(n, k=-1)
    a[:, -1] = 1
    return a.astype(dtype)


def with_condition(condition, dtype, n=14, seed=0):
    left, right = (np.linalg.qr(sample((n, n), dtype, seed + more))[0] for more in (1, 2))
    return (left * np.geomspace(1, 1 / condition, n) @ right).astype(dtype)


def sound(n, dtype=np.float64, seed=0):
    """A dense matrix that needs pivoting, and whose condition number is 10."""
    return with_condition(10, dtype, n, seed)


def assert_accurate(found, expected, ulps=2000):
    """Check each column to nearly the full precision of its dtype."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    allowed = ulps * np.finfo(found.dtype).eps * np.abs(expected).max(0)
    assert (np.abs(found - expected).max(0) <= allowed).all()


async def spread(b, kind):
    """`b` as it is, or for the kind "matrix" in a layout and block of its own."""
    return await Matrix.from_numpy(b, block=2, layout="block-2d") if kind == "matrix" else b


def count_flops(monkeypatch, flow, action, flops):
    """Make an action claim `flops`. A simulation takes time, and so checkpoints, only for those."""
    method = getattr(flow, action)

    @functools.wraps(method)
    def counted(*arguments):
        method(*arguments)
        return flops

    monkeypatch.setattr(flow, action, counted)
