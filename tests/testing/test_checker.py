"""Each of the checker's excuses covers faults that exceed its rule, and none just short of it."""

from itertools import product

import pytest

from phoenix.testing._history import FROM_THE_BEGINNING, JobEvent, JobHistory
from phoenix.testing._trials.checker import (
    HALF_HEALED,
    NO_COPY,
    NO_MAJORITY,
    NOBODY_LEFT,
    REREPLICATION_S,
    BrokenPromise,
    TrialFacts,
    check,
)

DEAD_AFTER_S = 0.02


class Story:
    """Writes a history by hand. Each letter of `hosts` is a founder on the host of that name."""

    def __init__(self, hosts):
        self.events, self.hosts = [], []
        self.now, self.serial, self.checkpoints = 0.0, 0, 0
        for host in hosts:
            self.start(host, kind="found")

    def add(self, kind, *processes, **fields):
        for process in processes or [-1]:
            self.events.append(JobEvent(self.now, kind, process, **fields))
        return self

    def start(self, host, kind="start"):
        self.hosts.append(host)
        return self.add(kind, len(self.hosts) - 1, number=ord(host))

    def join(self, host):
        return self.start(host).add("joined", len(self.hosts) - 1, number=self.serial)

    def leave(self, process, seen_by=()):
        self.add("leave", process).add("exit", process, text="left")
        return self.add("gone", *seen_by, others=(process,))

    def checkpoint(self):
        self.checkpoints += 1
        self.add("checkpoint began", 0, number=self.checkpoints)
        return self.add("checkpoint whole", 0, number=self.checkpoints)

    def kill(self, *processes):
        return self.add("kill", *processes)

    def vanish(self, host):
        return self.add("vanish", number=ord(host))

    def wait(self, seconds):
        self.now += seconds
        return self

    def split(self, side, timed_out=None, heals_after=None):
        """By default, each link across it times out at both ends, and it never heals."""
        self.add("partition", others=tuple(map(ord, side)))
        near = [process for process, host in enumerate(self.hosts) if host in side]
        far = [process for process, host in enumerate(self.hosts) if host not in side]
        every_end = [*product(near, far), *product(far, near)]
        for one, other in every_end if timed_out is None else timed_out:
            self.add("timeout", one, others=(other,))
        return self if heals_after is None else self.wait(heals_after * DEAD_AFTER_S).add("heal")

    def recover(self, *members, reported_by=None, origin="a checkpoint"):
        self.serial += 1
        reporters = reported_by or members
        return self.add("recovered", *reporters, number=self.serial, others=members, text=origin)

    def excuse(self, replicas=3, is_on_disk=False):
        """The checker's excuse for a job that did not finish, or None if it has none."""
        try:
            return check(self.events, TrialFacts(DEAD_AFTER_S, replicas, is_on_disk))
        except BrokenPromise:
            return None

    def lost_a_part(self, *survivors, **facts):
        return self.add("exit", *survivors, text="failed", cause="every copy").excuse(**facts)


# No copy.


@pytest.mark.parametrize("replicas", [2, 3])
def test_as_many_deaths_as_replicas_excuse_a_lost_part(replicas):
    def killing(count):
        story = Story("abcd").checkpoint().kill(*range(1, count + 1))
        return story.lost_a_part(0, replicas=replicas)

    assert (killing(replicas), killing(replicas - 1)) == (NO_COPY, None)


def test_one_kill_after_a_job_has_shrunk_to_one_peer_and_grown_back_has_no_excuse():
    assert Story("aa").checkpoint().leave(1).join("a").kill(0).lost_a_part(2) is None


def test_one_kill_after_a_recovery_on_one_peer_and_a_join_has_no_excuse():
    assert Story("ab").checkpoint().kill(1).recover(0).join("c").kill(0).lost_a_part(2) is None


def test_a_joiner_that_was_not_announced_is_promised_nothing():
    assert Story("aa").checkpoint().leave(1).start("a").kill(0).excuse() == NOBODY_LEFT


def test_a_third_replica_is_not_counted_on_until_the_checkpoint_after_a_join():
    assert Story("ab").checkpoint().join("c").kill(0, 1).lost_a_part(2) == NO_COPY
    assert Story("ab").checkpoint().join("c").kill(1).lost_a_part(0, 2) is None
    assert Story("ab").checkpoint().join("c").checkpoint().kill(0, 1).lost_a_part(2) is None


