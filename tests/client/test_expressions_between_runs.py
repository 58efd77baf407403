"""Matrix expressions as the results and the arguments of runs on a cluster."""

import numpy as np
import pytest

from phoenix import linalg

pytestmark = pytest.mark.slow


def test_an_expression_keeps_its_matrices_between_runs(shared):
    values, vector = np.arange(9.0).reshape(3, 3), np.arange(3.0)

    async def build():
        a = await linalg.Matrix.from_numpy(values, block=2)
        total = a.T[::-1] - vector
        for _ in range(1500):
            total += a
        return total, a @ vector

    async def finish(expression, product):
        return await (await expression).to_numpy(), await product

    expression, product = shared.run(build)
    expected = values.T[::-1] - vector + 1500 * values
    assert all(
        map(np.array_equal, shared.run(finish, expression, product), [expected, values @ vector])
    )
    assert np.array_equal(shared.run(linalg.Expression.to_numpy, expression), expected)
