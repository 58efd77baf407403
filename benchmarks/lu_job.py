"""What benchmarks/lu.py times: an LU or a product on Phoenix, or DGEMM in one process."""

import argparse
import os
import resource
import sys
import time

import harness
import hpl
import numpy as np
from scipy.linalg.blas import dgemm

import phoenix
from phoenix._space.vpset import SPACE
from phoenix.linalg import Matrix, hpl_residual, lu_factor, lu_solve, matmul, solve


def bind() -> None:
    """Confine this peer's threads to one core, picked by its place in the vp space."""
    cores = sorted(os.sched_getaffinity(0))
    first_vp, _ = next(iter(phoenix.P_get_assigned_vps().intervals()))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {cores[first_vp * len(cores) // SPACE]})


def peak_mib(_: phoenix.VpSet) -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def pause_before(moment: str) -> None:
    """Wait for stdin to close, if lu.py asks for that."""
    if os.environ.get("PAUSE_BEFORE") == moment:
        print(f"paused before {moment}", flush=True)
        sys.stdin.read()


def start_clock() -> float:
    pause_before("timing")
    print("started", flush=True)
    return time.time()


async def random_matrix(given: argparse.Namespace, seed: int = 0) -> Matrix:
    shape = (given.size, given.size)
    return await Matrix.random(shape, seed=seed, block=given.block, layout=given.layout)


async def check(given: argparse.Namespace, x: np.ndarray, b: np.ndarray) -> None:
    residual = await hpl_residual(await random_matrix(given), x, b)
    if not residual < 16:
        raise ArithmeticError(f"the solve fails HPL's test, with a residual of {residual}")


async def time_solve(given: argparse.Namespace) -> harness.Figures:
    n, a = given.size, await random_matrix(given)
    b = np.random.default_rng(0).uniform(-0.5, 0.5, n)
    options = {"precision": given.precision} if given.precision else {}
    started = await phoenix.once(start_clock)
    x = await solve(a, b, overwrite_a=True, **options)
    seconds = await phoenix.once(time.time) - started
    await check(given, x, b)
    return {"GFlop/s": hpl.flops(n) / seconds / 1e9, "seconds": seconds}


async def time_factor(given: argparse.Namespace) -> harness.Figures:
    """The factorisation alone, which is what the simulation runs."""
    n, a = given.size, await random_matrix(given)
    started = await phoenix.once(start_clock)
    factors = await lu_factor(a, overwrite_a=True)
    seconds = await phoenix.once(time.time) - started
    b = np.random.default_rng(0).uniform(-0.5, 0.5, n)
    await check(given, await lu_solve(factors, b), b)
    return {"seconds": seconds}


async def time_matmul(given: argparse.Namespace) -> harness.Figures:
    n, a, b = given.size, await random_matrix(given, 1), await random_matrix(given, 2)
    started = await phoenix.once(start_clock)
    c = await matmul(a, b)
    seconds = await phoenix.once(time.time) - started
    probe = np.random.default_rng(0).uniform(-0.5, 0.5, n)
    if not np.allclose(await matmul(c, probe), await matmul(a, await matmul(b, probe))):
        raise ArithmeticError("the product is wrong")
    return {"GFlop/s": 2 * n**3 / seconds / 1e9}


def time_dgemm(n: int) -> harness.Figures:
    a, b, c = (np.random.default_rng(seed).random((n, n)).T for seed in range(3))
    started = time.perf_counter()
    dgemm(1.0, a, b, 1.0, c, overwrite_c=True)
    return {"GFlop/s": 2 * n**3 / (time.perf_counter() - started) / 1e9}


async def main(given: argparse.Namespace) -> None:
    print("member", flush=True)
    if given.bind:
        bind()
    timers = {"solve": time_solve, "factor": time_factor, "matmul": time_matmul}
    figures = await timers[given.what](given)
    figures["peak MiB of a peer"] = max(await phoenix.gather(peak_mib))
    await phoenix.once(lambda: harness.report(figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["solve", "factor", "matmul", "dgemm"])
    parser.add_argument("size", type=int)
    parser.add_argument("--block", type=int)
    parser.add_argument("--layout", default="auto")
    parser.add_argument("--precision", choices=["mixed"])
    parser.add_argument("--bind", action="store_true", help="a core for each peer")
    arguments = parser.parse_args()
    if arguments.what == "dgemm":
        harness.report(time_dgemm(arguments.size))
    else:
        pause_before("joining")
        phoenix.run(main, arguments)
