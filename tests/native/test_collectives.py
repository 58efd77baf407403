"""The fast path's collectives send the same frames as Python's, and give the same bits."""

import random
import struct

import numpy as np
import pytest

from phoenix import _limits
from phoenix.mpi._communicators.algorithm_choice import POSTED_ALLREDUCE_BYTES
from phoenix.mpi._data.memory import IN_PLACE
from phoenix.mpi._data.ops import MAX, MIN, PROD, SUM, Op
from phoenix.mpi._objects.errors import ERR_NOT_SAME, ERR_OTHER, ERR_TRUNCATE
from tests.native.ranks import MEDIA, check_in_c, world_of


def terms(rank, count):
    """Numbers whose sum depends on the order of adding."""
    generator = np.random.default_rng(rank)
    return generator.normal(size=count) * 10.0 ** generator.integers(-3, 4, count)


def barrier(comm):
    comm.Barrier()


def allreduce(count, op=SUM, in_place=False):
    def call(comm):
        mine = terms(comm.rank, count)
        total = mine if in_place else np.zeros(count)
        comm.Allreduce(IN_PLACE if in_place else mine, total, op)
        return mine.tobytes(), total.tobytes()

    return call


def allreduce_float(op):
    return lambda comm: struct.pack("d", comm.allreduce(float(terms(comm.rank, 1)[0]), op))


def bcast(size, root=0, room=None):
    def call(comm):
        if comm.rank == root:
            data = bytearray(random.Random(size).randbytes(size))
        else:
            data = bytearray(b"?" * (size if room is None else room))
        comm.Bcast(data, root)
        return data

    return call


def bcast_object(value, root=0):
    return lambda comm: comm.bcast(value if comm.rank == root else None, root)


