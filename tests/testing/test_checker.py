"""Each excuse covers the end that it was made for, and not the wrong end next to it."""

import pytest
import trio

from phoenix.testing._trials import programs
from phoenix.testing._trials.checker import COPIES, Burst, Fate, excuse
from phoenix.testing._trials.fault_injector import copies_landed
from tests.support.simulated import with_faults

NO_COPY = "every copy of a part was lost"
NO_MAJORITY = "it is cut off from a majority"


def judge(cause, outcomes, dismissed=(), **faults):
    """`outcomes` has a word for each member."""
    members = list(range(len(outcomes.split())))
    fates = [
        Fate(outcome, number not in dismissed, number in dismissed, members)
        for number, outcome in enumerate(outcomes.split())
    ]
    return excuse(cause, Burst(views=[members], **faults), fates)


def test_as_many_deaths_as_copies_excuse_a_lost_part():
    assert judge(NO_COPY, "failed crashed crashed crashed", killed={1, 2, 3}) == "no copy"
    assert judge(NO_COPY, "failed failed crashed crashed", killed={2, 3}) is None


def test_no_fault_excuses_another_error():
    ends = "failed crashed crashed crashed"
    assert judge("KeyError", ends, killed={1, 2, 3}, sides=[{1}], is_ragged=True) is None


def test_a_killed_peer_does_not_count_against_a_majority_but_a_vanished_one_does():
    assert judge(NO_MAJORITY, "crashed expelled", vanished={0}) == "no majority"
    assert judge(NO_MAJORITY, "crashed expelled", killed={0}) is None


def test_a_tie_goes_to_the_longest_serving():
    assert judge(NO_MAJORITY, "expelled crashed", vanished={1}) is None


def test_nobody_is_left_only_if_no_stayer_could_go_on():
    assert judge("", "crashed crashed", killed={0, 1}) == "nobody left"
    assert judge("", "crashed stopped", dismissed={1}, killed={0}) == "nobody left"
    assert judge("", "crashed stopped", killed={0}) is None


def test_a_ragged_partition_may_stop_both_sides_and_a_clean_one_may_not():
    ends = "expelled expelled expelled"
    assert judge(NO_MAJORITY, ends, sides=[{2}], is_ragged=True) == "no majority"
    assert judge(NO_MAJORITY, ends, sides=[{2}]) is None


def test_a_ragged_partition_does_not_excuse_a_lost_part():
    assert judge(NO_COPY, "failed failed expelled", sides=[{2}], is_ragged=True) is None


def test_a_copy_on_its_way_is_not_counted_on():
    ends = "failed failed crashed crashed"
    assert judge(NO_COPY, ends, killed={2, 3}, copies=2) == "no copy"
    assert judge(NO_COPY, "failed failed failed crashed", killed={3}, copies=2) is None


def test_copies_are_short_only_while_some_are_on_their_way():
    counts = []

    async def script(job):
        while job.lives[0].membership.replicas.manifest is None:
            await trio.sleep(1e-4)
        job.join()
        while True:
            if counts[-1:] != [count := copies_landed(job)]:
                counts.append(count)
            await trio.sleep(2e-5)

    async def main():
        for _ in range(3):
            await programs.relay()

    with_faults(script, peers=2, checkpoint_every_s=4e-3, erratic=False).run(main)
    assert counts == [COPIES, 2, COPIES]


def test_a_leaver_dismissed_during_a_split_has_no_vote():
    ends = "expelled left expelled"
    assert judge(NO_MAJORITY, ends, dismissed={1}, sides=[{2}]) == "no majority"
    assert judge(NO_MAJORITY, ends, sides=[{2}]) is None


def test_a_dismissed_leaver_is_no_excuse_where_a_majority_remains():
    ends = "expelled expelled expelled left expelled"
    assert judge(NO_MAJORITY, ends, dismissed={3}, sides=[{4}]) is None


def test_a_split_takes_the_copies_of_those_whom_it_gets_expelled():
    ends = "failed failed failed expelled expelled crashed"
    assert judge(NO_COPY, ends, killed={5}, sides=[{4}], is_ragged=True) == "no copy"


def test_expelling_peers_without_a_split_is_no_excuse_for_losing_their_copies():
    assert judge(NO_COPY, "failed failed failed expelled expelled crashed", killed={5}) is None


@pytest.mark.parametrize("size", [3, 4, 5])
def test_what_a_minority_lost_is_no_excuse_for_the_majority(size):
    assert judge(NO_COPY, "expelled" + " failed" * (size - 1), sides=[{0}]) is None
