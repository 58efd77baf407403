"""A benchmark gives no figure for a wrong answer."""

import factorizations_job as job
import pytest


@pytest.mark.parametrize("driver", ["gels", "gelsy", "gelsd", "gelss"])
def test_lapacks_least_squares_pass_the_check(driver):
    assert job.lstsq_by_lapack(driver, 600, 40)["GFlop/s"] > 0


def test_a_least_squares_solution_that_ignores_a_row_is_refused(monkeypatch):
    def without_the_last_row(name, a, b):
        a[-1] = 0
        return call_driver(name, a, b)

    call_driver = job.call_driver
    monkeypatch.setattr(job, "call_driver", without_the_last_row)
    with pytest.raises(ArithmeticError, match="not the least"):
        job.lstsq_by_lapack("gels", 600, 40)


@pytest.mark.parametrize("lower", [True, False])
def test_a_cholesky_factor_is_checked(lower, monkeypatch):
    assert job.cholesky_by_lapack(100, lower)["GFlop/s"] > 0
    dpotrf = job.lapack.dpotrf
    monkeypatch.setattr(job.lapack, "dpotrf", lambda a, **named: dpotrf(a + 1e-9, **named))
    with pytest.raises(ArithmeticError, match="residual"):
        job.cholesky_by_lapack(100, lower)
