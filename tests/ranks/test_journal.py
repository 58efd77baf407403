"""A journal stores messages as checkpoint format 1 does, whatever their form in flight."""

from phoenix._comm.async_driver import ALL_RANKS, COLLECTIVE, POINT_TO_POINT
from phoenix._ranks.replay_journal import Journal

POINT = POINT_TO_POINT, "", 0, 4, 7, [1.5]
BROADCAST = COLLECTIVE, "/0.0", 2, 0, -1, "bcast(root=0)", None, "x"
# What the first release's journal held after sending those two.
SENT = {
    (1, "", 0, 4): bytes.fromhex("044a85323a4133e5f890440f8bfe5676"),
    (-1, "/0.0", 2, 0, -1): bytes.fromhex("1b2e29bcb927ce5e515a4c939d9bd1be"),
}
STORED = [POINT[1:], BROADCAST[1:]], SENT, 3


def test_a_journal_is_saved_as_the_first_release_saved_it():
    journal = Journal(0, ("start",))
    assert not journal.is_repeat(1, POINT) and not journal.is_repeat(ALL_RANKS, BROADCAST)
    journal.received(POINT)
    journal.received(BROADCAST)
    assert journal.export(3) == ("start", STORED)


def test_a_journal_of_the_first_release_is_replayed():
    journal = Journal(0, ("start",))
    assert journal.replay(STORED) == [POINT, BROADCAST]
    assert journal.is_repeat(1, POINT) and journal.is_repeat(ALL_RANKS, BROADCAST)
    journal.check_repeated()
