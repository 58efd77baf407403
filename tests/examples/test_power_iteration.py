import re

import numpy as np
import pytest

from tests.support.jobs import EXAMPLES


def test_it_finds_the_eigenvalue_that_lapack_does(jobs):
    job = jobs.run("-n", 2, EXAMPLES / "power_iteration.py", "--size", 20)
    matrix = 1 / (1 + np.subtract.outer(np.arange(20), np.arange(20)) ** 2)
    value = float(re.fullmatch(r"eigenvalue (\S+) after \d+ iterations\n", job.stdout)[1])
    assert (value, job.stderr) == (pytest.approx(np.linalg.eigvalsh(matrix)[-1]), "")
