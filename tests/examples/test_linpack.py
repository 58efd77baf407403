import re

import pytest

from tests.support.jobs import EXAMPLES


@pytest.mark.slow
def test_it_prints_a_row_of_hpls_table_for_each_size_and_block(jobs):
    arguments = ("--sizes", 50, 90, "--blocks", 8, 16)
    output = jobs.run("-n", 2, EXAMPLES / "linpack.py", *arguments).stdout
    rows = re.findall(r"^W\S+ +(\d+) +(\d+) +1 +2 +[\d.]+ +[\d.]+e[-+]\d+$", output, re.MULTILINE)
    assert rows == [("50", "8"), ("50", "16"), ("90", "8"), ("90", "16")]
    assert output.count("...... PASSED") == 4


def test_a_rate_in_mixed_precision_does_not_pass_for_hpls(jobs):
    output = jobs.run(
        "-n", 2, EXAMPLES / "linpack.py", "--sizes", 90, "--precision", "mixed"
    ).stdout
    assert "...... PASSED" in output and "mixed precision, which HPL's rules do not allow" in output
    assert re.search(r"^MPHX1D ", output, re.MULTILINE) and "WPHX" not in output
