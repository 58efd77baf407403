from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoenix import _codec as codec
from phoenix._comm.matching import ANY, Matcher, PostedProbe, Receive
from phoenix._comm.spill_store import SpillStore
from tests.support.counting import calls_made


class Flag:
    is_set = False

    def set(self):
        self.is_set = True


def drain(matcher, source=ANY, tag=ANY):
    return [arrival[3] for arrival in iter(lambda: matcher.find(source, tag, True), None)]


@given(st.permutations(range(8)), st.integers(0, 8))
def test_messages_match_in_the_order_sent_however_they_arrive_and_move(order, moved_after):
    matcher = Matcher(SpillStore())
    for number in order[:moved_after]:
        matcher.deliver(1, number, 0, number)
    matcher = Matcher.restore(codec.copy(matcher.export()), SpillStore())
    for number in order[moved_after:]:
        matcher.deliver(1, number, 0, number)
    assert drain(matcher) == list(range(8))


def test_a_message_that_overtook_another_cannot_be_matched_yet():
    matcher = Matcher(SpillStore())
    matcher.deliver(1, 1, 7, "second")
    assert matcher.find(1, 7, True) is None


def test_any_source_takes_the_earliest_arrival():
    matcher = Matcher(SpillStore())
    for source, number, tag in [(2, 0, 9), (1, 0, 5), (2, 1, 5), (0, 0, 5)]:
        matcher.deliver(source, number, tag, (source, tag))
    assert drain(matcher, tag=5) == [(1, 5), (2, 5), (0, 5)]
    assert drain(matcher) == [(2, 9)]


def test_the_first_matching_receive_takes_a_message_and_probes_only_wake():
    matcher = Matcher(SpillStore())
    other, probe, first, second = posted = [
        Receive(1, 3, Flag()),
        PostedProbe(ANY, ANY, Flag()),
        Receive(1, ANY, Flag()),
        Receive(1, 0, Flag()),
    ]
    matcher.posted.extend(posted)
    matcher.deliver(1, 0, 0, "x")
    assert [each.wakeup.is_set for each in posted] == [False, True, True, False]
    assert first.value == "x"
    assert matcher.posted == [other, probe, second]
    assert drain(matcher) == []


patterns = st.tuples(st.sampled_from([ANY, ANY, 0, 1]), st.sampled_from([ANY, ANY, 0, 1]))
messages = st.tuples(st.integers(0, 9), st.integers(0, 1))


@given(st.lists(st.tuples(st.lists(messages, max_size=12), st.lists(patterns, max_size=8))))
def test_among_many_senders_the_earliest_match_is_taken(rounds):
    matcher, waiting, numbers = Matcher(SpillStore()), [], Counter()
    for arriving, receives in rounds:
        for source, tag in arriving:
            waiting.append((source, tag, numbers[source]))
            matcher.deliver(source, numbers[source], tag, numbers[source])
            numbers[source] += 1
        for source, tag in receives:
            matches = [it for it in waiting if source in (it[0], ANY) and tag in (it[1], ANY)]
            found = matcher.find(source, tag, True)
            assert (found and found[1:]) == (matches[0] if matches else None)
            if matches:
                waiting.remove(matches[0])


@pytest.mark.parametrize("tag", [ANY, 7])
def test_receiving_from_any_rank_does_not_look_at_every_sender_each_time(tag):
    def calls_to_drain(senders):
        matcher = Matcher(SpillStore())
        for source in range(senders):
            matcher.deliver(source, 0, 7 if source else 8, None)
        return calls_made(drain, matcher, ANY, tag)

    assert calls_to_drain(1000) < 11 * calls_to_drain(100)
