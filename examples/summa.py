"""SUMMA, the textbook matrix product, on a square grid of ranks. In step k, column k broadcasts its
blocks of A along the rows, and row k its blocks of B down the columns. The next step's blocks
travel during this step's product.

An open request keeps a rank from moving, so each step waits for the broadcasts that it starts.

    phoenix-run -n 2 examples/summa.py
"""

import numpy as np

import phoenix


def block(matrix: int, row: int, column: int, side: int) -> np.ndarray:
    return np.random.default_rng([matrix, row, column]).random((side, side))


class Summa(phoenix.Rank):
    async def setup(self, side: int) -> None:
        row, column = self.comm.coords(self.comm.dims(2))
        self.row = await self.comm.split(row, key=column)
        self.column = await self.comm.split(column, key=row)
        self.a, self.b = block(0, row, column, side), block(1, row, column, side)
        self.c = np.zeros((side, side))
        self.k = 0
        self.panels = [await request.wait() for request in self.fetch()]

    def fetch(self) -> list:
        if self.k == self.row.size:
            return []
        return [
            self.row.start(self.row.bcast, self.a, root=self.k),
            self.column.start(self.column.bcast, self.b, root=self.k),
        ]

    async def step(self) -> bool:
        self.k += 1
        requests = self.fetch()
        self.c += self.panels[0] @ self.panels[1]
        self.panels = [await request.wait() for request in requests]
        return self.k < self.row.size

    async def finish(self) -> np.ndarray:
        return self.c


def check(c: np.ndarray, grid: int, side: int) -> None:
    a, b = (
        np.block([[block(matrix, i, j, side) for j in range(grid)] for i in range(grid)])
        for matrix in (0, 1)
    )
    assert np.allclose(c, a @ b, rtol=1e-12, atol=0)
    print(f"{len(c)} x {len(c)} on {grid} x {grid} ranks, equal to NumPy's product")


async def main(grid: int = 4, side: int = 128) -> np.ndarray:
    blocks = await phoenix.run_ranks(Summa, side, size=grid * grid)
    c = np.block([blocks[row * grid : (row + 1) * grid] for row in range(grid)])
    await phoenix.once(check, c, grid, side)
    return c


if __name__ == "__main__":
    phoenix.run(main)
