import random
from collections import Counter
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoenix import _codec as codec
from phoenix._comm import matching
from phoenix._comm.matching import ANY, Matcher, PostedProbe, Receive
from phoenix._comm.spill_store import SpillStore
from tests.support.counting import calls_made, lines_run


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


class Model:
    """MPI's two queues, as plain lists."""

    def __init__(self):
        self.waiting, self.posted = [], []

    def find(self, source, tag, take):
        for message in self.waiting:
            if source in (message[0], ANY) and tag in (message[1], ANY):
                if take:
                    self.waiting.remove(message)
                return message
        return None

    def arrive(self, message):
        """Return the receives that the message wakes."""
        woken = []
        for receive in self.posted:
            if receive.source in (message[0], ANY) and receive.tag in (message[1], ANY):
                woken.append(receive)
                if receive.consumes:
                    self.posted.remove(receive)
                    return woken
        self.waiting.append(message)
        return woken


ACTIONS = ["arrive", "take", "peek", "post", "probe", "withdraw", "save"]


@given(
    st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(1, 12)), min_size=4, max_size=12),
    st.integers(0, 1000),
    st.sampled_from([0, 1000, 1 << 20]),
)
def test_indexed_queues_match_as_plain_lists_do(bursts, seed, room_bytes):
    store, model, choose = SpillStore(), Model(), random.Random(seed).choice
    store.room_bytes = room_bytes
    matcher, numbers = Matcher(store), Counter()
    actions = [action for action, count in [("arrive", 8), *bursts] for _ in range(count)]
    with mock.patch.multiple(matching, _LONG_SEARCH=1, _FEW_SENDERS=2, _FEW_LEFT=1):
        for value, action in enumerate(actions):
            source, tag = choose([ANY, 0, 1, 2]), choose([ANY, 0, 1, 2])
            if action == "arrive":
                source, tag = choose([0, 0, 1, 2]), choose([0, 0, 1, 2])
                before, woken = list(model.posted), model.arrive((source, tag, value))
                for receive in before:
                    receive.wakeup.is_set = False
                matcher.deliver(source, numbers[source], tag, value)
                numbers[source] += 1
                assert [each for each in before if each.wakeup.is_set] == woken
            elif action == "take":
                found = matcher.find(source, tag, True)
                assert (found and found[1:]) == model.find(source, tag, True)
            elif action == "peek":
                found = matcher.find(source, tag, False)
                seen = found and (found.source, found.tag, matcher.peek(found))
                assert seen == model.find(source, tag, False)
            elif action == "post":
                matcher.post(receive := Receive(source, tag, Flag()))
                if message := model.find(source, tag, True):
                    assert (receive.source, receive.tag, receive.value) == message
                else:
                    model.posted.append(receive)
            elif action == "probe":
                model.posted.append(PostedProbe(source, tag, Flag()))
                matcher.posted.append(model.posted[-1])
            elif action == "withdraw" and model.posted:
                model.posted.remove(receive := choose(model.posted))
                assert matcher.withdraw(receive)
                assert not matcher.withdraw(receive)
            elif action == "save":
                assert matcher.snapshot()[3] == model.waiting
            assert list(matcher.posted) == model.posted
            assert matcher.count_unexpected() == len(model.waiting)
            # The C extension relies on this.
            assert set(matcher._unexpected) == {message[0] for message in model.waiting}
        evicted = [(source, tag, value) for source, _, tag, value in matcher.evict_spilled()]
        assert (evicted or matcher.export()[3]) == model.waiting
    assert store.room_bytes == room_bytes
    store.close()


def receive_from_one(matcher, tags):
    for tag in sorted(tags):
        matcher.arrive(1, tag, tag)
    assert [matcher.find(1, tag, True).value for tag in tags] == tags


def receive_from_any(matcher, tags):
    for tag in sorted(tags):
        matcher.arrive(tag, tag, tag)
    assert [matcher.find(ANY, tag, True).value for tag in tags] == tags


def match_posted(matcher, tags):
    receives = [Receive(1, tag, Flag()) for tag in sorted(tags)]
    for receive in receives:
        matcher.post(receive)
    for tag in tags:
        matcher.arrive(1, tag, tag)
    assert [receive.value for receive in receives] == sorted(tags)


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("exchange", [receive_from_one, receive_from_any, match_posted])
def test_matching_tags_out_of_order_is_not_quadratic(exchange, is_shuffled):
    def lines(count):
        matcher, tags = Matcher(SpillStore()), list(reversed(range(count)))
        if is_shuffled:
            random.Random(0).shuffle(tags)
        lines = lines_run(exchange, matcher, tags)
        assert (matcher.posted, matcher._index) == ([], None)
        return lines

    assert lines(800) < 5 * lines(200)
