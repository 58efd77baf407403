from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoenix import _codec as codec
from phoenix._comm.matching import ANY, Mailbox, Watcher
from phoenix._comm.spill_store import SpillStore
from tests.support.counting import calls_made


class Flag:
    is_set = False

    def set(self):
        self.is_set = True


def drain(mailbox, source=ANY, tag=ANY):
    return [letter[3] for letter in iter(lambda: mailbox.find(source, tag, True), None)]


@given(st.permutations(range(8)), st.integers(0, 8))
def test_messages_match_in_the_order_sent_however_they_arrive_and_move(order, moved_after):
    mailbox = Mailbox(SpillStore())
    for number in order[:moved_after]:
        mailbox.deliver(1, number, 0, number)
    mailbox = Mailbox.restore(codec.copy(mailbox.export()), SpillStore())
    for number in order[moved_after:]:
        mailbox.deliver(1, number, 0, number)
    assert drain(mailbox) == list(range(8))


def test_a_message_that_overtook_another_cannot_be_matched_yet():
    mailbox = Mailbox(SpillStore())
    mailbox.deliver(1, 1, 7, "second")
    assert mailbox.find(1, 7, True) is None


def test_any_source_takes_the_earliest_arrival():
    mailbox = Mailbox(SpillStore())
    for source, number, tag in [(2, 0, 9), (1, 0, 5), (2, 1, 5), (0, 0, 5)]:
        mailbox.deliver(source, number, tag, (source, tag))
    assert drain(mailbox, tag=5) == [(1, 5), (2, 5), (0, 5)]
    assert drain(mailbox) == [(2, 9)]


def test_the_first_matching_claim_takes_a_message_and_lookers_only_wake():
    mailbox = Mailbox(SpillStore())
    other, looker, first, second = watchers = [
        Watcher(1, 3, Flag(), claims=True),
        Watcher(ANY, ANY, Flag(), claims=False),
        Watcher(1, ANY, Flag(), claims=True),
        Watcher(1, 0, Flag(), claims=True),
    ]
    mailbox.watchers += watchers
    mailbox.deliver(1, 0, 0, "x")
    assert [watcher.signal.is_set for watcher in watchers] == [False, True, True, False]
    assert first.claimed[3] == "x"
    assert mailbox.watchers == [other, looker, second]
    assert drain(mailbox) == []


patterns = st.tuples(st.sampled_from([ANY, ANY, 0, 1]), st.sampled_from([ANY, ANY, 0, 1]))
letters = st.tuples(st.integers(0, 9), st.integers(0, 1))


@given(st.lists(st.tuples(st.lists(letters, max_size=12), st.lists(patterns, max_size=8))))
def test_among_many_senders_the_earliest_match_is_taken(rounds):
    mailbox, waiting, numbers = Mailbox(SpillStore()), [], Counter()
    for arriving, receives in rounds:
        for source, tag in arriving:
            waiting.append((source, tag, numbers[source]))
            mailbox.deliver(source, numbers[source], tag, numbers[source])
            numbers[source] += 1
        for source, tag in receives:
            matches = [it for it in waiting if source in (it[0], ANY) and tag in (it[1], ANY)]
            found = mailbox.find(source, tag, True)
            assert (found and found[1:]) == (matches[0] if matches else None)
            if matches:
                waiting.remove(matches[0])


@pytest.mark.parametrize("tag", [ANY, 7])
def test_receiving_from_any_rank_does_not_look_at_every_sender_each_time(tag):
    def calls_to_drain(senders):
        mailbox = Mailbox(SpillStore())
        for source in range(senders):
            mailbox.deliver(source, 0, 7 if source else 8, None)
        return calls_made(drain, mailbox, ANY, tag)

    assert calls_to_drain(1000) < 11 * calls_to_drain(100)
