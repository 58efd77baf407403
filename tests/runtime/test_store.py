import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import phoenix
from phoenix import VpSet
from phoenix._runtime.stores import Shard
from tests.support.counting import lines_run

vps = st.integers(0, 12)
changes = st.tuples(st.sampled_from(["put", "remove", "take", "add", "read"]), st.sets(vps))


@given(st.lists(changes, max_size=20))
def test_a_shelf_reads_in_order_through_any_changes(history):
    shard, expected = Shard(), set()
    for change, some in [*history, ("read", set(range(13)))]:
        if change == "put":
            for vp in some:
                shard.put(vp, None)
            expected |= some
        elif change == "remove":
            for vp in some & expected:
                shard.remove(vp)
            expected -= some
        elif change == "take":
            assert {vp for vp, _ in shard.take(VpSet.of(some))} == some & expected
            expected -= some
        elif change == "add":
            shard.add([(vp, None) for vp in some])
            expected |= some
        else:
            assert list(shard.vps_in(VpSet.of(some))) == sorted(some & expected)
            assert shard.count_in(VpSet.of(some)) == len(some & expected)


def test_writing_and_reading_parts_in_turn_does_not_sort_again():
    class CountedVp(int):
        comparisons = 0

        def __lt__(self, other):
            CountedVp.comparisons += 1
            return int(self) < int(other)

    shard, entries = Shard(), 2000
    for vp in random.Random(0).sample(range(entries), entries):
        shard.put(CountedVp(vp), None)
        assert list(shard.vps_in(VpSet.of([vp]))) == [vp]
    assert entries < CountedVp.comparisons < 50 * entries


def test_popitem_drains_the_owned_entries_in_order():
    async def main():
        store = phoenix.Store("s")
        store.update({9: "c", 2: "a", 20: "dropped", 5: "b"})
        await phoenix.P_set_assigned_vps(VpSet.range(0, 10))
        drained = [store.popitem() for _ in range(len(store))]
        with pytest.raises(KeyError, match="no entry"):
            store.popitem()
        return drained

    assert phoenix.run(main) == [(2, "a"), (5, "b"), (9, "c")]


def test_a_store_may_change_while_it_is_iterated():
    async def main():
        store = phoenix.Store("s")
        store.update(dict.fromkeys(range(5)))
        for vp in store:
            store[vp + 100] = store.pop(vp)
        return list(store)

    assert phoenix.run(main) == list(range(100, 105))


def test_many_small_moves_do_not_each_look_at_every_entry():
    def trade(shard, entries):
        for lo in range(0, entries, 10):
            assert len(shard.take(VpSet.range(lo, lo + 10))) == 10
            shard.add([(entries + lo, None)])

    def lines(entries):
        shard = Shard()
        shard.add([(vp, None) for vp in range(entries)])
        return lines_run(trade, shard, entries)

    assert lines(2000) < 12 * lines(200)


def test_moves_find_entries_that_were_added_to_the_dict_itself():
    shard = Shard()
    shard.add([(0, None)])
    assert shard.count_in(VpSet.all()) == 1
    entries = shard.unindexed_entries()
    for vp in range(1, 4):
        entries[vp] = "tile"
        assert shard.take(VpSet.of([vp])) == [(vp, "tile")]
