import signal

import numpy as np
import pytest

from phoenix._limits import MIB
from tests.support.matrices import BOTH_KINDS, sample

# The first peers dawdle in every update until the file `hurry` appears.
REPLACED = """
import numpy as np
from phoenix.linalg import Matrix, hpl_residual, lu_factor, lu_solve, matmul
from phoenix.linalg._lu.many_bands import ManyBandLU
from phoenix.linalg._lu.one_band import OneBandLU

kind, name = OneBandLU, "update"
if sys.argv[1] != "cyclic":
    kind, name = ManyBandLU, "exchange_pivot_rows"

def dawdling(self, *arguments, update=getattr(kind, name)):
    print("updating in", os.environ["ROLE"])
    if not Path("hurry").exists():
        time.sleep(0.1)
    return update(self, *arguments)

dawdling.__name__ = name
setattr(kind, name, dawdling)

async def main():
    a = await Matrix.random((1000, 1000), block=int(sys.argv[2]), layout=sys.argv[1])
    b = np.ones(1000)
    x = await lu_solve(await lu_factor(a), b)
    assert np.allclose(await matmul(await matmul(a, a), x), await matmul(a, b))
    await phoenix.once(print, "passed:", await hpl_residual(a, x, b) < 16)

phoenix.run(main)
"""

PEAK = """
import resource
import numpy as np
from phoenix.linalg import Matrix, solve

async def main():
    await (await Matrix.random((8192, 8192))).save("a.npy")
    await solve(await Matrix.load("a.npy"), np.ones(8192), overwrite_a=True)
    await phoenix.once(os.remove, "a.npy")
    await phoenix.once(print, max(await phoenix.gather(peak)))

def peak(vps):
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

phoenix.run(main)
"""


@pytest.mark.parametrize(
    ("layout", "block"), [("cyclic", 8), pytest.param("cyclic-2d", 24, marks=pytest.mark.slow)]
)
def test_both_first_peers_are_replaced_in_mid_factorisation(jobs, layout, block):
    command = ("--job-file", jobs.job_file, jobs.program(REPLACED), layout, block)
    first = jobs.start("-n", 2, *command, env={"ROLE": "founder"})
    first.wait_for("updating in founder")
    later = jobs.start("-n", 3, *command, env={"ROLE": "joiner"})
    later.wait_for("updating in joiner")
    first.signal(signal.SIGTERM)
    assert first.wait() == 0 and "passed" not in first.stdout
    (jobs.folder / "hurry").touch()
    assert later.wait() == 0 and "passed: True" in later.stdout


@pytest.mark.parametrize("layout", BOTH_KINDS)
@pytest.mark.slow
def test_a_file_is_loaded_multiplied_and_saved(jobs, layout):
    a = sample((700, 700), np.complex64)
    np.save(jobs.folder / "a.npy", a)
    program = f"""
        from phoenix.linalg import Matrix, matmul, solve

        async def main():
            a = await Matrix.load("a.npy", layout={layout!r}, dtype=complex)
            await (await solve(a, await matmul(a, a))).save("x.npy")

        phoenix.run(main)
        """
    jobs.run("-n", 3, jobs.program(program))
    np.testing.assert_allclose(np.load(jobs.folder / "x.npy"), a, atol=1e-8)


@pytest.mark.slow
def test_no_peer_holds_much_more_than_its_share(jobs):
    peak = int(jobs.run("-n", 4, jobs.program(PEAK), timeout_s=110).stdout)
    assert peak <= 1.3 * 8192**2 * 8 / 4 + 200 * MIB
