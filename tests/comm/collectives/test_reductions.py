import functools
import math
import operator

import numpy as np
import pytest

from phoenix import Reduction
from phoenix._comm.collectives import ALGORITHMS
from phoenix._comm.collectives.cost_model import network
from phoenix.errors import UsageError
from tests.support.collectives import SIZES, bits, names, run

UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
REDUCTIONS = ["reduce", "allreduce", "reduce_scatter", "scan", "exscan"]
EVERY = [(collective, name) for collective in REDUCTIONS for name in names(collective)]
IN_ORDER = [(collective, name) for collective, name in EVERY if name != "ring"]


def whole_numbers(rank, shape):
    """Sums and products of these are exact, in any order."""
    return np.random.default_rng(rank).integers(-3, 4, shape).astype(float)


INPUTS = [
    ("sum", lambda rank: whole_numbers(rank, 37)),
    ("sum", lambda rank: whole_numbers(rank, (0, 2))),
    ("prod", lambda rank: whole_numbers(rank, 3).astype(np.int64)),
    ("min", lambda rank: whole_numbers(rank, (10, 9))[::2, ::-3]),
    ("max", lambda rank: np.asfortranarray(whole_numbers(rank, (3, 5)), np.float32)),
]


def expected(collective, values, function, root=0):
    prefixes = [functools.reduce(function, values[: rank + 1]) for rank in range(len(values))]
    match collective:
        case "reduce":
            return [prefixes[-1] if rank == root else None for rank in range(len(values))]
        case "allreduce":
            return [prefixes[-1]] * len(values)
        case "reduce_scatter":
            return np.array_split(prefixes[-1], len(values))
        case "scan":
            return prefixes
        case "exscan":
            return [None, *prefixes[:-1]]


def reduction(collective, algorithm, values, op, root=0, **options):
    rooted = {"root": root} if collective == "reduce" else {}

    def program(comm):
        return getattr(comm, collective)(values[comm.rank], op, algorithm=algorithm, **rooted)

    return run(len(values), program, **options)


@pytest.mark.parametrize(("collective", "algorithm"), EVERY)
def test_arrays_agree_with_numpy(collective, algorithm):
    cases = [(size, *case) for size in SIZES for case in INPUTS]
    cases.append((6, "sum", lambda rank: whole_numbers(rank, 100_003)))
    for root, (size, op, make) in enumerate(cases):
        values = [make(rank) for rank in range(size)]
        results = reduction(collective, algorithm, values, op, root % size)
        assert bits(results) == bits(expected(collective, values, UFUNCS[op], root % size))
        assert bits(values) == bits([make(rank) for rank in range(size)])


@pytest.mark.parametrize(("collective", "algorithm"), IN_ORDER)
def test_a_function_is_applied_in_rank_order(collective, algorithm):
    for size in SIZES:
        values = [[rank] * (rank % 3 + 1) for rank in range(size)]
        for root in range(size if collective == "reduce" else 1):
            if collective == "reduce_scatter":
                given = [[[*value, -dest] for dest in range(size)] for value in values]
                wanted = [functools.reduce(operator.add, row) for row in zip(*given, strict=True)]
            else:
                given, wanted = values, expected(collective, values, operator.add, root)
            before = bits(given)
            # `iadd` changes its left argument, which must not reach the caller's value.
            assert reduction(collective, algorithm, given, operator.iadd, root) == wanted
            assert bits(given) == before


@pytest.mark.parametrize("algorithm", [name for name in names("allreduce") if name != "ring"])
def test_a_function_gets_whole_arrays(algorithm):
    matrices = [whole_numbers(rank, (3, 3)) for rank in range(7)]
    for result in reduction("allreduce", algorithm, matrices, np.matmul):
        assert (result == np.linalg.multi_dot(matrices)).all()


