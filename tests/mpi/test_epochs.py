import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoenix.mpi._objects.errors import ERR_RMA_SYNC, MPIError
from phoenix.mpi._windows.epochs import Epochs, TargetLock


def refused(call, *args):
    with pytest.raises(MPIError) as caught:
        call(*args)
    return caught.value.error_class == ERR_RMA_SYNC


def test_readers_that_come_later_do_not_pass_a_writer():
    lock = TargetLock()
    assert lock.ask(0, False) == [0]
    assert lock.ask(1, True) == []
    assert lock.ask(2, False) == []
    assert lock.ask(3, False) == []
    assert lock.release(0) == [1]
    assert lock.release(1) == [2, 3]


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans())))
def test_a_writer_is_alone_and_everybody_is_served_in_order(turns):
    lock, wants, asked, served = TargetLock(), {}, [], []
    for origin, is_exclusive in turns:
        if origin in lock.holders:
            del wants[origin]
            served += lock.release(origin)
        elif origin not in wants:
            wants[origin] = is_exclusive
            asked.append(origin)
            served += lock.ask(origin, is_exclusive)
        assert len(lock.holders) <= 1 or not any(wants[each] for each in lock.holders)
    while lock.holders:
        served += lock.release(min(lock.holders))
    assert served == asked


def test_a_post_that_comes_early_counts_for_one_start():
    epochs = Epochs()
    epochs.on_post(1)
    epochs.start([1])
    assert epochs.has_posted(1)
    epochs.complete()
    epochs.start([1])
    assert not epochs.has_posted(1)


def test_a_completion_that_comes_early_is_kept_for_the_next_exposure():
    epochs = Epochs()
    epochs.post([1, 2])
    epochs.on_complete(1)
    epochs.on_complete(1)
    assert not epochs.try_to_end_exposure()
    epochs.on_complete(2)
    assert epochs.try_to_end_exposure()
    epochs.post([1, 2])
    assert epochs.incomplete() == [2]


def test_a_lock_narrows_a_fence_while_it_is_held():
    epochs = Epochs()
    epochs.fence(is_last=False)
    epochs.lock(1, is_asked=True)
    assert refused(epochs.check_access, 2, "Put")
    assert epochs.unlock(1)
    epochs.check_access(2, "Put")


def test_a_call_out_of_order_changes_nothing():
    epochs = Epochs()
    epochs.start([1])
    assert refused(epochs.lock, 2, True)
    assert refused(epochs.lock_all, 3, True)
    assert refused(epochs.fence, False)
    assert refused(epochs.start, [2])
    assert refused(epochs.check_access, 2, "Put")
    assert epochs.to_complete() == [1]
