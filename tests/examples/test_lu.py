import json

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from tests.support.jobs import EXAMPLES
from tests.support.matrices import assert_close, sample

LU = EXAMPLES / "lu.py"


def test_json_reports_a_random_system(jobs):
    result = json.loads(jobs.run("-n", 2, LU, "--size", 300, "--block", 37, "--json").stdout)
    assert list(result) == ["n", "block", "peers", "seconds", "gflops", "residual", "passed"]
    assert (result["n"], result["block"], result["peers"], result["passed"]) == (300, 37, 2, True)
    assert 0 < result["residual"] < 16
    assert result["gflops"] * result["seconds"] == pytest.approx(0.018135)


@pytest.mark.slow
def test_a_file_without_a_right_hand_side_is_solved_for_ones(jobs):
    scipy.io.mmwrite(jobs.folder / "a.mtx", scipy.sparse.coo_array(sample((70, 70), complex)))
    assert "PASSED" in jobs.run("-n", 2, LU, "--matrix", "a.mtx", "--out", "x.npy").stdout
    assert_close(np.load(jobs.folder / "x.npy"), np.ones(70, complex))


def test_it_runs_without_a_launcher_on_a_given_right_hand_side(jobs):
    (jobs.folder / "a.csv").write_text("0,2\n4,0\n")
    (jobs.folder / "b.txt").write_text("2\n8\n")
    jobs.python(LU, "--matrix", "a.csv", "--rhs", "b.txt", "--out", "x.npy")
    assert np.load(jobs.folder / "x.npy").tolist() == [2, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("1,2\n2,4\n", "singular"), ("1,2,3\n4,5,6\n", "square"), ("1,2\n3,nan\n", "NaN")],
)
@pytest.mark.slow
def test_a_bad_matrix_fails_with_its_cause(jobs, text, cause):
    (jobs.folder / "a.csv").write_text(text)
    failed = jobs.run("-n", 2, LU, "--matrix", "a.csv", status=1)
    assert "Traceback" not in failed.stderr
    assert cause in failed.stderr and "PASSED" not in failed.stdout


def test_an_output_name_of_another_format_is_refused_before_solving(jobs):
    failed = jobs.run("-n", 1, LU, "--size", 8, "--out", "x.csv", status=2)
    assert "x.csv must end in .npy" in failed.stderr and "PASSED" not in failed.stdout
    assert not list(jobs.folder.glob("x.*"))


@pytest.mark.slow
def test_mixed_precision_is_labelled(jobs):
    arguments = ("-n", 2, LU, "--size", 200, "--precision", "mixed")
    output = jobs.run(*arguments).stdout
    assert "GFlop/s in mixed precision" in output and "PASSED" in output
    result = json.loads(jobs.run(*arguments, "--json").stdout)
    assert (result["precision"], result["passed"]) == ("mixed", True)
