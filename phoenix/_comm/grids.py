"""The arithmetic of Cartesian grids of ranks, which are numbered in row-major order."""

import math
from collections.abc import Sequence


def balanced(size: int, given: Sequence[int]) -> list[int] | None:
    """Fill in the zeros of `given` to make a grid of `size` ranks, or return None if none can.

    As in Open MPI, each prime factor in turn, from the largest, multiplies the shortest side.
    """
    rest, remainder = divmod(size, math.prod(side or 1 for side in given))
    sides = [1] * given.count(0)
    if size < 1 or remainder or min(given, default=0) < 0 or (rest > 1 and not sides):
        return None
    for prime in reversed(_prime_factors(rest)):
        sides[sides.index(min(sides))] *= prime
    sides.sort()
    return [side or sides.pop() for side in given]


def coords(dims: Sequence[int], rank: int) -> list[int]:
    return [rank // math.prod(dims[i + 1 :]) % length for i, length in enumerate(dims)]


def shifted(dims: Sequence[int], rank: int, axis: int, steps: int, is_periodic: bool) -> int | None:
    """Return the rank that is `steps` from `rank` along `axis`, or None if that is past an edge."""
    stride, length = math.prod(dims[axis + 1 :]), dims[axis]
    start = rank // stride % length
    if not (is_periodic or 0 <= start + steps < length):
        return None
    return rank + ((start + steps) % length - start) * stride


def _prime_factors(number: int) -> list[int]:
    factors = []
    for candidate in range(2, math.isqrt(number) + 1):
        while number % candidate == 0:
            factors.append(candidate)
            number //= candidate
    return [*factors, number] if number > 1 else factors
