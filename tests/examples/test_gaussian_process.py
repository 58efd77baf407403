import os
import re
import runpy
import signal

import numpy as np
import pytest
import scipy.linalg
import scipy.stats

from tests.support.jobs import EXAMPLES, wait_until

EXAMPLE = EXAMPLES / "gaussian_process.py"

# Runs the example, but ever more slowly until the file `hurry` appears.
SLOWED = f"""
import runpy
from phoenix.linalg._cholesky.factorization import CholeskyFactorization

def slowly(self, vp, step, update=CholeskyFactorization.update):
    if not Path("hurry").exists():
        print("step", step, "in", os.environ["ROLE"])
        time.sleep(0.05 + step / 200)
    return update(self, vp, step)

slowly.__name__, CholeskyFactorization.update = "update", slowly
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


def assert_agrees_with_scipy(output, points):
    example = runpy.run_path(EXAMPLE)
    kernel, (places, heights, new_places) = example["kernel"], example["survey"](points)
    covariance = kernel(places[:, None], places) + example["NOISE"] ** 2 * np.eye(points)
    likelihood = scipy.stats.multivariate_normal.logpdf(heights, cov=covariance)
    predicted = kernel(new_places[:, None], places) @ scipy.linalg.solve(covariance, heights)
    rms = np.sqrt(np.mean((predicted - example["landscape"](new_places)) ** 2))
    printed = [float(each) for each in re.findall(r"(?:likelihood|predictions): (\S+)", output)]
    assert printed == [pytest.approx(likelihood, abs=1e-3), pytest.approx(rms, abs=1e-5)]
    assert rms < example["NOISE"]


def test_the_fit_is_scipys(jobs):
    assert_agrees_with_scipy(jobs.run("-n", 2, EXAMPLE, "--points", 300).stdout, 300)


@pytest.mark.slow
def test_peers_join_leave_and_die_in_mid_factorisation(jobs):
    folder = jobs.folder / "checkpoints"
    command = ("--job-file", jobs.job_file, jobs.program(SLOWED), "--points", 1000, "--block", 8)
    recovery = ("--recover", "--checkpoint-every", 0.2, "--checkpoint-dir", folder)
    first = jobs.start("-n", 3, *recovery, *command, env={"ROLE": "founder"})
    first.wait_for("in founder")
    later = jobs.start("-n", 1, *command, env={"ROLE": "joiner"})
    later.wait_for("in joiner")

    os.kill(jobs.wait_for_members(4)[1]["pid"], signal.SIGTERM)
    victim = jobs.wait_for_members(3)[0]["pid"]
    before = set(folder.glob("checkpoint-*"))
    wait_until(lambda: len(set(folder.glob("checkpoint-*")) - before) > 1, "a checkpoint")
    os.kill(victim, signal.SIGKILL)

    def output():
        return "\n".join([first.stdout, first.stderr, later.stdout, later.stderr])

    wait_until(lambda: "recovered" in output(), "the recovery")
    assert "likelihood" not in output()
    (jobs.folder / "hurry").touch()
    assert (first.wait(), later.wait()) == (0, 0), output()
    assert_agrees_with_scipy(output(), 1000)
