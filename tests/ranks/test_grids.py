"""`Comm.dims`, `coords` and `shift`, checked against NumPy's view of the same grid."""

import itertools

import numpy as np
import pytest

from tests.support.ranks import run_ranks


def test_dims_are_balanced_and_keep_the_sides_that_are_given():
    async def program(comm):
        return [comm.dims(shape) for shape in (1, 2, 3, np.int64(4), (0, 2), [2, 0, 0], (3, 4))]

    expected = [(12,), (4, 3), (3, 2, 2), (3, 2, 2, 1), (6, 2), (2, 3, 2), (3, 4)]
    assert run_ranks(program, size=12, peers=1) == [expected] * 12


@pytest.mark.parametrize("dims", [(1,), (5,), (2, 3), (3, 1, 4)])
def test_coordinates_and_shifts_are_those_of_a_row_major_array(dims):
    grid = np.arange(np.prod(dims)).reshape(dims)

    async def program(comm):
        place = comm.coords(dims)
        assert grid[place] == comm.rank
        assert comm.coords(np.array(dims), comm.size - 1) == tuple(side - 1 for side in dims)
        for axis, by in itertools.product(range(-1, len(dims)), (-1, 0, 1, 2, 7)):
            wrapped = [np.roll(grid, steps, axis)[place] for steps in (by, -by)]
            assert list(comm.shift(dims, axis, by, periodic=True)) == wrapped
            inside = [0 <= place[axis] + steps < dims[axis] for steps in (-by, by)]
            cut = [rank if is_in else None for rank, is_in in zip(wrapped, inside, strict=True)]
            assert list(comm.shift(dims, axis, by)) == cut
        before, after = comm.shift()
        return await comm.sendrecv(comm.rank, after, before)

    assert run_ranks(program, size=grid.size, peers=1) == [None, *range(grid.size - 1)]


def test_a_split_communicator_has_a_grid_of_its_own():
    async def program(comm):
        half = await comm.split(comm.rank % 2)
        return half.dims(2), half.coords((2, 2)), half.shift(periodic=True)

    assert run_ranks(program, size=8, peers=1)[7] == ((2, 2), (1, 1), (2, 0))


def test_a_bad_grid_is_named():
    async def program(comm):
        for call, error, text in [
            (lambda: comm.dims(0), ValueError, "at least one axis"),
            (lambda: comm.dims(2.0), TypeError, "the number of axes must be an integer"),
            (lambda: comm.dims((4, 0)), ValueError, r"6 ranks cannot make a grid of \(4, 0\)"),
            (lambda: comm.dims((-1, 0)), ValueError, "cannot make a grid"),
            (lambda: comm.coords((2, 2)), ValueError, r"\(2, 2\) is not a grid of 6 ranks"),
            (lambda: comm.coords((-2, -3)), ValueError, "is not a grid"),
            (lambda: comm.coords((2, 3), 6), ValueError, "rank 6 is not a rank"),
            (lambda: comm.shift(1), TypeError, "dims must be the sides of a grid"),
            (lambda: comm.shift((2, 3), 2), ValueError, "has no axis 2"),
            (lambda: comm.shift(by=0.5), TypeError, "by must be an integer"),
            (lambda: comm.shift((2, 3), periodic=[False, True]), TypeError, "for this one axis"),
        ]:
            with pytest.raises(error, match=text):
                call()
        return True

    assert run_ranks(program, size=6, peers=1) == [True] * 6
