from hypothesis import given

from phoenix._space.ownership import Ownership
from phoenix._space.repartition import resized
from phoenix._space.vpset import SPACE
from tests.support.spaces import ownerships


def drawn(picture):
    """The map in which each digit of `picture` is the holder of an equal part."""
    return Ownership.from_runs((SPACE // len(picture), int(digit)) for digit in picture)


@given(ownerships(most_peers=12), ownerships(most_peers=12))
def test_sizes_are_exact_with_the_fewest_moves_and_one_cut_a_peer(before, model):
    held, wanted = before.sizes(), model.sizes()
    after = resized(before, wanted)
    assert after.sizes() == wanted
    assert before.difference(after) == sum(max(0, n - held.get(p, 0)) for p, n in wanted.items())
    assert len(after) <= len(before) + len(held | wanted)


def test_neighbouring_donors_give_one_interval_between_them():
    assert resized(drawn("00001111"), drawn("00011122").sizes()) == drawn("00022111")


def test_a_leavers_neighbours_grow_into_its_place():
    assert resized(drawn("00022111"), drawn("01").sizes()) == drawn("00001111")


def test_a_donor_gives_a_small_interval_whole():
    assert resized(drawn("00000101"), drawn("00000111").sizes()) == drawn("00000111")