def test_the_loss_of_one_host_is_no_excuse_and_of_peers_on_two_hosts_is():
    assert Story("aabbb").checkpoint().vanish("a").lost_a_part(2, 3, 4, replicas=2) is None
    assert Story("aabbb").checkpoint().kill(0, 2).lost_a_part(1, 3, 4, replicas=2) == NO_COPY


def test_a_second_host_is_promised_replicas_as_soon_as_its_first_peer_has_joined():
    assert Story("aa").checkpoint().join("b").kill(0, 1).lost_a_part(2) is None
    assert Story("aa").checkpoint().join("a").kill(0, 1).lost_a_part(2) == NO_COPY


def test_two_losses_are_at_once_only_until_the_replicas_have_been_replaced():
    def second_loss(between):
        story = Story("abc").checkpoint().kill(2).recover(0, 1)
        return between(story).kill(1).lost_a_part(0, replicas=2)

    assert second_loss(lambda story: story.wait(0.9 * REREPLICATION_S)) == NO_COPY
    assert second_loss(lambda story: story.wait(1.1 * REREPLICATION_S)) is None
    assert second_loss(lambda story: story.checkpoint()) is None


def test_a_leaver_takes_no_replica_with_it():
    assert Story("abc").checkpoint().leave(2).kill(1).lost_a_part(0, replicas=2) is None


def test_a_checkpoint_on_disk_or_none_at_all_leaves_no_excuse_for_a_lost_part():
    assert Story("abcd").checkpoint().kill(1, 2, 3).lost_a_part(0, is_on_disk=True) is None
    assert Story("abcd").kill(1, 2, 3).lost_a_part(0) is None


def test_no_fault_excuses_another_error():
    story = Story("abcd").checkpoint().split("b", [(1, 0)], 0.8).kill(1, 2, 3)
    assert story.add("exit", 0, text="failed", cause="KeyError").excuse() is None


def test_a_half_healed_split_takes_only_the_replicas_of_those_whose_links_it_broke():
    assert Story("abc").checkpoint().split("c", [(2, 1)], 0.8).lost_a_part(0, 1) is None
    story = Story("abcdef").checkpoint().split("e", [(4, 3)], 0.8).kill(5)
    assert story.lost_a_part(0, 1, 2) == NO_COPY


def test_the_side_that_fails_first_is_the_one_that_must_have_lost_enough():
    def failing_first(*side):
        story = (
            Story("abcde")
            .checkpoint()
            .split("de")
            .add("exit", *side, text="failed", cause="every copy of 1")
        )
        return story.lost_a_part(*{0, 1, 2, 3, 4} - set(side))

    assert (failing_first(3, 4), failing_first(0, 1, 2)) == (NO_COPY, None)


def test_expelling_peers_without_a_split_is_no_excuse_for_losing_their_replicas():
    story = Story("abcdef").checkpoint().kill(5).add("exit", 3, 4, text="expelled")
    assert story.lost_a_part(0, 1, 2) is None


@pytest.mark.parametrize("size", [3, 4, 5])
def test_what_a_minority_lost_is_no_excuse_for_the_majority(size):
    assert Story("abcde"[:size]).checkpoint().split("a").lost_a_part(*range(1, size)) is None


# No majority.


def test_a_killed_peer_does_not_count_against_a_majority_but_a_vanished_one_does():
    assert Story("ab").vanish("a").excuse() == NO_MAJORITY
    assert Story("ab").kill(0).excuse() is None


def test_a_tie_goes_to_the_longest_serving():
    assert Story("ab").vanish("b").excuse() is None
    assert Story("abcd").split("ad").excuse() is None


def test_a_host_may_vanish_if_that_leaves_a_majority():
    assert Story("abb").vanish("b").excuse() == NO_MAJORITY
    assert Story("aabb").vanish("b").excuse() is None


def test_a_recovery_makes_the_majority_smaller_once_all_its_members_have_reported_it():
    assert Story("abc").vanish("c").recover(0, 1).vanish("b").excuse() is None
    story = Story("abc").vanish("c").recover(0, 1, reported_by=[1])
    assert story.vanish("b").excuse() == NO_MAJORITY


