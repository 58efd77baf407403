"""Heat spreading over a square plate from its hot top edge. Each rank has a strip of rows, with a
copy of its neighbours' nearest rows (the halo) above and below.

    phoenix-run -n 2 examples/heat.py --size 256 --steps 500
"""

import argparse

import numpy as np

import phoenix


def cold_strip(rows: int, columns: int, hot_top: bool) -> np.ndarray:
    strip = np.zeros((rows + 2, columns + 2))
    strip[0] = 100.0 if hot_top else 0.0
    return strip


def relax(u: np.ndarray) -> float:
    """One Jacobi sweep, in place. Returns the largest change."""
    new = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    change = float(np.max(new - u[1:-1, 1:-1]))  # no point ever cools
    u[1:-1, 1:-1] = new
    return change


class Heat(phoenix.Rank):
    async def setup(self, n: int, steps: int) -> None:
        rank, size = self.comm.rank, self.comm.size
        self.u = cold_strip(n * (rank + 1) // size - n * rank // size, n, hot_top=rank == 0)
        self.above, self.below = self.comm.shift()
        self.left = steps

    async def step(self) -> bool:
        top = await self.comm.sendrecv(self.u[-2], self.below, self.above)
        bottom = await self.comm.sendrecv(self.u[1], self.above, self.below)
        if top is not None:
            self.u[0] = top
        if bottom is not None:
            self.u[-1] = bottom
        change = await self.comm.allreduce(relax(self.u), op="max")
        self.left -= 1
        return self.left > 0 and change > 1e-6

    async def finish(self) -> np.ndarray:
        return self.u[1:-1, 1:-1]


def check(plate: np.ndarray, steps: int) -> None:
    serial = cold_strip(*plate.shape, hot_top=True)
    for _ in range(steps):
        if relax(serial) <= 1e-6:
            break
    assert np.array_equal(plate, serial[1:-1, 1:-1])
    print(f"mean temperature {float(plate.mean())!r}, the same bits as the serial answer")


async def main(n: int = 256, steps: int = 500, ranks: int = 16) -> np.ndarray:
    plate = np.vstack(await phoenix.run_ranks(Heat, n, steps, size=ranks))
    await phoenix.once(check, plate, steps)
    return plate


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Heat on a square plate, with halo exchange.")
    parser.add_argument("--size", type=int, default=256, help="points along each side")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--ranks", type=int, default=16)
    options = parser.parse_args()
    if not 1 <= options.ranks <= options.size or options.steps < 1:
        parser.error("there must be at least one step, one rank, and one row for each rank")
    phoenix.run(main, options.size, options.steps, options.ranks)
