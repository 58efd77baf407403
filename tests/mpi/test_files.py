from pathlib import Path

import pytest

from tests.support import oracle

PROGRAMS = Path(__file__).parent / "programs"

test_as_open_mpi = oracle.comparison(PROGRAMS / "files.py", every=(1, 2, 4), quick=(2,))


@pytest.mark.slow
@pytest.mark.parametrize("case", [*oracle.cases_of(PROGRAMS / "file_details.py"), "clean_exit"])
def test_details(case):
    assert len(oracle.outcome(PROGRAMS / "file_details.py", 3, case)) == 3
