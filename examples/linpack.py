"""The LINPACK benchmark, for lists of sizes and blocks, printed as HPL prints it.

phoenix-run -n 2 examples/linpack.py --sizes 4096 8192 --blocks 128 256
"""

import argparse
import itertools
import sys
import time

import numpy as np

import phoenix
from phoenix.linalg import LAYOUTS, Layout, Matrix, hpl_residual, solve

TABLE = """\
================================================================================
T/V                N    NB     P     Q               Time                 Gflops
--------------------------------------------------------------------------------
{variant:8}{n:12}{block:6}{p:6}{q:6}{seconds:19.2f}{gflops:23.4e}
--------------------------------------------------------------------------------
||Ax-b||_oo/(eps*(||A||_oo*||x||_oo+||b||_oo)*N)={residual:17.8e} ...... {verdict}"""

MIXED = "This rate is for mixed precision, which HPL's rules do not allow."

SUMMARY = """\
================================================================================

Finished {tests:6} tests with the following results:
         {passed:6} tests completed and passed residual checks,
         {failed:6} tests completed and failed residual checks."""


async def grid(layout: Layout) -> tuple[int, int]:
    """Phoenix has no process grid, so report as P and Q how many peers share a column and a row."""
    shares = set(await phoenix.gather(lambda _: phoenix.P_get_assigned_vps()))
    p, q = (
        sum(bool(share & line) for share in shares) for line in (layout.column(0), layout.row(0))
    )
    return p, q


async def measure(n: int, block: int | None, layout: str, precision: str) -> bool:
    a = await Matrix.random((n, n), block=block, layout=layout)
    b = np.random.default_rng(0).uniform(-0.5, 0.5, n)
    started = await phoenix.once(time.time)
    x = await solve(a, b, overwrite_a=True, precision=precision)
    seconds = await phoenix.once(time.time) - started

    a = await Matrix.random((n, n), block=block, layout=layout)
    residual = await hpl_residual(a, x, b)
    p, q = await grid(a.layout)
    await a.free()
    is_mixed = precision == "mixed"
    table = TABLE.format(
        variant=("MPHX" if is_mixed else "WPHX") + ("2D" if a.layout.bands > 1 else "1D"),
        n=n,
        block=a.block,
        p=p,
        q=q,
        seconds=seconds,
        gflops=(2 / 3 * n**3 + 3 / 2 * n**2) / seconds / 1e9,
        residual=residual,
        verdict="PASSED" if residual < 16 else "FAILED",
    )
    await phoenix.once(print, f"{table}\n{MIXED}" if is_mixed else table)
    return residual < 16


async def main(args: argparse.Namespace) -> bool:
    cases = itertools.product(args.sizes, args.blocks)
    verdicts = [await measure(n, block, args.layout, args.precision) for n, block in cases]
    tests, passed = len(verdicts), sum(verdicts)
    await phoenix.once(print, SUMMARY.format(tests=tests, passed=passed, failed=tests - passed))
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[2048, 4096], metavar="N")
    parser.add_argument("--blocks", type=int, nargs="+", default=[None], metavar="NB")
    parser.add_argument("--layout", choices=["auto", *LAYOUTS], default="auto")
    parser.add_argument(
        "--precision",
        choices=["full", "mixed"],
        default="full",
        help="mixed factors in single precision, and refines x to double",
    )
    sys.exit(0 if phoenix.run(main, parser.parse_args()) else 1)
