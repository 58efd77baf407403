"""Brings the ways of large jobs into the trials: trees of announcements, and plans that are shared.

A job of 64 peers takes long to simulate. So only a few seeds have so many, and others lower the
sizes from which a job counts as large.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from random import Random
from unittest import mock

from phoenix._protocol import announcements
from phoenix._protocol.leader import coordinator

_LARGE_EVERY = 50  # seeds


def starting_peers(seed: int, usual: int) -> int:
    """Return `usual`, or for one seed in `_LARGE_EVERY` a number from 16 to 64."""
    is_large = seed % _LARGE_EVERY == _LARGE_EVERY - 1
    return round(16 * 4 ** Random(f"peers {seed}").random()) if is_large else usual


@contextmanager
def as_if_large(seed: int) -> Iterator[None]:
    """For one seed in three, treat a job of four peers as a large one."""
    if Random(f"large {seed}").randrange(3):
        yield
        return
    with (
        mock.patch.object(announcements, "FAN_OUT", 2),
        mock.patch.object(coordinator, "MEMBERS_TO_PLAN_AT_ONCE", 3),
    ):
        yield
