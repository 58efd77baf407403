"""Shares are cut down to what each host's memory can hold."""

import pytest

from phoenix._limits import SHARE_TOLERANCE
from phoenix._protocol.leader.memory_limits import MemoryLimits
from phoenix._protocol.roster import Member


def shares(needed_bytes, *hosts):
    members = {
        number: Member(number, (host, 0), host, 1, "", memory_bytes=memory)
        for number, (host, memory) in enumerate(hosts)
    }
    limits = MemoryLimits(needed_bytes)
    weights = limits.limit(dict.fromkeys(members, 1.0), members)
    return [weight / sum(weights.values()) for weight in weights.values()], limits.warnings


@pytest.mark.parametrize("needed_bytes", [0, 100])
def test_with_room_to_spare_or_no_knowledge_nothing_changes(needed_bytes):
    assert shares(needed_bytes, ("a", 100), ("b", 0)) == ([0.5, 0.5], [])


def test_a_small_host_gets_what_it_can_hold_and_its_peers_share_that():
    (a, b, c, d), [warning] = shares(1000, ("a", 0), ("b", 5000), ("c", 100), ("c", 80))
    assert (c + d) * 1000 * (1 + SHARE_TOLERANCE) == pytest.approx(100)
    assert (a, c) == pytest.approx((b, d))
    assert warning.startswith("c gets a smaller share")


def test_if_all_the_memory_is_too_little_the_shares_follow_it():
    assert shares(1000, ("a", 100), ("b", 300))[0] == pytest.approx([0.25, 0.75])
