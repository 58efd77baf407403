from pathlib import Path

import pytest

from tests.support import oracle

PROGRAMS = Path(__file__).parent / "programs"

test_local = oracle.comparison(PROGRAMS / "local.py", quick=(1,))
test_collectives = oracle.comparison(PROGRAMS / "collectives.py")
test_topologies = oracle.comparison(PROGRAMS / "topologies.py", quick=(2,))
test_graphs = oracle.comparison(PROGRAMS / "graphs.py", every=(1, 2, 4), quick=(1,))
test_intercommunicators = oracle.comparison(PROGRAMS / "intercommunicators.py", every=(2, 3, 5))
test_windows = oracle.comparison(PROGRAMS / "windows.py", quick=(2,))


@pytest.mark.parametrize("case", [*oracle.cases_of(PROGRAMS / "misuse.py"), "clean_exit"])
def test_misuse(case):
    assert len(oracle.outcome(PROGRAMS / "misuse.py", 3, case)) == 3