def test_news_of_an_exit_does_not_cross_a_partition():
    assert Story("abcde").split("ab").kill(0, 1, 2).vanish("d").excuse() == NO_MAJORITY
    assert Story("abcde").kill(0, 1).recover(2, 3, 4).kill(3).vanish("e").excuse() is None


def test_a_partition_that_no_link_noticed_excuses_nothing():
    assert Story("abc").split("a", [], 0.1).kill(0, 1).excuse() is None


def test_a_half_healed_split_is_an_excuse_only_if_its_broken_links_leave_no_majority():
    assert Story("abcde").split("e", [(4, 1), (4, 2)], 0.8).excuse() == HALF_HEALED
    assert Story("abcde").split("e", [(4, 1)], 0.8).excuse() is None


def test_a_split_in_which_every_link_timed_out_is_not_half_healed():
    assert Story("abc").split("c", [(2, 0), (2, 1)], 0.8).excuse() == HALF_HEALED
    assert Story("abc").split("c", heals_after=0.8).excuse() is None
    assert Story("abc").split("c", [(2, 1)], 1.1).excuse() is None


def test_a_half_healed_split_is_no_excuse_for_a_job_of_two():
    assert Story("ab").split("b", [(1, 0)], 0.8).excuse() is None


def test_a_half_healed_split_that_the_job_got_over_excuses_nothing_later():
    assert Story("abc").split("c", [(2, 1)], 0.8).recover(0, 2).kill(0).excuse() is None


def test_a_leaver_may_have_lost_its_vote_during_a_split():
    assert Story("abc").add("leave", 1).split("a").excuse() == NO_MAJORITY
    assert Story("abc").split("a").excuse() is None


def test_a_leaver_is_no_excuse_where_a_majority_remains():
    assert Story("abcde").leave(3).split("e").excuse() is None


def test_a_leaver_counts_against_a_side_only_until_that_side_has_seen_it_leave():
    assert Story("abb").leave(2).vanish("b").excuse() == NO_MAJORITY
    assert Story("abb").leave(2, seen_by=[0]).vanish("b").excuse() is None


def test_joiners_count_against_a_side_only_if_it_could_have_heard_of_them():
    assert Story("abc").start("a").start("a").split("a").excuse() == NO_MAJORITY
    assert Story("abc").split("a").start("a").start("a").excuse() is None


# Nobody left.


def test_nobody_is_left_only_if_every_member_crashed_or_was_told_to_leave():
    assert Story("ab").kill(0, 1).excuse() == NOBODY_LEFT
    story = Story("ab").kill(0).add("leave", 1)
    assert story.add("exit", 1, text="stopped").excuse() == NOBODY_LEFT
    for outcome in ("stopped", "late", "left", "expelled"):
        assert Story("ab").kill(0).add("exit", 1, text=outcome).excuse() is None


# A job that finishes.


def test_only_a_split_excuses_expelling_a_peer_from_a_job_that_finishes():
    def end(story):
        story.add("exit", 2, text="expelled").add("exit", 0, 1, text="finished")
        return check(story.events, TrialFacts(DEAD_AFTER_S, 3))

    assert end(Story("abc").split("c")) is None
    with pytest.raises(BrokenPromise, match="were expelled"):
        end(Story("abc").split("c", [], 0.1))


def followed(story):
    history = JobHistory()
    for event in story.events:
        history.record(event)
    return history


def test_two_sides_that_both_recover_are_a_split_brain():
    assert followed(Story("abcd").recover(0, 1).recover(2, 3)).split_brain
    assert not followed(Story("abcd").recover(2, 3, reported_by=[2]).recover(0, 1)).split_brain


def test_a_job_has_recovered_fully_when_it_has_no_replicas_left_to_replace():
    def story():
        return Story("abc").checkpoint().kill(2)

    assert not followed(story()).has_recovered_fully()
    assert not followed(story().recover(0, 1)).has_recovered_fully()
    assert followed(story().recover(0, 1).checkpoint()).has_recovered_fully()
    assert followed(story().recover(0, 1, origin=FROM_THE_BEGINNING)).has_recovered_fully()