@pytest.mark.parametrize("collective", ["allreduce", "reduce_scatter"])
def test_a_ring_takes_a_function_only_if_it_is_declared_commutative(collective):
    values = [np.arange(11) * 6 * (rank + 2) for rank in range(5)]
    with pytest.raises(UsageError, match=f"{collective} by 'ring' .* rank order, and gcd is not"):
        reduction(collective, "ring", values, np.gcd)
    for elementwise in False, True:
        results = reduction(collective, "ring", values, Reduction(np.gcd, True, elementwise))
        assert bits(results) == bits(expected(collective, values, np.gcd))


@pytest.mark.parametrize("algorithm", names("allreduce"))
@pytest.mark.parametrize(
    ("values", "op", "total"),
    [
        ([2**70, 1, 2], "sum", 2**70 + 3),
        ([0, 0.5, 1], "sum", 1.5),
        ([1, np.float64(0.5), 2.0, 4], "sum", np.float64(7.5)),
        ([1j, 1j, 2], "prod", -2 + 0j),
        ([np.float32(2), np.float32(1), np.float32(3)], "min", np.float32(1)),
        ([np.array(2), np.array(5), np.array(3)], "max", np.array(5)),
        ([1.0, math.nan, 2.0], "max", math.nan),
        ([math.nan, 1.0, 2.0], "min", math.nan),
        ([np.True_, True, np.True_], "sum", 3),
        ([np.array([True, False])] * 3, "sum", np.array([3, 0])),
        ([np.array([True, False]), np.array([True, True])], "min", np.array([True, False])),
    ],
)
def test_numbers(algorithm, values, op, total):
    assert bits(reduction("allreduce", algorithm, values, op)) == bits([total] * len(values))


def test_a_number_is_summed_in_the_same_order_as_an_array():
    for size in SIZES:
        values = (
            np.random.default_rng(size).normal(size=(size, 1)) * 10.0 ** np.arange(size)[::-1, None]
        )
        as_arrays = reduction("allreduce", "rabenseifner", list(values), "sum")
        numbers = values.ravel().tolist()
        assert reduction("allreduce", "auto", numbers, "sum") == [total[0] for total in as_arrays]
        for collective, algorithm in EVERY:
            if collective == "reduce_scatter":
                results = reduction(collective, algorithm, [range(size)] * size, "sum")
                assert results == [rank * size for rank in range(size)]
            else:
                results = reduction(collective, algorithm, range(size), "sum")
                assert results == expected(collective, range(size), operator.add)


def bracket(left, right):
    return f"({left} {right})"


def test_all_that_auto_may_choose_share_one_order():
    assert reduction("allreduce", "auto", range(6), bracket)[0] == "((0 (1 2)) (3 (4 5)))"
    for size in SIZES:
        orders = set()
        for collective, algorithm in IN_ORDER:
            values = [
                [rank] * size if collective == "reduce_scatter" else rank for rank in range(size)
            ]
            if "scan" not in collective:
                for root in range(size if collective == "reduce" else 1):
                    orders.update(reduction(collective, algorithm, values, bracket, root))
        assert len(orders - {None}) == 1


@pytest.mark.parametrize(("op", "dtype"), [("sum", np.float32), ("prod", np.complex128)])
@pytest.mark.parametrize("size", [7, 16])
def test_auto_gives_the_same_bits_whatever_it_plans_for(op, dtype, size):
    random = np.random.default_rng(0)
    values = list(random.normal(size=(size, 2002)).astype(np.finfo(dtype).dtype).view(dtype))
    plans = [(peers, prices) for peers in (1, 3, size) for prices in ("", "byte=1e-5")]
    totals = {
        total.tobytes()
        for peers, prices in plans
        for total in reduction("allreduce", "auto", values, op, peers=peers, prices=prices)
    }
    assert len(totals) == 1
    assert np.allclose(np.frombuffer(totals.pop(), dtype), UFUNCS[op].reduce(values), atol=1e-5)
    chosen = {
        ALGORITHMS["allreduce"].choose("auto", size, values[0].nbytes, network(*plan)).name
        for plan in plans
    }
    assert len(chosen) > 1