CALLS = {
    "Barrier": barrier,
    "Allreduce of one double": allreduce(1),
    "Allreduce as bytes": allreduce(5, MAX),
    "Allreduce as an array": allreduce(600),
    "Allreduce in place": allreduce(1100, in_place=True),
    "allreduce": allreduce_float(SUM),
    "Bcast": bcast(40, root=1),
    "bcast": bcast_object({"a": [1, 2]}),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def _shape(size, medium):
    is_quick = (size, medium) in [(2, "rings"), (3, "sockets"), (4, "rings")]
    marks = () if is_quick else pytest.mark.slow
    return pytest.param((size, medium), id=f"{size} on {medium}", marks=marks)


@pytest.fixture(scope="module", params=[_shape(n, each) for n in range(2, 8) for each in MEDIA])
def shared_world(request):
    with world_of(*request.param) as world:
        yield world


@pytest.fixture
def world(shared_world):
    shared_world.renew()
    return shared_world


@pytest.fixture(params=MEDIA)
def two(request):
    with world_of(2, request.param) as world:
        yield world


@every_call
def test_a_collective_in_c_has_the_effects_that_it_has_in_python(world, call):
    check_in_c(world, call)


@every_call
def test_ranks_of_a_communicator_need_not_be_those_of_the_world(world, call):
    world.renew([*range(1, len(world.ranks)), 0])
    check_in_c(world, call)


@every_call
def test_python_can_take_over_at_every_receive(world, call):
    expected = check_in_c(world, call)
    for me, rank in enumerate(world.ranks):
        frames = [(peer, i) for peer, its in enumerate(expected) for i in range(len(its.sent[me]))]
        received_in_c = set()
        for late in frames:
            assert world.replay(call, me, expected, late=late) == expected[me]
            assert not rank.spy.done and not rank.driver.unfinished
            received_in_c.add(rank.spy.handed_over[0][1] if rank.spy.handed_over else 0)
        assert received_in_c == set(range(len(frames)))


@pytest.mark.parametrize("op", [MIN, MAX])
def test_python_can_take_over_at_every_combination(world, op):
    """Two NaNs meet at the step where the ranks that hold them are combined."""
    handed_over = 0
    for odd in range(1, len(world.ranks)):

        def call(comm, odd=odd):
            mine, total = terms(comm.rank, 3), np.zeros(3)
            if comm.rank in (0, odd):
                mine.view(np.uint64)[1] = 0x7FF8_0000_0000_0001 + comm.rank
            comm.Allreduce(mine, total, op)
            return total.tobytes()

        expected = world.run(call)
        for me, rank in enumerate(world.ranks):
            for _ in range(2):
                assert world.replay(call, me, expected) == expected[me]
            handed_over += len(rank.spy.handed_over)
    assert handed_over


def test_compiled_and_pure_ranks_together_give_the_bits_of_pure_ranks(world):
    def program(comm):
        return [call(comm) for call in CALLS.values() for _ in range(4)]

    def run(compiled):
        """The frames are left out, since nobody keeps those that C reads."""
        return [outcome._replace(sent=None) for outcome in world.run(program, compiled)]

    size, expected = len(world.ranks), run(())
    for compiled in (range(size), range(0, size, 2), range(1, size, 2)):
        assert run(compiled) == expected
        assert any(rank.spy.done or rank.spy.handed_over for rank in world.ranks)


@pytest.mark.parametrize("nbytes", [4088, 4096, 8192, 16_376, 16_384, 16_392, 32_768])
def test_an_allreduce_of_any_small_size_agrees_with_python(world, nbytes):
    call, expected = allreduce(nbytes // 8), world.run(allreduce(nbytes // 8))
    for me in (0, 0, len(world.ranks) - 1, len(world.ranks) - 1):
        assert world.replay(call, me, expected) == expected[me]
    assert world.ranks[0].spy.done or world.ranks[-1].spy.done or len(world.ranks) > 2


def test_the_largest_allreduce_fits_in_a_ring():
    with world_of(2, "rings") as world:
        check_in_c(world, allreduce(POSTED_ALLREDUCE_BYTES // 8 - 1))


def test_every_size_of_collective_number_is_written_as_python_writes_it(two):
    for limit in (2**7, 2**8, 2**16, 2**32):
        for number in (limit - 1, limit):
            for call in (barrier, allreduce(1), allreduce(1100), bcast(3)):
                check_in_c(two, call, number)


@pytest.mark.parametrize("op", [SUM, PROD, MIN, MAX])
def test_each_operation_on_a_float_object(two, op):
    check_in_c(two, allreduce_float(op))


def test_broadcasts_around_each_change_of_encoding(two):
    for size in (0, 1, 254, 255, 256, 257, 258, 4095, 4096):
        check_in_c(two, bcast(size))
        check_in_c(two, bcast(size, room=size + 9))
    for size in range(232, 244):  # their pickles have about 255 bytes
        check_in_c(two, bcast_object(bytes(size)))


@pytest.mark.parametrize(
    "call",
    [
        bcast(4097),
        bcast(4097, room=9000),
        bcast_object(bytes(4096)),
        allreduce(2, Op.Create(lambda *_: None)),
        lambda comm: comm.allreduce(2**63 + comm.rank),
    ],
)
def test_what_is_not_simple_is_left_to_python(two, call):
    check_in_c(two, bcast(1))
    expected = two.run(call)
    for me in (0, 0, 1, 1):
        assert two.replay(call, me, expected) == expected[me]
        assert not two.ranks[me].spy.done


def test_a_float_is_not_confused_with_an_integer_of_the_same_length(two):
    def call(comm):
        return comm.allreduce(2**62 if comm.rank else 0.5)

    check_in_c(two, allreduce_float(SUM))
    assert two.replay(call, 0, two.run(call)).result == 2**62 + 0.5
    assert two.ranks[0].spy.handed_over == [(1, 0)]


def test_a_broadcast_that_does_not_fit_is_reported_as_python_reports_it(two):
    check_in_c(two, bcast(8))
    expected = two.run(bcast(9, room=8))
    assert expected[1].result[0] == ERR_TRUNCATE
    assert two.replay(bcast(9, room=8), 1, expected) == expected[1]


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        (allreduce(2, MIN), allreduce(2, MAX)),
        (allreduce(2), allreduce(3)),
        (allreduce(1), allreduce_float(SUM)),
        (bcast(4, root=1), bcast_object(None, root=1)),
        (barrier, bcast(0, root=1)),
    ],
)
def test_a_different_collective_on_another_rank_is_a_mismatch(two, mine, theirs):
    check_in_c(two, mine)
    code, text = two.replay(mine, 0, two.run(theirs)).result
    assert code == ERR_NOT_SAME and "ranks disagree on collective 0" in text


def test_a_frame_that_python_has_already_read_is_not_overtaken(two):
    def twice(comm):
        comm.Bcast(first := bytearray(b"a" if comm.rank == 0 else b"?"))
        comm.Bcast(second := bytearray(b"b" if comm.rank == 0 else b"?"))
        return first + second

    check_in_c(two, bcast(1))
    frames = two.run(twice)[0].sent[1]
    two.run(lambda comm: None, compiled=[1])
    two.put(0, 1, frames[0])
    two.settle()
    two.put(0, 1, frames[1])
    assert twice(two.ranks[1].comm) == b"ab"
    assert two.ranks[1].spy.done == ["bcast"]


def test_the_log_keeps_as_few_signatures_as_in_python(two):
    def many(comm):
        for _ in range(_limits.REMEMBERED_COLLECTIVES + 3):
            comm.Barrier()

    check_in_c(two, barrier)
    check_in_c(two, many)


def test_an_interrupt_during_the_hand_over_fails_that_collective_and_no_other(two):
    def interrupt():
        two.ranks[0].spy.after_call = lambda: None
        raise KeyboardInterrupt

    check_in_c(two, allreduce(2))
    two.run(lambda comm: None, compiled=[0])
    first, second = two.ranks
    first.spy.after_call = interrupt
    with pytest.raises(KeyboardInterrupt):
        allreduce(2)(first.comm)
    assert first.spy.handed_over == [(1, 0)] and not first.driver.unfinished
    two.settle()
    assert first.context.collectives.count == 1
    assert second.driver.failures.failed[second.context.id][0][0] == ERR_OTHER
