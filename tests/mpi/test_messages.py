from pathlib import Path

import pytest

from tests.support import oracle

PROGRAMS = Path(__file__).parent / "programs"
PROGRESS = PROGRAMS / "progress.py"

test_point_to_point = oracle.comparison(PROGRAMS / "point_to_point.py")
test_communicators = oracle.comparison(PROGRAMS / "communicators.py")


@pytest.mark.parametrize("case", oracle.cases_of(PROGRESS))
@pytest.mark.parametrize("size", oracle.sizes((2, 3, 4), quick=()))
def test_what_would_hang_on_open_mpi(size, case):
    assert oracle.outcome(PROGRESS, size, case) == ["True"] * size
