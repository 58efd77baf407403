"""A parameter sweep with uneven tasks: the period of the logistic map x -> r x (1 - x), for many r.
Small r settle at once, and chaotic ones run to the limit, so idle peers take work from busy ones.

    phoenix-run -n 2 examples/sweep.py
"""

from collections import Counter

import phoenix


def period(r: float, limit: int = 50_000) -> int | None:
    """Find the cycle by Brent's method: compare x with its value at the last power-of-two step."""
    x = mark = 0.5
    marked_at = 0
    for step in range(1, limit):
        x = r * x * (1 - x)
        if abs(x - mark) < 1e-12:
            return step - marked_at
        if step & (step - 1) == 0:
            mark, marked_at = x, step
    return None


def check(rates: list[float], periods: list[int | None]) -> None:
    assert periods == [period(r) for r in rates]
    for length, count in Counter(periods).most_common(5):
        print(f"{count:4} values of r have", f"period {length}" if length else "no period")


async def main(count: int = 500) -> list[int | None]:
    rates = [2.5 + 1.5 * index / count for index in range(count)]
    periods = await phoenix.map(period, rates)
    await phoenix.once(check, rates, periods)
    return periods


if __name__ == "__main__":
    phoenix.run(main)
